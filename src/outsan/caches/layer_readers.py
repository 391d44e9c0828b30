"""Readers for the objects that hold one layer each, as caches have had since 4.54.

A reader claims the attributes that it knows and returns the parts in them. Every reader sees every layer, so
one that mixes attention with recurrence needs no reader of its own.
"""

from __future__ import annotations

from typing import Any

import torch

from outsan.caches import storage
from outsan.caches.entries import Parts
from outsan.caches.inventory import Inventory

# DeepSeek-V4's streams on 5.13. Each attribute is a dict by stream, and is a part under the same name.
STREAMS = ("buffer_gate", "buffer_kv", "compressed_kv", "overlap_gate", "overlap_kv")
# The keys of a sparse-attention indexer on 5.13: DeepSeek-V3.2's and MiniMax-M3's.
INDEX_KEYS = ("indexer_keys", "idx_keys")


def tokens_counted(layer: Inventory) -> int | None:
    """The tokens that a preallocated layer has seen, if it counts them."""
    # A sliding layer that has both stops advancing the second once its window is full.
    for name in ("cumulative_length_int", "cumulative_length"):
        if name in layer:
            return int(layer.peek(name))
    return None


def _written(layer: Inventory, tensor: Any) -> Any:
    count = tokens_counted(layer) if "max_cache_len" in layer else None
    return tensor if count is None or storage.is_empty(tensor) else tensor[..., :count, :]


def _attention(layer: Inventory) -> Parts:
    key, value = layer.claim("keys"), layer.claim("values")
    if layer.peek("_quantized_keys") is not None:
        order = layer.claim("_pending_beam_idx")
        key = storage.dequantized(layer.owner, layer.claim("_quantized_keys"), key, order)
        value = storage.dequantized(layer.owner, layer.claim("_quantized_values"), value, order)
    window = layer.peek("sliding_window")
    if layer.peek("record_past") and window and "max_cache_len" not in layer and not storage.is_empty(key):
        # While recording, a layer grows past its window, and would look as if it held every token.
        key, value = key[..., 1 - window :, :], value[..., 1 - window :, :]
    return storage.pair(_written(layer, key), _written(layer, value))


def _recurrent(layer: Inventory) -> Parts:
    def states(name: str) -> list[Any]:
        # One tensor on 5.13, a dict by position on 5.27.
        held = layer.claim(name)
        return list(held.values()) if isinstance(held, dict) else [held]

    convs, recurrent = states("conv_states"), states("recurrent_states")
    if layer.peek("record_past") and "conv_kernel_size" in layer:
        # While recording, a convolution's state is all of its input. Negative padding trims it.
        convs = [
            conv if conv is None else torch.nn.functional.pad(conv, (kernel - conv.shape[-1], 0))
            for conv, kernel in zip(convs, states("conv_kernel_size"), strict=True)
        ]
    started = any(states("has_previous_state"))
    if not started and not any(state is not None and state.any() for state in convs + recurrent):
        return {}
    return storage.filled(conv=_one_or_several(convs), state=_one_or_several(recurrent))


def _one_or_several(states: list[Any]) -> Any:
    while states and states[-1] is None:
        states = states[:-1]
    return states[0] if len(states) == 1 else tuple(() if state is None else state for state in states)


def _compressed(layer: Inventory) -> Parts:
    streams = dict(layer.claim("compressed_states") or {})
    if "max_cache_len" in layer:
        # The layer does not know how many tokens make a row, so its token count cannot be used.
        streams = {name: rows[:, : storage.written_rows(rows)] for name, rows in streams.items()}
    return storage.filled(compressed=streams, tail=dict(layer.claim("compression_tails") or {}))


def _streams(layer: Inventory) -> Parts:
    return storage.filled(**{name: storage.filled(**(layer.claim(name) or {})) for name in STREAMS})


def _index(layer: Inventory) -> Parts:
    for name in INDEX_KEYS:
        if name in layer:
            return storage.filled(index_key=_written(layer, layer.claim(name)))
    return {}


def _prefix(layer: Inventory) -> Parts:
    """UnlimitedOCR keeps the whole prompt as well as a window of the tokens after it."""
    count = layer.peek("prefill_cumulative_length")
    key, value = layer.claim("prefill_keys"), layer.claim("prefill_values")
    if "prefill_keys" in layer:
        # The static layer's two halves are views of these.
        layer.claim("all_keys")
        layer.claim("all_values")
    return {"prefix_key": key[..., :count, :], "prefix_value": value[..., :count, :]} if count else {}


def _padding(layer: Inventory) -> Parts:
    """The input that a streaming audio convolution needs again for the next chunk."""
    return storage.filled(conv=layer.claim("cache")) if "left_pad" in layer else {}


LAYER_READERS = (_attention, _recurrent, _compressed, _streams, _index, _prefix, _padding)
