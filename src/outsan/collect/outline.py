"""A batch without its data: all that is needed to plan a join, and small enough to send to every rank."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outsan.errors import OutsanTypeError, OutsanValueError, StructureMismatchError, UnsupportedValueError
from outsan.paths import Keys, place
from outsan.plain.select import Selection
from outsan.plain.tree import CONTAINERS, Plain, entries, leaves, refill


class Form(NamedTuple):
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


@dataclass
class Examples:
    """In a skeleton, a list that holds one entry an example."""

    entries: list[Any]


class Outline(NamedTuple):
    skeleton: Any  # The batch with each tensor replaced by its number.
    forms: list[Form]  # By that number.
    positions: list[int] | None  # In the dataset, one an example.


def locate(plain: Plain, per_example: tuple[str, ...]) -> list[Keys]:
    """The keys of the lists that `per_example` names."""
    found = []
    for path in per_example:
        keys, value = Selection(plain, legacy=False).require(path, "per_example") or ((), plain)
        if type(value) not in (list, tuple):
            raise OutsanValueError(
                f"per_example names {path!r}, which is a {type(value).__name__}. "
                "Name only lists that hold one entry an example."
            )
        found.append(keys)
    return found


def dissect(
    plain: Plain, lists: Iterable[Keys] = (), positions: list[int] | None = None
) -> tuple[Outline, list[Tensor]]:
    """Part a batch into its outline and its tensors. `lists` are the keys of its per-example lists."""
    tensors = leaves(plain)
    skeleton = refill(plain, count())
    for number, tensor in enumerate(tensors):
        if tensor.layout is not torch.strided or tensor.is_nested or tensor.is_quantized or tensor.is_meta:
            keys = next(keys for keys, slot in slots(skeleton) if slot == number)
            raise UnsupportedValueError(
                f"The tensor at {place(keys)} is sparse, nested, quantized or on the meta device, so it "
                "cannot be joined. Pass a dense tensor that holds data."
            )
    for keys in lists:
        skeleton = mark(skeleton, keys)
    return Outline(skeleton, [Form(tuple(t.shape), t.dtype) for t in tensors], positions), tensors


def mark(skeleton: Any, keys: Keys) -> Any:
    """`skeleton` with the list at `keys` marked as holding one entry an example."""
    if type(skeleton) is Examples:
        return skeleton
    if not keys:
        return Examples(list(skeleton)) if type(skeleton) in (list, tuple) else skeleton
    children = dict(entries(skeleton)) if type(skeleton) in CONTAINERS else {}
    if keys[0] not in children:  # The join reports this, with both sides.
        return skeleton
    children[keys[0]] = mark(children[keys[0]], keys[1:])
    return children if type(skeleton) is dict else type(skeleton)(children.values())


def parse_index(index: Any) -> list[int]:
    """Validate an `index` argument."""
    positions = index.tolist() if hasattr(index, "tolist") else index
    if isinstance(positions, Sequence) and not isinstance(positions, str | bytes):
        positions = [item.tolist() if hasattr(item, "tolist") else item for item in positions]
        if all(type(position) is int and position >= 0 for position in positions):
            return positions
    raise OutsanTypeError(
        f"index is {index!r:.80}. Pass the dataset position of each example: "
        "a one-dimensional tensor, array, list or range of integers from 0."
    )


def slots(skeleton: Any, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """The leaves of a skeleton with their keys. A leaf is a tensor's number or an `Examples`."""
    if type(skeleton) in CONTAINERS:
        for key, child in entries(skeleton):
            yield from slots(child, (*keys, key))
    else:
        yield keys, skeleton


def align(reference: Any, skeleton: Any, sides: tuple[str, str], keys: Keys = ()) -> list[Any]:
    """The leaves of `skeleton` in the order of `reference`, whose structure it must have."""

    def mismatch(keys: Keys, first: str, second: str, cure: str) -> StructureMismatchError:
        return StructureMismatchError(
            f"At {place(keys)}, {sides[0]} has {first} but {sides[1]} has {second}. {cure}."
        )

    same = "Return the same structure every time, or drop this part"
    cls = type(reference)
    if cls is not type(skeleton):
        raise mismatch(keys, _phrase(reference), _phrase(skeleton), same)
    if cls not in CONTAINERS:
        return [skeleton]
    if cls is dict and reference.keys() != skeleton.keys():
        key = next(key for key in (*reference, *skeleton) if (key in reference) != (key in skeleton))
        raise mismatch((*keys, key), _phrase(reference.get(key)), _phrase(skeleton.get(key)), same)
    if len(reference) != len(skeleton):
        naming = "name it" if keys else "put it in a dict and name it"
        cure = f"{same}. If it is a list with one entry an example, {naming} in per_example"
        raise mismatch(keys, _phrase(reference), _phrase(skeleton), cure)
    return [
        leaf for key, child in entries(reference) for leaf in align(child, skeleton[key], sides, (*keys, key))
    ]


def _phrase(node: Any) -> str:
    if node is None or node == ():
        return "nothing"
    if type(node) is dict:
        return f"a dict of {', '.join(map(str, node)) or 'nothing'}"
    if type(node) is Examples:
        return "a per-example list"
    return "a tensor" if type(node) is int else f"a {type(node).__name__} of length {len(node)}"
