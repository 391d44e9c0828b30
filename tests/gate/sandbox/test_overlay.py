"""A confined script sees what it sees when it is run for real on a copy, and changes nothing."""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file

from outsan.gate.launch import child
from outsan.gate.sandbox import Refused
from tests.gate.projects import Project, new_sandbox, snapshot
from tests.gate.sandbox import operations

pytestmark = pytest.mark.newest


def seen(steps, root, confined):
    folder = Project(root / ("confined" if confined else "real")).folder
    save_file({"w": torch.ones(2)}, folder / "best_model/model.safetensors")
    (folder / "linked").symlink_to(folder / "runs.log")
    before = snapshot(folder)
    with (
        tempfile.TemporaryFile("w+") as output,
        new_sandbox() as sandbox,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.chdir(folder)
        if not confined:
            patch.setattr(operations, "HOME", str(folder))
            patch.setattr(sys, "dont_write_bytecode", True)
            return list(operations.perform(json.loads(json.dumps(steps))))
        command = [sys.executable, operations.__file__, json.dumps(steps)]
        child.run(command, sandbox, setup="builtins:str", argument="", output=output)
        assert snapshot(folder) == before
        output.seek(0)
        return output.read().splitlines()


def test_any_script_sees_what_it_would_have_seen(project, net):
    @settings(max_examples=settings().max_examples // 10, phases=[Phase.generate])
    @given(st.randoms(use_true_random=True))
    def check(random):
        steps = operations.draw(random, list(operations.OPERATIONS))
        with tempfile.TemporaryDirectory() as root:
            assert seen(steps, Path(root), confined=True) == seen(steps, Path(root), confined=False)

    check()


def test_a_path_that_was_looked_at_shows_each_later_change(project, tmp_path):
    looks = [["look_twice", path, ""] for path in ("out/train.log", "latest/optimizer.pt", "linked", "out")]
    changes = [["chmod", "out/train.log", ""], ["append", "linked", ""], ["remove", "latest", ""]]
    changes += [["rename", "out", "moved"], ["symlink", "moved", "out"], ["remove", "moved/train.log", ""]]
    steps = looks + [step for change in changes for step in (change, *looks)]
    assert seen(steps, tmp_path, confined=True) == seen(steps, tmp_path, confined=False)


def test_nothing_large_is_copied(project):
    with open("out/large.bin", "wb") as file:
        file.truncate(2**31)
    with new_sandbox() as sandbox:
        with sandbox.active():
            assert np.memmap("out/large.bin")[-1] == 0
            shutil.copytree("out", "backup")
            shutil.copy("out/large.bin", "copy.bin")
            os.link("out/large.bin", "link.bin")
            shutil.move("out", tempfile.mkdtemp())
            os.rename("backup", "out")
            assert {os.path.getsize(name) for name in ("out/large.bin", "copy.bin", "link.bin")} == {2**31}
            with pytest.raises(Refused, match="too large to copy"):
                open("copy.bin", "ab")  # noqa: SIM115
            Path("out/large.bin").write_text("small")
        assert sum(path.lstat().st_size for path in sandbox.folder.rglob("*")) < 2**20
    assert os.path.getsize("out/large.bin") == 2**31


def test_only_what_would_be_lost_is_listed(project):
    result = project.run("""
        import os, shutil
        open("runs.log", "a").write("appended")
        open("out/train.log", "r+").read()
        open("out/config.json", "w").write("{}")
        open("new.txt", "w").close()
        os.remove("new.txt")
        os.rename("best_model", "aside")
        os.rename("aside", "best_model")
        shutil.rmtree("out/checkpoint-500")
    """)
    assert result.overwrites == ["out/checkpoint-500/optimizer.pt", "out/config.json"]


def test_processes_share_one_view(project, net):
    project.run("""
        import multiprocessing, os
        Process = multiprocessing.get_context("fork").Process

        def work(rank):
            os.makedirs("out/checkpoint-500/ranks", exist_ok=True)
            for _ in range(20):
                with open("runs.log", "a") as log:
                    log.write(f"{rank}\\n")

        workers = [Process(target=work, args=(n,)) for n in range(4)]
        workers.append(Process(target=os.rename, args=("best_model", "old")))
        assert os.path.exists("best_model/model.safetensors")
        [worker.start() for worker in workers], [worker.join() for worker in workers]
        assert len(open("runs.log").readlines()) == 81
        assert sorted(os.listdir("latest")) == ["optimizer.pt", "ranks"]
        assert not os.path.exists("best_model/model.safetensors")
    """)


def test_devices_and_shared_memory_work(project, net):
    result = project.run("""
        import os, tempfile
        from multiprocessing import shared_memory
        open(os.devnull, "w").write("nothing")
        print("printed", file=open("/dev/stdout", "a"), flush=True)
        assert "Pid" in open("/proc/self/status").read() and "0" in os.listdir("/proc/self/fd")
        memory = shared_memory.SharedMemory(create=True, size=8)
        memory.close(), memory.unlink()
        with tempfile.NamedTemporaryFile(dir="/dev/shm") as file, tempfile.TemporaryFile(dir="out"):
            assert os.path.exists(file.name)
    """)
    assert (result.output, result.refused, result.guard.files) == ("printed\n", [], net or "")
