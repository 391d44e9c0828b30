"""Readers for whole caches, each chosen by an attribute that the cache has.

A reader claims the attributes that it knows and returns the parts in them, one dict per layer. If several
apply, as for Jamba's keys and states, their parts are merged.
"""

from __future__ import annotations

from collections.abc import Callable
from itertools import zip_longest
from typing import Any

import torch

from outsan.caches import storage
from outsan.caches.entries import Parts
from outsan.caches.inventory import Inventory
from outsan.caches.layer_readers import LAYER_READERS, tokens_counted

# Columns: the attributes in which a model's own cache class keeps one part of every layer.
COLUMNS = {
    "conv_states": "conv",  # Mamba, Jamba and their relatives
    "conv_cache": "conv",  # Lfm2
    "padding_cache": "conv",  # Mimi
    "ssm_states": "state",  # Mamba, Jamba and their relatives
    "recurrent_states": "state",  # Qwen3Next
    "linear_cache": "state",  # MiniMax
    "rnn_state": "state",  # xLSTM
}
# OlmoHybrid's three convolutions on 5.13.
SPLIT_CONV = ("conv_states_q", "conv_states_k", "conv_states_v")


def _by_layer(column: Any) -> list[Any]:
    """A column is a list, a dict by layer, or one tensor whose first dimension is the layer."""
    if isinstance(column, dict):
        return [column.get(index) for index in range(max(column, default=-1) + 1)]
    return [] if column is None else list(column)


def offload_targets(cache: Inventory) -> list[storage.Device]:
    """The devices to which an offloaded cache prefetches its layers. Empty for any other cache."""
    devices: list[Any] = []
    if cache.peek("offloading"):
        devices += [getattr(layer, "device", None) for layer in cache.peek("layers") or ()]
    for holder in (cache, Inventory(cache.peek("cache_processor"), cache.place)):
        devices += holder.peek("original_device") or ()
        for spare in ("_device_key_cache", "device_key_cache"):
            devices += [tensor.device for tensor in holder.peek(spare) or ()]
    return [device for device in devices if device is not None]


def _layer_objects(cache: Inventory) -> list[Parts]:
    held = cache.claim("layers")
    # Streaming audio models keep their layers in a dict, in the order in which they run.
    objects = held.values() if isinstance(held, dict) else held
    layers, uncounted, devices = [], [], []
    for index, owner in enumerate(objects):
        if not hasattr(owner, "__dict__") or isinstance(owner, torch.Tensor):
            raise cache.refusal(f"has a {type(owner).__name__} in `layers`, instead of a layer object")
        layer = Inventory(owner, f"Layer {index} of {cache.place}, a {type(owner).__name__},")
        parts = {name: part for reader in LAYER_READERS for name, part in reader(layer).items()}
        layer.close()
        layers.append(parts)
        devices.append(layer.peek("device"))
        if "key" in parts and "max_cache_len" in layer and tokens_counted(layer) is None:
            uncounted.append(parts)
    if uncounted:
        storage.trim_uncounted(uncounted)
    if cache.peek("offloading"):
        for parts, device in zip(layers, devices, strict=True):
            if parts:
                storage.fetch(parts, device)
    # On 4.54 and 4.55, quantizing and offloading are done by a separate object.
    if cache.peek("cache_processor") is not None:
        processor = Inventory(cache.claim("cache_processor"), f"The processor of {cache.place}")
        _dequantize(layers, processor, "_quantized_keys", "_quantized_values")
        _fetch(layers, processor)
        processor.close()
    return layers


def _key_value_lists(cache: Inventory) -> list[Parts]:
    keys, values = cache.claim("key_cache"), cache.claim("value_cache")
    # From 4.38 to 4.40, each attention module has a StaticCache of its own.
    if isinstance(keys, torch.Tensor) and keys.ndim == 4:
        keys, values = [keys], [values]
    layers = [storage.pair(key, value) for key, value in zip_longest(_by_layer(keys), _by_layer(values))]
    if "max_cache_len" in cache:
        storage.trim_uncounted([parts for parts in layers if parts])
    _dequantize(layers, cache, "_quantized_key_cache", "_quantized_value_cache")
    _fetch(layers, cache)
    return layers


def _dequantize(layers: list[Parts], holder: Inventory, keys: str, values: str) -> None:
    for name, attribute in (("key", keys), ("value", values)):
        for parts, old in zip(layers, holder.claim(attribute) or (), strict=False):
            parts[name] = storage.dequantized(holder.owner, old, parts.get(name))


def _fetch(layers: list[Parts], holder: Inventory) -> None:
    # OffloadedCache records each layer's device, and delays reordering beams until the layer is back there.
    if "original_device" in holder:
        for parts, device in zip(layers, holder.peek("original_device"), strict=False):
            storage.fetch(parts, device, holder.claim("beam_idx"))
    # OffloadedStaticCache has two spare layers on the device, into which it copies the others in turn.
    for prefix in ("_device", "device"):
        spare, _ = holder.claim(f"{prefix}_key_cache"), holder.claim(f"{prefix}_value_cache")
        for parts in layers if spare else ():
            storage.fetch(parts, spare[0].device)


def _column(attribute: str) -> Callable[[Inventory], list[Parts]]:
    def read(cache: Inventory) -> list[Parts]:
        slots = _by_layer(cache.claim(attribute))
        # Lfm2 allocates a convolution's state for its attention layers too, and never writes it.
        kinds = cache.peek("layer_types") if attribute == "conv_cache" else None
        if kinds:
            slots = [None if kind == "full_attention" else s for kind, s in zip(kinds, slots, strict=True)]
        return [storage.filled(**{COLUMNS[attribute]: slot}) for slot in slots]

    return read


def _split_conv(cache: Inventory) -> list[Parts]:
    columns = [cache.claim(name) for name in SPLIT_CONV]
    return [{} if convs[0] is None else {"conv": convs} for convs in zip(*columns, strict=True)]


def _reformer(cache: Inventory) -> list[Parts]:
    states, buckets = cache.claim("states_cache"), cache.claim("buckets_cache")
    # A layer without buckets appends a placeholder at every step, so that list can be too long.
    layers = [storage.filled(hidden=s, buckets=b) for s, b in zip_longest(states, buckets)]
    return layers[: len(states)] + [parts for parts in layers[len(states) :] if parts]


def _transducer(cache: Inventory) -> list[Parts]:
    """Parakeet's LSTM, whose last layer also keeps its projected output."""
    hidden, cell = _by_layer(cache.claim("hidden_state")), _by_layer(cache.claim("cell_state"))
    layers: list[Parts] = [{"state": state} for state in zip(hidden, cell, strict=True)]
    if layers:
        layers[-1].update(storage.filled(output=cache.claim("cache")))
    return layers


CACHE_READERS: dict[str, Callable[[Inventory], list[Parts]]] = {
    "layers": _layer_objects,
    "key_cache": _key_value_lists,
    **{attribute: _column(attribute) for attribute in COLUMNS},
    "conv_states_q": _split_conv,
    "states_cache": _reformer,
    "cell_state": _transducer,
}
