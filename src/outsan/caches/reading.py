"""Converts a cache object to the legacy tuple."""

from __future__ import annotations

from itertools import zip_longest
from typing import Any

from outsan import registry
from outsan.caches import entries, storage
from outsan.caches.cache_readers import CACHE_READERS, offload_targets
from outsan.caches.detect import is_cache
from outsan.caches.entries import Parts
from outsan.caches.inventory import Inventory
from outsan.errors import OutsanValueError, UnsupportedCacheError


def to_legacy(cache: Any, *, detach: bool = True) -> tuple[Any, ...]:
    """Copy the contents of a cache into a tuple with one entry per layer.

    An entry is `(key, value)`, each `(batch, heads, tokens, dim)`; `(key, value, cross_key, cross_value)`;
    `(conv, state)`; `()` for a layer that holds nothing; or, for any other layer, a dict by name. Only
    written tokens are included, oldest first and dequantized. Later generation does not change them.

    Args:
        cache: A cache of any supported version of transformers, or of a class registered with `cache=True`.
            A tuple or list is copied in the layout that it has.
        detach: Detach the copies from the autograd graph. If false, gradients flow back into the cache.

    Raises:
        UnsupportedCacheError: `cache` is not a cache, or holds tensors that outsan does not know how to read.
    """
    if type(detach) is not bool:
        raise OutsanValueError(f"detach is {detach!r}. Pass True or False.")
    if is_cache(cache):
        return entries.copied(read(cache), detach=detach)
    if isinstance(cache, (tuple, list)):
        return entries.copied(cache, detach=detach)
    if cache is None:
        raise UnsupportedCacheError("The cache is None. Call the model with use_cache=True.")
    raise UnsupportedCacheError(
        f"A {type(cache).__name__} is not a cache that outsan knows. Pass the cache field of the model's "
        "output, or give this class a converter with outsan.register(cls, convert, cache=True)."
    )


def read(cache: Any) -> tuple[Any, ...]:
    """The legacy tuple of a cache object, uncopied: its tensors may be the cache's own, or views of them."""
    registration = registry.lookup(type(cache))
    if registration is None:
        return tuple(entries.pack(parts) for parts in _layers(cache))
    legacy = registration.convert(cache)
    if not isinstance(legacy, (tuple, list)):
        raise UnsupportedCacheError(
            f"The converter for {type(cache).__name__} returned a {type(legacy).__name__}. "
            "With cache=True it must return a tuple with one entry per layer."
        )
    return tuple(legacy)


def _layers(owner: Any) -> list[Parts]:
    cache = Inventory(owner, type(owner).__name__)
    storage.synchronize(offload_targets(cache))
    found = [reader(cache) for attribute, reader in CACHE_READERS.items() if attribute in cache]
    if "self_attention_cache" in cache:
        cross = _inner_layers(cache, "cross_attention_cache")
        # On 4.54 and 4.55 the pair has an unused layer of its own, which must not count as one.
        found = [layers for layers in found if any(layers)]
        found.append(_inner_layers(cache, "self_attention_cache"))
        found.append([{f"cross_{name}": part for name, part in parts.items()} for parts in cross])
    cache.close()
    if not found:
        raise cache.refusal("has none of the attributes in which outsan looks for the tensors of a cache")

    layers = []
    for index, shares in enumerate(zip_longest(*found, fillvalue={})):
        parts = {name: part for share in shares for name, part in share.items()}
        if len(parts) < sum(len(share) for share in shares):
            raise cache.refusal(f"holds the same part of layer {index} in two attributes")
        layers.append(parts)
    return layers


def _inner_layers(cache: Inventory, attribute: str) -> list[Parts]:
    """The layers of one of an encoder-decoder's two caches, which may be of a registered class."""
    layers = []
    for entry in read(cache.claim(attribute)):
        parts = entries.unpack(entry)
        if parts is None:
            raise cache.refusal(f"has a cache in `{attribute}` whose entries are not in the legacy format")
        layers.append(parts)
    return layers
