"""Each late failure is reported exactly where the real run has it, and the printed fix ends both."""

import pickle

import numpy as np
import peft
import pytest
import torch
import transformers
from torch import nn

import outsan
from tests.gate import runs
from tests.gate.runs import codes, fixed, gpt2, really, really_resumed, run_of, texts
from tests.gate.toys import collate


@pytest.fixture(autouse=True)
def _resumable(monkeypatch, request):
    if request.function is not test_a_random_state_that_torch_refuses:
        runs.let_old_releases_resume(monkeypatch)


def bad_generation_config(folder, **options):
    trainer = run_of(folder, **options)
    trainer.model.generation_config.temperature = 0.7
    return trainer


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = gpt2()

    def forward(self, input_ids, labels):
        output = self.inner(input_ids, labels=labels)
        return {"loss": output.loss, "logits": output.logits}


def transposed(folder):
    model = gpt2()
    projection = model.transformer.h[0].attn.c_proj
    projection.weight = nn.Parameter(projection.weight.data.T)
    return run_of(folder, model)


def decoding(evaluation):
    words = np.array([f"w{token}" for token in range(runs.VOCABULARY)])
    return {"length": np.mean([len(" ".join(words[row])) for row in evaluation.label_ids])}


def raising_in(event):
    def method(self, args, state, control, **_):
        raise RuntimeError(f"no bucket for step {state.global_step}")

    return type("Uploader", (transformers.TrainerCallback,), {event: method})()


def with_hidden_states(folder, **parts):
    return run_of(folder, gpt2(output_hidden_states=True), **parts)


class StaleCache(transformers.GPT2LMHeadModel):
    def prepare_inputs_for_generation(self, input_ids, past_key_values=None, **kwargs):
        if past_key_values is not None:
            input_ids = input_ids[:, past_key_values.seen_tokens :]
        return {
            "input_ids": input_ids,
            "past_key_values": past_key_values,
            "use_cache": kwargs.get("use_cache"),
        }


def generating(folder):
    arguments = {"predict_with_generate": True, "generation_max_length": 12}
    model, cls = gpt2(StaleCache), transformers.Seq2SeqTrainer
    return run_of(folder, model, cls, arguments=arguments, compute_metrics=lambda evaluation: {})


BEST = {"load_best_model_at_end": True}
CRASHES = {
    "generation config": ("save-step", bad_generation_config),
    "tied weights": ("save-step", lambda folder: run_of(folder, Wrapper())),
    "transposed weight": ("save-step", transposed),
    "array as a metric": (
        "save-step",
        lambda folder: run_of(folder, compute_metrics=lambda evaluation: {"confusion": np.eye(2)}),
    ),
    "misnamed metric": (
        "best-metric",
        lambda folder: run_of(folder, arguments=BEST | {"metric_for_best_model": "f1"}),
    ),
    "several sets": (
        "best-metric",
        lambda folder: run_of(folder, arguments=BEST, eval_dataset={"a": texts(), "b": texts(4)}),
    ),
    "decoding -100": ("metrics-step", lambda folder: run_of(folder, compute_metrics=decoding)),
    "argmax of a tuple": ("metrics-step", with_hidden_states),
    "preprocessing a tuple": (
        "metrics-step",
        lambda folder: with_hidden_states(
            folder, preprocess_logits_for_metrics=lambda logits, _: logits.float()
        ),
    ),
    "missing package": (
        "optimizer-step",
        lambda folder: run_of(folder, arguments={"optim": "lion_8bit"}),
    ),
    "on_save": ("callback-step", lambda folder: run_of(folder, callbacks=[raising_in("on_save")])),
    "on_evaluate": ("callback-step", lambda folder: run_of(folder, callbacks=[raising_in("on_evaluate")])),
    "generating": ("generate-step", generating),
}
# Whether the others fail depends on the release.
SOMETIMES = {"generation config", "transposed weight", "generating"}


@pytest.mark.parametrize("case", CRASHES)
def test_a_crash(case):
    code, build = CRASHES[case]
    error, report = really(build), outsan.rehearse(build)
    if error is None:
        assert case in SOMETIMES
        assert report.findings == ()
        return
    assert codes(report) == [(code, "error")], report
    assert type(error).__name__ in report.findings[0].message

    build = fixed(build, *report.findings)
    assert really(build) is None
    assert outsan.rehearse(build).findings == ()


def test_every_independent_failure_is_found_in_one_go():
    def build(folder):
        arguments = BEST | {"optim": "lion_8bit", "metric_for_best_model": "f1"}
        data = [*texts(), {"input_ids": torch.tensor([5, 99, 5])}]
        callbacks = [raising_in("on_save"), raising_in("on_train_end")]
        return run_of(
            folder,
            Wrapper(),
            arguments=arguments,
            train_dataset=data,
            callbacks=callbacks,
            compute_metrics=decoding,
        )

    report = outsan.rehearse(build)
    assert sorted(finding.code for finding in report.findings) == [
        *("bad-example", "best-metric", "callback-step", "callback-step"),
        *("metrics-step", "optimizer-step", "save-step"),
    ]
    assert "resume" in report.tried
    by_code = {finding.code: finding for finding in report.findings}
    assert (by_code["metrics-step"].file, by_code["metrics-step"].line) == (
        __file__,
        decoding.__code__.co_firstlineno + 2,
    )
    assert "eval_loss, eval_length" in by_code["best-metric"].message
    assert really(fixed(build, *report.findings)) is None


def refuse(*_):
    raise KeyError("mine")


@pytest.mark.newest
@pytest.mark.parametrize(
    ("name", "function"),
    [
        ("preprocess_logits_for_metrics", refuse),
        ("compute_metrics", refuse),
        ("compute_metrics", lambda _: None),
    ],
)
def test_a_metric_that_only_its_author_can_fix(name, function):
    def build(folder):
        return run_of(folder, arguments=BEST | {"metric_for_best_model": "accuracy"}, **{name: function})

    assert isinstance(really(build), Exception)
    report = outsan.rehearse(build)
    assert [(f.code, f.severity, f.path) for f in report.findings] == [("metrics-step", "error", name)]
    assert "best-metric" in report.skipped
    assert "resume" in report.tried


def test_a_run_without_checkpoints_is_only_warned_of_its_final_save():
    report = outsan.rehearse(lambda folder: run_of(folder, Wrapper(), arguments={"save_strategy": "no"}))
    assert codes(report) == [("save-step", "warning")]
    assert "resume" not in report.tried


def test_a_random_state_that_torch_refuses():
    report = outsan.rehearse(run_of)
    try:
        really_resumed(run_of)
    except pickle.UnpicklingError:
        assert codes(report) == [("resume-step", "error")]
    else:
        assert report.findings == ()
        return
    allowed = torch.serialization.get_safe_globals()
    try:
        build = fixed(run_of, *report.findings)
        uninterrupted, resumed = really_resumed(build)
        assert uninterrupted == resumed
        assert outsan.rehearse(build).findings == ()
    finally:
        torch.serialization.clear_safe_globals()
        torch.serialization.add_safe_globals(allowed)


def test_an_optimizer_that_cannot_step():
    def build(folder):
        model = gpt2()
        return run_of(folder, model, optimizers=(torch.optim.LBFGS(model.parameters()), None))

    report = outsan.rehearse(build)
    assert codes(report) == [("optimizer-step", "error")]
    assert "closure" in str(really(build)) or "not callable" in str(really(build))
    assert "resume" in report.tried


def with_nan_weight(folder):
    trainer = run_of(folder)
    trainer.model.transformer.ln_f.bias.data[0] = torch.nan
    return trainer


def frozen(folder):
    model = gpt2().requires_grad_(False)
    model.enable_input_require_grads()
    return run_of(folder, model)


def with_stale_optimizer(folder):
    return run_of(folder, optimizers=(torch.optim.AdamW(gpt2().parameters()), None))


def unlabelled(folder):
    return run_of(folder, data_collator=lambda rows: (b := collate(rows)) | {"labels": b["labels"] * 0 - 100})


def learns(build, folder):
    trainer = build(folder)
    before = trainer.model.lm_head.weight.clone()
    trainer.train()
    return trainer.model.lm_head.weight.isfinite().all() and not torch.equal(
        before, trainer.model.lm_head.weight
    )


@pytest.mark.parametrize(
    ("build", "code"),
    [
        (with_nan_weight, "non-finite-loss"),
        (frozen, "no-learning"),
        (with_stale_optimizer, "no-learning"),
        (unlabelled, "no-learning"),
    ],
)
def test_a_run_that_learns_nothing(tmp_path, build, code):
    assert not learns(build, tmp_path)
    report = outsan.rehearse(build)
    assert codes(report) == codes(outsan.check(build(tmp_path))) == [(code, "error")]
    if build is not unlabelled:  # Only the author knows what its labels should be.
        build = fixed(build, *report.findings)
        assert learns(build, tmp_path)
        assert outsan.rehearse(build).findings == ()


class OwnLoss(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
        output = model(input_ids=inputs["input_ids"])
        loss = nn.functional.cross_entropy(output.logits[:, :-1].transpose(1, 2), inputs["labels"][:, 1:])
        return (loss, output) if return_outputs else loss


@pytest.mark.parametrize("cls", [OwnLoss, transformers.Trainer])
def test_a_gradient_that_grows_with_accumulation(tmp_path, cls):
    def build(folder, steps=4):
        arguments = {"gradient_accumulation_steps": steps, "per_device_train_batch_size": 8 // steps}
        arguments |= {"optim": "sgd", "learning_rate": 0.1, "max_grad_norm": 0, "max_steps": 1}
        model = gpt2(resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
        return run_of(folder, model, cls, arguments=arguments, train_dataset=texts(1) * 8)

    def update(trainer):
        before = trainer.model.lm_head.weight.clone()
        trainer.train()
        return (trainer.model.lm_head.weight - before).norm().item()

    right = update(build(tmp_path, steps=1))
    report = outsan.rehearse(build)
    if update(build(tmp_path)) == pytest.approx(right, rel=1e-3):
        assert report.findings == ()
        return
    assert update(build(tmp_path)) == pytest.approx(4 * right, rel=1e-3)
    assert codes(report) == [("accumulation-scale", "warning")]
    assert "4.0 times" in report.findings[0].message
    build = fixed(build, *report.findings)
    assert update(build(tmp_path)) == pytest.approx(right, rel=1e-3)
    assert outsan.rehearse(build).findings == ()


def test_labels_that_peft_hides(tmp_path):
    def build(folder):
        model = peft.get_peft_model(gpt2(), peft.LoraConfig(target_modules=["c_attn"], fan_in_fan_out=True))
        return run_of(folder, model, arguments={"remove_unused_columns": False})

    report = outsan.rehearse(build)
    if "eval_loss" in build(tmp_path).evaluate():
        assert report.findings == ()
        return
    assert codes(report) == [("missing-loss", "warning")]
    assert "metrics" not in report.tried
    build = fixed(build, *report.findings)
    assert {"eval_loss", "eval_accuracy"} <= build(tmp_path).evaluate().keys()
    assert outsan.rehearse(build).findings == ()


def test_a_model_that_trains_and_cannot_generate(tmp_path):
    def build(folder):
        return run_of(folder, gpt2(StaleCache))

    def generate(trainer):
        return trainer.model.generate(torch.tensor([[5, 6]]), min_new_tokens=3, max_new_tokens=3)

    report = outsan.rehearse(build)
    assert outsan.check(build(tmp_path)).findings == ()
    try:
        generate(build(tmp_path))
    except AttributeError:
        assert codes(report) == [("generate-step", "warning")]
    else:
        assert report.findings == ()
    build = fixed(build, *report.findings)
    assert generate(build(tmp_path)).shape == (1, 5)
    assert outsan.rehearse(build).findings == ()


class Annealed(transformers.GPT2LMHeadModel):
    steps = 0

    def forward(self, input_ids, labels=None, **options):
        output = super().forward(input_ids, labels=labels, **options)
        if self.training:
            self.steps += 1
            output["loss"] = output.loss * self.steps
        return output


class Forgetful(torch.optim.AdamW):
    def load_state_dict(self, state_dict):
        super().load_state_dict(state_dict | {"state": {}})


def forgetting_the_optimizer(folder):
    model = gpt2()
    return run_of(folder, model, optimizers=(Forgetful(model.parameters(), lr=0.1), None))


def with_an_unsaved_random_weight(folder):
    config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["c_attn"], fan_in_fan_out=True)
    model = peft.get_peft_model(gpt2(), config)
    model.transformer.ln_f.bias.data = torch.tensor(np.random.default_rng().normal(size=8)).float()
    return run_of(folder, model, arguments={"label_names": ["labels"]})


def with_an_unseeded_split(folder):
    data = texts(200)
    return run_of(folder, train_dataset=[data[row] for row in np.random.default_rng().permutation(200)])


@pytest.mark.parametrize(
    ("build", "severity", "path"),
    [
        (lambda folder: run_of(folder, gpt2(Annealed)), "warning", ""),
        (forgetting_the_optimizer, "error", "optimizer"),
        (with_an_unsaved_random_weight, "error", "base_model.model.transformer.ln_f.bias"),
        (with_an_unseeded_split, "warning", "train_dataset"),
    ],
)
def test_a_resume_that_does_not_continue_the_run(build, severity, path):
    uninterrupted, resumed = really_resumed(build)
    assert uninterrupted != resumed
    found = [
        (f.code, f.severity, f.path) for f in outsan.rehearse(build).findings if f.code != "generate-step"
    ]
    assert found == [("resume-differs", severity, path)]
