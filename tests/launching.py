"""Rehearsing a command in a folder of its own, with real launchers, and seeing that nothing is left."""

import json
import os
import runpy
import signal
import subprocess
import sys
import textwrap
import threading
import time
import traceback
from contextlib import suppress
from pathlib import Path

import torch.distributed as dist

ROOT = Path(__file__).parent.parent
PREAMBLE = """\
import os, time, torch, transformers
from tests.gate.runs import accuracy, gpt2, run_of, texts
"""


def write(folder, body, preamble=PREAMBLE):
    """Write train.py. The body starts at line 3."""
    (folder / "train.py").write_text(preamble + textwrap.dedent(body).lstrip("\n"))
    # The torch that the environments share comes without its programs.
    (folder / "torchrun").write_text(f"#!{sys.executable}\nfrom torch.distributed.run import main\nmain()\n")


def hear_ctrl_c():
    """A shell's background job, which the tests may be, ignores it."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)


def start(folder, *words):
    (scratch := folder.with_name(f"{folder.name[-8:]}t")).mkdir(exist_ok=True)
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    variables = os.environ | {"TMPDIR": str(scratch), "PYTHONPATH": path, "STARTED_IN": str(folder)}
    command = [sys.executable, "-m", "outsan", "rehearse", "--format=json", "--verbose", *words]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    return subprocess.Popen(command, cwd=folder, env=variables, preexec_fn=hear_ctrl_c, **pipes)


def rehearse(folder, *words):
    """The JSON report of `outsan rehearse`, with its exit status and what the script printed."""
    before = sorted(folder.rglob("*"))
    process = start(folder, *words)
    out, err = process.communicate()
    assert sorted(folder.rglob("*")) == before
    assert_nothing_is_left(folder)
    print(err)
    return json.loads(out) | {"status": process.returncode, "printed": err}


def assert_nothing_is_left(folder):
    """No scratch file and no process, and so no port."""
    assert not list(folder.with_name(f"{folder.name[-8:]}t").glob("outsan*"))
    for file in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            assert f"STARTED_IN={folder}\0".encode() not in file.read_bytes()


def found(report):
    return [(each["code"], each["severity"], each["line"], each["ranks"]) for each in report["findings"]]


def run_for_real(folder):
    """For `ranks.run_on_ranks`: run the script in its folder, and return the sum of its trainer's weights."""
    here = Path.cwd()
    try:
        os.chdir(folder)
        return sum(weight.sum().item() for weight in runpy.run_path("train.py")["trainer"].model.parameters())
    finally:
        os.chdir(here)


def lines_of_a_deadlock(folder):
    """For `ranks.run_on_ranks`: each rank's line of the script, once all wait at the same time and for good.

    It returns None if the script ends. The ranks are of no use afterwards.
    """
    aside = dist.new_group()
    (thread := threading.Thread(target=run_for_real, args=[folder], daemon=True)).start()
    clock, earlier, seen = time.pthread_getcpuclockid(thread.ident), None, [None] * dist.get_world_size()
    while thread.is_alive():
        stack = traceback.extract_stack(sys._current_frames()[thread.ident])
        in_collective = any(part in stack[-1].filename for part in ("distributed", "autograd"))
        line = [frame.lineno for frame in stack if frame.filename == "train.py"][-1:]
        dist.all_gather_object(seen, (line, time.clock_gettime(clock)) if in_collective else None, aside)
        if all(seen) and seen == earlier:  # No thread has run since the last look, so none can wake another.
            return [line for (line,), _ in seen]
        earlier = list(seen)
        time.sleep(0.5)
    return None
