"""Weights that should learn and do not, and evaluations that lose rows."""

import operator

import pytest
import torch
import transformers
from torch import nn

import outsan
from tests.gate import runs
from tests.gate.runs import codes, fixed, gpt2, run_of, texts
from tests.gate.toys import Tagger, found, trainer_for

ONLY_TRAINING = {"eval_strategy": "no", "save_strategy": "no"}


@pytest.fixture(autouse=True)
def _resumable(monkeypatch):
    runs.let_old_releases_resume(monkeypatch)


def share_that_moves(trainer, name):
    weight = operator.attrgetter(name)(trainer.model)
    before = weight.detach().clone()
    trainer.train()
    return (weight != before).float().mean().item()


def with_a_new_head(folder, optimizer_first=True, frozen=False):
    model = Tagger()
    optimizer = torch.optim.AdamW(model.parameters())
    model.head = nn.Linear(8, 32).requires_grad_(not frozen)
    optimizer = optimizer if optimizer_first else torch.optim.AdamW(model.parameters())
    return trainer_for(model, folder, optimizers=(optimizer, None))


def test_an_optimizer_that_was_built_before_the_head_was_replaced(tmp_path):
    assert share_that_moves(with_a_new_head(tmp_path), "head.weight") == 0
    report = outsan.rehearse(with_a_new_head)
    assert found(report) == [("untrained-weights", "error", "head.weight")]
    assert "288 values" in report.findings[0].message
    build = fixed(with_a_new_head, *report.findings)
    assert share_that_moves(build(tmp_path), "head.weight") == 1
    assert outsan.rehearse(build).findings == ()


class Stacked(Tagger):
    def __init__(self, container):
        super().__init__()
        self.layers = container([nn.Linear(8, 8)])

    layer = property(lambda self: self.layers[0])

    def encode(self, input_ids):
        return self.layer(super().encode(input_ids))


@pytest.mark.newest
def test_layers_in_a_plain_list(tmp_path):
    assert share_that_moves(trainer_for(Stacked(list), tmp_path), "layer.weight") == 0
    report = outsan.rehearse(lambda folder: trainer_for(Stacked(list), folder))
    assert found(report) == [("untrained-weights", "error", "layers.0.weight")]
    assert "nn.ModuleList" in report.findings[0].fix
    assert outsan.rehearse(lambda folder: trainer_for(Stacked(nn.ModuleList), folder)).findings == ()


class OwnGroups(transformers.Trainer):
    def create_optimizer(self, *_):
        self.optimizer = torch.optim.AdamW(self.model.embed.parameters())
        return self.optimizer


class TwoOptimizers(OwnGroups):
    def training_step(self, model, *args, **kwargs):
        loss = super().training_step(model, *args, **kwargs)
        torch.optim.SGD(model.head.parameters(), lr=1e-3 * (self.state.global_step > 3)).step()
        return loss


@pytest.mark.newest
def test_a_trainer_whose_own_optimizer_leaves_weights_out(tmp_path):
    assert share_that_moves(trainer_for(Tagger(), tmp_path, OwnGroups), "head.weight") == 0
    report = outsan.rehearse(lambda folder: trainer_for(Tagger(), folder, OwnGroups))
    assert found(report) == [("untrained-weights", "error", "head.weight")]


def in_bfloat16(rate, **arguments):
    settings = ONLY_TRAINING | {"learning_rate": rate, "bf16": True} | arguments
    return lambda folder: run_of(folder, gpt2().bfloat16(), arguments=settings, eval_dataset=None)


def test_updates_that_round_away(tmp_path):
    build = in_bfloat16(1e-6)
    assert share_that_moves(build(tmp_path), "lm_head.weight") < 0.1
    report = outsan.rehearse(build)
    assert codes(report) == [("lost-updates", "warning")]
    assert "peak learning rate of 1e-06" in report.findings[0].message
    build = fixed(build, *report.findings)
    assert share_that_moves(build(tmp_path), "lm_head.weight") > 0.9
    assert outsan.rehearse(build).findings == ()


@pytest.mark.newest
def test_norms_that_stay_at_one_while_the_rest_learns(tmp_path):
    """speculators pull request 765."""
    build, norm = in_bfloat16(1e-3), "transformer.ln_f.weight"
    assert share_that_moves(build(tmp_path), "lm_head.weight") > 0.9
    assert share_that_moves(build(tmp_path), norm) == 0
    (finding,) = outsan.rehearse(build).findings
    assert (finding.code, "ln_1.weight (and 2 more) does not move" in finding.message) == (
        "lost-updates",
        True,
    )
    assert share_that_moves(fixed(build, finding)(tmp_path), norm) == 1


SOUND = {
    "an optimizer built last": lambda folder: with_a_new_head(folder, optimizer_first=False),
    "a head frozen on purpose": lambda folder: with_a_new_head(folder, frozen=True),
    "a second optimizer, still warming up": lambda folder: trainer_for(Tagger(), folder, TwoOptimizers),
    "bfloat16 with a high peak after a long warm-up": in_bfloat16(2e-2, max_steps=5000, warmup_steps=4000),
}


@pytest.mark.newest
@pytest.mark.parametrize("name", SOUND)
def test_a_look_alike_has_no_finding(name):
    assert outsan.rehearse(SOUND[name]).findings == ()


class BareLogits(transformers.Trainer):
    def compute_loss(self, model, inputs, return_outputs=False, **_):
        output = model(**inputs)
        return (output.loss, output.logits) if return_outputs else output.loss


def evaluating(cls=None, size=4, **arguments):
    arguments |= {"per_device_eval_batch_size": size, "save_strategy": "no"}
    parts = {"eval_dataset": texts(12), "compute_metrics": lambda rows: {"rows": len(rows.predictions)}}
    return lambda folder: run_of(folder, cls=cls, arguments=arguments, **parts)


@pytest.mark.parametrize(
    ("build", "rows", "severity"),
    [(evaluating(BareLogits), 9, "error"), (evaluating(size=5, dataloader_drop_last=True), 10, "warning")],
    ids=["a bare tensor", "dataloader_drop_last"],
)
def test_an_evaluation_that_loses_rows(tmp_path, build, rows, severity):
    assert build(tmp_path).evaluate()["eval_rows"] == rows
    report = outsan.rehearse(build)
    assert codes(report) == [("rows-lost", severity)]
    build = fixed(build, *report.findings)
    assert build(tmp_path).evaluate()["eval_rows"] == 12
    assert outsan.rehearse(build).findings == ()
