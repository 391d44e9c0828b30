"""The run behind `released-fdfb121`, which that commit wrote until it was interrupted at example 4.

The model and the data hold no random numbers, so their digests are the same on every version.
"""

from pathlib import Path

import torch

import outsan
from tests.trainers import collate, make_trainer

FOLDER = Path(__file__).with_name("released-fdfb121")
_IDS = [(torch.arange(length) * 3 + length) % 8 for length in (3, 5, 4, 2, 6, 3, 5)]
DATA = [
    {"input_ids": ids, "attention_mask": torch.ones_like(ids), "labels": ids, "text": f"text {number}"}
    for number, ids in enumerate(_IDS)
]


class Bigram(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.table = torch.nn.Parameter((torch.arange(64.0).view(8, 8) * 5 % 11) / 4, requires_grad=False)

    def forward(self, input_ids, attention_mask=None, labels=None):
        logits = self.table[input_ids]
        loss = torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
        return {"loss": loss, "logits": logits}


def predict(folder, collator=collate):
    return outsan.predict(make_trainer(Bigram(), DATA, data_collator=collator), columns="text", folder=folder)
