"""outsan as a new user gets it: installed outside the checkout. `nox -s package` runs this."""

import re
import socket

import pytest

from tests.manual import README, blocks
from tests.package.environments import ROOT, Environment

WITHOUT_TRANSFORMERS = """
import importlib.util, pathlib, sys, torch, outsan
assert not any(importlib.util.find_spec(name) for name in ("transformers", "accelerate"))
assert pathlib.Path(outsan.__file__).is_relative_to(sys.prefix)
assert pathlib.Path(outsan.__file__).with_name("py.typed").exists()
collector = outsan.Collector()
collector.add({"a": torch.ones(1, requires_grad=True), "none": None, "rows": range(2)})
print(outsan.sanitize(collector.result()))
"""
WORKING_SCRIPT = """
import torch, transformers

config = transformers.BertConfig(
    vocab_size=16, hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
)
data = [{"input_ids": [1, 2, 3 + row], "labels": row % 2} for row in range(8)]
args = transformers.TrainingArguments("out", max_steps=2, use_cpu=True, report_to=[])
model = transformers.BertForSequenceClassification(config)
transformers.Trainer(model, args, train_dataset=data, eval_dataset=data).train()
"""
# By default `matrix` builds four environments. tests/versions does that from a wheel, with its own extra.
OPTIONS = {"matrix": ["--python", "python"]}


def assert_the_quickstart_succeeded(printed):
    plain, patched = printed.split("The plain Trainer:")[1].split("After outsan.patch")
    assert "TypeError: Unsupported types" in plain
    scores = [int(score) for score in re.findall(r"(\d+)% of next numbers", patched)]
    assert scores[0] < scores[-1] == 100


def test_a_wheel_and_a_git_url_install_the_same(install):
    def installed(source):
        packages = install(source).packages
        files = [*packages.glob("outsan/**/*"), *packages.glob("outsan-*/METADATA")]
        files += packages.glob("outsan-*/entry_points.txt")
        return {f.relative_to(packages): f.read_bytes() for f in files if f.is_file() and f.suffix != ".pyc"}

    assert len(installed("wheel")) > 50
    assert installed("git") == installed("wheel")


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_the_core_needs_only_torch(install, source):
    printed = install(source).run("python", "-c", WITHOUT_TRANSFORMERS).stdout
    assert printed == "{'a': tensor([1.]), 'rows': tensor([0, 1])}\n"
    assert "check" in install(source).run("outsan", "--help").stdout


def test_the_quickstart(user):
    done = user.run("python", ROOT / "examples" / "quickstart.py")
    assert done.stderr == ""
    assert_the_quickstart_succeeded(done.stdout)


def test_every_subcommand_accepts_a_working_script(user):
    subcommands = re.search(r"\{(.+?)\}", user.run("outsan", "--help").stdout)[1].split(",")
    assert {"check", "run"} <= set(subcommands)
    (user.folder / "train.py").write_text(WORKING_SCRIPT)
    for subcommand in subcommands:
        assert user.run("outsan", subcommand, "train.py", *OPTIONS.get(subcommand, ())).stdout


@pytest.mark.slow
def test_the_readmes_installation_with_pip(tmp_path, clone):
    line = next(block.text for block in blocks(README) if block.language == "sh")
    done = Environment(tmp_path, "pip").run("sh", "-ec", f"{line}python examples/quickstart.py", cwd=clone)
    assert_the_quickstart_succeeded(done.stdout)


@pytest.mark.slow
def test_the_testing_extra_is_enough_for_a_detection_loss_and_the_strategies(install):
    code = """
from outsan.testing import example_batch, strategies, tiny_model
model = tiny_model("yolos", "detection")
print(model(**example_batch(model)).loss.isfinite().item(), callable(strategies.outputs))
"""
    assert install("wheel", "testing").run("python", "-c", code).stdout == "True True\n"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("example", "extra", "expected"),
    [
        ("plain_loop", "trainer", "Tensor [6, 7, 32]"),
        pytest.param("lora_distilgpt2", "examples", "in the 5 training sentences", marks=pytest.mark.hub),
    ],
)
def test_an_example(install, example, extra, expected):
    assert expected in install("wheel", extra).run("python", ROOT / "examples" / f"{example}.py").stdout


@pytest.mark.slow
def test_the_example_for_accelerate_launch(install):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    # --multi_gpu is accelerate's way to start ranks without MPI. The environment keeps them on the CPU.
    launch = f"launch --multi_gpu --num_processes 2 --main_process_ip 127.0.0.1 --main_process_port {port}"
    done = install("wheel", "trainer").run(
        "accelerate", *launch.split(), ROOT / "examples/accelerate_loop.py"
    )
    assert "2 ranks gave logits of shape [5, 7, 32]" in done.stdout
