"""The leaves of a batch or an output, as Trainer's own nested functions see them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

import torch


def leaves(value: object, path: str = "") -> Iterator[tuple[str, object]]:
    """Each leaf with its path. Unlike `sanitize`, Trainer looks into mappings, tuples and lists only."""
    if isinstance(value, (Mapping, tuple, list)):
        for key, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from leaves(item, f"{path}.{key}" if path else str(key))
    else:
        yield path, value


def tensors(value: object) -> dict[str, torch.Tensor]:
    """The tensors in `value`, by path."""
    return {path: leaf for path, leaf in leaves(value) if isinstance(leaf, torch.Tensor)}


def address(tensor: torch.Tensor) -> int:
    """A number that a tensor shares with its views alone, or 0 if it has no ordinary memory."""
    try:
        with torch._C.DisableTorchFunctionSubclass():  # A subclass may refuse to be looked into.
            return tensor.untyped_storage().data_ptr()
    except RuntimeError:  # Sparse tensors, and subclasses that wrap other tensors.
        return 0


def same_tensors(one: Mapping[str, torch.Tensor], other: Mapping[str, torch.Tensor]) -> bool:
    """Whether both have the same paths, with equal tensors. NaN equals NaN."""
    return one.keys() == other.keys() and all(same(one[path], other[path]) for path in one)


def same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and bool(((one == other) | (one.isnan() & other.isnan())).all())
