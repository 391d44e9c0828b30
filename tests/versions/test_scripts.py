"""A script against itself. A line that only the second run executes stands for a release."""

import sys
from pathlib import Path

import pytest
from transformers import AutoModelForSequenceClassification

from outsan.testing import tiny_model
from outsan.versions.runner import MatrixRunner, MatrixTask
from tests import forking

newest = pytest.mark.newest

SCRIPT = """
import sys, torch, transformers
model = transformers.AutoModelForCausalLM.from_pretrained("checkpoint")
ids = torch.randint(5, 60, (8, 6), generator=torch.Generator().manual_seed(0))
options = dict(per_device_train_batch_size=2, gradient_accumulation_steps=4, warmup_steps=5)
options["learning_rate"] = 1e-3
Trainer, extra, call = transformers.Trainer, {}, lambda trainer: trainer.train()
labels = lambda row: row
exec(sys.argv[1])
rows = [{"input_ids": row, "labels": labels(row)} for row in ids]
args = transformers.TrainingArguments("out", report_to=[], use_cpu=True, save_steps=1, **options)
call(Trainer(model, args, **{"train_dataset": rows} | extra))
raise SystemExit("the script went on")
"""
UNSEEDED = "torch.seed(); ids = torch.randint(5, 60, (8, 6))"


@pytest.fixture
def run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text(SCRIPT)
    (tmp_path / "job").mkdir()
    tiny_model("gpt2", resid_pdrop=0.5).save_pretrained("checkpoint")

    forking.install(monkeypatch)

    def run(both="", second="", role="compare", tiny=False):
        for step, code in [("record", both), (role, f"{both}\n{second}")]:
            job = MatrixTask("train.py", str(tmp_path / "job"), True, [code], tiny)
            runner = MatrixRunner(
                job, "outsan.cli.matrix_worker", packages=[], seconds=200, say=print, verbose=True
            )
            result = runner.work(step, Path(sys.executable))
            assert step != "record" or result.verdict == "same", result
        return result

    return run


def found(result):
    return [(each.kind, each.cause) for each in result.differences]


def test_a_script_with_dropout_is_the_same_as_itself_and_saves_nothing(run, tmp_path):
    result = run(second="torch.manual_seed(1); options['seed'] = 7")
    assert result.verdict == "same"
    assert {"token ids", "outputs", "gradients", "greedy tokens", "one optimizer step"} < set(result.compared)
    assert result.notes == ["The argument seed is 7, not 42."]
    assert not (tmp_path / "out").exists()


def test_an_argument_that_changes_the_update_is_its_cause(run):
    result = run(second="options.update(weight_decay=0.1, logging_steps=3)")
    assert found(result) == [("update", "the argument weight_decay")]


def test_a_change_in_the_clipping_of_trainers_loop_is_seen(run):
    second = """
import accelerate
clip = accelerate.Accelerator.clip_grad_norm_
accelerate.Accelerator.clip_grad_norm_ = lambda self, weights, limit: clip(self, weights, limit / 2)
"""
    result = run("options['max_grad_norm'] = 0.01", second)
    assert found(result) == [("gradient", "the backward pass, accumulation or clipping")]


def test_the_step_keeps_the_baselines_weights_and_neither_evaluates_nor_reports(run):
    both = """
def refuse(*args, **kwargs):
    raise AssertionError("this is no part of the step")
class Callback(transformers.TrainerCallback):
    on_train_begin = on_step_end = refuse
class Trainer(Trainer):
    train = evaluate = log = save_model = refuse
    def __init__(self, model, args, **others):
        args.eval_on_start = True
        fresh = lambda: type(model)(model.config)
        super().__init__(None, args, model_init=fresh, callbacks=[Callback()], **others)
"""
    result = run(both, "options['seed'] = 7")
    assert result.verdict == "same"
    assert "one optimizer step" in result.compared


@newest
def test_another_dtype(run):
    load = "model = type(model).from_pretrained('checkpoint', dtype=torch.bfloat16)"
    result = run(second="model.bfloat16()")
    assert found(result) == [("dtype", "from_pretrained loads bfloat16, not float32")]
    assert run(load, "model.float()").verdict == "differs"


@newest
def test_a_new_head_and_random_adapters_are_no_difference(run):
    both = """
import peft
torch.seed()
model = transformers.AutoModelForSequenceClassification.from_pretrained("checkpoint")
config = peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False, fan_in_fan_out=True)
model = peft.get_peft_model(model, config)
labels = lambda row: row[0] % 2
"""
    assert AutoModelForSequenceClassification.from_pretrained("checkpoint", output_loading_info=True)[1][
        "missing_keys"
    ]
    assert run(both).verdict == "same"


@newest
def test_other_token_ids(run):
    result = run(second="ids[5, 2] += 1")
    assert result.differences[0].path == "train_dataset.input_ids"
    assert result.differences[0].message.startswith("in row 5, 1 of 6 values differ, by up to 1 at [2]")
    assert {each.kind for each in result.differences} == {"data"}


@newest
@pytest.mark.parametrize(
    ("data", "is_random"),
    [
        ("", False),
        (UNSEEDED, True),
        ("torch.manual_seed(0); torch.nn.Linear(2, 2); ids = torch.randint(60, (8, 6))", True),
    ],
)
def test_the_control_finds_data_that_is_random(run, data, is_random):
    assert (
        "train_dataset.input_ids" in [each.path for each in run(data, role="control").differences]
    ) == is_random


@newest
def test_a_random_collator_is_no_difference(run):
    both = """
def collate(rows):
    ids = torch.stack([row["input_ids"] for row in rows])
    torch.rand(skip)
    return {"input_ids": ids * (torch.rand(ids.shape) > 0.3), "labels": ids}
extra, skip = {"data_collator": collate}, 1
"""
    assert run(both, "skip = 2").verdict == "same"


@newest
def test_a_loss_that_accumulates_differently(run):
    second = """
class Trainer(Trainer):
    def compute_loss(self, *args, **kwargs):
        return 2 * super().compute_loss(*args, **kwargs)
"""
    assert found(run("options['max_grad_norm'] = 0", second)) == [
        (kind, "the trainer's loss, or how it is accumulated") for kind in ("output", "gradient")
    ]


@newest
def test_a_script_that_only_predicts(run):
    both = "extra, call = {'train_dataset': None}, lambda trainer: trainer.predict(rows)"
    result = run(
        both, "model.transformer.ln_f.register_forward_hook(lambda _, inputs, output: output * 1.01)"
    )
    assert found(result)[0] == ("output", "the module transformer.ln_f (LayerNorm)")


@newest
def test_tiny_reads_no_weights(run, tmp_path):
    (tmp_path / "checkpoint" / "model.safetensors").unlink()
    assert run(tiny=True).verdict == "same"


@newest
@pytest.mark.parametrize(
    ("second", "verdict", "reason"),
    [
        ("options['gone'] = 1", "fails", "unexpected keyword argument 'gone'"),
        ("sys.exit(0)", "fails", "ended before calling"),
        ("import not_installed", "unknown", "--with"),
        ("model.more = torch.nn.Linear(1, 1)", "unknown", "more.weight has no counterpart"),
    ],
)
def test_a_run_that_cannot_be_compared_says_why(run, second, verdict, reason):
    result = run(second=second)
    assert result.verdict == verdict
    assert reason in result.reason
