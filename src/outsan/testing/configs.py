"""Shrinking a config, by calling its class again with tiny arguments.

Going through the constructor lets the class derive and validate its other fields, as it does on loading.
"""

from __future__ import annotations

import copy
import inspect
import re
from collections.abc import Iterator
from typing import Any

from outsan.errors import OutsanValueError
from outsan.testing import sizes
from outsan.testing.overrides import DEFAULTS, TINY

# These describe a checkpoint's weights, which a random model does not have.
_OF_THE_CHECKPOINT = {"dtype", "torch_dtype", "quantization_config", "transformers_version"}
_TOKEN_ID = re.compile(r".*(token_ids?|token_index|(pad|bos|eos|unk|mask)_index)")
_LAYER_INDICES = re.compile(r".*(_layers|_indexes|_idxs|layers?_indices|block_indices|layer_ids)")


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


def _shrink(config: Any, overrides: dict[str, Any], moved: dict[int, int]) -> Any:
    cls = type(config)
    fields = {key: value for key, value in vars(config).items() if key not in _OF_THE_CHECKPOINT}
    known = {key: value for key, value in TINY.get(config.model_type, {}).items() if hasattr(config, key)}
    chosen = _merge(known, {config.attribute_map.get(key, key): value for key, value in overrides.items()})

    def tiny(key: str, value: Any) -> Any:
        if _TOKEN_ID.fullmatch(key):
            return (
                [moved.get(i, i) for i in value]
                if isinstance(value, (list, tuple))
                else moved.get(value, value)
            )
        return sizes.tiny(key, copy.deepcopy(value))

    arguments = {key: tiny(key, value) for key, value in _arguments(config, fields).items()}
    for key, value in fields.items():
        if _is_config(value) and isinstance(chosen.get(key, {}), dict):
            arguments[key] = _shrink(value, chosen.pop(key, {}), moved).to_dict()
    arguments |= _layers(fields, chosen) | _related(config, fields, chosen) | chosen
    result = cls(**copy.deepcopy(arguments))

    # A field left to the constructor is mostly derived from others, but can also be a large constant.
    left = {key: value for key, value in vars(result).items() if key in fields and key not in arguments}
    late = {key: tiny(key, left[key]) for key in _defaults(cls) if key in left and not _is_config(left[key])}
    late = {
        key: value for key, value in late.items() if value != left[key] and _is_same(left[key], fields[key])
    }
    if late:
        result = cls(**copy.deepcopy(arguments | late))
    result.name_or_path = config.name_or_path  # Remote code is found through it.
    return result


def _is_same(a: Any, b: Any) -> bool:
    return bool(a == b)


def _is_config(value: Any) -> bool:
    import transformers

    return isinstance(value, transformers.PretrainedConfig)


def _merge(base: dict[str, Any], top: dict[str, Any]) -> dict[str, Any]:
    both = {
        key for key in base.keys() & top.keys() if isinstance(base[key], dict) and isinstance(top[key], dict)
    }
    return base | top | {key: _merge(base[key], top[key]) for key in both}


def _defaults(cls: type) -> dict[str, Any]:
    """The named arguments of a config class and its bases, with their defaults."""
    signatures = (
        inspect.signature(vars(base)["__init__"]) for base in cls.__mro__[-2::-1] if "__init__" in vars(base)
    )
    return {name: parameter.default for each in signatures for name, parameter in each.parameters.items()}


def _arguments(config: Any, fields: dict[str, Any]) -> dict[str, Any]:
    """The arguments that rebuild `config`: its fields, less those that the constructor derives by itself."""
    defaults = _defaults(type(config))
    flat = {key: value for key, value in fields.items() if not _is_config(value) and not key.startswith("_")}
    # An argument can be stored under another name, which `attribute_map` gives.
    stated = {key: default for key, default in defaults.items() if default is not None}
    required = {key: getattr(config, key) for key in stated if config.attribute_map.get(key, key) in flat}
    nested = {key: value.to_dict() for key, value in fields.items() if _is_config(value)}
    try:
        derived = vars(type(config)(**copy.deepcopy(required), **nested))
    except Exception:  # The class insists on more, and each raises in its own way: pass everything.
        return flat
    return required | {
        key: value for key, value in flat.items() if key not in derived or derived[key] != value
    }


def _layers(fields: dict[str, Any], chosen: dict[str, Any]) -> dict[str, Any]:
    """The number of layers, and the lists that describe them, cut to the first layer of each kind."""
    name = next((key for key in fields if re.fullmatch(sizes.LAYER_COUNT, key)), None)
    if name is None or type(fields[name]) is not int:
        return {}
    total = fields[name]
    lists = {key: value for key, value in fields.items() if isinstance(value, (list, tuple)) and value}
    per_layer = {key: value for key, value in lists.items() if len(value) == total > sizes.LAYERS}
    per_layer = {key: value for key, value in per_layer.items() if list(value) != list(range(total))}
    kinds = [
        value
        for value in per_layer.values()
        if isinstance(value[0], str) or set(map(str, value)) == {"0", "1"}
    ]
    firsts = sorted({value.index(kind) for value in kinds for kind in value})
    given = (len(value) for key, value in chosen.items() if key in per_layer and value)
    count = chosen.get(name, next(given, max(len(firsts), min(total, sizes.LAYERS))))
    kept = firsts if len(firsts) > 1 else range(total)
    kept = [kept[i % len(kept)] for i in range(count)]

    result: dict[str, Any] = {name: count}
    for key, value in lists.items():
        if key in per_layer and (len(set(map(str, value))) > 1 or key != "layer_types"):
            result[key] = sizes.tiny(key, type(value)(value[i] for i in kept))
        elif key in per_layer:
            result[key] = None  # One kind only: derived again, so that overrides can bring in another.
        elif _LAYER_INDICES.fullmatch(key) and all(type(i) is int for i in value):
            result[key] = type(value)(range(count) if len(value) == total else [count - 1])
    return result


def _related(config: Any, fields: dict[str, Any], chosen: dict[str, Any]) -> dict[str, Any]:
    """The fields whose tiny value depends on another field."""
    result: dict[str, Any] = {}
    heads = getattr(config, "num_attention_heads", None)
    for key, value in fields.items():
        if re.fullmatch(sizes.KEY_HEADS, key) and type(value) is int and type(heads) is int:
            tiny = chosen.get(
                config.attribute_map.get("num_attention_heads", "num_attention_heads"),
                sizes.tiny("num_heads", heads),
            )
            result[key] = tiny if value >= heads else min(value, max(tiny // 2, 1))
    patch, image = fields.get("patch_size"), fields.get("image_size")
    if type(image) is int:
        result["image_size"] = min(
            image, 4 * patch if type(patch) is int and patch >= 8 and "depths" not in fields else 64
        )
    # Without these, batches cannot be padded, classified or decoded.
    if "vocab_size" in fields and fields.get("pad_token_id") is None:
        result["pad_token_id"] = 0
    if config.is_encoder_decoder and fields.get("decoder_start_token_id") is None:
        result["decoder_start_token_id"] = 0
    return result
