"""Finds the values that paths name, and applies `keep` and `drop`."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from outsan import paths
from outsan.caches import CACHE_FIELD, CACHE_SPELLINGS
from outsan.errors import OutsanValueError
from outsan.paths import Keys, place
from outsan.plain.nodes import MAX_DEPTH, Cached, Unknown, unfold
from outsan.plain.tree import CONTAINERS, entries


class Match(NamedTuple):
    keys: Keys
    value: Any


class Selection:
    """Looks up paths in one output. Only the values along those paths are unfolded, each of them once."""

    def __init__(self, output: Any, *, legacy: bool, drop: tuple[str, ...] = ()) -> None:
        self._output = output
        self._legacy = legacy
        self._nodes: dict[Keys, Any] = {}
        self._children: dict[Keys, dict[str, list[tuple[Any, Any]]]] = {}
        self._dropped: set[Keys] = set()
        for path in sorted(drop, key=len):  # A parent comes first, so that nothing below it is unfolded.
            if match := self._find(path, "drop"):
                self._dropped.add(match.keys)

    def require(self, path: str, argument: str = "keep") -> Match | None:
        """The value that `path` names, which must exist and be convertible. None if it is dropped."""
        match = self._find(path, argument)
        if match is None:
            raise OutsanValueError(f"{argument} names {path!r}, which is not there. {self._present(path)}")
        if match.keys in self._dropped:
            return None
        node = self._open(*match)
        if type(node) is Cached:
            raise OutsanValueError(
                f"{argument} names {path!r}, but {place(match.keys)} is a cache, and caches are dropped. "
                "To get it, call sanitize with cache='legacy'."
            )
        if type(node) is Unknown:
            raise node.error(match.keys, f"take it out of {argument}")
        return match

    def prune(self, keep: tuple[str, ...] | None = None) -> Any:
        """The output with None in place of every excluded value."""
        self._kept: set[Keys] = {()}
        if keep is not None:
            self._kept = {match.keys for path in keep if (match := self.require(path))}
        self._above_kept = {keys[:depth] for keys in self._kept for depth in range(len(keys))} | {()}
        self._above_dropped = {keys[:depth] for keys in self._dropped for depth in range(len(keys))}
        return self._prune((), self._output, False)

    # A method, because a recursive closure is a reference cycle, which would keep the output's tensors alive.
    def _prune(self, keys: Keys, value: Any, inside_kept: bool) -> Any:
        inside_kept = inside_kept or keys in self._kept
        if keys in self._dropped or not (inside_kept or keys in self._above_kept):
            return None
        if inside_kept and keys not in self._above_dropped:
            return self._nodes.get(keys, value)
        node = self._open(keys, value)
        if type(node) not in CONTAINERS:
            return None
        children = [self._prune((*keys, key), child, inside_kept) for key, child in entries(node)]
        return dict(zip(node, children, strict=True)) if type(node) is dict else type(node)(children)

    def _open(self, keys: Keys, value: Any) -> Any:
        if keys not in self._nodes:
            node = unfold(value)
            self._nodes[keys] = unfold(node.legacy()) if self._legacy and type(node) is Cached else node
        return self._nodes[keys]

    def _find(self, path: str, argument: str) -> Match | None:
        matches = [match for match, rest in self._follow(path, (), self._output) if rest is None]
        if len(matches) > 1:
            raise OutsanValueError(
                f"{argument} names {path!r}, which is ambiguous: it fits the keys "
                f"{' and '.join(repr(list(match.keys)) for match in matches)}. Rename one of them."
            )
        return matches[0] if matches else None

    def _follow(self, rest: str | None, keys: Keys, value: Any) -> Iterator[tuple[Match, str | None]]:
        """Yield each value along a path with the rest of the path. Stop at a dropped value or a cache."""
        if rest is None or keys in self._dropped or type(node := self._open(keys, value)) is Cached:
            yield Match(keys, value), None
            return
        yield Match(keys, value), rest
        if type(node) in CONTAINERS and len(keys) < MAX_DEPTH:
            children = self._children_by_name(keys, node)
            for name, remainder in paths.splits(rest):
                for key, child in children.get(name, ()):
                    yield from self._follow(remainder, (*keys, key), child)

    def _children_by_name(self, keys: Keys, node: Any) -> dict[str, list[tuple[Any, Any]]]:
        """An index of a container, so that many paths into it do not each scan it."""
        if keys not in self._children:
            children = self._children[keys] = {}
            for key, child in entries(node):
                if child is not None or type(node) is not dict:
                    for name in _names(node, key):
                        children.setdefault(name, []).append((key, child))
        return self._children[keys]

    def _present(self, path: str) -> str:
        deepest = max((match for match, _ in self._follow(path, (), self._output)), key=lambda m: len(m.keys))
        node, where = self._open(*deepest), place(deepest.keys)
        if type(node) is dict:
            fields = [str(key) for key, value in node.items() if value is not None]
            return f"The fields at {where} are: {', '.join(fields) or 'none'}."
        if type(node) in CONTAINERS:
            return f"At {where} is a {type(node).__name__} of length {len(node)}, so give a position."
        return f"At {where} is a {type(deepest.value).__name__}, which has no fields."


def _names(container: Any, key: object) -> tuple[str, ...]:
    if type(container) is dict and key == CACHE_FIELD:
        return tuple(name for name in CACHE_SPELLINGS if name == key or name not in container)
    return paths.names(container, key)
