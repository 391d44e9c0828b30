"""Pins the legacy format. Users store it: a change that breaks these tests breaks their files."""

import io

import pytest
import torch
import transformers

from outsan.caches import from_legacy, to_legacy
from tests.caches.kinds import named, require


def layout(value):
    if isinstance(value, dict):
        return {name: layout(part) for name, part in value.items()}
    return value.ndim if isinstance(value, torch.Tensor) else tuple(map(layout, value))


def test_a_literal_cache_is_written_and_read():
    key, value = [[[[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]]], [[[[-1.0, -2.0], [-3.0, -4.0], [-5.0, -6.0]]]]
    cache = transformers.DynamicCache()
    for token in range(3):
        cache.update(torch.tensor(key)[:, :, token, None], torch.tensor(value)[:, :, token, None], 0)
    config = transformers.LlamaConfig(hidden_size=2, num_attention_heads=1, num_hidden_layers=1)
    stored = ((torch.tensor(key), torch.tensor(value)),)

    for legacy in (to_legacy(cache), to_legacy(from_legacy(stored, config))):
        assert type(legacy) is type(legacy[0]) is tuple
        assert [[tensor.tolist() for tensor in entry] for entry in legacy] == [[key, value]]


ATTENTION = {"key": 4, "value": 4}


# The entries that a family's layers may have. A number stands for a tensor with that many dimensions.
@pytest.mark.parametrize(
    ("model_type", "entries"),
    [
        ("t5", [(4, 4, 4, 4)]),
        ("mamba", [(3, 3)]),
        ("jamba", [(3, 3), (4, 4)]),
        ("qwen3_next", [(3, 4), (4, 4)]),
        ("falcon_h1", [ATTENTION | {"conv": 3, "state": 4}]),
        ("lfm2", [{"conv": 3}, (4, 4)]),
        ("minimax", [{"state": 4}, (4, 4)]),
        ("xlstm", [{"state": (4, 3, 3)}]),
        ("inkling_text", [ATTENTION | {"conv": (3, 3, 3, 3)}]),
        ("deepseek_v32", [ATTENTION | {"index_key": 3}, ATTENTION | {"compressed": {"indexer": 3}}]),
        ("unlimited_ocr", [ATTENTION | {"prefix_key": 4, "prefix_value": 4}]),
    ],
)
def test_each_family_keeps_its_entries(model_type, entries):
    kind = named(model_type)
    legacy = to_legacy(kind.cache(kind.run(), 6))
    assert legacy
    assert [entry for entry in layout(legacy) if entry not in entries] == []

    file = io.BytesIO()
    torch.save(legacy, file)
    file.seek(0)
    torch.testing.assert_close(torch.load(file, weights_only=True), legacy, rtol=0, atol=0)


def test_an_empty_cross_attention_cache_leaves_a_pair():
    require(hasattr(transformers, "EncoderDecoderCache"))
    own = transformers.DynamicCache()
    own.update(torch.ones(1, 1, 2, 3), torch.ones(1, 1, 2, 3), 0)
    assert layout(to_legacy(transformers.EncoderDecoderCache(own, transformers.DynamicCache()))) == ((4, 4),)
