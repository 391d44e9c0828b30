"""`outsan matrix` beside `outsan check` in each of its environments, once those are built."""

import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import outsan
from benchmarks.measuring import duration, heading, row, verdict

VERSIONS = ["--transformers=4.47", "--transformers=5.27"]
TARGET = 1.5
ROUNDS = 2
SCRIPT = """
import torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained({!r})
rows = [dict(input_ids=ids, labels=ids) for ids in torch.randint(5, 100, (64, 32))]
args = transformers.TrainingArguments("out", report_to=[], per_device_train_batch_size=4)
transformers.Trainer(model, args, train_dataset=rows, eval_dataset=rows).train()
"""
SAVE = "from outsan.testing import tiny_model; tiny_model('llama').bfloat16().save_pretrained('tiny')"


def run(folder, *command):
    """A command's output, and its wall and CPU seconds with those of its children."""

    def clocks():
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return time.perf_counter(), usage.ru_utime + usage.ru_stime

    # The environments do not have outsan.
    variables = os.environ | {"PYTHONPATH": os.fspath(Path(folder, "path"))}
    before = clocks()
    done = subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)
    if done.returncode > 1:
        sys.exit(done.stdout + done.stderr)
    return done.stdout, [end - start for start, end in zip(before, clocks(), strict=True)]


def main():
    heading(
        "outsan matrix on 4.47 and 5.27", ("script", "matrix", "both checks", "ratio (CPU time)", "target")
    )
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "path").mkdir()
        Path(folder, "path", "outsan").symlink_to(Path(outsan.__file__).parent)
        run(folder, sys.executable, "-c", SAVE)
        for name, checkpoint in {
            "tiny Llama in bfloat16": "tiny",
            "distilgpt2": "distilbert/distilgpt2",
        }.items():
            Path(folder, "train.py").write_text(SCRIPT.format(checkpoint))
            matrix = [sys.executable, "-m", "outsan", "matrix", "train.py", *VERSIONS, "--format=json"]
            pythons = [each["python"] for each in json.loads(run(folder, *matrix)[0])["environments"]]
            ours, checks = [], []
            for _ in range(ROUNDS):
                ours.append(run(folder, *matrix)[1])
                times = [run(folder, python, "-m", "outsan", "check", "train.py")[1] for python in pythons]
                checks.append([sum(column) for column in zip(*times, strict=True)])
            (wall, cpu), (check_wall, check_cpu) = (
                map(min, zip(*each, strict=True)) for each in (ours, checks)
            )
            ratios = f"{wall / check_wall:.2f} ({cpu / check_cpu:.2f})"
            met = verdict(f"at most {TARGET}", wall / check_wall <= TARGET)
            row(name, duration(wall), duration(check_wall), ratios, met)
