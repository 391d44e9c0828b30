"""Takes the values of a batch apart by example, and measures what it needs to know for that."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from outsan.collect.plan import Split
from outsan.collect.record import BatchRecord
from outsan.errors import OutsanValueError
from outsan.paths import Keys, dotted
from outsan.plain.tree import CONTAINERS, Plain, entries, leaves, nodes, refill
from outsan.predictions import padding
from outsan.predictions.agreement import Example
from outsan.predictions.generated import PER_TOKEN, Generated, Generation, is_by_step
from outsan.predictions.padding import PaddingRule
from outsan.predictions.probes import Probes
from outsan.predictions.steps import Output, PredictingRunner
from outsan.trainer.measuring import CONFIRMED, Measurements

_UNKNOWN = PaddingRule((), {}, True)


class Splitter:
    """Remembers, from batch to batch, what has been measured. Every rank must measure the same records."""

    def __init__(self, probes: Probes, runner: PredictingRunner, generation: Generation | None) -> None:
        self._probes, self._runner, self._ranks, self._generation = probes, runner, runner.ranks, generation
        # What it would warn of is about joining, or comes to an error or a check here.
        self._measurements = Measurements(
            self._probe, lambda *_, **__: None, declared=False, generating=generation is not None
        )
        self._splits: dict[Keys, Split | None] = {}
        self._rules: dict[Keys, PaddingRule] = {}
        self._known: set[Keys] = set()
        self._confirmed = 0
        self._fixed: dict[str, str] = {}  # The axes that the model takes in one length only, with its error.

    def measurable(self, output: Output) -> dict[str, Plain]:
        """The values whose structure is the same from batch to batch. The others are only run alone."""
        if output.tokens is None or not output.by_path:
            return output.values
        kept = {path: value for path, value in output.values["predictions"].items() if not is_by_step(path)}
        return output.values | {"predictions": kept}

    def knows(self, record: BatchRecord) -> bool:
        return self._known.issuperset(self._slots(record.layout.skeleton))

    def has_to_measure(self, records: list[BatchRecord]) -> bool:
        layouts = (record.layout for record in records if record.layout.examples != 1)
        several_rows = (spec.shape[:1] != (each.examples,) for each in layouts for spec in each.specs)
        return not all(map(self.knows, records)) or (self._confirmed < CONFIRMED and any(several_rows))

    def measure(self, records: list[BatchRecord], lists: list[dict[Keys, bool]]) -> list[int]:
        """Measure what is new in these batches. Return the positions of the examples used for padding."""
        for each in lists:
            self._measurements.lists |= each
        if self.has_to_measure(records):
            self._splits |= self._measurements.splits(records, divide_all=True)
            self._confirmed += records[0].layout.examples or 0
        return [self._measure_padding(record) for record in records if not self.knows(record)]

    def unclear_ending(self, output: Output, positions: list[int]) -> tuple[int, int] | None:
        """The arguments for `measure_ending`, if this batch needs it."""
        if self._generation is None or output.tokens is None:
            return None
        slot = self._generation.unclear_ending(output.tokens, output.examples)
        return None if slot is None else (positions[slot], output.tokens.shape[1])

    def measure_ending(self, position: int, width: int) -> bool:
        """Find out whether `generate` drops the end token, and return whether that has worked."""
        tokens = self._probes.of([position]).tokens
        if self._generation is None or tokens is None:
            return False
        self._generation.drops_end = self._agreed(self._generation.ending_of(tokens, width))
        return self._generation.drops_end is not None

    def follows_input(self, output: Output) -> bool:
        """Whether every prediction has an entry per position of the input."""
        predictions = nodes(output.values["predictions"], ("predictions",))
        rules = (self._rules.get(keys, _UNKNOWN) for keys, node in predictions if isinstance(node, Tensor))
        return all(any(axis == "input" for axis, _ in rule.follows.values()) for rule in rules)

    def split(self, output: Output) -> list[Example] | None:
        """The values of each example. None if the examples have to be run alone."""
        found = list(self._take_apart(output))
        return found if len(found) == output.examples else None

    def _agreed(self, value: Any) -> Any:
        return self._ranks.all_gather(value, "is measuring")[0]

    def _probe(self, record: BatchRecord, slots: Sequence[int], read: Callable[[Plain], Any]) -> Any:
        output = self._probes.of([(record.positions or ())[slot] for slot in slots])
        return self._agreed(read(self.measurable(output)))

    def _measure_padding(self, record: BatchRecord) -> int:
        collate, encoder_decoder = self._probes.collate, self._runner.encoder_decoder

        def choose() -> tuple[int, dict[str, int]]:
            """The smallest example differs most from its batch, which shows padding that no mask marks."""
            sizes, widths = {}, {"input": 0, "target": 0}
            for position in record.positions or ():
                inputs = dict(collate([position]))
                sizes[position] = sum(each.numel() for each in leaves(inputs) if isinstance(each, Tensor))
                for axis, mask in padding.masks(inputs, encoder_decoder).items():
                    widths[axis] = max(widths[axis], mask.shape[1])
            return min(sizes, key=sizes.__getitem__), widths

        def read(output: Output) -> Any:
            rows = nodes(self._rows(self.measurable(output), (), 0, 1, output.by_path))
            shapes = {keys: tuple(node.shape) for keys, node in rows if isinstance(node, Tensor)}
            return self._agreed(({axis: span.length for axis, [span] in output.spans.items()}, shapes))

        def resized(resize: padding.Resize) -> Any:
            on_the_left = self._generation is not None and not encoder_decoder
            return read(
                self._probes.made_up(lambda: resize.apply(collate([smallest]), encoder_decoder, on_the_left))
            )

        with self._ranks.sharing_errors():
            chosen = self._runner.aside(choose)
        smallest, widths = self._agreed(chosen)
        alone = self._probes.of([smallest])
        rules, failures = padding.measure(read(alone), resized, widths)
        self._fixed |= failures
        self._known.update(self._slots(record.layout.skeleton))
        self._rules = rules | self._rules
        return int(smallest)

    def _slots(self, tree: Plain) -> list[Keys]:
        """The keys of the per-example lists in `tree`, and of the leaves outside those."""
        is_listed = self._measurements.is_listed
        outside = ((keys, node) for keys, node in nodes(tree) if not is_listed(keys[:-1]))
        return [keys for keys, node in outside if is_listed(keys) or type(node) not in CONTAINERS]

    def _rows(self, node: Plain, keys: Keys, slot: int, examples: int, by_path: bool) -> Plain:
        """One example's part of a batch. Each tensor still has its padding and its batch dimension."""
        split, is_list = self._splits.get(keys), self._measurements.lists.get(keys, False)
        if type(node) in CONTAINERS and not is_list:
            parts = {
                key: self._rows(child, (*keys, key), slot, examples, by_path) for key, child in entries(node)
            }
            return parts if type(node) is dict else type(node)(parts.values())
        if is_list and len(node) == examples:
            return node[slot]
        if examples == 1:
            return node
        if is_list or split is None or not node.ndim or node.shape[split.dim] % (split.blocks * examples):
            found = f"{len(node)} entries" if is_list else f"the shape {list(node.shape)}"
            name = dotted(keys[1:] if by_path or keys[0] == "labels" else keys)
            raise OutsanValueError(
                f"{name!r} cannot be split by example: a batch of {examples} gives {found}. "
                "Leave it out of keep, give it one row per example, or set per_device_eval_batch_size=1."
            )
        each = node.shape[split.dim] // (split.blocks * examples)
        rows = node.unflatten(split.dim, (split.blocks, examples, each)).select(split.dim + 1, slot)
        return rows.flatten(split.dim, split.dim + 1)

    def _take_apart(self, output: Output) -> Iterator[Example]:
        """The values of each example. This ends early if the examples have to be run alone."""
        examples, terms, generated = output.examples, output.terms, None
        if examples > 1 and (self._runner.packs or (terms is not None and len(terms.sums) != examples)):
            return
        if self._generation is not None and output.tokens is not None:
            generated = Generated(self._generation, output, output.tokens)
        for slot in range(examples):
            own = {axis: spans[slot] for axis, spans in output.spans.items()}
            if generated and examples > 1 and not generated.is_as_alone(slot, own.get("input")):
                return
            rows, cut = self._rows(output.values, (), slot, examples, output.by_path), []
            for keys, tensor in nodes(rows):
                if isinstance(tensor, Tensor):
                    rule = self._rules.get(keys, _UNKNOWN)
                    if generated and generated.decides(keys):
                        known, tensor = generated.cut(keys, tensor, slot, own.get("input"))
                    else:
                        known = self._measurements.is_listed(keys) or rule.explains(tensor, own)
                        known &= not self._may_keep_padding(keys, tensor, own, output)
                        tensor = rule.cut(tensor, own)
                    if not known and examples > 1:
                        return
                    cut.append(self._without_batch(keys, tensor, rule, output))
            example = self._named(refill(rows, cut), output.by_path)
            if terms is not None:
                total, count = (each.view(examples, -1)[slot].sum() for each in (terms.sums, terms.counts))
                example = {"loss": (total / count).float(), "label_count": count} | example
            yield example

    def _may_keep_padding(
        self, keys: Keys, tensor: Tensor, own: Mapping[str, padding.Span], output: Output
    ) -> bool:
        """Whether a prediction may hold padding along an axis that could not be measured.

        Raises:
            OutsanValueError: It may, although the example was run alone.
        """
        for axis, error in self._fixed.items() if keys[0] == "predictions" else ():
            if axis in own and padding.may_hold(tensor, own[axis]):
                if output.examples > 1:
                    return True
                raise OutsanValueError(
                    f"The examples are padded to {own[axis].length} positions, which cannot be cut from "
                    f"{dotted(keys[1:] if output.by_path else keys)!r}: the model failed on another length "
                    f"({error}). Leave it out of keep, or reduce it to one vector per example in "
                    "preprocess_logits_for_metrics."
                )
        return False

    def _without_batch(self, keys: Keys, tensor: Tensor, rule: PaddingRule, output: Output) -> Plain:
        if keys in output.stacked and keys not in PER_TOKEN:
            return tuple(each.squeeze(0) for each in tensor.unbind(1))
        by_step = output.tokens is not None and output.by_path and keys[0] == "predictions"
        if by_step and is_by_step(str(keys[1])):
            return tensor.squeeze(0)
        if self._measurements.is_listed(keys):
            return tensor
        split = self._splits.get(keys)
        if self._runner.packs and (split is None or split.dim):
            return tensor.squeeze(0)
        return tensor if split is None or split.dim in rule.follows else tensor.squeeze(split.dim)

    def _named(self, values: Plain, by_path: bool) -> Example:
        if by_path:
            return dict(values["predictions"] | values["labels"])
        found = dict(nodes(values["predictions"], ("predictions",)))
        slots = self._slots({"predictions": values["predictions"]})
        return dict({dotted(keys): found[keys] for keys in slots} | values["labels"])
