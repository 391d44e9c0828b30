"""Collects ragged outputs in a loop of your own."""

import torch
import transformers

import outsan

config = transformers.GPT2Config(
    vocab_size=32, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)
model = transformers.GPT2LMHeadModel(config).eval()

collector = outsan.Collector()
with torch.no_grad():
    for length in (3, 7, 5):
        input_ids = torch.randint(32, (2, length))
        collector.add(model(input_ids, labels=input_ids, use_cache=True, output_hidden_states=True))

print(outsan.describe(collector.result()))
