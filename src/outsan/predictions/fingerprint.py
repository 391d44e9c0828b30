"""Digests of what predictions are made from, so that a folder is never resumed with something else."""

from __future__ import annotations

import hashlib
import inspect
import json
import random
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from outsan.collect.ranks import Ranks
from outsan.plain.sanitize import sanitize
from outsan.trainer.loader import fetch
from outsan.undo import Overrides, preserve_random_state, restore_on_exit

_CHUNK = 32
# A tensor that is no weight counts as a setting up to this size. Larger ones are masks and caches.
_SETTING_VALUES = 1 << 16
_DEPTH = 6
# These have digests of their own, or say only where the model came from.
_LEFT_OUT = {"_parameters", "_modules", "generation_config", "name_or_path", "_name_or_path", "_commit_hash"}


def of_weights(model: torch.nn.Module) -> str:
    """Every rank must call this, since sharded weights are gathered. Tied weights are read once."""
    state = {
        name: each for name, each in model.state_dict(keep_vars=True).items() if isinstance(each, Tensor)
    }
    digests = {key: _whole(each) for key, each in {id(each): each for each in state.values()}.items()}
    # torch.compile puts this into the names, and changes nothing else.
    return digest({name.replace("_orig_mod.", ""): digests[id(each)] for name, each in state.items()})


def _whole(weight: Tensor) -> Any:
    if not hasattr(weight, "ds_id"):
        return _as_json(weight)
    # Under DeepSpeed's ZeRO-3, a weight is empty unless it happens to be in use.
    with sys.modules["deepspeed"].zero.GatheredParameters([weight]):
        return _as_json(weight)


def of_other_weights(model: torch.nn.Module) -> str | None:
    """Those that `of_weights` gets no data for: offloaded ones, and packed ones. None if there are none."""
    found = [digest(each) for each in _offloaded(model)]
    for value in model.state_dict(keep_vars=True).values():
        if isinstance(value, tuple) or (isinstance(value, Tensor) and _is_packed(value)):
            found.append(digest(_unpacked(value)))
    return digest(found) if found else None


def _offloaded(model: torch.nn.Module) -> Iterator[Tensor]:
    """The weights that accelerate keeps on the host or on disk, read one at a time."""
    for module in model.modules():
        outer = vars(module).get("_hf_hook")
        for hook in getattr(outer, "hooks", [outer]):
            if (stored := getattr(hook, "weights_map", None)) is not None:
                inside = hook.place_submodules
                tensors = (*module.named_parameters(recurse=inside), *module.named_buffers(recurse=inside))
                yield from (stored[name] for name, tensor in tensors if tensor.is_meta)


def _is_packed(tensor: Tensor) -> bool:
    """Whether it holds its data in inner tensors, as torchao's do. A DTensor's inner one is only a shard."""
    return hasattr(tensor, "__tensor_flatten__") and not hasattr(tensor, "full_tensor")


def _unpacked(value: Any) -> Any:
    if isinstance(value, Tensor) and _is_packed(value):
        return [_unpacked(getattr(value, name)) for name in value.__tensor_flatten__()[0]]  # type: ignore[attr-defined]
    if isinstance(value, Tensor) and value.is_quantized:
        return value.dequantize()
    return list(map(_unpacked, value)) if isinstance(value, tuple | list) else value


def of_settings(model: torch.nn.Module) -> str:
    """The classes, configs, attributes and hooks of all modules. Much here may change without any effect."""
    modules = list(model.modules())
    code = [_settings(each.forward, _DEPTH) for each in {type(module): None for module in modules}]
    return digest([code, [[type(each).__qualname__, _settings(vars(each), _DEPTH)] for each in modules]])


def _settings(value: Any, depth: int) -> Any:
    if value is None or isinstance(value, bool | int | float | str):
        return value
    if type(value) is Tensor and value.numel() <= _SETTING_VALUES:
        return value
    inner = partial(_settings, depth=depth - 1)
    if not depth or isinstance(value, torch.nn.Module | Tensor):
        return None
    if isinstance(value, dict):  # Hooks are listed under numbers that differ from run to run.
        named = ((key if isinstance(key, str) else "", each) for key, each in value.items())
        return [[key, inner(each)] for key, each in named if key not in _LEFT_OUT]
    if isinstance(value, list | tuple):
        return list(map(inner, value))
    if isinstance(value, partial):
        return inner([value.func, value.args, value.keywords])
    if inspect.isfunction(function := getattr(value, "__func__", value)):
        used: dict[str, Any] = {}
        with suppress(ValueError):  # A variable of its closure has no value yet.
            variables = inspect.getclosurevars(function)
            used = dict(sorted({**variables.globals, **variables.nonlocals}.items()))
        code = function.__code__
        return [code.co_code, *map(inner, (code.co_consts, function.__defaults__, used))]
    has_settings = hasattr(type(value), "to_dict") or (callable(value) and not isinstance(value, type))
    return [type(value).__qualname__, inner(getattr(value, "__dict__", None)) if has_settings else None]


def seed_host() -> None:
    import numpy  # transformers requires it.

    for seed in (random.seed, numpy.random.seed, torch.default_generator.manual_seed):
        seed(0)


def of_examples(dataset: Any, ranks: Ranks) -> str:
    """The ranks read the dataset between them. The digest does not depend on their number."""

    def read(overrides: Overrides) -> int:
        preserve_random_state(overrides.on_exit)
        total = 0
        for start in range(ranks.rank * _CHUNK, len(dataset), ranks.size * _CHUNK):
            seed_host()  # A dataset may crop or mask at random.
            total += int(digest([start, fetch(dataset, range(start, min(start + _CHUNK, len(dataset))))]), 16)
        return total

    with ranks.sharing_errors():
        own = restore_on_exit(read)
    return digest([len(dataset), sum(ranks.all_gather(own, "is reading the dataset"))])


def of_generation(model: Any, options: Mapping[str, Any]) -> str:
    config = model.generation_config
    # From 5.0, Seq2SeqTrainer's step writes these defaults into the model's config.
    defaults: dict[str, Any] = getattr(config, "_get_default_generation_params", dict)()
    settings = {name: value for name, value in config.to_diff_dict().items() if value != defaults.get(name)}
    return digest({name: value for name, value in (settings | dict(options)).items() if _is_setting(name)})


def _is_setting(name: str) -> bool:
    return not name.startswith("_") and name != "transformers_version"


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=_as_json).encode()).hexdigest()


def _as_json(value: Any) -> Any:
    if isinstance(value, Tensor):
        tensor = sanitize(value, copy=False, unknown="drop")  # This gathers a DTensor.
        if not isinstance(tensor, Tensor) or tensor.is_meta:
            return [str(value.dtype), value.shape]
        data: Any = tensor.cpu().to_dense().contiguous().view(-1).view(torch.uint8).numpy()
        return [str(tensor.dtype), tensor.shape, hashlib.sha256(data).hexdigest()]
    if isinstance(value, Mapping):
        return dict(value)
    if isinstance(value, bytes) or hasattr(value, "tobytes"):  # Arrays and images.
        if getattr(getattr(value, "dtype", None), "hasobject", False):
            return value.tolist()
        data = value if isinstance(value, bytes) else value.tobytes()
        return [str(getattr(value, "shape", getattr(value, "size", ""))), hashlib.sha256(data).hexdigest()]
    if callable(value):  # Changed code is not detected.
        return getattr(value, "__qualname__", type(value).__qualname__)
    if isinstance(value, set | frozenset):
        return sorted(map(digest, value))
    return getattr(value, "__dict__", None) or (str(value) if " at 0x" not in str(value) else "")
