"""Collects the outputs of batches of different lengths in your own loop."""

import torch

import outsan
from outsan.testing import tiny_model

model = tiny_model("llama", vocab_size=32)

collector = outsan.Collector()
with torch.no_grad():
    for length in (3, 7, 5):
        input_ids = torch.randint(32, (2, length))
        collector.add(model(input_ids, labels=input_ids, use_cache=True, output_hidden_states=True))

print(outsan.describe(collector.result()))
