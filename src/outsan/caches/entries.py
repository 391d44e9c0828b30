"""The legacy format: how a layer's named parts become its entry, and back.

Users store this format, so nothing here may change. docs/caches.md describes it.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from outsan.errors import UnsupportedCacheError

# The contents of one layer, by name. Each of these parts is a tensor, or a tuple or dict of tensors.
Parts = dict[str, Any]

ATTENTION = ("key", "value")
CROSS_ATTENTION = ("cross_key", "cross_value")
RECURRENT = ("conv", "state")

_FIRST = ATTENTION + CROSS_ATTENTION + RECURRENT


def pack(parts: Parts) -> tuple[Any, ...] | Parts:
    """A layer's entry: a tuple for the common kinds of layer, a dict for any other."""
    names = [name for name in _FIRST if name in parts] + sorted(name for name in parts if name not in _FIRST)
    values = tuple(parts[name] for name in names)
    if not names or tuple(names) == _names_of(values):
        return values
    return {name: parts[name] for name in names}


def unpack(entry: object) -> Parts | None:
    """The parts of a layer's entry, or `None` if it is not in the format."""
    if isinstance(entry, dict):
        return dict(entry)
    if not isinstance(entry, (tuple, list)):
        return None
    names = _names_of(tuple(entry))
    return None if names is None else dict(zip(names, entry, strict=True))


def _names_of(values: tuple[Any, ...]) -> tuple[str, ...] | None:
    if not all(isinstance(value, torch.Tensor) for value in values):
        return None
    if len(values) in (0, 2, 4) and all(value.ndim == 4 for value in values):
        return (ATTENTION + CROSS_ATTENTION)[: len(values)]
    # The first tensor distinguishes the two kinds of pair: a `conv` is (batch, channels, kernel).
    if len(values) == 2 and values[0].ndim == 3:
        return RECURRENT
    return None


def tensors_in(part: Any) -> list[torch.Tensor]:
    """Every tensor in a part, an entry or a legacy tuple."""
    if isinstance(part, (tuple, list, dict)):
        children = part.values() if isinstance(part, dict) else part
        return [tensor for child in children for tensor in tensors_in(child)]
    return [part] if isinstance(part, torch.Tensor) else []


def compiling() -> bool:
    """Whether torch.compile or torch.export is tracing this call. torch 2.2 cannot say."""
    return hasattr(torch.compiler, "is_compiling") and torch.compiler.is_compiling()


@contextmanager
def outside_inference_mode() -> Iterator[None]:
    """Create tensors that can be written in place later, which inference tensors cannot."""
    grad_enabled = torch.is_grad_enabled()
    # Leaving inference mode also turns gradients on, even under `no_grad`.
    with torch.inference_mode(False), torch.set_grad_enabled(grad_enabled):
        yield


def copied(legacy: tuple[Any, ...] | list[Any], *, detach: bool) -> tuple[Any, ...]:
    """`legacy` with every tensor copied into its own contiguous, writable storage."""
    with outside_inference_mode():
        return tuple(_copied(entry, str(index), detach) for index, entry in enumerate(legacy))


def _copied(value: Any, path: str, detach: bool) -> Any:
    if isinstance(value, torch.Tensor):
        return (value.detach() if detach else value).clone(memory_format=torch.contiguous_format)
    if isinstance(value, dict):
        return {name: _copied(child, f"{path}.{name}", detach) for name, child in value.items()}
    if isinstance(value, (tuple, list)):
        children = [_copied(child, f"{path}.{index}", detach) for index, child in enumerate(value)]
        return children if isinstance(value, list) else tuple(children)
    # Reformer's own tuples have None for a layer without buckets.
    if value is None:
        return None
    raise UnsupportedCacheError(
        f"`{path}` of the cache is a {type(value).__name__}. A legacy cache holds tensors, in tuples, lists "
        "and dicts. Pass the model's cache alone."
    )
