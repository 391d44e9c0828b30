"""`outsan.predict` with a folder: size, time and memory."""

import os
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import save_file

import outsan
from benchmarks.measuring import MIB, alone, duration, heading, peak_resident, race, report, row, verdict
from benchmarks.predict import distilgpt2
from tests.trainers import batches, make_trainer


class Cheap(torch.nn.Module):
    """Gives `width` floats per example, at almost no cost."""

    def __init__(self, width):
        super().__init__()
        self.width = width

    def forward(self, input_ids):
        return {"logits": input_ids[:, None].float().expand(-1, self.width)}


def write(folder, examples, width, batch_size):
    args = {"per_device_eval_batch_size": batch_size}
    trainer = make_trainer(
        Cheap(width), args=args, data_collator=lambda rows: {"input_ids": torch.tensor(rows)}
    )
    return outsan.predict(trainer, range(examples), folder=folder)


def memory_for_four_gib():
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder, "imports"), 2, 1, 1)
        return peak_resident(
            lambda: sum(each["logits"].sum() for each in write(Path(folder, "all"), 4_096, 2**18, 8))
        )


def save(path, values, lengths):
    """The least that storing can take: one file of the unpadded rows, which is on the disk afterwards."""
    rows = (row[:length] for value in values for row, length in zip(value, lengths, strict=True))
    save_file({str(number): row.clone() for number, row in enumerate(rows)}, path)
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def with_distilgpt2(work, target, **keywords):
    trainer = distilgpt2(64, **keywords)
    inputs = batches(trainer.eval_dataset, size=4)

    def forwards(folder=None):
        with torch.no_grad():
            for number, batch in enumerate(inputs):
                logits = trainer.model.eval()(**batch).logits
                preprocess = trainer.preprocess_logits_for_metrics
                values = preprocess(logits, None) if preprocess else [logits]
                if folder:
                    save(Path(folder, str(number)), values, batch["attention_mask"].sum(1))

    def predict(folder):
        return outsan.predict(trainer, keep="logits", folder=folder)

    def timed(name, function):
        def run():
            start = time.process_time()
            function()
            cpu[name] = min(cpu.get(name, float("inf")), time.process_time() - start)

        return run

    # Deleting a folder is no part of the work, so all stay until the race is over.
    with tempfile.TemporaryDirectory() as parent:
        cpu, contestants = {}, {"outsan": lambda: predict(tempfile.mkdtemp(dir=parent))}
        contestants["bare forwards"] = forwards
        contestants["those and save_file"] = lambda: forwards(tempfile.mkdtemp(dir=parent))
        times = race({name: timed(name, function) for name, function in contestants.items()}, rounds=3)
        report(f"distilgpt2 on 64 texts, storing {work}", times, "bare forwards", target)
        report("the same in CPU time, over all threads", cpu)
        folder = Path(parent, "sized")
        real = sum(value.nbytes for each in predict(folder) for value in each.values())
        stored = sum(path.stat().st_size for path in folder.iterdir())
    row(
        "the folder over its real values",
        f"{stored / real:.3f}",
        "",
        verdict("at most 1.05", stored <= 1.05 * real),
    )


def main():
    heading("outsan.predict")
    with_distilgpt2("all logits", 0.9)
    with_distilgpt2("the top 16", 0.91, preprocess_logits_for_metrics=lambda logits, _: logits.topk(16))
    extra = alone(memory_for_four_gib) / MIB
    row("memory to write and read 4 GiB", f"{extra:.0f} MiB", "", verdict("under 300 MiB", extra < 300))
    with tempfile.TemporaryDirectory() as folder:
        times = {}
        for examples in (100_000, 1_000_000):
            start = time.perf_counter()
            write(Path(folder, str(examples)), examples, 64, 256)
            times[examples] = time.perf_counter() - start
        growth = times[1_000_000] / times[100_000]
        work = f"writing a million examples, in {duration(times[1_000_000])}, over 100,000"
        row(work, f"{growth:.1f} times", "", verdict("about 10, at most 15", growth <= 15))
        [seconds] = race(
            {"": lambda: outsan.Predictions.load(Path(folder, "1000000"))[765_432]}, rounds=3
        ).values()
        row("opening those and reading one", duration(seconds), "", verdict("under 1 s", seconds < 1))
