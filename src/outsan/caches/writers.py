"""Fills each kind of cache object with the parts of its layers."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from outsan.caches.cache_readers import COLUMNS, SPLIT_CONV
from outsan.caches.entries import Parts, tensors_in
from outsan.caches.fit import misfit
from outsan.caches.layer_readers import INDEX_KEYS, STREAMS
from outsan.caches.storage import is_empty
from outsan.errors import UnsupportedCacheError


def left_padded(tensor: torch.Tensor, tokens: int) -> torch.Tensor:
    """The last `tokens` rows of keys or values, with zeros for those that have left the window."""
    return torch.nn.functional.pad(tensor, (0, 0, tokens - tensor.shape[2], 0))


def construct(cls: type, config: Any, layers: list[Parts], **more: Any) -> Any:
    """An empty cache of class `cls`. Each class takes different arguments, under different names."""
    tensors = [tensor for tensor in tensors_in(layers) if tensor.is_floating_point()]
    first = tensors[0]
    offered = {
        "config": config,
        "max_batch_size": len(first),
        "batch_size": len(first),
        "dtype": first.dtype,
        "device": first.device,
        "devices": [(tensors_in(parts) or [first])[0].device for parts in layers],
        **more,
    }
    accepted = [name for name in offered if name in inspect.signature(cls).parameters]
    # Where both are taken, one is deprecated: `max_batch_size` on 4.45 and 4.46, and then the other.
    renamed = isinstance(getattr(cls, "batch_size", None), property)
    if "max_batch_size" in accepted and "batch_size" in accepted:
        accepted.remove("batch_size" if renamed else "max_batch_size")
    arguments = {name: offered[name] for name in accepted}
    try:
        inspect.signature(cls).bind(**arguments)
    except TypeError as error:
        raise UnsupportedCacheError(
            f"This model has its own cache class, {cls.__name__}, which outsan cannot construct: {error}. "
            "Construct it yourself, and fill it from the legacy tuple."
        ) from None
    if not renamed:
        return cls(**arguments)
    # On 4.47 the constructor reads its own deprecated `batch_size`, and warns. Hide that while it runs.
    cache = type(cls.__name__, (cls,), {"batch_size": len(first)})(**arguments)
    cache.__class__ = cls
    return cache


def write_layer(layer: Any, index: int, parts: Parts, length: int) -> None:
    """Fill one of the layer objects that caches have had since 4.54."""
    held = vars(layer)
    if "prefix_key" in parts and "prefill_keys" in held:
        layer.update(parts["prefix_key"], parts["prefix_value"])
    if "key" in parts and "keys" in held:
        layer.update(parts["key"], parts["value"])
        if "cumulative_length" in held:
            layer.cumulative_length = length - held.get("prefill_cumulative_length", 0)
    if "conv_states" in held:
        _write_states(layer, index, parts, length)
    if "compressed_states" in held:
        layer.compressed_states.update(parts.get("compressed", {}))
        layer.compression_tails.update(parts.get("tail", {}))
    if "entry_count" in held:
        for name in STREAMS:
            held.get(name, {}).update(parts.get(name, {}))
        layer.entry_count.update(
            {name: rows.shape[1] for name, rows in parts.get("compressed_kv", {}).items()}
        )
    if "index_key" in parts:
        for name, method in zip(INDEX_KEYS, ("update_indexer", "update_index"), strict=True):
            if name in held:
                getattr(layer, method)(parts["index_key"])


def _write_states(layer: Any, index: int, parts: Parts, length: int) -> None:
    slots = vars(layer).get("number_of_states", 1)
    for name, update in (("conv", layer.update_conv_state), ("state", layer.update_recurrent_state)):
        part = parts.get(name, ())
        states = part if isinstance(part, (tuple, list)) else (part,)
        if len(states) > slots or (name == "conv" and 0 < len(states) < slots):
            raise misfit(index, f"has {len(states)} tensors as its {name}", f"the model keeps {slots}")
        for position, state in enumerate(states):
            if not is_empty(state):
                update(state, **({"state_idx": position} if slots > 1 else {}))
    if "cumulative_length_linear" in vars(layer):
        layer.cumulative_length_linear.fill_(length)


def write_local(cache: Any, layers: list[Parts], length: int) -> None:
    """Fill a model's own cache, which keeps each part of every layer in one attribute."""
    held = vars(cache)
    for index, parts in enumerate(layers):
        if "key" in parts and hasattr(cache, "update"):
            cache.update(parts["key"], parts["value"], index)
        for attribute, name in COLUMNS.items():
            if attribute in held:
                _place(held[attribute], index, parts.get(name), name)
        if SPLIT_CONV[0] in held and isinstance(parts.get("conv"), (tuple, list)):
            for attribute, conv in zip(SPLIT_CONV, parts["conv"], strict=False):
                _place(held[attribute], index, conv, "conv")
        if "states_cache" in held and "hidden" in parts:
            cache.update(parts.get("buckets"), parts["hidden"], index)
    if "has_previous_state" in held:
        cache.has_previous_state = True
    if "seqlen_offset" in held:
        cache.seqlen_offset += length


def _place(column: Any, index: int, part: Any, name: str) -> None:
    # MiniMax's list grows as the layers run, with [] for attention layers.
    if isinstance(column, list) and index == len(column):
        column.append([])
    if part is None:
        return
    allocated = [tuple(tensor.shape) for tensor in tensors_in(column[index]) if tensor.numel()]
    given = [tuple(tensor.shape) for tensor in tensors_in(part)]
    if allocated and allocated != given:
        found, expected = (", ".join(map(str, shapes)) for shapes in (given, allocated))
        raise misfit(index, f"has a {name} of shape {found}", f"the config gives {expected}")
    column[index] = part


def write_preallocated(cache: Any, layers: list[Parts], length: int) -> None:
    """Fill a HybridCache or a HybridChunkedCache, of 4.42 to 4.52."""
    for index, parts in enumerate(layers):
        # HybridChunkedCache allocates a layer when it is first used, and counts its tokens.
        if hasattr(cache, "initialise_cache_layer"):
            cache.initialise_cache_layer(index, parts["key"])
            cache.cumulative_length[index] = length
        for column, tensor in ((cache.key_cache, parts["key"]), (cache.value_cache, parts["value"])):
            # Assignment would broadcast a single head. The chunked cache allocates as many as it is given.
            allocated, given = column[index].shape[1::2], tensor.shape[1::2]
            if allocated != given:
                found = f"has {given[0]} heads of width {given[1]}"
                raise misfit(index, found, f"the model's cache has {allocated[0]} of width {allocated[1]}")
            column[index] = column[index].to(tensor.device)
            tokens = min(length, column[index].shape[2])
            column[index][:, :, :tokens] = left_padded(tensor, tokens)
