"""Hypothesis strategies for outputs, caches and batches."""

from __future__ import annotations

import collections
import dataclasses
import functools
from typing import Any

import torch
import transformers
from hypothesis import strategies as st
from transformers.modeling_outputs import CausalLMOutputWithPast

from outsan.caches import CACHE_SPELLINGS
from outsan.testing.batches import draw_batch
from outsan.testing.models import tiny_model

__all__ = ["batches", "caches", "outputs"]

_DTYPES = [
    *(torch.float32, torch.float64, torch.float16, torch.bfloat16, torch.complex64),
    *(torch.int64, torch.int32, torch.uint8, torch.bool),
]
# Full attention, a sliding window, cross attention, recurrent state, and a hybrid.
_CACHING_TYPES = ["llama", "mistral", "t5", "mamba", "jamba"]
_SEEDS = st.integers(0, 2**16)

_Pair = collections.namedtuple("_Pair", ["first", "second"])


@dataclasses.dataclass
class _Record:
    first: Any
    second: Any


def outputs() -> st.SearchStrategy[Any]:
    """What models return, all of which `sanitize` accepts with its defaults.

    Tensors of many dtypes and layouts, numbers, `None` and caches, nested in dicts, tuples, lists, named
    tuples, dataclasses and `ModelOutput`s. No value is NaN, so results can be compared with `torch.equal`.
    """
    numbers = st.booleans() | st.integers(-(2**63), 2**63 - 1) | st.floats(allow_nan=False)
    names = st.sampled_from(["loss", "logits", "hidden_states", "attentions", "scores", "extra"])

    def containers(children: st.SearchStrategy[Any]) -> st.SearchStrategy[Any]:
        return st.one_of(
            st.dictionaries(names, children, max_size=3),
            st.lists(children, max_size=3),
            st.lists(children, max_size=3).map(tuple),
            st.builds(_Pair, children, children),
            st.builds(_Record, children, children),
            st.builds(
                CausalLMOutputWithPast,
                logits=_tensors(),
                past_key_values=st.none() | _dynamic_caches(),
                hidden_states=st.none() | st.lists(children, max_size=3).map(tuple),
            ),
        )

    return st.recursive(_tensors() | st.none() | numbers | _dynamic_caches(), containers, max_leaves=10)


def caches() -> st.SearchStrategy[Any]:
    """Cache objects of the installed transformers, never tuples, each fresh and holding at least one token.

    Some are filled directly; the others by tiny attention, sliding, encoder-decoder, recurrent and hybrid
    models. Each of those is built when first drawn, so set `deadline=None`.
    """
    types = [name for name in _CACHING_TYPES if name in transformers.CONFIG_MAPPING]
    filled = st.builds(_cache_of, st.sampled_from(types), st.integers(1, 3), st.integers(1, 7), _SEEDS)
    return _dynamic_caches() | filled.filter(lambda cache: not isinstance(cache, tuple))


def batches(model: torch.nn.Module) -> st.SearchStrategy[dict[str, Any]]:
    """Batches like `example_batch(model)`, of 1 to 3 rows and 2 to 9 tokens, with varying content."""
    # Not st.builds, which would spell out the whole model in every report.
    sizes = st.tuples(st.integers(1, 3), st.integers(2, 9), _SEEDS)
    return sizes.map(lambda drawn: draw_batch(model, *drawn))


@st.composite
def _tensors(draw: st.DrawFn) -> torch.Tensor:
    shape = draw(st.lists(st.sampled_from([2, 3, 1, 0]), max_size=3))
    generator = torch.Generator().manual_seed(draw(_SEEDS))
    tensor = (100 * torch.rand(shape, generator=generator)).to(draw(st.sampled_from(_DTYPES)))
    form = draw(st.sampled_from(["dense", "transposed", "expanded", "slice", "graph", "parameter"]))
    if form == "transposed":
        return tensor.transpose(0, -1)
    if form == "expanded":
        return tensor.expand(2, *shape)
    if form == "slice":
        return torch.stack([tensor, tensor], dim=-1)[..., 1]
    if form == "graph" and tensor.is_floating_point():
        return tensor.requires_grad_() * 2
    if form == "parameter":
        return torch.nn.Parameter(tensor, requires_grad=tensor.is_floating_point())
    return tensor


@st.composite
def _dynamic_caches(draw: st.DrawFn) -> Any:
    shape = draw(st.tuples(*[st.integers(1, 3)] * 4))
    generator = torch.Generator().manual_seed(draw(_SEEDS))
    cache = transformers.DynamicCache()
    for layer in range(draw(st.integers(1, 3))):
        cache.update(torch.randn(shape, generator=generator), torch.randn(shape, generator=generator), layer)
    return cache


_model = functools.cache(tiny_model)


def _cache_of(model_type: str, rows: int, length: int, seed: int) -> Any:
    model = _model(model_type)
    with torch.no_grad():
        output = model(**draw_batch(model, rows, length, seed), use_cache=True)
    # Jamba returns none before 4.57 unless it is given one; a tuple stands for that, and is filtered out.
    return next((value for name, value in output.items() if name in CACHE_SPELLINGS), ())
