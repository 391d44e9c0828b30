"""`outsan rehearse` on several ranks under DDP. tests/sharding has FSDP and DeepSpeed."""

import select
import signal
import socket

import pytest

from outsan.gate.journal import STAGES
from tests.launching import (
    assert_nothing_is_left,
    found,
    lines_of_a_deadlock,
    rehearse,
    run_for_real,
    start,
    write,
)
from tests.ranks import run_on_ranks, stop_all

pytestmark = pytest.mark.newest

# With every field empty or sound, this is the script after each printed fix.
SCRIPT = """
class Own(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **counts):
        outputs = ({called})(**inputs, **counts)
        assert {read}.vocab_size
        return (outputs.loss, outputs) if return_outputs else outputs.loss
class Evaluate(transformers.TrainerCallback):
    def on_step_begin(self, args, state, control, **_):
        if state.global_step == 1 and {evaluates}:
            trainer.evaluate()
model = gpt2()
model.spare = torch.nn.Linear(2, 2).requires_grad_({unused})
arguments = dict(ddp_find_unused_parameters=False, gradient_accumulation_steps=3)
trainer = run_of("out", model, Own, arguments=arguments, callbacks=[Evaluate()], train_dataset=texts(60))
{fix}
trainer.train()
"""
SOUND = {"called": "model", "read": "self.model.config", "evaluates": True, "unused": False, "fix": ""}
FAULTS = {
    "unused weight": {"unused": True},
    "through the wrapper": {"read": "model.config"},
    "main rank only": {"evaluates": "state.is_world_process_zero"},
    "round the wrapper": {"called": "getattr(model, 'module', model)"},
}


def script_with(folder, fault=(), **fields):
    write(folder, SCRIPT.format(**SOUND | dict(fault) | fields))


def assert_cleared(folder):
    one, other = run_on_ranks(2, run_for_real, folder)
    assert one == other
    report = rehearse(folder, "--strict", "--ranks=2", "train.py")
    assert (report["status"], report["findings"]) == (0, [])


@pytest.mark.parametrize("cleared", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(
    ("fault", "line", "error", "evidence"),
    [
        ("unused weight", 5, "Expected to have finished reduction", "no gradient: spare.bias, spare.weight"),
        pytest.param("through the wrapper", 6, "no attribute 'config'", "'config'", marks=pytest.mark.slow),
    ],
)
def test_a_step_that_fails_only_on_ranks(tmp_path, fault, line, error, evidence, cleared):
    script_with(tmp_path, FAULTS[fault])
    report = rehearse(tmp_path, "--ranks=2", "train.py")
    assert (report["status"], found(report)) == (1, [("distributed-step", "error", line, [0, 1])])
    assert evidence in report["findings"][0]["message"]
    with pytest.raises(AssertionError, match=error):
        run_on_ranks(2, run_for_real, tmp_path)
    if cleared:
        script_with(tmp_path, FAULTS[fault], fix=report["findings"][0]["fix"])
        assert_cleared(tmp_path)


def test_evaluation_on_the_main_rank_only(tmp_path):
    script_with(tmp_path, FAULTS["main rank only"])
    report = rehearse(tmp_path, "--ranks=2", "train.py")
    assert (report["status"], found(report)) == (1, [("rank-hang", "error", 11, [0, 1])])
    first, second, _ = report["findings"][0]["message"].split(". ")
    assert first.startswith("Rank 0 waits in") and first.endswith("train.py:11")  # noqa: PT018
    assert second.startswith("Rank 1 waits in") and second.endswith(("train.py:5", "train.py:17"))  # noqa: PT018
    (main, other), _ = run_on_ranks(2, lines_of_a_deadlock, tmp_path)
    stop_all()
    assert (main, other in (5, 17)) == (11, True)


@pytest.mark.slow
def test_a_loss_that_goes_round_the_wrapper(tmp_path):
    script_with(tmp_path, called="model.module if model.training else model")
    report = rehearse(tmp_path, "--ranks=2", "train.py")
    assert (report["status"], found(report)[0]) == (1, ("ranks-differ", "error", None, [0, 1]))
    assert [each["code"] for each in report["findings"] if each["severity"] == "error"] == ["ranks-differ"]
    one, other = run_on_ranks(2, run_for_real, tmp_path)
    assert one != other


def test_a_sound_job_for_several_nodes_stays_on_this_machine(tmp_path):
    """It also has the fixes of the faults above, a loss that gathers, and a set that does not divide."""
    gathers = "torch.distributed.all_reduce(torch.ones(1)) or model"
    # Ranks are unbuffered and share a pipe, so only a single string is sure to arrive whole.
    script_with(tmp_path, called=gathers, fix="print(f'world {trainer.args.world_size}')")
    with socket.create_server(("127.0.0.1", 0)) as other_node:
        nodes = ["--nnodes=4", "--node-rank=1", f"--rdzv-endpoint=127.0.0.1:{other_node.getsockname()[1]}"]
        report = rehearse(tmp_path, "--strict", "--", "torchrun", "--nproc-per-node=8", *nodes, "train.py")
        assert not select.select([other_node], [], [], 0)[0]
    assert (report["status"], report["findings"]) == (0, [])
    assert {*STAGES} - {*report["tried"]} == {"best-model"}
    assert "2 ranks ran on the CPU, in place of 32." in report["notes"]
    assert report["printed"].count("world 2") == 4
    one, other = run_on_ranks(2, run_for_real, tmp_path)
    assert one == other


@pytest.mark.slow
def test_a_slow_rank_is_no_hang_and_a_rank_that_has_left_is(tmp_path):
    body = """
        trainer = run_of("out", arguments={"save_strategy": "no"})
        time.sleep(15 * trainer.args.process_index)
        trainer.train()
        if trainer.is_world_process_zero():
            trainer.predict(texts())
    """
    write(tmp_path, body)
    report = rehearse(tmp_path, "--ranks=2", "train.py")
    assert found(report) == [("rank-hang", "error", 7, [0])]
    assert "Rank 1 has ended" in report["findings"][0]["message"]


@pytest.mark.slow
def test_ranks_that_wait_in_different_groups(tmp_path):
    body = """
        trainer = run_of("out", arguments={"save_strategy": "no"})
        other = torch.distributed.new_group()
        trainer.train()
        if trainer.is_world_process_zero():
            torch.distributed.all_reduce(torch.ones(1), group=other)
        torch.distributed.barrier()
    """
    write(tmp_path, body)
    (finding,) = rehearse(tmp_path, "--ranks=2", "train.py")["findings"]
    assert finding["message"].startswith(
        "Rank 0 waits in all_reduce, at train.py:7. Rank 1 waits in barrier, at train.py:8."
    )


@pytest.mark.slow
def test_one_rank_crashes(tmp_path):
    body = """
        class Crash(transformers.TrainerCallback):
            def on_step_end(self, args, *_, **__):
                if args.process_index == 1:
                    os.abort()
        run_of("out", callbacks=[Crash()]).train()
    """
    write(tmp_path, body)
    report = rehearse(tmp_path, "--ranks=2", "train.py")
    assert found(report) == [("distributed-step", "error", 7, [1])]
    assert "killed by SIGABRT" in report["findings"][0]["message"]


@pytest.mark.parametrize(
    ("line", "evidence"),
    [
        ("raise SystemExit(3)", "exits with status 3"),
        pytest.param("assert trainer.state.global_step > 99", "AssertionError", marks=pytest.mark.slow),
    ],
)
def test_the_first_rank_to_fail_after_training_does_not_cut_the_others_short(tmp_path, line, evidence):
    body = "trainer = run_of('out')\ntrainer.train()\ntime.sleep(3 * trainer.is_world_process_zero())\n"
    write(tmp_path, body + line)
    report = rehearse(tmp_path, "--ranks=2", "train.py")
    (finding,) = report["findings"]
    assert (finding["code"], finding["severity"], finding["ranks"]) == ("after-training", "warning", [0, 1])
    assert evidence in finding["message"]
    assert {"reload", "resume", "script"} <= {*report["tried"]}


@pytest.mark.slow
def test_a_rank_that_fails_after_training_is_not_also_a_hang(tmp_path):
    body = """
        trainer = run_of("out", arguments={"save_strategy": "no"})
        trainer.train()
        ["only one"][trainer.args.process_index].upper()
        trainer.predict(texts())
    """
    write(tmp_path, body)
    report = rehearse(tmp_path, "--ranks=2", "train.py")
    assert [each[2:] for each in found(report)] == [(5, [1])]
    assert "IndexError" in report["findings"][0]["message"]


@pytest.mark.slow
def test_a_failure_that_one_process_has_too_keeps_its_code_and_its_fix(tmp_path):
    write(tmp_path, "model = gpt2()\nmodel.generation_config.top_k = 3\nrun_of('out', model).train()")
    report = rehearse(tmp_path, "--ranks=2", "train.py")
    assert found(report) == [("save-step", "error", 5, [0])]
    assert "do_sample = True" in report["findings"][0]["fix"]


@pytest.mark.slow
def test_ctrl_c_leaves_nothing(tmp_path):
    write(tmp_path, "trainer = run_of('out')\nprint('started', flush=True)\ntime.sleep(100)")
    process = start(tmp_path, "--ranks=2", "train.py")
    assert any("started" in line for line in process.stderr)
    process.send_signal(signal.SIGINT)
    process.communicate()
    assert process.returncode == 130
    assert_nothing_is_left(tmp_path)


@pytest.mark.parametrize(
    ("config", "key", "line"),
    [
        ("distributed_type: FSPD\nnum_processes: 8\n", "distributed_type", 1),
        pytest.param(
            "distributed_type: FSDP\nnum_procesess: 8\n", "num_procesess", 2, marks=pytest.mark.slow
        ),
        pytest.param(
            "distributed_type: FSDP\nfsdp_config:\n\tfsdp_version: 2\n",
            "fsdp_config",
            3,
            marks=pytest.mark.slow,
        ),
    ],
)
def test_a_config_that_accelerate_refuses(tmp_path, config, key, line):
    write(tmp_path, "run_of('out').train()")
    (tmp_path / "job.yaml").write_text(config)
    (finding,) = rehearse(tmp_path, "--", "accelerate", "launch", "--config_file=job.yaml", "train.py")[
        "findings"
    ]
    assert (finding["code"], finding["path"]) == ("distributed-step", key)
    assert (finding["file"], finding["line"]) == ("job.yaml", line)
