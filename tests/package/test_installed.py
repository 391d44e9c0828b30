"""outsan as a new user gets it: installed outside the checkout. `nox -s package` runs this."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import torch

ROOT = Path(__file__).parents[2]
ON_THE_CPU = {"ACCELERATE_USE_CPU": "true", "GLOO_SOCKET_IFNAME": "lo"}
SANITIZE = """
import importlib.util, pathlib, sys, torch, outsan
assert not any(importlib.util.find_spec(name) for name in ("transformers", "accelerate"))
assert pathlib.Path(outsan.__file__).is_relative_to(sys.prefix)
assert pathlib.Path(outsan.__file__).with_name("py.typed").exists()
print(outsan.sanitize({"a": torch.ones(1, requires_grad=True), "none": None, "rows": range(2)}))
"""


def run(*command, cwd, **environment):
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def environment_with(folder, requirement):
    """The scripts folder of a new environment that has the shared torch and `requirement`."""
    run("uv", "venv", "--python", sys.executable, "venv", cwd=folder)
    [packages] = folder.glob("venv/lib/*/site-packages")
    (packages / "shared-torch.pth").write_text(f"{Path(torch.__file__).parent.parent}\n")
    (folder / "excludes.txt").write_text("torch\n")
    run("uv", "pip", "install", "--python", "venv", "--excludes", "excludes.txt", requirement, cwd=folder)
    return folder / "venv" / "bin"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("dist")
    run("uv", "build", "--out-dir", folder, cwd=ROOT)  # By way of the source distribution.
    return next(folder.glob("*.whl"))


@pytest.fixture(scope="module")
def scripts(tmp_path_factory, wheel):
    return environment_with(tmp_path_factory.mktemp("user"), f"outsan[examples] @ {wheel.as_uri()}")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_torch_is_all_that_it_needs(tmp_path, wheel, source):
    scripts = environment_with(tmp_path, wheel if source == "wheel" else f"outsan @ git+{ROOT.as_uri()}")
    assert (
        run(scripts / "python", "-c", SANITIZE, cwd=tmp_path)
        == "{'a': tensor([1.]), 'rows': tensor([0, 1])}\n"
    )
    assert "check" in run(scripts / "outsan", "--help", cwd=tmp_path)


@pytest.mark.parametrize(
    ("example", "expected"),
    [
        ("quickstart", ["Stock fails. TypeError: Unsupported types", "Patched, it evaluates 3 rows"]),
        ("plain_loop", ["Tensor [6, 7, 32]"]),
        pytest.param("lora_distilgpt2", ["Accuracy on 5 rows"], marks=pytest.mark.hub),
    ],
)
def test_an_example(scripts, tmp_path, example, expected):
    printed = run(scripts / "python", ROOT / "examples" / f"{example}.py", cwd=tmp_path)
    assert all(text in printed for text in expected), printed


def test_the_readmes_first_command(tmp_path):
    command = re.search(r"```sh\n(.*)\n```", (ROOT / "README.md").read_text())[1]
    scripts = environment_with(tmp_path, "pip")
    run("git", "clone", "--quiet", ROOT, "clone", cwd=tmp_path)
    printed = run("sh", "-c", command, cwd=tmp_path / "clone", PATH=f"{scripts}:{os.environ['PATH']}")
    assert "Stock fails" in printed
    assert "Patched, it evaluates 3 rows" in printed


@pytest.mark.parametrize(
    "command", re.findall(r"^\$ (?!nox)(.*)", (ROOT / "docs" / "gate.md").read_text(), re.MULTILINE)
)
def test_a_command_of_the_manual(scripts, tmp_path, command):
    # Its first evaluation fails, unless the command has patched the trainer.
    (tmp_path / "train.py").write_text((ROOT / "examples" / "quickstart.py").read_text())
    path = f"{scripts}:{os.environ['PATH']}"
    command = command.replace("torchrun", "python -m torch.distributed.run --master-addr 127.0.0.1")
    printed = run("sh", "-c", f"{command}; echo status $?", cwd=tmp_path, PATH=path, **ON_THE_CPU)
    if "outsan check" in command:
        assert "error unsupported-output at past_key_values" in printed
        assert printed.endswith("status 1\n")
    else:
        assert "Stock fails" not in printed
        assert "Patched, it evaluates 3 rows" in printed
        assert printed.endswith("status 0\n")


def test_the_example_for_accelerate_launch(scripts, tmp_path):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = str(probe.getsockname()[1])
    # --multi_gpu is accelerate's way to start ranks without MPI. The environment keeps them on the CPU.
    launch = [
        "launch",
        "--multi_gpu",
        "--num_processes",
        "2",
        "--main_process_ip",
        "127.0.0.1",
        "--main_process_port",
        port,
    ]
    printed = run(
        scripts / "accelerate", *launch, ROOT / "examples" / "accelerate_loop.py", cwd=tmp_path, **ON_THE_CPU
    )
    assert "2 ranks gave logits of shape [5, 7, 32]" in printed
