"""Checks a legacy cache against a model's config, and works out how many tokens it has seen."""

from __future__ import annotations

from typing import Any

import torch

from outsan.caches.entries import ATTENTION, CROSS_ATTENTION, Parts, tensors_in
from outsan.errors import OutsanValueError

_RECURRENT_KINDS = ("mamba", "linear_attention", "conv")
_STATELESS_KINDS = ("mlp", "moe", "dummy")


def misfit(index: int, found: str, expected: str) -> OutsanValueError:
    return OutsanValueError(
        f"Layer {index} of the cache {found}, but {expected}. "
        "Pass the config of the model that made the cache."
    )


def setting(config: Any, *names: str) -> Any:
    """The first of `names` that is set."""
    return next((value for name in names if (value := getattr(config, name, None)) is not None), None)


def layer_kinds(config: Any) -> list[str]:
    """The kind of each layer, in the terms of `config.layer_types`, which older configs lack."""
    kinds = setting(config, "layer_types", "layers_block_type")
    if kinds:
        return list(kinds)
    count = setting(config, "decoder_layers", "num_decoder_layers", "num_hidden_layers", "num_layers")
    if count is None:
        raise OutsanValueError(
            f"{type(config).__name__} does not say how many layers the model has. Pass its decoder's config."
        )
    if hasattr(config, "state_size") or hasattr(config, "qk_dim_factor"):
        return ["mamba"] * count
    if setting(config, "attention_chunk_size"):
        return ["chunked_attention" if local else "full_attention" for local in config.no_rope_layers]
    if not setting(config, "sliding_window") or setting(config, "use_sliding_window") is False:
        return ["full_attention"] * count
    # Every so many layers of a hybrid model attend to everything. Gemma2 has no setting for it.
    hybrid = setting(config, "cache_implementation") == "hybrid"
    period = setting(config, "sliding_window_pattern") or (2 if hybrid else count + 1)
    return ["sliding_attention" if (index + 1) % period else "full_attention" for index in range(count)]


def layer_config(config: Any, index: int) -> Any:
    # On 5.27 a setting can differ between layers, and then cannot be read from the config itself.
    per_layer = getattr(config, "per_layer_config", None)
    return per_layer[index] if per_layer and index < len(per_layer) else config


def window(config: Any, kind: str, index: int) -> int | None:
    """How many tokens a layer attends to, the current one included, if that is limited."""
    if "sliding" in kind or "compressed" in kind:
        return setting(layer_config(config, index), "sliding_window")  # type: ignore[no-any-return]
    if "chunked" in kind:
        return int(config.attention_chunk_size)
    return None


def check_layers(layers: list[Parts], config: Any) -> list[Parts]:
    """`layers`, padded or cut to the model's number. Raises if one is missing or does not fit."""
    kinds = layer_kinds(config)
    for index in range(len(kinds), len(layers)):
        if layers[index]:
            raise misfit(index, "holds tensors", f"the config has {len(kinds)} layers")
    layers = layers[: len(kinds)] + [{} for _ in range(len(layers), len(kinds))]
    if not any(layers):
        return layers

    rows = tensors_in(layers)[0].shape[0]  # Unlike `len`, this leaves a symbolic size symbolic.
    shared = len(kinds) - (setting(config, "num_kv_shared_layers") or 0)
    sharing = setting(config, "kv_sharing_modes") or [None] * len(kinds)
    for index, (parts, kind) in enumerate(zip(layers, kinds, strict=True)):
        optional = index >= shared or sharing[index] == "reuse" or index in image_layers(config)
        _check_kind(index, parts, kind, optional or kind in _STATELESS_KINDS)
        _check_attention(index, parts)
        _check_recurrence(index, parts, kind, config)
        for tensor in tensors_in(parts):
            if tensor.shape[0] != rows:
                raise misfit(index, f"has a tensor of {len(tensor)} rows", f"the first layer has {rows}")
    _check_cross_heads(layers, config)
    return layers


def image_layers(config: Any) -> list[int]:
    """Mllama's cross-attention layers, which cache the keys of the image, if any, and not of the tokens."""
    return list(setting(config, "cross_attention_layers") or ())


def _check_kind(index: int, parts: Parts, kind: str, optional: bool) -> None:
    attends = any(name in parts for name in ("key", "prefix_key", "hidden"))
    recurs = "conv" in parts or "state" in parts
    if kind in _RECURRENT_KINDS:
        fits = recurs and not attends
    elif kind.startswith("hybrid"):
        fits = recurs and attends
    else:
        fits = attends or (optional and not parts)
    if not fits:
        raise misfit(index, f"holds {', '.join(parts) or 'nothing'}", f"in the config it is {kind!r}")


def _check_recurrence(index: int, parts: Parts, kind: str, config: Any) -> None:
    """A model would silently use zeros for a missing state, and accept a convolution state of any size."""
    kernel = setting(config, "conv_kernel", "mamba_d_conv", "linear_conv_kernel_dim")
    if kernel is None or kind == "conv" or not ("conv" in parts or "state" in parts):
        return
    if not ("conv" in parts and "state" in parts):
        raise misfit(index, f"holds {', '.join(parts)}", "the model needs both conv and state")
    for conv in tensors_in(parts["conv"]):
        # OlmoHybrid on 5.13 leaves out the oldest input, which the next step does not use.
        if conv.shape[-1] != kernel and not (
            config.model_type == "olmo_hybrid" and conv.shape[-1] == kernel - 1
        ):
            raise misfit(
                index, f"has a conv of shape {tuple(conv.shape)}", f"the config's kernel is {kernel}"
            )


def _check_attention(index: int, parts: Parts) -> None:
    for names in (ATTENTION, CROSS_ATTENTION):
        key, value = (parts.get(name) for name in names)
        if key is None and value is None:
            continue
        if not (
            isinstance(key, torch.Tensor) and isinstance(value, torch.Tensor) and key.ndim == value.ndim == 4
        ):
            raise misfit(index, f"lacks a 4-d {' or '.join(names)}", "attention needs both")
        if key.shape[2] != value.shape[2]:
            found = f"has a {names[0]} of shape {tuple(key.shape)}"
            raise misfit(index, found, f"its {names[1]} has {value.shape[2]} tokens")


def _check_cross_heads(layers: list[Parts], config: Any) -> None:
    """The model appends nothing to cross-attention keys, so it would silently broadcast a single head."""
    images = image_layers(config)
    own = [parts["key"].shape[1] for at, parts in enumerate(layers) if "key" in parts and at not in images]
    for index, parts in enumerate(layers):
        for name in ATTENTION if index in images else CROSS_ATTENTION:
            if name in parts and parts[name].shape[1] == 1 and min(own, default=1) > 1:
                raise misfit(index, f"has a {name} with 1 head", f"self-attention has {min(own)} heads")


def tokens_seen(layers: list[Parts], config: Any, length: int | None) -> int:
    """`length`, or the only value that it can have. Raises if a layer lacks tokens that the model needs."""
    held = {
        index: (_tokens(parts, "key"), _tokens(parts, "prefix_key"), window(config, kind, index))
        for index, (parts, kind) in enumerate(zip(layers, layer_kinds(config), strict=True))
        if ("key" in parts or "prefix_key" in parts) and index not in image_layers(config)
    }
    if length is None:
        # A full sliding layer holds its window, or one token less, however many it has seen.
        whole = [prefix + n for n, prefix, size in held.values() if size is None or n not in (size - 1, size)]
        whole += [parts["hidden"].shape[1] for parts in layers if "hidden" in parts]
        if not whole and any(layers):
            raise OutsanValueError(
                "No layer of this cache is certain to hold every token, so the number that the model has "
                "seen is unknown. Pass length=, counting padding."
            )
        length = max(whole, default=0)
    if length and not any(layers):
        raise OutsanValueError(f"The cache is empty, but length is {length}. Pass the cache of those tokens.")
    for index, (tokens, prefix, size) in held.items():
        needed = length - prefix if size is None else min(length - prefix, size - 1)
        if not needed <= tokens <= length - prefix:
            raise OutsanValueError(
                f"Layer {index} of the cache holds {prefix + tokens} tokens, but after {length} it should "
                f"hold {prefix + needed}. Pass as length= the number of tokens that went through the model, "
                "padding included; `generate` never feeds it the last one."
            )
    return length


def _tokens(parts: Parts, name: str) -> int:
    return parts[name].shape[2] if name in parts else 0
