"""`describe`: an output as a tree of text."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from outsan.paths import Keys, dotted
from outsan.plain import limits
from outsan.plain.nodes import Array, Cached, Unknown, unfold
from outsan.plain.sizes import size
from outsan.plain.tree import CONTAINERS, entries


def describe(output: Any) -> str:
    """Show an output as a tree of paths, types, shapes, dtypes, devices and bytes.

    A value that is not plain is marked with what `sanitize` would do with it. Arrays are not copied.

    Raises:
        OutsanError: The output has a cycle, or is too deep or too large.
    """
    return "\n".join(line for _, line in lines(output))


def lines(output: Any) -> list[tuple[str, str]]:
    """The lines of `describe`, each after the path that it shows."""
    limits.enforce(output, into_caches=False)
    rows = list(_rows(output, ()))
    width = max(len(label) for _, label, _ in rows)
    return [(path, f"{label:{width}}  {text}") for path, label, text in rows]


def _rows(value: Any, keys: Keys) -> Iterator[tuple[str, str, str]]:
    node, path = unfold(value), dotted(keys)
    found = value.value if isinstance(value, Cached) else value
    text = "None" if found is None else type(found).__name__
    if isinstance(node, Tensor):
        shape = "nested" if node.is_nested else list(node.shape)
        text += _summary(shape, node.dtype, node.device, node.numel())
    elif isinstance(node, Array):
        text += _summary(list(node.value.shape), node.dtype, "cpu", node.value.size)
    elif type(node) in CONTAINERS:
        text += f" of {len(node)}"
    if isinstance(node, Cached) and type(node.value) in CONTAINERS:
        text += "  (a cache)"
    elif conversion := _conversion(value, node):
        text += f"  (not plain: {conversion})"
    label = path if path.isprintable() else repr(path)
    yield path, "  " * len(keys) + (label if keys else "output"), text
    if type(node) in CONTAINERS:
        for key, child in entries(node):
            yield from _rows(child, (*keys, key))


def _conversion(value: Any, node: Any) -> str | None:
    if isinstance(node, Cached):
        return "a cache"
    if isinstance(node, Unknown):
        return "cannot be converted to a tensor"
    if node is None:
        return "left out, or () in a sequence"
    if isinstance(node, (range, Array)):
        return "becomes a Tensor"
    return None if type(node) is type(value) else f"becomes a {type(node).__name__}"


def _summary(shape: object, dtype: torch.dtype, device: object, elements: int) -> str:
    return f" {shape} {str(dtype).removeprefix('torch.')} {device} {size(elements * dtype.itemsize)}"
