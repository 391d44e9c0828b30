"""Converts the legacy tuple to the form of cache that a model accepts on the installed version."""

from __future__ import annotations

import inspect
import operator
from itertools import zip_longest
from typing import Any

import torch

from outsan.caches import entries, fit, storage, writers
from outsan.caches.entries import ATTENTION, Parts
from outsan.caches.family import Family
from outsan.caches.heads import check_heads
from outsan.caches.reading import read
from outsan.errors import OutsanTypeError, OutsanValueError, UnsupportedCacheError

# Families whose tuples have a layout of their own, on the versions that give them tuples.
_OWN_LAYOUT = frozenset({"bloom", "ctrl", "fsmt", "gpt_bigcode", "mega", "rwkv", "transfo-xl", "xlnet"})

_CANNOT_REBUILD = {
    "blt": "its two caches belong to different stacks of layers, which one config does not describe",
    "dory": "the model adds layers to its cache as it loops, which its config does not list",
    "recurrent_gemma": "it keeps its recurrent state on its modules, not in the cache",
}


def from_legacy(
    legacy: tuple[Any, ...] | list[Any],
    config: Any,
    *,
    length: int | None = None,
    max_length: int | None = None,
) -> Any:
    """Rebuild a cache from which the model can continue, in the form that the installed version takes.

    The result shares no memory with `legacy`, and is on the same devices. Gradients flow through it to
    `legacy`, and under `torch.export` the number of tokens stays dynamic.

    Args:
        legacy: What `to_legacy` returned, on this version of transformers or another.
        config: The config of the model that made the cache.
        length: The number of tokens that the model has seen, padding included. It may be left out if some
            layer is certain to hold them all.
        max_length: The most tokens that the cache must hold, including future ones. Required if the model
            needs a preallocated cache, and otherwise ignored.

    Raises:
        OutsanValueError: `legacy` does not fit `config` or `length`, or a required argument is missing.
        UnsupportedCacheError: No cache of the installed version would give the right logits.
    """
    if not isinstance(legacy, (tuple, list)):
        raise OutsanTypeError(f"legacy is a {type(legacy).__name__}, not a tuple. Pass to_legacy(cache).")
    if not hasattr(config, "attribute_map"):
        raise OutsanTypeError(
            f"config is a {type(config).__name__}, not a model's config. Pass model.config."
        )
    length, max_length = _count("length", length), _count("max_length", max_length)
    family = Family(config)
    if config.model_type in _CANNOT_REBUILD:
        raise _refusal(config, _CANNOT_REBUILD[config.model_type])

    own = entries.copied(legacy, detach=False)
    if family.takes_tuples and (family.is_remote or family.config.model_type in _OWN_LAYOUT):
        return _in_own_layout(family, own)
    layers = [_parts(family, index, entry) for index, entry in enumerate(own)]
    layers = fit.check_layers(layers, family.config)
    check_heads(layers, family)
    length = fit.tokens_seen(layers, family.config, length)
    if not any(layers):
        return None
    with entries.outside_inference_mode():
        cache = _build(family, config, layers, length, max_length)
    if not family.takes_tuples:
        _check_nothing_is_lost(cache, layers)
    return cache


def _count(name: str, value: Any) -> Any:
    if value is None:
        return None
    if isinstance(value, bool) or not (isinstance(value, int) or hasattr(value, "__index__")):
        raise OutsanTypeError(f"{name} is a {type(value).__name__}. Pass a number of tokens, as an int.")
    if value < 0:
        raise OutsanValueError(f"{name} is {value}. Pass a number of tokens.")
    # Converting a symbolic size to an int would fix it at the value that it has while torch.export traces.
    return value if isinstance(value, (int, torch.SymInt)) else operator.index(value)


def _refusal(config: Any, cause: str) -> UnsupportedCacheError:
    return UnsupportedCacheError(
        f"The cache of this {config.model_type} model cannot be rebuilt, because {cause}. "
        "Run the model on the earlier tokens again instead."
    )


def _in_own_layout(family: Family, legacy: tuple[Any, ...]) -> Any:
    model_type = family.config.model_type
    if not family.is_remote and any("key" in (entries.unpack(entry) or ()) for entry in legacy):
        raise _refusal(family.config, "this version of transformers lays its keys out in another way")
    return list(legacy) if model_type == "rwkv" else legacy


def _parts(family: Family, index: int, entry: Any) -> Parts:
    # Reformer's own tuples, which it returns up to 4.55.
    if family.config.model_type == "reformer" and isinstance(entry, (tuple, list)) and len(entry) == 2:
        return storage.filled(buckets=entry[0], hidden=entry[1])
    parts = entries.unpack(entry)
    if parts is None:
        shapes = [tuple(tensor.shape) for tensor in entries.tensors_in(entry)]
        raise fit.misfit(
            index,
            f"is a {type(entry).__name__} with shapes {shapes}",
            "this model takes entries such as (key, value), each (batch, heads, tokens, dim)",
        )
    return parts


def _build(family: Family, config: Any, layers: list[Parts], length: int, max_length: int | None) -> Any:
    if family.local_class:
        cache = writers.construct(family.local_class, family.config, layers)
        writers.write_local(cache, [_untrimmed(family, parts, length) for parts in layers], length)
        return cache

    if family.preallocated_class:
        if max_length is None or max_length < length:
            raise OutsanValueError(
                f"On this version of transformers, {family.config.model_type} needs a preallocated cache. "
                f"Pass max_length=: the {length} tokens seen plus all future ones."
            )
        # One extra slot, because up to 4.49 a layer starts to slide when its last slot is written.
        cache = writers.construct(
            family.preallocated_class, family.config, layers, max_cache_len=max_length + 1
        )
        writers.write_preallocated(cache, layers, length)
        return cache

    if family.takes_tuples:
        if family.config.model_type == "reformer":
            return [(parts.get("buckets"), parts["hidden"]) for parts in layers]
        for index, parts in enumerate(layers):
            if not isinstance(entries.pack(parts), tuple) or "conv" in parts:
                raise fit.misfit(index, f"holds {', '.join(parts)}", "this model takes keys and values only")
        return tuple(entries.pack(_untrimmed(family, parts, length)) for parts in layers)

    import transformers

    cache = _dynamic(family, layers, length)
    if not (getattr(config, "is_encoder_decoder", False) or any("cross_key" in parts for parts in layers)):
        return cache
    cross = transformers.DynamicCache()
    for index, parts in enumerate(layers):
        if "cross_key" in parts:
            cross.update(parts["cross_key"], parts["cross_value"], index)
    return transformers.EncoderDecoderCache(cache, cross)


def _dynamic(family: Family, layers: list[Parts], length: int) -> Any:
    from transformers import DynamicCache

    # From 4.56 the config decides the class of each layer.
    by_config = "config" in inspect.signature(DynamicCache).parameters
    cache = DynamicCache(config=family.config) if by_config else DynamicCache()
    objects = cache.layers if by_config else []
    for index, parts in enumerate(layers):
        if index < len(objects):
            slides = getattr(objects[index], "is_sliding", False)
            whole = parts if slides else _untrimmed(family, parts, length, index)
            writers.write_layer(objects[index], index, whole, length)
        elif "key" in parts:
            whole = _untrimmed(family, parts, length, index)
            cache.update(whole["key"], whole["value"], index)
    return cache


def _untrimmed(family: Family, parts: Parts, length: int, index: int = -1) -> Parts:
    """`parts` padded to `length` tokens, for a cache that counts the tokens seen by its number of keys."""
    if "key" not in parts or parts["key"].shape[2] == length or index in fit.image_layers(family.config):
        return parts
    if not family.masks_its_window:
        raise _refusal(
            family.config, "this version of transformers attends to tokens that have left the window"
        )
    return parts | {name: writers.left_padded(parts[name], length) for name in ATTENTION}


def _check_nothing_is_lost(cache: Any, layers: list[Parts]) -> None:
    """Read the new cache back, because a part that was not stored, or is missing, changes the logits."""
    nothing: Parts = {}
    for index, (entry, given) in enumerate(zip_longest(read(cache), layers, fillvalue=nothing)):
        kept = entries.unpack(entry) or {}
        if kept.keys() != given.keys():
            raise fit.misfit(
                index,
                f"holds {', '.join(given) or 'nothing'}",
                f"this model on this version of transformers keeps {', '.join(kept) or 'nothing'} of that",
            )
