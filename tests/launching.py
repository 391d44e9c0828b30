"""Rehearsing a command in a folder of its own, with real launchers, and seeing that nothing is left."""

import json
import os
import runpy
import signal
import subprocess
import sys
import textwrap
from contextlib import suppress
from pathlib import Path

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
    command = [sys.executable, "-m", "outsan", "rehearse", "--format=json", *words]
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
