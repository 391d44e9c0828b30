"""What the confinement adds to `outsan rehearse`, in an empty folder and in a large one.

The model is small, so that imports and saves, which the confinement slows, are most of the time.
Times are CPU seconds, user and system.
"""

import contextlib
import io
import json
import os
import sys
import tempfile
from functools import partial
from pathlib import Path
from unittest import mock

from benchmarks.measuring import MIB, duration, heading, on_one_core, row, verdict
from outsan import cli
from outsan.gate.sandbox import Sandbox, kernel, sandbox

TARGET_SHARE, TARGET_SECONDS = 0.1, 3
FILES, BYTES = 100_000, 50 * 10**9

SCRIPT = """
import shutil, torch, transformers

shutil.rmtree("out", ignore_errors=True)
torch.manual_seed(0)
config = transformers.GPT2Config(n_layer=2, n_embd=64, n_head=2, vocab_size=512, eos_token_id=0)
rows = [{"input_ids": ids, "labels": ids} for ids in torch.randint(1, 512, (64, 32))]
args = transformers.TrainingArguments("out", max_steps=1000, eval_strategy="steps", disable_tqdm=True)
model = transformers.GPT2LMHeadModel(config)
trainer = transformers.Trainer(model, args, train_dataset=rows, eval_dataset=rows)
trainer.train()
trainer.save_model("out")
"""
# Takes the place of the package's sitecustomize.py. It starts the gate, and confines nothing.
UNCONFINED = """
import json, os, pkgutil

function, argument = json.loads(os.environ["OUTSAN_SANDBOX"])["setup"]
pkgutil.resolve_name(function)(argument)
"""


def rehearse(folder, *options):
    os.chdir(folder)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        cli.main(["rehearse", "--format=json", *options, "train.py"])
    report = json.loads(output.getvalue())
    if not (report["ok"] and "resume" in report["tried"]):
        sys.exit(f"Not every stage passed:\n{output.getvalue()}")
    return report


def rehearse_unconfined(folder, startup):
    with (
        mock.patch.object(sandbox, "_STARTUP", str(startup)),
        mock.patch.object(kernel, "is_supported", return_value=False),
    ):
        rehearse(folder)


def rehearse_large(folder, sizes, record=Sandbox.record):
    def measure(self):
        with sizes.open("a") as file:
            print(sum(path.lstat().st_size for path in self.folder.rglob("*")), file=file)
        return record(self)

    with mock.patch.object(Sandbox, "record", measure):
        if len(rehearse(folder)["overwrites"]) < FILES:
            sys.exit("The report does not list every file that the script deletes.")


def fill(folder):
    for number in range(FILES):
        if number % 1000 == 0:
            (part := folder / f"part-{number}").mkdir(parents=True)
        with (part / f"{number}.bin").open("wb") as file:
            file.truncate(BYTES // FILES)


def main():
    with tempfile.TemporaryDirectory() as root:
        plain, empty, large, startup = (Path(root, name) for name in ("plain", "empty", "large", "startup"))
        for folder in (plain, empty, large):
            folder.mkdir()
            (folder / "train.py").write_text(SCRIPT)
        startup.mkdir()
        (startup / "sitecustomize.py").write_text(UNCONFINED)
        fill(large / "out")
        contestants = {
            "plain": partial(rehearse_unconfined, plain, startup),
            "empty": partial(rehearse, empty),
            "large": partial(rehearse_large, large, sizes := Path(root, "sizes")),
        }
        times = on_one_core(contestants)
        scratch = max(map(int, sizes.read_text().split()))

    share, seconds = times["empty"] / times["plain"] - 1, times["large"] - times["plain"]
    heading("Confinement", ("rehearsal", "time", "added", "target"))
    row("not confined", duration(times["plain"]), "", "")
    target = verdict(f"{TARGET_SHARE:.0%}", share <= TARGET_SHARE)
    row("in an empty folder", duration(times["empty"]), f"{share:.1%}", target)
    row(
        f"deleting {FILES:,} files of {BYTES / 1e9:.0f} GB in all",
        duration(times["large"]),
        f"{seconds:.1f} s, and {scratch / MIB:.1f} MiB of scratch",
        verdict(f"{TARGET_SECONDS} s", seconds <= TARGET_SECONDS),
    )
