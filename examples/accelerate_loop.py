"""Collects on every rank and gathers once: accelerate launch examples/accelerate_loop.py"""

import torch
from accelerate import Accelerator
from torch.nn.utils.rnn import pad_sequence

import outsan
from outsan.testing import tiny_model


def collate(examples):
    positions, rows = zip(*examples, strict=True)
    return torch.tensor(positions), pad_sequence(rows, batch_first=True)


torch.manual_seed(0)
data = list(enumerate(torch.randint(1, 32, (length,)) for length in (3, 7, 5, 4, 6)))

accelerator = Accelerator()
model, loader = accelerator.prepare(
    tiny_model("llama", vocab_size=32),
    torch.utils.data.DataLoader(data, batch_size=2, collate_fn=collate),
)

collector = outsan.Collector()
with torch.no_grad():
    for positions, input_ids in loader:
        # `index` lets the collector remove the examples that accelerate repeats to fill the last batches.
        collector.add(model(input_ids, attention_mask=input_ids != 0), index=positions)

logits = collector.gather()["logits"]
accelerator.print(f"{accelerator.num_processes} ranks gave logits of shape {list(logits.shape)}.")
accelerator.end_training()
