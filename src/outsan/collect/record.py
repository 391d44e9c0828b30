"""A batch without its data: enough to plan a join, and small enough to send to all ranks."""

from __future__ import annotations

import math
from array import array
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate, count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outsan.errors import UnsupportedValueError
from outsan.paths import Keys, place
from outsan.plain.tree import Plain, leaves, nodes, refill, replace


class Spec(NamedTuple):
    """A tensor's shape and dtype."""

    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass
class PerExample:
    """In a skeleton, a list with one entry per example. It counts as one leaf."""

    entries: list[Any]


@dataclass(frozen=True, eq=False, slots=True)
class Layout:
    """The structure of a batch. Batches of one structure share an instance.

    Attributes:
        skeleton: The batch, with each tensor replaced by its number.
        specs: The tensors, by that number.
        starts: Their `offsets`.
        examples: How many examples the batch has, if its positions are known.
    """

    skeleton: Any
    specs: tuple[Spec, ...]
    starts: list[int]
    examples: int | None

    @classmethod
    def of(cls, skeleton: Any, tensors: Sequence[Tensor], examples: int | None) -> Layout:
        specs = tuple([_spec(tensor.shape, tensor.dtype) for tensor in tensors])
        return cls(skeleton, specs, offsets(tensors), examples)


@dataclass(slots=True)
class BatchRecord:
    """One batch, or `count` small ones of one layout that were added in a row.

    Attributes:
        positions: The position of each example in the dataset. It is negative for a filler: an example that
            is only there to fill the batch up.
        number: The place of the first batch among those of its rank.
        rank: The process that holds the data.
    """

    layout: Layout
    positions: array[int] | None
    number: int
    count: int = 1
    rank: int = 0

    @property
    def nbytes(self) -> int:
        return self.count * self.layout.starts[-1]

    def name(self, ranks: int) -> str:
        """What a message calls this batch, in a join of so many `ranks`."""
        return f"batch {self.number}" + (f" of rank {self.rank}" if ranks > 1 else "")


def dataset_positions(positions: Iterable[int]) -> list[int]:
    """Where each example is in the dataset, fillers too: a filler from position `p` is written `~p`."""
    return [max(position, ~position) for position in positions]


def flatten(plain: Plain, lists: Collection[Keys] = ()) -> tuple[Any, list[Tensor]]:
    """The skeleton and the tensors of a batch. `lists` are the keys of its per-example lists."""
    tensors, skeleton = ([plain], 0) if type(plain) is Tensor else (leaves(plain), refill(plain, count()))
    for tensor in tensors:
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
            keys = next(keys for keys, node in nodes(plain) if node is tensor)
            raise UnsupportedValueError(
                f"The tensor at {place(keys)} is sparse, nested, quantized or on the meta device, so it "
                "cannot be joined. Pass a dense tensor that holds data."
            )
    return mark_lists(skeleton, lists) if lists else skeleton, tensors


def mark_lists(skeleton: Any, lists: Collection[Keys]) -> Any:
    """`skeleton` with the lists at these keys marked as `PerExample`. An outer list wins over those in it."""
    found = [(keys, node) for keys, node in nodes(skeleton) if keys in lists and type(node) in (list, tuple)]
    for keys, node in reversed(found):
        skeleton = replace(skeleton, keys, PerExample(list(node)))
    return skeleton


@lru_cache(maxsize=256)  # Equal specs are then one object, which is pickled once.
def _spec(shape: torch.Size, dtype: torch.dtype) -> Spec:
    return Spec(tuple(shape), dtype)


def aligned(nbytes: int) -> int:
    """The room that so many bytes take, if what follows is to be aligned for any dtype."""
    return -(-nbytes // 16) * 16


def offsets(specs: Sequence[Spec | Tensor]) -> list[int]:
    """Where each tensor starts when they lie end to end, and where the last ends."""
    return list(accumulate([aligned(spec.nbytes) for spec in specs], initial=0))
