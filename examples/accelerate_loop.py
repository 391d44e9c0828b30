"""Collects on every rank and gathers once: accelerate launch examples/accelerate_loop.py"""

import torch
import transformers
from accelerate import Accelerator
from torch.nn.utils.rnn import pad_sequence

import outsan


def collate(examples):
    positions, rows = zip(*examples, strict=True)
    return torch.tensor(positions), pad_sequence(rows, batch_first=True)


torch.manual_seed(0)
config = transformers.GPT2Config(
    vocab_size=32, n_embd=16, n_layer=1, n_head=2, bos_token_id=0, eos_token_id=0
)
data = list(enumerate(torch.randint(1, 32, (length,)) for length in (3, 7, 5, 4, 6)))

accelerator = Accelerator()
model, loader = accelerator.prepare(
    transformers.GPT2LMHeadModel(config).eval(),
    torch.utils.data.DataLoader(data, batch_size=2, collate_fn=collate),
)

collector = outsan.Collector()
with torch.no_grad():
    for positions, input_ids in loader:
        # With the positions, the examples that accelerate repeats to fill the last batches are removed again.
        collector.add(model(input_ids, attention_mask=input_ids != 0), index=positions)

logits = collector.gather()["logits"]
accelerator.print(f"{accelerator.num_processes} ranks gave logits of shape {list(logits.shape)}.")
accelerator.end_training()
