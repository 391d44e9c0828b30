"""Small real trainers, ragged data for them, and what the model gives when it is run directly."""

import tempfile

import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

LENGTHS = (3, 5, 4, 7, 6, 2, 8)
# How the warning starts that a loss which is no mean over labels is reported as the trainer gives it.
OWN_LOSS = "The loss is the trainer's own"
_FOLDER = tempfile.TemporaryDirectory()


def arguments(cls=transformers.TrainingArguments, **overrides):
    """Quiet arguments for the CPU, under the names that the installed version uses."""
    fields = cls.__dataclass_fields__
    if "eval_strategy" in overrides and "eval_strategy" not in fields:
        overrides["evaluation_strategy"] = overrides.pop("eval_strategy")
    defaults = {
        "output_dir": _FOLDER.name,
        "per_device_eval_batch_size": 2,
        "per_device_train_batch_size": 2,
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
        "save_strategy": "no",
        "logging_strategy": "no",
        "remove_unused_columns": False,
    }
    if "use_cache" in fields:  # Otherwise 5.x turns the model's cache off, and there is nothing to test.
        defaults["use_cache"] = True
    return cls(**defaults | overrides)


def has_argument(name):
    return name in transformers.TrainingArguments.__dataclass_fields__


def grouped():
    """The arguments that group by length, under the installed version's name."""
    if has_argument("group_by_length"):
        return {"group_by_length": True}
    return {"train_sampling_strategy": "group_by_length"}


def groups_evaluation():
    trainer = make_trainer(llama(), args=grouped())
    return "LengthGrouped" in type(trainer._get_eval_sampler(texts())).__name__


def texts(lengths=LENGTHS, labels=True):
    generator = torch.Generator().manual_seed(0)
    rows = [torch.randint(3, 30, (length,), generator=generator) for length in lengths]
    return [
        {"input_ids": ids, "attention_mask": torch.ones_like(ids)} | ({"labels": ids} if labels else {})
        for ids in rows
    ]


def collate(examples):
    return {
        name: pad_sequence([each[name] for each in examples], True, -100 if name == "labels" else 0)
        for name in examples[0]
    }


def llama(**overrides):
    torch.manual_seed(0)
    sizes = {"vocab_size": 32, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(
        **sizes | overrides,
        num_attention_heads=2,
        num_key_value_heads=2,
        pad_token_id=0,
        attn_implementation="eager",
    )
    return transformers.LlamaForCausalLM(config).eval()


class Seen:
    """A `compute_metrics` that remembers what it was given."""

    def __init__(self):
        self.calls = []

    def __call__(self, evaluation, compute_result=True):
        self.calls.append(evaluation)
        return {"calls": len(self.calls)}

    @property
    def last(self):
        return self.calls[-1]


def make_trainer(model, data=None, *, cls=transformers.Trainer, args=None, **keywords):
    seq2seq = issubclass(cls, transformers.Seq2SeqTrainer)
    args = arguments(
        transformers.Seq2SeqTrainingArguments if seq2seq else transformers.TrainingArguments, **args or {}
    )
    data = texts() if data is None else data
    defaults = {
        "eval_dataset": data,
        "train_dataset": data,
        "data_collator": collate,
        "compute_metrics": Seen(),
    }
    return cls(model=model, args=args, **defaults | keywords)


def batches(data, collator=collate, size=2):
    return [collator(data[start : start + size]) for start in range(0, len(data), size)]


def run_directly(model, data, collator=collate, size=2):
    with torch.no_grad():
        return [model.eval()(**batch) for batch in batches(data, collator, size)]


def stack(tensors, pad=-100):
    """The oracle for joining: pad each to the largest with NumPy, and concatenate."""
    arrays = [np.atleast_1d((t.float() if t.dtype == torch.bfloat16 else t).numpy()) for t in tensors]
    largest = np.max([array.shape for array in arrays], axis=0)
    widths = [
        [(0, 0), *((0, want - have) for want, have in zip(largest[1:], a.shape[1:], strict=True))]
        for a in arrays
    ]
    return np.concatenate(
        [np.pad(a, width, constant_values=pad) for a, width in zip(arrays, widths, strict=True)]
    )


def stack_layers(outputs, field):
    return tuple(stack(layer) for layer in zip(*(output[field] for output in outputs), strict=True))


def untimed(metrics):
    return {name: value for name, value in metrics.items() if not name.endswith(("time", "_per_second"))}
