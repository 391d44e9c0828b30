"""The runs behind the `released-*` folders, each written by the commit in its name and interrupted.

The models and the data hold no random numbers, so their digests are the same on every version.
"""

import shutil
from pathlib import Path

import peft
import torch

import outsan
from tests.trainers import collate, make_trainer

COMMITS = ("fdfb121", "4f6a1dc")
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


def copy_of(name, folder):
    return shutil.copytree(Path(__file__).with_name(f"released-{name}"), folder / "copy")


def predict(folder, collator=collate):
    return outsan.predict(make_trainer(Bigram(), DATA, data_collator=collator), columns="text", folder=folder)


def predict_draws(folder, collator=collate):
    def draw(logits, _):
        return torch.distributions.Categorical(logits=logits).sample()

    trainer = make_trainer(Bigram(), DATA, data_collator=collator, preprocess_logits_for_metrics=draw)
    return outsan.predict(trainer, columns="text", folder=folder)


class Projected(Bigram):
    def __init__(self):
        super().__init__()
        self.head = torch.nn.Linear(8, 8, bias=False)
        self.head.weight.data = torch.eye(8)

    def forward(self, input_ids, attention_mask=None, labels=None):
        return {"logits": self.head(self.table[input_ids])}


def with_adapters():
    """A model in bfloat16 with two adapters, which each move its logits by about 2%."""
    model = peft.get_peft_model(Projected(), peft.LoraConfig(target_modules=["head"], r=1, lora_alpha=1))
    model.add_adapter("other", peft.LoraConfig(target_modules=["head"], r=1, lora_alpha=1))
    layer = model.base_model.model.head
    for name, sign in (("default", 1), ("other", -1)):
        layer.lora_A[name].weight.data = torch.full((1, 8), 1 / 8)
        layer.lora_B[name].weight.data = sign * torch.arange(8.0)[:, None] / 256
    return model.bfloat16()


def predict_with_adapters(folder, collator=collate, model=None):
    data = [{name: each[name] for name in ("input_ids", "attention_mask")} for each in DATA]
    return outsan.predict(make_trainer(model or with_adapters(), data, data_collator=collator), folder=folder)
