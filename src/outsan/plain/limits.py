"""Refuses outputs that could never be converted: cycles, endless nesting and containers that multiply."""

from __future__ import annotations

from typing import Any

from outsan.errors import OutsanValueError
from outsan.paths import Keys, place
from outsan.plain.nodes import MAX_DEPTH, Cached, unfold
from outsan.plain.tree import CONTAINERS, entries

MAX_VALUES = 10_000_000


def enforce(output: Any, *, into_caches: bool) -> None:
    """Raise unless `output` is within the limits. A shared container is visited once, so this is prompt."""
    ancestors: dict[int, Keys] = {}
    # Each value is held beside its figures, or a temporary's id could come round again.
    measured: dict[int, tuple[Any, int, int]] = {}

    def measure(value: Any, keys: Keys) -> tuple[int, int]:
        if id(value) in ancestors:
            raise OutsanValueError(
                f"Found a cycle: {place(keys)} is the container at {place(ancestors[id(value)])} again. "
                "Leave it out with drop."
            )
        if id(value) in measured:
            _, count, height = measured[id(value)]
        else:
            node = unfold(value)
            if into_caches and type(node) is Cached and isinstance(node.value, CONTAINERS):
                node = unfold(node.value)
            if type(node) not in CONTAINERS:
                return 0, 0
            count, height = len(node), 1
            ancestors[id(value)] = keys
            for key, child in entries(node) if len(keys) < MAX_DEPTH else ():
                below, child_height = measure(child, (*keys, key))
                count, height = count + below, max(height, child_height + 1)
                if count > MAX_VALUES:
                    raise OutsanValueError(
                        f"Found more than {MAX_VALUES:,} values in {place(keys)}, counting a shared "
                        "container each time it appears. Stack them into tensors, or drop them."
                    )
            del ancestors[id(value)]
            measured[id(value)] = value, count, height
        if len(keys) + height > MAX_DEPTH:
            raise OutsanValueError(
                f"Found nesting deeper than {MAX_DEPTH} levels under {place(keys[:4])}. "
                "Flatten it, or leave it out with drop."
            )
        return count, height

    measure(output, ())
