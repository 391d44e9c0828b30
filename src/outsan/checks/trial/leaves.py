"""The leaves of a batch or an output, as Trainer's own nested functions see them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from itertools import takewhile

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


def by_field(paths: Iterable[str]) -> dict[str, list[str]]:
    """Group paths by their first part, so that 32 layers make one finding, at the path that they share."""
    fields: dict[str, list[str]] = {}
    for path in paths:
        fields.setdefault(path.partition(".")[0], []).append(path)
    return {_shared(group): group for group in fields.values()}


def _shared(paths: list[str]) -> str:
    levels = zip(*(path.split(".") for path in paths), strict=False)
    return ".".join(keys[0] for keys in takewhile(lambda keys: len(set(keys)) == 1, levels))
