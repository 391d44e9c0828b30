"""Tracks which of a cache's attributes were read, so that no tensor is silently left out."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Mapping
from types import FunctionType, MethodType, ModuleType
from typing import Any

import torch

from outsan.errors import UnsupportedCacheError

# Tensors that can be ignored, because they add no information to the rest of the cache.
_BOOKKEEPING = frozenset(
    {
        # Sizes and counters, kept as tensors for torch.compile.
        "_sliding_window_tensor",
        "cumulative_length",
        "cumulative_length_linear",
        "idx_cumulative_length",
        "indexer_cumulative_length",
        "is_sliding",
        "seqlen_offset",
        # A sum of shapes, which are tensors under torch.jit.trace (up to 4.53).
        "_seen_tokens",
        "seen_tokens",
        # SinkCache's rotary tables.
        "_cos_cache",
        "_sin_cache",
        "cos_sin_rerotation_cache",
        # Earlier states, which assisted decoding records in order to roll back (5.27).
        "compression_history",
        "keys_history",
        "recurrent_states_history",
        "values_history",
        # Gemma3n passes keys between layers here, and refills it in every forward (4.56 to 5.0).
        "shared_layers",
    }
)
_INERT = (
    type(None),
    bool,
    int,
    float,
    str,
    torch.dtype,
    torch.device,
    type,
    ModuleType,
    FunctionType,
    MethodType,
)


class Inventory:
    """The attributes of a cache, or of a part of one, and which of them a reader has claimed.

    They come from `vars()`, because several of a cache's properties warn when they are read.
    """

    def __init__(self, owner: Any, place: str) -> None:
        self.owner = owner
        self.place = place
        self._attributes = dict(getattr(owner, "__dict__", {}))
        self._claimed: set[str] = set()
        # `Cache` is an nn.Module on 4.47, among others, and StaticCache's buffers duplicate its lists.
        for group in ("_buffers", "_modules", "_parameters"):
            for name, member in self._attributes.pop(group, {}).items():
                if not re.fullmatch(r"(key|value)_cache_\d+", name):
                    self._attributes[name] = member

    def __contains__(self, name: str) -> bool:
        return name in self._attributes

    def peek(self, name: str) -> Any:
        """The attribute, or `None`, without claiming it."""
        return self._attributes.get(name)

    def claim(self, name: str) -> Any:
        """The attribute, or `None`. The caller becomes responsible for the tensors in it."""
        self._claimed.add(name)
        return self._attributes.get(name)

    def close(self) -> None:
        """Raise if an attribute that no reader claimed holds a tensor."""
        left = [
            f"`{name}`"
            for name, value in self._attributes.items()
            if name not in self._claimed and name not in _BOOKKEEPING and _holds_tensor(value, self.owner)
        ]
        if left:
            raise self.refusal(f"holds tensors in {', '.join(left)}, which outsan does not know how to read")

    def refusal(self, cause: str) -> UnsupportedCacheError:
        return UnsupportedCacheError(
            f"{self.place} {cause}. To convert it, give the cache's class a converter with "
            "outsan.register(cls, convert, cache=True)."
        )


def _holds_tensor(root: Any, owner: Any) -> bool:
    pending, seen = [root], [owner]
    while pending:
        value = pending.pop()
        if isinstance(value, torch.Tensor):
            if value.numel():
                return True
        elif not isinstance(value, _INERT) and not any(value is other for other in seen):
            seen.append(value)
            if isinstance(value, Mapping):
                pending.extend(value.values())
            elif isinstance(value, (tuple, list, set, frozenset, deque)):
                pending.extend(value)
            else:
                pending.extend(getattr(value, "__dict__", {}).values())
    return False
