"""A rehearsal on two CPU ranks beside one on one, and how soon a hang is reported. Needs two cores."""

import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from unittest import mock

from benchmarks.confinement import SCRIPT, rehearse
from benchmarks.measuring import duration, heading, race, row, verdict

TARGET_RATIO, TARGET_SECONDS = 1.5, 30
ROUNDS = 5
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


def side_by_side(folder):
    """What two busy processes cost on this machine. Its cores may be two threads of one."""
    with ProcessPoolExecutor(2) as pool:
        list(pool.map(rehearse, [folder] * 2))


def main():
    home = Path.cwd()
    with tempfile.TemporaryDirectory() as name, mock.patch.dict(os.environ, OMP_NUM_THREADS="1"):
        ((folder := Path(name)) / "train.py").write_text(SCRIPT)
        contestants = {
            "both": partial(side_by_side, folder),
            "one": partial(rehearse, folder),
            "two": partial(rehearse, folder, "--ranks=2"),
        }
        rounds = [race(contestants, rounds=1) for _ in range(ROUNDS)]
        hang = seconds_to_report_a_hang(folder)
        os.chdir(home)

    def over_one(name):
        ratios = sorted(times[name] / times["one"] for times in rounds)
        return median(ratios), f"{median(ratios):.2f} times one ({ratios[0]:.2f} to {ratios[-1]:.2f})"

    heading("Ranks", ("work", "time", "target"))
    row("one rank", duration(median(times["one"] for times in rounds)), "")
    ratio, text = over_one("two")
    row("two ranks", text, verdict(TARGET_RATIO, ratio <= TARGET_RATIO))
    row("two rehearsals of one rank, side by side", over_one("both")[1], "")
    row(
        "from the start of a hang to the report",
        duration(hang),
        verdict(f"{TARGET_SECONDS} s", hang <= TARGET_SECONDS),
    )
