"""Deals every example of a dataset out to the ranks, in order, whatever the trainer's sampler."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader, IterableDataset

from outsan.collect.record import dataset_positions
from outsan.errors import OutsanTypeError, OutsanValueError
from outsan.predictions.fingerprint import digest
from outsan.trainer.loader import fetch
from outsan.trainer.prediction_step import main_input


def is_indexable(dataset: Any) -> bool:
    has_rows = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    return has_rows and not isinstance(dataset, IterableDataset)


def parse_columns(columns: str | Iterable[str] | Mapping[str, str]) -> dict[str, str]:
    """Validate a `columns` argument, and return each column by the name that it is to have."""
    given = [columns] if isinstance(columns, str) or not isinstance(columns, Iterable) else columns
    pairs = list(given.items()) if isinstance(given, Mapping) else [(name, name) for name in given]
    if not all(isinstance(name, str) for pair in pairs for name in pair):
        raise OutsanTypeError(f"columns is {columns!r}. Pass names, or a dict from new name to column.")
    return dict(pairs)


def _collate(collator: Callable[[Any], Any], hidden: set[str], examples: Any) -> Any:
    if hidden:
        examples = [{name: value for name, value in each.items() if name not in hidden} for each in examples]
    return collator(examples)


def _collate_with_sizes(collator: Callable[[Any], Any], hidden: set[str], examples: Any) -> tuple[Any, Any]:
    sizes = list(map(_size, examples))  # First, since a collator may pad the examples in place.
    return _collate(collator, hidden, examples), sizes


def _size(value: Any) -> int:
    """A number that is smaller for an example that needs more padding."""
    if isinstance(value, Mapping):
        return sum(map(_size, value.values()))
    if isinstance(value, list | tuple | str | bytes):
        return len(value)
    shape = getattr(value, "shape", getattr(value, "size", None))  # The second is an image's.
    return math.prod(shape) if isinstance(shape, tuple) else 0


class Round(NamedTuple):
    """The examples of one step.

    Attributes:
        batches: The positions of every shard's batch. They all have one size, since a trainer's step may
            gather. A filler's position `p` is `~p`.
        inputs: This shard's batch.
        sizes: How large each of its examples was before padding.
        identity: Equal on ranks that have read the same examples.
    """

    batches: list[list[int]]
    inputs: Any
    sizes: list[int]
    identity: object


class Examples:
    """The examples of a dataset, as the trainer's own dataloader would collate them."""

    def __init__(self, trainer: Any, dataset: Any, columns: dict[str, str]) -> None:
        self._args, self._columns, self._dataset = trainer.args, columns, dataset
        loader = trainer.get_test_dataloader(dataset)
        self._collator = loader.collate_fn
        # Of a stream, only the examples of the current step and of the next are at hand, by position.
        self._window: dict[int, Any] = {}
        self._inputs: Any = loader.dataset if is_indexable(dataset) else self._window
        self._raw = dataset if is_indexable(dataset) else self._window
        if is_indexable(dataset) and len(self._inputs) != len(dataset):
            raise OutsanValueError(
                f"This trainer's dataloader makes {len(self._inputs)} examples of the dataset's "
                f"{len(dataset)}, so predictions cannot be matched to them. Pass one that it takes as it is."
            )
        wanted, stored = set(columns.values()), set(getattr(self._raw, "column_names", None) or ())
        if wanted and wanted <= stored and getattr(dataset, "format", {}).get("type", "custom") != "custom":
            # The other columns of a `datasets.Dataset` may be images, which are slow to read.
            self._raw = dataset.select_columns(list(wanted))
        trainer._set_signature_columns_if_needed()
        inputs = {*trainer._signature_columns, main_input(trainer), "attention_mask"}
        self._hidden = wanted - inputs

    def rounds(self, wanted: Sequence[int], shard: int, shards: int) -> Iterator[Round]:
        size = self._args.eval_batch_size * shards
        if self._inputs is self._window:
            stream = enumerate(self._dataset)
            examples: dict[int, Any] = {}
            while latest := dict(islice(stream, size)):
                self._window.clear()
                self._window.update(examples | latest)
                examples, first, last = latest, min(latest), max(latest)
                self._check(first)
                identity = (last, digest([latest[first], latest[last]]) if shards > 1 else None)
                batches = _deal(list(latest), shards)
                own = fetch(self._window, dataset_positions(batches[shard]))
                yield Round(batches, *_collate_with_sizes(self._collator, self._hidden, own), identity)
        elif wanted:
            self._check(wanted[0])
            steps = range(0, len(wanted), size)
            own = (dataset_positions(_deal(wanted[start : start + size], shards)[shard]) for start in steps)
            loader = DataLoader(
                self._inputs,
                batch_sampler=list(own),
                collate_fn=partial(_collate_with_sizes, self._collator, self._hidden),
                num_workers=self._args.dataloader_num_workers,
                generator=torch.Generator(),  # Or it would draw a seed from the program's generator.
            )
            for start, (inputs, sizes) in zip(steps, loader, strict=True):
                yield Round(_deal(wanted[start : start + size], shards), inputs, sizes, len(self._inputs))

    def collate(self, positions: Sequence[int]) -> Any:
        return _collate(self._collator, self._hidden, fetch(self._inputs, dataset_positions(positions)))

    def sizes(self, positions: Sequence[int]) -> list[int]:
        return list(map(_size, fetch(self._inputs, positions)))

    def columns(self, positions: Sequence[int]) -> list[dict[str, Any]]:
        """The requested columns of some examples. One that an example does not have is left out."""
        examples = fetch(self._raw, dataset_positions(positions)) if self._columns else [{}] * len(positions)
        return [{name: each[key] for name, key in self._columns.items() if key in each} for each in examples]

    def _check(self, position: int) -> None:
        if not self._columns or (self._inputs is self._window and position):
            return
        [example] = fetch(self._raw, [position])
        names = list(example) if isinstance(example, Mapping) else []
        if unknown := [column for column in self._columns.values() if column not in names]:
            raise OutsanValueError(
                f"columns names {unknown[0]!r}, which example {position} does not have. Its columns are: "
                f"{', '.join(map(str, names)) or 'none'}."
            )
        try:
            self.collate([position])
        except KeyError:  # This collator makes the model's inputs from one of the columns.
            self._hidden = set()


def _deal(positions: Sequence[int], shards: int) -> list[list[int]]:
    size = -(-len(positions) // shards)
    filled = [*positions, *[~positions[0]] * (size * shards - len(positions))]
    return [filled[start : start + size] for start in range(0, len(filled), size)]
