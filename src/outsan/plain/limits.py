"""Rejects outputs that cannot be converted: those with a cycle, too deep nesting or too many values."""

from __future__ import annotations

from typing import Any

from outsan.errors import OutsanValueError
from outsan.paths import Keys, place
from outsan.plain.nodes import MAX_DEPTH, Cached, unfold
from outsan.plain.tree import CONTAINERS, entries

MAX_VALUES = 10_000_000


def enforce(output: Any, *, into_caches: bool) -> None:
    """Raise unless `output` is within the limits. This is fast, since a shared container is visited once."""
    _Measurement(into_caches).measure(output, ())


# A class, because a recursive closure is a reference cycle, which would keep the output's tensors alive.
class _Measurement:
    def __init__(self, into_caches: bool) -> None:
        self._into_caches = into_caches
        self._ancestors: dict[int, Keys] = {}
        # Each container is stored with its result, so that the id of a temporary one cannot be reused.
        self._measured: dict[int, tuple[Any, int, int]] = {}

    def measure(self, value: Any, keys: Keys) -> tuple[int, int]:
        """The number of values below `value`, and the number of levels."""
        if id(value) in self._ancestors:
            raise OutsanValueError(
                f"Found a cycle: {place(keys)} is the container at {place(self._ancestors[id(value)])} "
                "again. Leave it out with drop."
            )
        if id(value) in self._measured:
            _, count, height = self._measured[id(value)]
        else:
            node = unfold(value)
            if self._into_caches and type(node) is Cached and isinstance(node.value, CONTAINERS):
                node = unfold(node.value)
            if type(node) not in CONTAINERS:
                return 0, 0
            count, height = len(node), 1
            self._ancestors[id(value)] = keys
            for key, child in entries(node) if len(keys) < MAX_DEPTH else ():
                below, child_height = self.measure(child, (*keys, key))
                count, height = count + below, max(height, child_height + 1)
                if count > MAX_VALUES:
                    raise OutsanValueError(
                        f"Found more than {MAX_VALUES:,} values in {place(keys)}, counting a shared "
                        "container each time it appears. Stack them into tensors, or drop them."
                    )
            del self._ancestors[id(value)]
            self._measured[id(value)] = value, count, height
        if len(keys) + height > MAX_DEPTH:
            raise OutsanValueError(
                f"Found nesting deeper than {MAX_DEPTH} levels under {place(keys[:4])}. "
                "Flatten it, or leave it out with drop."
            )
        return count, height
