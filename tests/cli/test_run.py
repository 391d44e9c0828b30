"""`outsan run`."""

import runpy
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import transformers

from outsan.cli import main

PREDICT = """
    trainer = trainer_for(Tagger(similarities), "out")
    shape = trainer.predict(examples()).predictions[1].shape
    with open(f"{sys.argv[-1]} {trainer.args.process_index} of {trainer.args.world_size}", "w") as file:
        file.write(str(shape))
"""


def test_an_unchanged_script_works(script):
    name, stock = script(PREDICT), transformers.Trainer.__init__
    with pytest.raises(RuntimeError):
        runpy.run_path(name)
    assert main(["run", name, "--", "rank"]) == 0
    assert Path("rank 0 of 1").read_text() == "(7, 7, 7)"
    assert transformers.Trainer.__init__ is stock


def test_the_scripts_own_options_win(script, capfd):
    body = """
        trainer = outsan.patch(trainer_for(Tagger(similarities), "out"), keep=["scores"])
        print(list(trainer.predict(examples()).predictions))
    """
    assert main(["run", script(body)]) == 0
    assert "['scores']" in capfd.readouterr().out


def test_the_exit_status_is_the_scripts(script):
    with pytest.raises(SystemExit) as exit:
        main(["run", script("sys.exit(7)")])
    assert exit.value.code == 7


@pytest.mark.parametrize("launcher", ["torchrun", "accelerate"])
def test_under_a_launcher(script, monkeypatch, launcher):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    ranks, launch = {
        "torchrun": (2, ["torch.distributed.run", "--nproc-per-node=2", f"--master-port={port}"]),
        # On a CPU, accelerate starts several processes only through MPI.
        "accelerate": (1, ["accelerate.commands.launch", "--cpu", "--num_processes=1"]),
    }[launcher]
    command = [sys.executable, "-m", *launch, "-m", "outsan", "run", script(PREDICT), "--", "--flag", "rank"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [Path(f"rank {rank} of {ranks}").read_text() for rank in range(ranks)] == ["(7, 7, 7)"] * ranks


@pytest.mark.parametrize(
    ("flags", "printed"),
    [
        (["--keep", "logits"], "(7, 8, 32)"),
        (["--keep", "logits", "--keep=hidden_states.-1"], "['logits', 'hidden_states.-1']"),
        (["--drop", "hidden_states", "--drop", "past_key_values", "--spill", "new/folder"], "(7, 8, 32)"),
    ],
)
def test_keep_drop_and_spill(script, capfd, flags, printed):
    body = """
        from tests.trainers import llama, make_trainer, texts
        predictions = make_trainer(llama(output_hidden_states=True)).predict(texts()).predictions
        print(getattr(predictions, "shape", None) or list(predictions))
    """
    assert main(["run", *flags, script(body)]) == 0
    assert printed in capfd.readouterr().out
    assert Path("new/folder").is_dir() == ("--spill" in flags)


def test_the_exact_loss(script):
    body = """
        from tests.trainers import llama, make_trainer
        sizes = [{"per_device_eval_batch_size": size} for size in (1, 3)]
        one, three = (make_trainer(llama(), args=args).evaluate()["eval_loss"] for args in sizes)
        assert abs(one - three) < 1e-6
    """
    with pytest.raises(AssertionError):
        main(["run", "--loss", "stock", script(body)])
    assert main(["run", script(body)]) == 0


@pytest.mark.parametrize(
    "flags", [["--keep", "*"], ["--drop", ""], ["--loss", "mean"], ["--spill", "train.py"]]
)
def test_a_bad_option_is_refused_before_the_script_runs(script, flags):
    with pytest.raises(SystemExit) as exit:
        main(["run", *flags, script("sys.exit(7)")])
    assert exit.value.code == 2
