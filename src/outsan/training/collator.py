"""Asks a dataloader's collator how it lays examples out, where a batch alone does not show it."""

from __future__ import annotations

import random
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

# Two examples can look alike, and then say nothing about the layout.
_PAIRS_TO_TRY = 8


def _can_ask(dataloader: Any) -> bool:
    dataset = getattr(dataloader, "dataset", None)
    return hasattr(dataset, "__len__") and not isinstance(dataset, IterableDataset)


def _collate(dataloader: Any, positions: Sequence[int]) -> Mapping[str, Any]:
    # A collator that masks or crops at random must not shift the randomness of the run.
    import numpy  # transformers requires it.

    states = random.getstate(), numpy.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            batch = dataloader.collate_fn([dataloader.dataset[position] for position in positions])
    finally:
        random.setstate(states[0])
        numpy.random.set_state(states[1])
    return batch if isinstance(batch, Mapping) else {}


def lists_examples(dataloader: Any, name: str, rows: int) -> bool:
    """Whether the list under `name`, as long as a batch of `rows`, grows with the batch."""
    if not _can_ask(dataloader):
        return True
    other = rows - 1 or 2
    return len(_collate(dataloader, [0] * other).get(name, ())) != rows


def count_blocks(dataloader: Any, rows_each: int) -> int | None:
    """How many times a batch with `rows_each` rows an example runs through its examples. None if unclear.

    Swapping two examples swaps two stretches if each example's rows are adjacent, and every pair of rows if
    the batch is in blocks, as TRL's are.
    """
    for first in range(min(len(dataloader.dataset) - 1, _PAIRS_TO_TRY) if _can_ask(dataloader) else 0):
        batch, swapped = _collate(dataloader, [first, first + 1]), _collate(dataloader, [first + 1, first])
        verdicts: set[int] = set()
        for name, tensor in batch.items():
            if isinstance(tensor, Tensor) and tensor.shape[:1] == (2 * rows_each,):
                fitting = [
                    blocks
                    for blocks in (1, rows_each)
                    if torch.equal(tensor.reshape(blocks, 2, -1).flip(1).reshape_as(tensor), swapped[name])
                ]
                verdicts.update(fitting if len(fitting) == 1 else ())
        if len(verdicts) == 1:
            return verdicts.pop()
    return None
