"""Checks the number and the width of a legacy cache's attention heads."""

from __future__ import annotations

from typing import Any

import torch

from outsan.caches import fit
from outsan.caches.entries import Parts, compiling
from outsan.caches.fake_forward import Heads, cached_heads, heads_in
from outsan.caches.family import Family


def check_heads(layers: list[Parts], family: Family) -> None:
    """Raise if the model caches other heads than `layers` has.

    A config does not reliably give the heads: families name them differently, and some compute them in code.
    So its standard attributes can only accept a cache. The model is asked about any other.
    """
    if compiling() or torch.jit.is_tracing():  # type: ignore[attr-defined, no-untyped-call]
        return
    given = heads_in(layers)
    if _are_standard(given, family.config) or not family.is_built_in:
        return
    cached = cached_heads(family.config)
    for (index, name), heads in given.items():
        count, width = cached.get((index, name), heads)
        if heads != (count, width):
            found = f"has a {name} of shape {tuple(layers[index][name].shape)}"
            if heads[0] != count:
                raise fit.misfit(index, found, f"the config gives {count} heads")
            raise fit.misfit(index, found, f"the config's heads are {width} wide")


def _are_standard(given: Heads, config: Any) -> bool:
    stated = {index: _standard(fit.layer_config(config, index)) for index in {index for index, _ in given}}
    return all(count == stated[at][0] and width in stated[at][1] for (at, _), (count, width) in given.items())


def _standard(config: Any) -> tuple[Any, set[Any]]:
    """The number of heads and their widths, as most configs state them."""
    queries, width = fit.setting(config, "num_attention_heads"), fit.setting(config, "head_dim")
    count = fit.setting(config, "num_key_value_heads") or queries
    # Latent attention. On 4.x, where each expert is a module, asking DeepSeek-V3 would take a minute.
    if unrotated := fit.setting(config, "qk_nope_head_dim"):
        rotated = fit.setting(config, "qk_rope_head_dim") or 0
        return count, {unrotated + rotated, fit.setting(config, "v_head_dim")}
    if not width and isinstance(queries, int):
        hidden = fit.setting(config, "hidden_size")
        width = hidden // queries if queries and isinstance(hidden, int) else None
    return count, {width}
