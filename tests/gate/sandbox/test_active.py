"""Confining the caller's own process for a while."""

import builtins
import io
import logging
import os
import shutil
import subprocess
import sys
import tempfile
from os import remove
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import save_file

from outsan.gate.sandbox import Refused, excuse
from tests.gate.projects import new_sandbox, snapshot

pytestmark = pytest.mark.newest


def test_writes_are_seen_inside_and_gone_afterwards(project):
    before = snapshot(project.folder)
    with new_sandbox() as sandbox:
        with sandbox.active():
            remove("runs.log")
            shutil.rmtree("out")
            save_file({"w": torch.ones(2)}, "best_model/model.safetensors")
            subprocess.run([sys.executable, "-c", "open('child.txt', 'w').write('child')"], check=True)
        with sandbox.active(), sandbox.active():
            assert sorted(os.listdir()) == ["best_model", "child.txt", "latest"]
            with safe_open("best_model/model.safetensors", "pt") as file:
                assert file.get_tensor("w").tolist() == [1, 1]
        assert len(sandbox.record().overwrites) == 6
    assert snapshot(project.folder) == before


def test_everything_is_put_back(project):
    def state():
        functions = [builtins.open, io.open, os.stat, remove, shutil.rmtree, safe_open, torch.jit.load]
        functions.append(vars(torch._C.PyTorchFileWriter)["__init__"])
        settings = [dict(os.environ), tempfile.gettempdir(), sys.dont_write_bytecode, list(sys.meta_path)]
        return [*map(id, functions), *settings, os.readlink("/proc/self/cwd"), sorted(os.listdir("/dev/fd"))]

    before = state()
    with new_sandbox() as sandbox, pytest.raises(KeyboardInterrupt), sandbox.active():  # noqa: PT012
        os.chdir("out")
        raise KeyboardInterrupt
    assert state() == before
    Path("runs.log").write_text("real again")
    assert (project.folder / "runs.log").read_text() == "real again"


@pytest.mark.parametrize("mode", ["a", "w", "r+"])
def test_a_file_that_was_open_keeps_only_the_real_lines(project, mode):
    path = Path("runs.log")
    with path.open(mode) as log:
        log.seek(0, os.SEEK_END)
        log.write("before\n")
        with new_sandbox() as sandbox, sandbox.active():
            print("flushed", file=log, flush=True)
            assert path.read_text().endswith("before\nflushed\n")
            log.write("buffered\n")
        log.write("after\n")
    assert path.read_text() == ("" if mode == "w" else "first run\n") + "before\nafter\n"


@pytest.mark.parametrize("delay", [False, True])
def test_a_log_handler_keeps_only_the_real_lines(project, capfd, delay):
    logger, handler = logging.Logger("run"), logging.FileHandler("runs.log", delay=delay)
    logger.addHandler(handler)
    with new_sandbox() as sandbox, sandbox.active():
        logger.warning("rehearsed")
        os.write(1, b"printed")
    logger.warning("real")
    handler.close()
    assert Path("runs.log").read_text() == "first run\nreal\n"
    assert capfd.readouterr().out == "printed"


def test_a_function_that_cannot_be_replaced_is_refused(project):
    before = snapshot(project.folder)
    stored = [lambda f=os.unlink: f(project.folder / "runs.log"), lambda f=os.system: f("rm runs.log")]
    stored += [
        lambda f=os.rename: f(project.folder / "out", "old"),
        lambda f=open: f(project.folder / "new", "w"),
    ]
    with new_sandbox() as sandbox, sandbox.active():
        for call in stored:
            with pytest.raises(Refused) as caught:
                call()
            assert excuse(RuntimeError(caught.value))
    assert not excuse(PermissionError(13, "Permission denied"))
    assert snapshot(project.folder) == before


def test_it_nests_in_a_confined_child(project):
    project.run("""
        from pathlib import Path
        from tests.gate.projects import new_sandbox
        with new_sandbox() as sandbox, sandbox.active():
            Path("runs.log").write_text("inner")
        assert Path("runs.log").read_text() == "inner"
        Path("runs.log").unlink()
    """)
