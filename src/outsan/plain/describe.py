"""`describe`: an output as a tree of text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from torch import Tensor

from outsan.paths import Keys, dotted
from outsan.plain import limits
from outsan.plain.nodes import Cached, Unknown, unfold
from outsan.plain.tree import CONTAINERS, entries


def describe(output: Any) -> str:
    """Show an output as a tree of paths, types, shapes, dtypes, devices and bytes.

    Whatever is not plain is marked with what `sanitize` would do with it.

    Raises:
        OutsanError: The output has a cycle, or is too deep or too large.
    """
    return render(output, {})


def render(output: Any, marks: Mapping[str, str]) -> str:
    """The tree of `describe`, with a note on each path in `marks`."""
    limits.enforce(output, into_caches=False)
    rows = list(_rows(output, (), marks))
    width = max(len(path) for path, _ in rows)
    return "\n".join(f"{path:{width}}  {text}" for path, text in rows)


def _rows(value: Any, keys: Keys, marks: Mapping[str, str]) -> Iterator[tuple[str, str]]:
    node, path = unfold(value), dotted(keys)
    found = value.value if isinstance(value, Cached) else value
    text = "None" if found is None else type(found).__name__
    if isinstance(node, Tensor):
        text += " " + _tensor(node)
    elif type(node) in CONTAINERS:
        text += f" of {len(node)}"
    if isinstance(node, Cached) and type(node.value) in CONTAINERS:
        text += "  (a cache)"
    elif fate := _fate(value, node):
        text += f"  (not plain: {fate})"
    if path in marks:
        text += f"  <-- {marks[path]}"
    label = path if path.isprintable() else repr(path)
    yield "  " * len(keys) + (label if keys else "output"), text
    if type(node) in CONTAINERS:
        for key, child in entries(node):
            yield from _rows(child, (*keys, key), marks)


def _fate(value: Any, node: Any) -> str | None:
    if isinstance(node, Cached):
        return "a cache"
    if isinstance(node, Unknown):
        return "no form as a tensor"
    if node is None:
        return "left out, or () in a sequence"
    if isinstance(node, range):
        return "becomes a Tensor"
    return None if type(node) is type(value) else f"becomes a {type(node).__name__}"


def _tensor(tensor: Tensor) -> str:
    shape = "nested" if tensor.is_nested else str(list(tensor.shape))
    dtype = str(tensor.dtype).removeprefix("torch.")
    return f"{shape} {dtype} {tensor.device} {size(tensor.numel() * tensor.element_size())}"


def size(count: float) -> str:
    """A number of bytes, for people."""
    units = ["B", "KiB", "MiB", "GiB", "TiB"]
    while count >= 1024 and len(units) > 1:
        count, units = count / 1024, units[1:]
    return f"{count:.0f} B" if units[0] == "B" else f"{count:.1f} {units[0]}"
