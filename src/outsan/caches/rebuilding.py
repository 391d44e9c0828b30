"""From the legacy tuple to what the installed version takes as a model's cache."""

from __future__ import annotations

from typing import Any


def from_legacy(
    legacy: tuple[Any, ...], config: Any, *, length: int | None = None, max_length: int | None = None
) -> Any:
    """Rebuild a cache from which decoding goes on."""
    from transformers import DynamicCache

    cache = DynamicCache()
    for index, (key, value) in enumerate(legacy):
        cache.update(key.clone(), value.clone(), index)
    return cache
