"""Finds out how each value of an evaluation divides among its examples.

The batches often show it. Where they cannot, because sizes that agree may do so by chance, a few examples are
run again in a batch of another size. Every rank sees the same sizes, so all run the same batches.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from outsan.collect.plan import Plan, Split
from outsan.collect.record import BatchRecord, Spec, mark_lists
from outsan.paths import Keys
from outsan.plain.tree import Plain, leaves, map_leaves, nodes
from outsan.training.options import Options

# A value with several rows per example is confirmed on batches that hold about this many examples in all.
_CONFIRMED = 16

# Runs the examples in some slots of a record as a batch, and gives what a function reads from its values.
Probe = Callable[[BatchRecord, Sequence[int], Callable[[Plain], Any]], Any]
# The number of examples in a batch, and each node of its values by its keys, with a Spec for each tensor.
Sizes = tuple[int, dict[Keys, Any]]


class _Unmeasured(Exception):
    """The collator or the model failed on the batch of another size."""


class Measurements:
    """What is known of the values of one evaluation.

    Attributes:
        lists: Whether the list at some keys has one entry per example, where that is declared or measured.
    """

    def __init__(self, options: Options, probe: Probe, generating: bool) -> None:
        self._options, self._probe, self._generating = options, probe, generating
        self.lists: dict[Keys, bool] = {}
        self._results: dict[object, Any] = {}
        self._probed: list[Sizes] = []
        self._batches: list[Sizes] = []
        self._records: list[BatchRecord] = []

    def plan(self, records: list[BatchRecord], name: Callable[[BatchRecord], str], sort: bool) -> Plan:
        """Plan the join of `records`, in dataset order if `sort` and every value allows it."""
        layouts = {record.layout: record for record in records}
        self._batches = [_sizes_of(record) for record in layouts.values() if record.positions]
        filled = [record for record in records if min(record.positions or [0]) < 0]
        # A batch with fillers is the one to measure. Failing that, the last is at hand even in a stream.
        self._records = filled + [each for each in records[::-1] if min(each.positions or [-1]) >= 0]

        lists: list[Keys] = []
        for keys in {keys: None for _, found in self._batches for keys in found if _is_list(found[keys])}:
            if not _is_within(keys, lists) and self._is_per_example(keys):
                lists.append(keys)
        marked = {layout: replace(layout, skeleton=mark_lists(layout.skeleton, lists)) for layout in layouts}
        records = [replace(record, layout=marked[record.layout]) for record in records]
        whole = Plan(records, name, lambda _: None, sort=False)  # This raises if they cannot be joined.

        splits = {keys: self._split_list(keys) for keys in lists}
        for keys in whole.paths if self._records else ():
            if not _is_within(keys, lists) and any(spec.shape for _, spec in _at(keys, self._batches)):
                splits[keys] = self._split_tensor(keys, bool(filled), sort)
        for keys, split in splits.items():
            if filled and split is None:
                self._options.warn("fillers", keys)
            if sort and (split.blocks > 1 if split else not self._is_per_batch(keys)):
                self._options.warn("order", keys)
                sort = False
        return Plan(records, name, splits.get, sort=sort)

    def _is_per_example(self, keys: Keys) -> bool:
        """Whether a list grows with the batch. Otherwise it has one entry per layer, head or field."""
        if keys in self.lists or self._options.per_example is not None:
            return self.lists.get(keys, False)
        seen = [(examples, node) for examples, node in _at(keys, self._batches) if _is_list(node)]
        (examples, first), *_ = seen
        if any(len(node) != len(first) for _, node in seen):
            return True
        # Each entry of a list of layers is a whole batch, and their number does not follow the batch's size.
        batched = all(
            _rows(spec) and _rows(spec) % count == 0 for count, node in seen for spec in leaves(node)
        )
        if not first or (batched and (len(first) % examples or any(count != examples for count, _ in seen))):
            return False
        try:
            self.lists[keys] = len(self._in_other_size(keys)) != len(first)
        except _Unmeasured as error:
            self._options.warn("unmeasured list", keys, error=error)
        return self.lists.get(keys, False)

    def _split_list(self, keys: Keys) -> Split | None:
        for examples, node in _at(keys, self._batches + self._probed):
            if _is_list(node) and len(node) != examples:
                self._options.warn("entries", keys, examples=examples, entries=len(node))
                return None
        return Split()

    def _split_tensor(self, keys: Keys, filled: bool, sort: bool) -> Split | None:
        """Unless the value is to be cut or sorted, only the dimension to join it along matters."""
        dims, matters = _example_dims(keys, self._batches), filled or sort
        shown = not filled and len({examples for examples, _ in self._batches}) > 1
        if keys == ("losses",) or (dims == [0] and (shown or not matters)):
            return Split()
        if not (matters or (dims and len(self._records) > 1)):
            return None
        try:
            self._in_other_size(keys)
            for slots in ((0,), (0, 0)) if _example_dims(keys, self._batches + self._probed) != [0] else ():
                self._in_batch(self._records[0], slots, keys)
            if not (dims := _example_dims(keys, self._batches + self._probed)):
                return self._split_evenly(keys, sort) if matters and not self._is_per_batch(keys) else None
        except _Unmeasured as error:
            if matters and 0 in dims:
                self._options.warn("unmeasured rows", keys, error=error)
            return Split() if 0 in dims else None
        if dims[0]:
            self._options.warn("dimension", keys, dim=dims[0])
        return Split(dims[0])

    def _split_evenly(self, keys: Keys, sort: bool) -> Split | None:
        """The split of a value such as beams, pairs or flattened tokens, if each example has as many rows."""
        if any(_rows(spec) % examples for examples, spec in _at(keys, self._batches + self._probed)):
            return None
        fitting: list[set[int]] = []
        confirmed = 0
        for record in self._records if sort else self._records[:1]:
            examples, found = _sizes_of(record)
            if examples > 1 and (confirmed < 2 or confirmed * examples < _CONFIRMED):
                # With padding, each example has as many rows as the longest has alone. Packed rows are fewer.
                longest = max(_rows(self._in_batch(record, (slot,), keys)) for slot in range(examples))
                if _rows(found[keys]) != examples * longest:
                    return None
                if longest > 1 and not self._generating:  # `generate` puts an example's rows side by side.
                    fitting.append(self._blocks(record).get(keys, set()))
                confirmed += 1
        blocks = set.intersection(*fitting) if fitting else {1}
        return Split(0, *blocks) if len(blocks) == 1 else None

    def _is_per_batch(self, keys: Keys) -> bool:
        """Whether a value has been seen to keep its size when the batch doubles."""
        probed = dict(_at(keys, self._probed))
        rows = {_rows(spec) for _, spec in _at(keys, self._batches + self._probed)}
        return type(probed.get(1)) is Spec and probed[1] == probed.get(2) and len(rows) == 1

    def _in_other_size(self, keys: Keys) -> Any:
        """The node at `keys` in a batch of another size: one with fillers is run without them."""
        positions = self._records[0].positions or ()
        real = tuple(slot for slot, position in enumerate(positions) if position >= 0)
        slots = real if len(real) < len(positions) else (0,) if len(real) > 1 else (0, 0)
        return self._in_batch(self._records[0], slots, keys)

    def _in_batch(self, record: BatchRecord, slots: tuple[int, ...], keys: Keys) -> Any:
        found = self._once((record.rank, record.number, slots), partial(self._probe, record, slots, _specs))
        if not any(found is each for _, each in self._probed):
            self._probed.append((len(slots), found))
        if type(found.get(keys)) not in {type(node) for _, node in _at(keys, self._batches)}:
            raise _Unmeasured("such a batch does not have this value")
        return found[keys]

    def _blocks(self, record: BatchRecord) -> dict[Keys, set[int]]:
        """The numbers of blocks that fit each value with several rows per example, in the batch reversed."""
        slots = range(len(record.positions or ()))

        def measure() -> Any:
            forwards: dict[Keys, Tensor] = {}
            self._probe(record, slots, lambda values: forwards.update(_with_more_rows(values, len(slots))))
            return self._probe(record, slots[::-1], partial(_fitting_blocks, forwards, len(slots)))

        return dict(self._once((record.rank, record.number), measure))

    def _once(self, key: object, measure: Callable[[], Any]) -> Any:
        if key not in self._results:
            try:
                self._results[key] = measure()
            except Exception as error:
                self._results[key] = f"running one failed ({type(error).__name__}: {error})"
        if isinstance(self._results[key], str):
            raise _Unmeasured(self._results[key])
        return self._results[key]


def _sizes_of(record: BatchRecord) -> Sizes:
    layout = record.layout
    return layout.examples or 0, dict(nodes(map_leaves(layout.specs.__getitem__, layout.skeleton)))


def _specs(values: Plain) -> dict[Keys, Any]:
    return dict(nodes(map_leaves(lambda tensor: Spec(tuple(tensor.shape), tensor.dtype), values)))


def _at(keys: Keys, batches: list[Sizes]) -> list[tuple[int, Any]]:
    return [(examples, found[keys]) for examples, found in batches if keys in found]


def _is_list(node: Any) -> bool:
    return type(node) in (list, tuple)


def _is_within(keys: Keys, outer: list[Keys]) -> bool:
    return any(keys[: len(each)] == each for each in outer)


def _rows(spec: Any) -> int:
    return int((getattr(spec, "shape", None) or (1,))[0])


def _example_dims(keys: Keys, batches: list[Sizes]) -> list[int]:
    """The dimensions that are as long as the batch in each of `batches`."""
    shapes = [(examples, spec.shape) for examples, spec in _at(keys, batches) if type(spec) is Spec]
    ndim = max(len(shape) for _, shape in shapes)
    # `squeeze()` takes the batch dimension from a batch of one.
    shapes = [(examples, (1,) * (ndim - len(shape)) + shape) for examples, shape in shapes]
    return [dim for dim in range(ndim) if all(shape[dim] == examples for examples, shape in shapes)]


def _with_more_rows(values: Plain, examples: int) -> dict[Keys, Tensor]:
    tensors = {keys: node for keys, node in nodes(values) if isinstance(node, Tensor) and node.ndim}
    several = {
        keys: each for keys, each in tensors.items() if len(each) > examples and not len(each) % examples
    }
    return {keys: tensor.cpu().float().nan_to_num(0, 0, 0) for keys, tensor in several.items()}


def _fitting_blocks(forwards: dict[Keys, Tensor], examples: int, values: Plain) -> dict[Keys, set[int]]:
    fitting = {}
    for keys, backward in _with_more_rows(values, examples).items():
        if (forward := forwards.get(keys)) is not None and forward.shape == backward.shape:
            # Rounding may depend on a row's place in the batch, so the right order need only be far closer.
            limit, each = (forward - backward).abs().sum() / 10, len(forward) // examples
            counts = [blocks for blocks in range(1, each + 1) if each % blocks == 0]
            flipped = (forward.reshape(blocks, examples, -1).flip(1).reshape_as(forward) for blocks in counts)
            pairs = zip(counts, flipped, strict=True)
            fitting[keys] = {blocks for blocks, guess in pairs if (guess - backward).abs().sum() <= limit}
    return fitting
