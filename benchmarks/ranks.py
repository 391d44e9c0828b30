"""A rehearsal on two CPU ranks beside one on one, and how soon a hang is reported. Needs two cores."""

import os
import re
import subprocess
import sys
import tempfile
import time
from functools import partial
from pathlib import Path
from unittest import mock

from benchmarks.confinement import SCRIPT, rehearse
from benchmarks.measuring import duration, heading, race, row, verdict

TARGET_RATIO, TARGET_SECONDS = 1.5, 30
HANG = """
import time

class Hang(transformers.TrainerCallback):
    def on_step_end(self, args, state, control, **_):
        if state.is_world_process_zero:
            print("hangs at", time.time(), flush=True)
            trainer.evaluate()

trainer.add_callback(Hang())
trainer.train()
"""


def seconds_to_report_a_hang(folder):
    (folder / "train.py").write_text(SCRIPT.partition("trainer.train()")[0] + HANG)
    command = [sys.executable, "-m", "outsan", "rehearse", "--ranks=2", "train.py"]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if "error rank-hang" not in done.stdout:
        sys.exit(f"The hang was not found:\n{done.stdout}")
    return time.time() - float(re.search(r"hangs at ([\d.]+)", done.stderr)[1])


def main():
    home = Path.cwd()
    with tempfile.TemporaryDirectory() as name, mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):
        ((folder := Path(name)) / "train.py").write_text(SCRIPT)
        times = race({ranks: partial(rehearse, folder, f"--ranks={ranks}") for ranks in (1, 2)}, rounds=2)
        hang = seconds_to_report_a_hang(folder)
        os.chdir(home)
    heading("Ranks", ("work", "time", "target"))
    ratio = times[2] / times[1]
    row(
        "two ranks over one",
        f"{ratio:.2f} times {duration(times[1])}",
        verdict(TARGET_RATIO, ratio <= TARGET_RATIO),
    )
    row(
        "from the start of a hang to the report",
        duration(hang),
        verdict(f"{TARGET_SECONDS} s", hang <= TARGET_SECONDS),
    )
