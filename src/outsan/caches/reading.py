"""From a cache object to the legacy tuple."""

from __future__ import annotations

from typing import Any

import torch

from outsan import registry
from outsan.errors import UnsupportedCacheError


def read(cache: Any) -> tuple[Any, ...]:
    """The legacy tuple of a cache object. Its tensors may be views of the cache's own."""
    registration = registry.lookup(type(cache))
    if registration is not None:
        return tuple(registration.convert(cache))
    held = vars(cache)
    if "self_attention_cache" in held:
        own, cross = read(held["self_attention_cache"]), read(held["cross_attention_cache"])
        return tuple(entry + (cross[i] if i < len(cross) else ()) for i, entry in enumerate(own))
    if type(cache).__name__ != "DynamicCache":
        raise UnsupportedCacheError(f"No reader knows {type(cache).__name__}. Pass it to outsan.register.")
    if "layers" in held:
        pairs = [(layer.keys, layer.values) for layer in held["layers"]]
    else:
        pairs = list(zip(held["key_cache"], held["value_cache"], strict=True))
    return tuple(pair if isinstance(pair[0], torch.Tensor) and pair[0].numel() else () for pair in pairs)


def to_legacy(cache: Any) -> tuple[Any, ...]:
    """Copy what a cache holds into a tuple with one entry a layer."""
    entries = cache if isinstance(cache, tuple) else read(cache)
    with torch.inference_mode(False):
        return tuple(
            tuple(t.detach().clone(memory_format=torch.contiguous_format) for t in entry) for entry in entries
        )
