"""Undoes a cache's ways of storing tensors: placeholders, preallocation, quantization and offloading."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from outsan.caches.entries import Parts

Device = torch.device | str | int


def is_empty(slot: Any) -> bool:
    """An unused slot is `None`, `[]` or a tensor without elements, depending on the class and the version."""
    if isinstance(slot, torch.Tensor):
        return slot.numel() == 0
    return slot is None or (isinstance(slot, (list, tuple, dict)) and len(slot) == 0)


def filled(**slots: Any) -> Parts:
    """The `slots` that are not empty."""
    return {name: slot for name, slot in slots.items() if not is_empty(slot)}


def pair(key: Any, value: Any) -> Parts:
    """The key and value as parts, or no parts if both are empty."""
    return {} if is_empty(key) and is_empty(value) else {"key": key, "value": value}


def written_rows(tensor: torch.Tensor) -> int:
    """How far a preallocated tensor has been written along its last dimension but one.

    transformers counts the nonzero rows of the first example, and so misses padding, whose keys can be zero.
    """
    rows = tensor.detach().any(dim=-1).flatten(end_dim=-2).any(dim=0).nonzero()
    return int(rows[-1]) + 1 if len(rows) else 0


def trim_uncounted(layers: list[Parts]) -> None:
    """Cut preallocated layers that keep no count of their tokens (up to 5.0) to what was written."""
    rows = [max(written_rows(parts["key"]), written_rows(parts["value"])) for parts in layers]
    # Trailing padding can be zero in the first layer, but attention makes it nonzero in the second.
    seen = max(rows, default=0)
    for parts, written in zip(layers, rows, strict=True):
        key, value = parts.pop("key"), parts.pop("value")
        if written:
            parts.update(key=key[..., :seen, :], value=value[..., :seen, :])


def dequantized(quantizer: Any, old: Any, recent: Any, order: torch.Tensor | None = None) -> torch.Tensor:
    """All of a quantized layer's keys or values: the `old` ones, in the beams' `order`, then the `recent`."""
    tensor: torch.Tensor = quantizer._dequantize(old)
    if order is not None:
        tensor = tensor.index_select(0, order.to(tensor.device))
    return tensor if is_empty(recent) else torch.cat([tensor, recent], dim=-2)


def synchronize(devices: Iterable[Device]) -> None:
    """Wait for the asynchronous copies by which an offloaded cache moves its layers to and from `devices`."""
    for device in dict.fromkeys(torch.device(device) for device in devices):
        getattr(torch, device.type).synchronize(device)


def fetch(parts: Parts, device: Device, order: torch.Tensor | None = None) -> None:
    """Move an offloaded layer back to the `device` that computes it, with its rows in the beams' `order`."""
    for name, part in parts.items():
        if isinstance(part, torch.Tensor):
            moved = part.to(device)
            parts[name] = moved if order is None else moved.index_select(0, order.to(device))
        elif isinstance(part, tuple):
            parts[name] = tuple(item if is_empty(item) else item.to(device) for item in part)
        elif isinstance(part, dict):
            fetch(part, device, order)
