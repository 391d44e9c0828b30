"""Pretrained models generate the same tokens with a round trip after every step."""

import pytest
import torch
import transformers

from outsan.caches import from_legacy, to_legacy
from tests.caches.decoding import cache_of, keyword

pytestmark = pytest.mark.hub


@torch.no_grad()
def greedy(model, name, ids, round_trip, **inputs):
    cache, new = None, ids
    for _ in range(12):
        output = model(
            **inputs, **{name: new if round_trip else ids, keyword(model): cache}, use_cache=round_trip
        )
        if round_trip:
            cache = from_legacy(to_legacy(cache_of(output)), model.config)
        new = output.logits[:, -1:].argmax(dim=-1)
        ids = torch.cat([ids, new], dim=1)
    return ids[0].tolist()


def generated(model, name, ids, **inputs):
    tokens = greedy(model.float(), name, ids, True, **inputs)
    assert tokens == greedy(model, name, ids, False, **inputs)
    return tokens


def test_smollm2():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    ids = tokenizer("The capital of France is", return_tensors="pt").input_ids
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    assert "Paris" in tokenizer.decode(generated(model, "input_ids", ids))


def test_t5():
    name = "google-t5/t5-small"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    source = tokenizer("translate English to German: The house is wonderful.", return_tensors="pt").input_ids
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name)
    start = torch.tensor([[model.config.decoder_start_token_id]])
    assert "Das Haus" in tokenizer.decode(generated(model, "decoder_input_ids", start, input_ids=source))


def test_whisper():
    model = transformers.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    features = torch.randn(1, 80, 3000, generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        encoded = model.model.encoder(features)
    start = torch.tensor([[model.config.decoder_start_token_id]])
    assert len(set(generated(model, "decoder_input_ids", start, encoder_outputs=encoded))) > 3
