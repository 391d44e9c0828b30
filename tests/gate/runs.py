"""Small training runs that evaluate and save, and what happens to them without outsan."""

import functools
import math
import tempfile

import torch
import transformers

from tests.gate.toys import apply, trainer_for

VOCABULARY, POSITIONS = 32, 16


def gpt2(cls=transformers.GPT2LMHeadModel, **overrides):
    torch.manual_seed(0)
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 2, "vocab_size": VOCABULARY, "n_positions": POSITIONS}
    return cls(transformers.GPT2Config(**sizes, pad_token_id=4, bos_token_id=1, eos_token_id=2, **overrides))


def texts(count=9):
    generator = torch.Generator().manual_seed(0)
    lengths = torch.randint(3, 9, (count,), generator=generator).tolist()
    return [{"input_ids": torch.randint(5, 30, (length,), generator=generator)} for length in lengths]


def accuracy(evaluation):
    guesses, labels = evaluation.predictions.argmax(-1)[:, :-1], evaluation.label_ids[:, 1:]
    return {"accuracy": (guesses == labels)[labels != -100].mean()}


def run_of(folder, model=None, cls=None, *, arguments=None, **parts):
    """A run of 8 steps, which evaluates and saves every 4."""
    fields = transformers.TrainingArguments.__dataclass_fields__
    settings = {"max_steps": 8, "eval_strategy": "steps", "eval_steps": 4, "save_strategy": "steps"}
    settings |= {"save_steps": 4, "logging_nan_inf_filter": False} | (arguments or {})
    if "eval_strategy" not in fields:
        settings["evaluation_strategy"] = settings.pop("eval_strategy")
    defaults = {"train_dataset": texts(), "eval_dataset": texts(), "compute_metrics": accuracy}
    return trainer_for(
        gpt2() if model is None else model, folder, cls, arguments=settings, **defaults | parts
    )


def really(build):
    """Run the whole of training. Return the exception that ends it, or "NaN", or None if all goes well."""
    with tempfile.TemporaryDirectory() as folder:
        trainer = build(folder)
        try:
            trainer.train()
            trainer.save_model()
        except Exception as error:
            return error
        losses = [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]
        return None if all(map(math.isfinite, losses)) else "NaN"


def really_resumed(build):
    """The losses of the last four steps, uninterrupted and after a resume."""
    with tempfile.TemporaryDirectory() as folder:
        histories = []
        for checkpoint in (None, f"{folder}/checkpoint-4"):
            trainer = build(folder)
            trainer.train(checkpoint)
            histories.append([entry["loss"] for entry in trainer.state.log_history if "loss" in entry][-4:])
        return histories


def fixed(build, *findings):
    """`build`, with the printed fixes pasted after it."""

    def build_and_fix(folder):
        trainer = build(folder)
        for finding in findings:
            apply(finding, trainer)
        return trainer

    return build_and_fix


def codes(report):
    return [(finding.code, finding.severity) for finding in report.findings]


def let_old_releases_resume(monkeypatch):
    """With a new torch they cannot load their own random state. Only one test is about that."""
    monkeypatch.setattr(torch, "load", functools.partial(torch.load, weights_only=False))
