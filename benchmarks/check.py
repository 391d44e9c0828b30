"""What `check`, and a rehearsal's search for a wrong model, cost in training steps of distilgpt2."""

import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from unittest import mock

import torch
import transformers

import outsan
from benchmarks.measuring import alone, duration, heading, peak_resident, row, verdict

TARGET_STEPS = 10
TIMED_STEPS = 5
# The stages that look for a wrong model, as the rehearsal names them.
WRONG_MODEL = ("examining", "Reloading", "Updates")


class Tokens(torch.utils.data.Dataset):
    """Random texts of 16 to 64 tokens, made on demand."""

    def __init__(self, size):
        self.size = size

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index)
        length = int(torch.randint(16, 65, (), generator=generator))
        return {"input_ids": torch.randint(50_000, (length,), generator=generator)}


def collate(rows):
    labels = torch.nn.utils.rnn.pad_sequence([row["input_ids"] for row in rows], True, -100)
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels >= 0).long(), "labels": labels}


class Clock(transformers.TrainerCallback):
    def __init__(self):
        self.times = []

    def on_step_end(self, *args, **kwargs):
        self.times.append(time.process_time())


def build(folder, size=100):
    args = transformers.TrainingArguments(
        folder,
        per_device_train_batch_size=4,
        per_device_eval_batch_size=4,
        max_steps=TIMED_STEPS + 1,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    data = {"train_dataset": Tokens(size), "eval_dataset": Tokens(size), "data_collator": collate}
    return transformers.Trainer(model, args, **data, compute_metrics=lambda prediction: {})


def seconds_for(attempt):
    start = time.process_time()
    if (report := attempt()).skipped:
        sys.exit(f"Not every check ran:\n{report}")
    return time.process_time() - start


def rehearsal(left_out):
    """The seconds and the peak memory of a rehearsal without some stages."""
    torch.set_num_threads(1)
    reports = []
    with ExitStack() as stack:
        for name in left_out:
            stack.enter_context(mock.patch(f"outsan.gate.drivers.rehearsal_stages.{name}"))
        start = time.process_time()
        peak = peak_resident(lambda: reports.append(outsan.rehearse(build)))
    reports[0].raise_if_failed()
    return time.process_time() - start, peak


def main():
    with tempfile.TemporaryDirectory() as folder:
        # The checks go first, so that they pay for every import and cold cache.
        checks = {size: seconds_for(partial(outsan.check, build(folder, size))) for size in (100, 10**8)}
        trainer, clock = build(folder), Clock()
        trainer.add_callback(clock)
        trainer.remove_callback(transformers.PrinterCallback)
        trainer.train()
    # The first step, which allocates the optimizer's state, is left out.
    step = (clock.times[-1] - clock.times[0]) / TIMED_STEPS
    (whole, peak), (less, lower_peak) = alone(rehearsal, ()), alone(rehearsal, WRONG_MODEL)

    heading(f"In training steps of {duration(step)}", ("work", "cost", "target"))
    costs = {f"`check`, with {size:,} examples": seconds for size, seconds in checks.items()}
    for work, seconds in (costs | {"looking for a wrong model": whole - less}).items():
        row(work, f"{seconds / step:.1f} steps", verdict(TARGET_STEPS, seconds <= TARGET_STEPS * step))
    copies = (peak - lower_peak) / sum(weight.nbytes for weight in trainer.model.parameters())
    row("what that adds to the peak of memory", f"{copies:.2f} models", verdict(1, copies <= 1))
