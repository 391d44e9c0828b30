"""Small models and trainers, each with one thing wrong or none."""

import torch
import transformers
from torch import nn

import outsan

LENGTHS = (3, 4, 6, 2, 5, 7, 4)


def examples(lengths=LENGTHS):
    generator = torch.Generator().manual_seed(0)
    return [{"input_ids": torch.randint(5, 30, (length,), generator=generator)} for length in lengths]


def collate(rows):
    ids = nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], batch_first=True, padding_value=4)
    return {"input_ids": ids, "labels": ids.masked_fill(ids == 4, -100)}


class Tagger(nn.Module):
    """Returns a loss, logits, and the fields that `extra(hidden)` adds."""

    def __init__(self, extra=lambda hidden: {}):
        super().__init__()
        torch.manual_seed(0)
        self.embed, self.drop, self.head = nn.Embedding(32, 8), nn.Dropout(0.3), nn.Linear(8, 32)
        self.extra = extra

    def encode(self, input_ids):
        return self.drop(self.embed(input_ids))

    def forward(self, input_ids, labels=None):
        hidden = self.encode(input_ids)
        logits = self.head(hidden)
        loss = nn.functional.cross_entropy(logits.transpose(1, 2), labels)
        return {"loss": loss, "logits": logits, **self.extra(hidden)}


def similarities(hidden):
    return {
        "scores": hidden @ hidden.transpose(1, 2),
        "maps": [(hidden @ hidden.transpose(1, 2))[:, None]] * 2,
    }


def trainer_for(model, folder, cls=None, *, arguments=None, **overrides):
    cls = cls or transformers.Trainer
    generating = issubclass(cls, transformers.Seq2SeqTrainer)
    kind = transformers.Seq2SeqTrainingArguments if generating else transformers.TrainingArguments
    settings = {
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "max_steps": 5,
        "logging_steps": 1,
        "save_strategy": "no",
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
    }
    parts = {
        "train_dataset": examples(),
        "eval_dataset": examples(),
        "data_collator": collate,
        "compute_metrics": lambda prediction: {},
    }
    return cls(model=model, args=kind(str(folder), **settings | (arguments or {})), **parts | overrides)


def found(report):
    return [(finding.code, finding.severity, finding.path) for finding in report.findings]


def apply(finding, trainer):
    """Paste the printed fix."""
    exec(finding.fix, {"outsan": outsan, "trainer": trainer, "model": trainer.model})


class Contrastive(transformers.Trainer):
    """The step of sentence-transformers' in-batch losses: two forwards, then one backward."""

    def compute_loss(self, model, inputs, return_outputs=False, **kwargs):
        ids = inputs["input_ids"]
        anchors, positives = (model(input_ids=side)[0][:, 0] for side in (ids, ids.flip(1)))
        scores = anchors @ positives.T
        return nn.functional.cross_entropy(scores, outsan.indices(scores))


def bert():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    return transformers.BertModel(transformers.BertConfig(vocab_size=32, **sizes), add_pooling_layer=False)
