"""Plain values: a tensor, or an exact dict, tuple or list of plain values."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

from outsan.paths import Keys

# A recursive union would make every caller narrow the type before each `plain["logits"]`.
Plain: TypeAlias = Any

CONTAINERS = (dict, tuple, list)


def entries(container: Plain) -> Iterable[tuple[Any, Any]]:
    """The keys or positions of a container, each with its value."""
    return container.items() if type(container) is dict else enumerate(container)


def map_leaves(function: Callable[[Any], Any], tree: Plain) -> Plain:
    """A new tree with `function(leaf)` for each leaf, called in order."""
    cls = type(tree)
    if cls not in CONTAINERS:
        return function(tree)
    values = [
        map_leaves(function, value) if type(value) in CONTAINERS else function(value)
        for value in (tree.values() if cls is dict else tree)
    ]
    return dict(zip(tree, values, strict=True)) if cls is dict else cls(values)


def leaves(tree: Plain) -> list[Any]:
    """The leaves of a tree, in order."""
    if type(tree) not in CONTAINERS:
        return [tree]
    found = []
    for value in tree.values() if type(tree) is dict else tree:
        if type(value) in CONTAINERS:
            found += leaves(value)
        else:
            found.append(value)
    return found


def refill(tree: Plain, values: Iterable[Any]) -> Plain:
    """A tree shaped like `tree` with `values` for leaves."""
    supply = iter(values)
    if type(tree) is not dict:
        return map_leaves(lambda _: next(supply), tree)
    # Written out, since most outputs are a small dict.
    return {
        key: refill(each, supply) if type(each) in CONTAINERS else next(supply) for key, each in tree.items()
    }


def nodes(tree: Plain, keys: Keys = ()) -> Iterator[tuple[Keys, Any]]:
    """Every container and leaf of a tree with its keys, each container before what it holds."""
    yield keys, tree
    if type(tree) in CONTAINERS:
        for key, child in entries(tree):
            yield from nodes(child, (*keys, key))


def replace(tree: Plain, keys: Keys, value: Any) -> Plain:
    """A new tree with `value` in place of the node at `keys`."""
    if not keys:
        return value
    children = dict(entries(tree))
    children[keys[0]] = replace(children[keys[0]], keys[1:], value)
    return children if type(tree) is dict else type(tree)(children.values())
