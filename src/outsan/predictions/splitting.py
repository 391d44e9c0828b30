"""Runs one batch on each rank, and takes its values apart by example."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor

from outsan.collect.plan import Split
from outsan.collect.record import BatchRecord, Layout, dataset_positions, flatten
from outsan.errors import OutsanValueError
from outsan.paths import Keys, dotted
from outsan.plain.tree import CONTAINERS, Plain, entries, nodes, refill
from outsan.predictions import padding
from outsan.predictions.examples import Examples
from outsan.predictions.generated import PER_TOKEN, Generated
from outsan.predictions.padding import Rule
from outsan.predictions.steps import KeepingStep
from outsan.training import cleaning
from outsan.training.measuring import CONFIRMED, Measurements
from outsan.training.runner import Batch, Runner


class Splitter:
    """Remembers, from batch to batch, what has been measured.

    Attributes:
        one_by_one: The padding of some value cannot be located, so examples are now run alone.
        absent: The paths of `keep` that no batch has had so far, each with the reason.
    """

    def __init__(self, runner: Runner, examples: Examples, generation: Mapping[str, Any] | None) -> None:
        self._runner, self._examples, self._generation = runner, examples, generation
        self._encoder_decoder = getattr(
            getattr(runner.trainer.model, "config", None), "is_encoder_decoder", False
        )
        generating = generation is not None
        self._measurements = Measurements(self._probe, self._warn, declared=False, generating=generating)
        self._splits: dict[Keys, Split | None] = {}
        self._rules: dict[Keys, Rule] = {}
        self._known: set[Keys] = set()
        self._steps = self._run = 0
        self._by_path = self.one_by_one = False
        self.absent: dict[str, str] | None = None

    def step(self, positions: list[int], inputs: Any) -> list[dict[str, Any]]:
        """The values of each example of this rank's batch. Every rank must call this, with as many."""
        found = None if self.one_by_one and len(positions) > 1 else self._step(positions, lambda: inputs)
        if found is None:
            self.one_by_one = True
            singles = (self._step([at], partial(self._examples.collate, [at])) for at in positions)
            found = [example for single in singles for example in single or ()]
        return found

    def _step(self, positions: list[int], collate: Callable[[], Any]) -> list[dict[str, Any]] | None:
        ranks = self._runner.ranks
        with ranks.sharing_errors():
            batch = self._runner.run(self._runner.trainer._prepare_input(collate()))
            step, values = cast(KeepingStep, batch.step), self._values(batch)
            skeleton, tensors = flatten(values)
        self._by_path, real = step.by_path, array("q", dataset_positions(positions))
        record = BatchRecord(Layout.of(skeleton, tensors, len(real)), real, self._steps, 1, ranks.rank)
        statuses = ranks.all_gather((record, batch.lists, step.absent), "is taking a step")
        records, lists, absent = zip(*statuses, strict=True)
        for own, missing in zip(lists, absent, strict=True):
            self._measurements.lists |= own
            self.absent = {
                path: why for path, why in missing.items() if self.absent is None or path in self.absent
            }
        self._measure(list(records))
        self._steps, self._run = self._steps + 1, self._run + len(positions)
        with ranks.sharing_errors():
            found = list(self._take_apart(batch, values, len(positions)))
        return (
            found if all(ranks.all_gather(len(found) == len(positions), "is taking a batch apart")) else None
        )

    def _values(self, batch: Batch) -> dict[str, Plain]:
        """The predictions, and the labels as the collator made them: a step that generates pads its own."""
        trainer, options = self._runner.trainer, self._runner.options
        labels = {name: batch.inputs.get(name) for name in trainer.label_names or ["labels"]}
        labels = {
            name: cleaning.convertible(value, ("label_ids",), options) for name, value in labels.items()
        }
        labels = {name: value for name, value in labels.items() if value is not None}
        return {"predictions": batch.values.get("predictions", {}), "labels": labels}

    def _probe(self, record: BatchRecord, slots: Sequence[int], read: Callable[[Plain], Any]) -> Any:
        collate = partial(self._examples.collate, [(record.positions or ())[slot] for slot in slots])
        return self._runner.probe(collate, lambda batch: read(self._values(batch)))

    def _warn(self, topic: str, keys: Keys = (), **details: object) -> None:
        if topic == "unmeasured rows":  # The others are about joining, or come to an error here.
            self._runner.options.warn(topic, (self._name(keys),), **details)

    def _measure(self, records: list[BatchRecord]) -> None:
        """Measure what is new in these batches. Every rank sees all records, and so runs the same probes."""
        new = [
            record for record in records if not self._known.issuperset(self._slots(record.layout.skeleton))
        ]
        if new or self._run < CONFIRMED:
            self._splits |= self._measurements.splits(records, divide_all=True)
        for record in new:
            if not self._known.issuperset(slots := self._slots(record.layout.skeleton)):
                self._known.update(slots)
                self._rules = self._measure_padding(record) | self._rules

    def _measure_padding(self, record: BatchRecord) -> dict[Keys, Rule]:
        def size(position: int) -> int:
            return sum(
                value.numel()
                for value in self._examples.collate([position]).values()
                if torch.is_tensor(value)
            )

        def read(batch: Batch) -> tuple[dict[str, int], padding.Shapes]:
            lengths = {axis: mask.shape[1] for axis, mask in self._masks(batch, 1).items()}
            tensors = nodes(self._rows(self._values(batch), (), 0, 1))
            return lengths, {keys: tuple(node.shape) for keys, node in tensors if isinstance(node, Tensor)}

        # The smallest example differs most from its batch, which shows any padding that no mask marks.
        with self._runner.ranks.sharing_errors():
            smallest = min(record.positions or (), key=size)
        smallest = self._runner.ranks.all_gather(smallest, "is measuring")[0]
        on_the_left = self._generation is not None and not self._encoder_decoder
        probe, collate = partial(self._runner.probe, read=read), partial(self._examples.collate, [smallest])
        return padding.measure(collate, probe, self._encoder_decoder, on_the_left, self._runner.options.warn)

    def _slots(self, tree: Plain) -> list[Keys]:
        """The keys of the per-example lists in `tree`, and of the leaves outside those."""
        outside = ((keys, node) for keys, node in nodes(tree) if not self._measurements.is_listed(keys[:-1]))
        return [
            keys
            for keys, node in outside
            if self._measurements.is_listed(keys) or type(node) not in CONTAINERS
        ]

    def _masks(self, batch: Batch, examples: int) -> dict[str, Tensor]:
        found = padding.masks(batch.inputs, self._encoder_decoder)
        return {axis: mask for axis, mask in found.items() if len(mask) == examples}

    def _rows(self, node: Plain, keys: Keys, slot: int, examples: int) -> Plain:
        """One example's part of a batch. Each tensor still has its padding and its batch dimension."""
        split, is_list = self._splits.get(keys), self._measurements.lists.get(keys, False)
        if type(node) in CONTAINERS and not is_list:
            parts = {key: self._rows(child, (*keys, key), slot, examples) for key, child in entries(node)}
            return parts if type(node) is dict else type(node)(parts.values())
        if is_list and len(node) == examples:
            return node[slot]
        if examples == 1:
            return node
        if is_list or split is None or not node.ndim or node.shape[split.dim] % (split.blocks * examples):
            found = f"{len(node)} entries" if is_list else f"the shape {list(node.shape)}"
            raise OutsanValueError(
                f"{self._name(keys)!r} cannot be split by example: a batch of {examples} gives {found}. "
                "Leave it out of keep, give it one row per example, or set per_device_eval_batch_size=1."
            )
        each = node.shape[split.dim] // (split.blocks * examples)
        rows = node.unflatten(split.dim, (split.blocks, examples, each)).select(split.dim + 1, slot)
        return rows.flatten(split.dim, split.dim + 1)

    def _take_apart(self, batch: Batch, values: Plain, examples: int) -> Iterator[dict[str, Any]]:
        """The values of each example. This ends early if the examples have to be run alone."""
        terms = batch.terms
        spans = {axis: padding.spans(mask) for axis, mask in self._masks(batch, examples).items()}
        padded_on_the_left = any(span.left for span in spans.get("input", ()))
        # `generate` makes its own position_ids, but the forward for the loss does not.
        if (
            padded_on_the_left
            and "position_ids" not in batch.inputs
            and (values["labels"] or not batch.step.generated)
        ):
            self._runner.options.warn("left padding")
        if terms is not None and len(terms.sums) != examples > 1:
            return
        generated = (
            Generated(self._runner.trainer, self._generation, batch, examples)
            if batch.step.generated
            else None
        )
        for slot in range(examples):
            rows, own = self._rows(values, (), slot, examples), {axis: spans[axis][slot] for axis in spans}
            cut = []
            for keys, tensor in nodes(rows):
                if isinstance(tensor, Tensor):
                    rule = self._rules.get(keys, Rule((), {}, True))
                    if generated and generated.decides(keys):
                        known, tensor = generated.cut(keys, tensor, slot, own.get("input"))
                    else:
                        known, tensor = (
                            self._measurements.is_listed(keys) or rule.explains(tensor, own),
                            rule.cut(tensor, own),
                        )
                    if not known and examples > 1:
                        return
                    cut.append(self._without_batch(keys, tensor, rule, keys in batch.stacked))
            example = self._named(refill(rows, cut))
            if terms is not None:
                total, count = (each.view(examples, -1)[slot].sum() for each in terms)
                example = {"loss": (total / count).float(), "label_count": count} | example
            yield example

    def _without_batch(self, keys: Keys, tensor: Tensor, rule: Rule, stacked: bool) -> Plain:
        if stacked and keys not in PER_TOKEN:
            return tuple(each.squeeze(0) for each in tensor.unbind(1))
        split = None if self._measurements.is_listed(keys) else self._splits.get(keys)
        return tensor if split is None or split.dim in rule.follows else tensor.squeeze(split.dim)

    def _named(self, values: Plain) -> dict[str, Any]:
        if self._by_path:
            return dict(values["predictions"] | values["labels"])
        found = dict(nodes(values["predictions"], ("predictions",)))
        slots = self._slots({"predictions": values["predictions"]})
        return dict({dotted(keys): found[keys] for keys in slots} | values["labels"])

    def _name(self, keys: Keys) -> str:
        return dotted(keys[1:] if self._by_path or keys[0] == "labels" else keys)
