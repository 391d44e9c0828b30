"""Finds the heads that a model caches, by a forward pass with fake weights, which have no memory."""

from __future__ import annotations

import contextlib
import functools
import inspect
import logging
import pickle
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch._subclasses import fake_tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from outsan.caches import entries, writers
from outsan.caches.entries import ATTENTION, CROSS_ATTENTION
from outsan.caches.family import Family
from outsan.caches.reading import read

# The number and the width of the heads, by layer and name of part.
Heads = dict[tuple[int, str], tuple[int, int]]

_CACHE_NAMES = ("cache", "past_key_values", "cache_params")
_TOKENS = 2


def heads_in(layers: list[entries.Parts]) -> Heads:
    """The heads of every key and value in `layers`."""
    return {
        (index, name): (parts[name].shape[1], parts[name].shape[3])
        for index, parts in enumerate(layers)
        for name in ATTENTION + CROSS_ATTENTION
        if name in parts
    }


def cached_heads(config: Any) -> Heads:
    """The heads that the model of a decoder's `config` caches. Empty if the model cannot be run."""
    try:
        # The bytes are both the key under which the answer is remembered and a copy that a model may change.
        return _measure(pickle.dumps(config))
    except Exception:
        return {}


@functools.lru_cache(maxsize=32)
def _measure(pickled: bytes) -> Heads:
    for cls in Family(pickle.loads(pickled)).model_classes:
        if not _cache_argument(cls):
            continue
        config = pickle.loads(pickled)
        # Other implementations may need a GPU, or download a kernel.
        config._attn_implementation = config._experts_implementation = "eager"
        with contextlib.suppress(Exception), _unnoticed(), _ReadAsZeros():  # type: ignore[no-untyped-call]
            model = _without_weights(cls, config)
            if heads := _run(model.get_decoder() if _has_encoder(model) else model, Family(config)):
                return heads
    return {}


def _without_weights(cls: Any, config: Any) -> Any:
    with torch.device("meta"):
        model = cls(config).eval()
    # Fake tensors claim to be on the CPU. On the meta device, the `torch.autocast` of 4.x would fail.
    with fake_tensor.FakeTensorMode(allow_non_fake_inputs=True):
        for module in model.modules():
            for held in (module._parameters, module._buffers, vars(module)):
                for name, value in held.items():
                    if isinstance(value, torch.Tensor):
                        held[name] = torch.empty(value.shape, dtype=value.dtype, device="cpu")
    return model


def _cache_argument(cls: Any) -> str | None:
    return next((name for name in _CACHE_NAMES if name in inspect.signature(cls.forward).parameters), None)


def _has_encoder(model: Any) -> bool:
    return "decoder_input_ids" in inspect.signature(model.forward).parameters


def _run(decoder: Any, family: Family) -> Heads:
    for inputs in _inputs(decoder, family):
        with contextlib.suppress(Exception):
            output = decoder(input_ids=torch.ones(1, _TOKENS, dtype=torch.long), use_cache=True, **inputs)
            cache = next(output[name] for name in _CACHE_NAMES if name in output)
            legacy = cache if isinstance(cache, (tuple, list)) else read(cache)
            if heads := heads_in([entries.unpack(entry) or {} for entry in legacy]):
                return heads
    return {}


def _inputs(decoder: Any, family: Family) -> Iterator[dict[str, Any]]:
    """The further arguments to try, since no one set suits every decoder."""
    from transformers import DynamicCache

    config = family.config
    if getattr(config, "is_encoder_decoder", False) or getattr(config, "add_cross_attention", False):
        yield {"encoder_hidden_states": torch.zeros(1, _TOKENS, config.hidden_size)}
    yield {}
    # Up to 4.57 some models start no cache by themselves.
    local, name = family.local_class, str(_cache_argument(type(decoder)))
    one_row = [{"key": torch.zeros(1)}] * config.num_hidden_layers
    yield {name: writers.construct(local, config, one_row) if local else DynamicCache()}


@contextlib.contextmanager
def _unnoticed() -> Iterator[None]:
    """Keep the model from warning, logging or advancing the random state."""
    thread, loggers = threading.get_ident(), (logging.root, *logging.root.manager.loggerDict.values())

    def from_another_thread(_record: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    # In inference mode, the fake tensors of torch 2.2 fail.
    with (
        warnings.catch_warnings(),
        torch.random.fork_rng(devices=[]),
        torch.inference_mode(False),
        torch.no_grad(),
        contextlib.ExitStack() as cleanup,
    ):
        warnings.simplefilter("ignore")
        for handler in {handler for logger in loggers for handler in getattr(logger, "handlers", ())}:
            cleanup.callback(handler.removeFilter, from_another_thread)
            handler.addFilter(from_another_thread)
        yield


class _ReadAsZeros(TorchDispatchMode):  # type: ignore[no-untyped-call]
    """Gives zeros to code that needs the values of a fake tensor, as a router of experts does."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **kwargs or {})
        except (fake_tensor.DataDependentOutputException, fake_tensor.DynamicOutputShapeException):
            args, kwargs = tree_map_only(fake_tensor.FakeTensor, _zeros, (args, kwargs or {}))
            return func(*args, **kwargs)


def _zeros(tensor: torch.Tensor) -> torch.Tensor:
    return torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
