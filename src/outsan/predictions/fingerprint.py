"""Digests of what predictions are made from, so that a folder is never resumed with something else."""

from __future__ import annotations

import hashlib
import json
import random
import sys
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from outsan.collect.ranks import Ranks
from outsan.plain.sanitize import sanitize
from outsan.training.loader import fetch
from outsan.training.overrides import Overrides, preserve_random_state, restore_on_exit

_CHUNK = 32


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


def of_examples(dataset: Any, ranks: Ranks) -> str:
    """The ranks read the dataset between them. The digest does not depend on their number."""

    def read(overrides: Overrides) -> int:
        import numpy  # transformers requires it.

        preserve_random_state(overrides.on_exit)
        total = 0
        for start in range(ranks.rank * _CHUNK, len(dataset), ranks.size * _CHUNK):
            for seed in (random.seed, numpy.random.seed, torch.default_generator.manual_seed):
                seed(0)  # A dataset may crop or mask at random.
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
