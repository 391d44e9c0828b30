"""Shrinking a config, by calling its class again with tiny arguments.

Going through the constructor lets the class derive and validate its other fields, as it does on loading.
"""

from __future__ import annotations

import copy
import inspect
import re
from collections.abc import Callable, Iterator
from typing import Any

from outsan.errors import OutsanValueError
from outsan.testing import sizes
from outsan.testing.layers import cut_layers
from outsan.testing.overrides import DEFAULTS, TINY

# These describe a checkpoint's weights, which a random model does not have.
_OF_THE_CHECKPOINT = {"dtype", "torch_dtype", "quantization_config", "transformers_version"}
_TOKEN_ID = re.compile(r".*(token_ids?|token_index|(pad|bos|eos|unk|mask)_index)")
# Settings of generation that name many tokens of the full vocabulary.
_TOKEN_LISTS = {"suppress_tokens", "begin_suppress_tokens", "forced_decoder_ids", "bad_words_ids"}
_KEY_HEADS = re.compile(r".*(key_value_heads|kv_heads|head_kv|query_groups)")
# The fields that real data, from the real tokenizer or processor, has to agree with.
_OF_THE_DATA = re.compile(
    r".*vocab(_size.*)?|codebook_size|max_\w+_positions|max_position_embeddings|n_positions|n_ctx|max_seq_len"
    r"|seq_length|context_length|image_size|image_grid_pinpoints|image_seq_length|num_image_tokens"
    r"|num_query_tokens|resampler_n_latents|latent_query_num|mm_tokens_per_image|num_queries"
    rf"|pad_token_id|decoder_start_token_id|{'|'.join(_TOKEN_LISTS)}"
)


def default_config(model_type: str) -> Any:
    """The full-size config of a model type."""
    import transformers

    if model_type not in transformers.CONFIG_MAPPING:
        raise OutsanValueError(
            f"transformers {transformers.__version__} has no model type {model_type!r}. "
            'Pass the "model_type" of a config.json, such as "llama", or a loaded config.'
        )
    return transformers.CONFIG_MAPPING[model_type](**copy.deepcopy(DEFAULTS.get(model_type, {})))


def parts(config: Any) -> Iterator[Any]:
    """The config and every config nested in it."""
    yield config
    for value in vars(config).values():
        if _is_config(value):
            yield from parts(value)


def field(config: Any, *names: str, default: Any = None) -> Any:
    """The first of the named fields that is set in the config, or in one nested in it."""
    values = (_own(part, name) for name in names for part in parts(config))
    return next((value for value in values if value is not None), default)


def special_tokens(config: Any) -> set[int]:
    """The ids that any part of the config gives a meaning."""
    named = (value for part in parts(config) for key, value in vars(part).items() if _TOKEN_ID.fullmatch(key))
    ids = (item for value in named for item in (value if isinstance(value, (list, tuple)) else [value]))
    return {item for item in ids if type(item) is int}


def shrink(config: Any, overrides: dict[str, Any]) -> Any:
    """A tiny config of the same class, with `overrides` applied."""
    text = overrides.get("text_config")
    vocabulary = (text if isinstance(text, dict) else overrides).get("vocab_size", sizes.VOCABULARY)
    # Special tokens beyond the vocabulary move to its end, and stay distinct.
    special = special_tokens(config)
    free = (token for token in reversed(range(vocabulary)) if token not in special)
    moved = dict(zip(sorted(token for token in special if token >= vocabulary), free, strict=False))
    return _shrink(config, overrides, moved)


def shrink_layers(config: Any, overrides: dict[str, Any]) -> Any:
    """A config with few, narrow layers that accepts and refuses the same data as `config`."""
    return _shrink(config, overrides, {}, _OF_THE_DATA.fullmatch)


def _shrink(
    config: Any,
    overrides: dict[str, Any],
    moved: dict[int, int],
    stays: Callable[[str], object] = lambda key: False,
) -> Any:
    def tiny(key: str, value: Any) -> Any:
        if stays(key):
            return value
        if not _TOKEN_ID.fullmatch(key):
            return sizes.tiny(key, value)
        if isinstance(value, (list, tuple)):
            return [moved.get(token, token) for token in value]
        return moved.get(value, value)

    cls = type(config)
    fields = {key: value for key, value in vars(config).items() if key not in _OF_THE_CHECKPOINT}
    known = {key: value for key, value in TINY.get(config.model_type, {}).items() if key in fields}
    chosen = _merge(known, {config.attribute_map.get(key, key): value for key, value in overrides.items()})

    arguments = {key: tiny(key, value) for key, value in _arguments(config, fields).items()}
    if "num_labels" in chosen:  # Stored only as the length of these, which would win.
        arguments = {key: value for key, value in arguments.items() if key not in ("id2label", "label2id")}
    for key, value in fields.items():
        if _is_config(value) and isinstance(chosen.get(key, {}), dict):
            # As a dict, which is the one form that every class takes, since config.json holds it.
            arguments[key] = _shrink(value, chosen.pop(key, {}), moved, stays).to_diff_dict()
            arguments[key].pop("transformers_version", None)  # DBRX refuses it in 4.40.
    related = {k: v for k, v in _related(config, fields, arguments | chosen).items() if not stays(k)}
    arguments |= cut_layers(config, fields, chosen) | related | chosen
    result = cls(**copy.deepcopy(arguments))

    # A field left to the constructor mostly follows others. One that has not moved is a constant.
    left = _defaults(cls).keys() & fields.keys() - arguments.keys()
    late = {key: tiny(key, fields[key]) for key in left if vars(result).get(key) == fields[key]}
    if late := {key: value for key, value in late.items() if value != fields[key]}:
        result = cls(**copy.deepcopy(arguments | late))
    result.name_or_path = config.name_or_path  # Remote code is found through it.
    return result


def _is_config(value: Any) -> bool:
    import transformers

    return isinstance(value, transformers.PretrainedConfig)


def _own(config: Any, name: str) -> Any:
    """A field as stored. In 5.27, reading one that varies between layers as an attribute raises."""
    return vars(config).get(config.attribute_map.get(name, name))


def _merge(base: dict[str, Any], top: dict[str, Any]) -> dict[str, Any]:
    both = [key for key in top if isinstance(base.get(key), dict) and isinstance(top[key], dict)]
    return base | top | {key: _merge(base[key], top[key]) for key in both}


def _defaults(cls: type) -> dict[str, Any]:
    """The named arguments of a config class, with their defaults, less those that all configs share."""
    import transformers

    bases = [base for base in reversed(cls.__mro__) if base not in transformers.PretrainedConfig.__mro__]
    constructors = [vars(base)["__init__"] for base in bases if "__init__" in vars(base)]
    parameters = (each for init in constructors for each in inspect.signature(init).parameters.values())
    return {parameter.name: parameter.default for parameter in parameters}


def _arguments(config: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """The arguments that rebuild `config`: its fields, less those that the constructor derives by itself."""
    flat = {key: value for key, value in fields.items() if not _is_config(value) and not key.startswith("_")}
    # These arguments are kept under private names: the first by backbones, the second from 4.53 on.
    flat |= {key: fields[f"_{key}"] for key in ("out_indices", "output_attentions") if fields.get(f"_{key}")}
    stated = [key for key, default in _defaults(type(config)).items() if default is not None]
    required = {key: _own(config, key) for key in stated if config.attribute_map.get(key, key) in flat}
    nested = {key: value.to_diff_dict() for key, value in fields.items() if _is_config(value)}
    try:
        derived = vars(type(config)(**copy.deepcopy(required), **nested))
    except Exception:  # The class insists on more, and each class raises in its own way: pass everything.
        return flat
    others = {key: value for key, value in flat.items() if key not in derived or derived[key] != value}
    return required | others


def _related(config: Any, fields: dict[str, Any], arguments: dict[str, Any]) -> dict[str, Any]:
    """The fields whose tiny value depends on another field."""
    result: dict[str, Any] = {}
    heads_name = config.attribute_map.get("num_attention_heads", "num_attention_heads")
    heads, few = fields.get(heads_name), arguments.get(heads_name)
    for key, value in fields.items():
        if _KEY_HEADS.fullmatch(key) and type(value) is type(heads) is type(few) is int:
            result[key] = few if value >= heads else min(value, max(few // 2, 1))
        elif key in ("rope_parameters", "rope_scaling") and value:
            result[key] = sizes.tiny_rope(value)
        elif key in _TOKEN_LISTS and value:
            result[key] = None
        elif key.startswith("vision_feature_layer") and isinstance(value, (list, tuple)):
            result[key] = [-1] * len(value)  # The projector's width follows their number.

    patch, image = fields.get("patch_size"), fields.get("image_size")
    if type(image) is int:
        # Four patches a side, or enough pixels for a model of stages to halve them five times.
        side = 4 * patch if type(patch) is int and patch >= 8 and "depths" not in fields else 64
        result["image_size"] = min(image, side)
    if fields.get("image_grid_pinpoints"):  # The sizes that an image is tiled to: here, one tile.
        result["image_grid_pinpoints"] = [[arguments["vision_config"]["image_size"]] * 2]

    # The first needs CUDA, without which Jamba raises in 4.x. The second downloads weights.
    result |= {key: False for key in ("use_mamba_kernels", "use_pretrained_backbone") if key in fields}
    # Without these, batches cannot be padded, classified or decoded.
    if ("vocab_size" in fields or "decoder" in fields) and fields.get("pad_token_id") is None:
        result["pad_token_id"] = 0
    if config.is_encoder_decoder and fields.get("decoder_start_token_id") is None:
        result["decoder_start_token_id"] = 0
    return result
