"""The findings about training, each beside what the unpatched Trainer really does."""

import pytest
import torch
import transformers
from torch import nn

import outsan
from outsan.testing import tiny_model
from tests.founding import with_lora
from tests.gate.runs import gpt2, really, run_of
from tests.gate.toys import Contrastive, Tagger, apply, bert, collate, examples, found, trainer_for


def without_attention_dropout():
    model = tiny_model("llama")
    for layer in model.model.layers:
        del layer.self_attn.attention_dropout
    return model


class Attention(nn.Module):
    """The shape of StableLM's remote code: the kernel's subclass reads what its parent never set."""

    def __init__(self, gated=False):
        super().__init__()
        self.gated = gated
        if gated:
            self.gate = nn.Sigmoid()

    def forward(self, hidden):
        if hasattr(self, "adapter"):
            hidden = self.adapter(hidden)
        if self.gated and self.training:
            hidden = self._gradient_checkpointing_func(self.gate, hidden)
        return hidden


class FlashAttention2(Attention):
    def forward(self, hidden):
        import a_kernel_that_is_not_installed

        return a_kernel_that_is_not_installed.attend(hidden, self._rate())

    def _rate(self):
        return self.attention_dropout if self.training else 0.0


def with_attention(cls):
    model = Tagger()
    model.drop = cls()
    return model


def test_an_unset_attribute_is_found_by_the_training_step(tmp_path):
    trainer = trainer_for(without_attention_dropout(), tmp_path)
    report = outsan.check(trainer)
    assert found(report) == [("unset-attribute", "error", "model.layers.0.self_attn.attention_dropout")]
    assert "has no attribute 'attention_dropout'" in report.findings[0].message
    with pytest.raises(AttributeError, match="attention_dropout"):
        trainer.train()

    apply(report.findings[-1], trainer)
    assert outsan.check(trainer).findings == ()
    assert trainer.train().training_loss > 0


def test_an_unset_attribute_is_found_in_the_source_where_no_step_runs(tmp_path):
    report = outsan.check(
        trainer_for(without_attention_dropout(), tmp_path, train_dataset=None, eval_dataset=None)
    )
    assert found(report) == [("unset-attribute", "warning", "model.layers.0.self_attn.attention_dropout")]


def test_an_unset_attribute_is_found_behind_a_kernel_that_cannot_run(tmp_path):
    report = outsan.check(trainer_for(with_attention(FlashAttention2), tmp_path))
    finding = report.findings[-1]
    assert found(report)[-1] == ("unset-attribute", "error", "drop.attention_dropout")
    assert (finding.file, finding.line) == (__file__, FlashAttention2._rate.__code__.co_firstlineno + 1)


def test_an_unset_attribute_is_found_in_a_kernel_that_this_machine_does_not_choose(tmp_path):
    report = outsan.check(trainer_for(with_attention(Attention), tmp_path))
    assert found(report) == [("unset-attribute", "warning", "drop.attention_dropout")]
    assert report.findings[0].message.startswith("FlashAttention2 reads self.attention_dropout")


def test_adapters_raise_no_false_alarm(tmp_path):
    trainer = trainer_for(with_lora(tiny_model("llama")), tmp_path, arguments={"label_names": ["labels"]})
    assert outsan.check(trainer).findings == ()


def test_a_module_without_source_is_skipped():
    namespace = {"__name__": "typed_in"}
    exec("import torch\nclass Typed(torch.nn.Module):\n def forward(self): return self.x", namespace)
    assert "Typed" in outsan.check(namespace["Typed"]()).skipped["unset-attribute"]


def test_a_last_batch_of_one_example(tmp_path):
    class Normed(Tagger):
        def __init__(self):
            super().__init__()
            self.norm = nn.BatchNorm1d(8)

        def encode(self, input_ids):
            hidden = self.embed(input_ids)
            return hidden + self.norm(hidden[:, 0])[:, None]

    trainer = trainer_for(Normed(), tmp_path, train_dataset=examples([4] * 101), arguments={"max_steps": 51})
    assert found(outsan.check(trainer)) == [("train-step", "error", "norm")]
    with pytest.raises(ValueError, match="more than 1 value"):
        trainer.train()


def test_a_fault_of_the_forward_pass_is_one_finding(tmp_path):
    def build(folder):
        model = gpt2()
        model.transformer.ln_f.register_forward_pre_hook(lambda *_: {}["scale"])
        return run_of(folder, model, arguments={"save_strategy": "no"})

    assert isinstance(really(build), KeyError)
    for report in (outsan.check(build(tmp_path)), outsan.rehearse(build)):
        assert found(report) == [("train-step", "error", "transformer")]
        assert "as the training step" in report.skipped["eval-step"]


def test_checkpointing_is_switched_on_as_train_would(tmp_path):
    class Refusing(Tagger):
        checkpointing = False

        def gradient_checkpointing_enable(self, gradient_checkpointing_kwargs=None, **others):
            self.checkpointing = True

        def encode(self, input_ids):
            assert not self.checkpointing
            return super().encode(input_ids)

    trainer = trainer_for(Refusing(), tmp_path, arguments={"gradient_checkpointing": True})
    assert found(outsan.check(trainer)) == [("train-step", "error", "")]
    assert not trainer.model.checkpointing
    with pytest.raises(AssertionError):
        trainer.train()


def test_an_outdated_override_is_an_error_exactly_where_it_fails(tmp_path):
    class Outdated(transformers.Trainer):
        def training_step(self, model, inputs):
            return super().training_step(model, inputs)

    trainer = trainer_for(Tagger(), tmp_path, Outdated)
    report = outsan.check(trainer)
    try:
        trainer.train()
    except TypeError:
        assert found(report) == [("train-step", "error", "")]
    else:
        assert report.ok


def test_a_step_may_read_the_schedule(tmp_path):
    class Annealed(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            assert self.state.global_step / self.state.max_steps <= 1
            assert self.lr_scheduler.get_last_lr()
            return super().compute_loss(*args, **kwargs)

    assert outsan.check(trainer_for(Tagger(), tmp_path, Annealed, eval_dataset=None)).ok


@pytest.mark.parametrize("fix", ["printed", "patch", "no broadcast", "one forward"])
def test_an_overwritten_buffer_is_found_in_one_process(tmp_path, fix):
    """tests/trainer/test_ddp.py compares the severity with what two real processes do."""
    trainer = trainer_for(bert(), tmp_path, Contrastive, eval_dataset=None)
    (finding,) = outsan.check(trainer).findings
    assert (finding.code, finding.path) == ("ddp-buffer", "embeddings.position_ids")

    if fix == "printed":
        apply(finding, trainer)
    elif fix == "patch":
        outsan.patch(trainer)
    elif fix == "no broadcast":
        trainer.args.ddp_broadcast_buffers = False
    else:
        trainer.compute_loss = lambda model, inputs, **_: model(inputs["input_ids"])[0].sum()
    assert outsan.check(trainer).findings == ()


def test_a_model_by_itself_is_warned_of_an_overwritten_buffer():
    model, batch = bert(), {"input_ids": torch.ones(2, 3, dtype=torch.long)}
    assert found(outsan.check(model, batch)) == [("ddp-buffer", "warning", "embeddings.position_ids")]
    assert outsan.check(outsan.ddp_safe(model), batch).findings == ()


def test_a_model_by_itself_with_a_loss_of_nan():
    model = Tagger()
    model.head.bias.data[0] = torch.nan
    assert found(outsan.check(model, collate(examples()))) == [("non-finite-loss", "error", "head.bias")]


def test_a_gradient_of_nan_behind_a_finite_loss(tmp_path):
    class Root(Tagger):
        def encode(self, input_ids):
            return (self.embed(input_ids) * 0).sqrt()

    (finding,) = outsan.check(trainer_for(Root(), tmp_path)).findings
    assert finding.message == "In a training step, the gradient of embed.weight is nan."


def test_several_gpus_get_the_model_that_train_gives_them(tmp_path):
    class Recording(transformers.Trainer):
        def compute_loss(self, model, *args, **kwargs):
            seen.add(type(model))
            return super().compute_loss(model, *args, **kwargs)

    seen, trainer = set(), trainer_for(Tagger(), tmp_path, Recording, eval_dataset=None)
    trainer.args._n_gpu = 2  # Without GPUs, DataParallel calls the module as it is.
    assert outsan.check(trainer).ok
    assert seen == {nn.DataParallel}
    trainer.train()
    assert seen == {nn.DataParallel}


def test_an_edited_input():
    batch = torch.tensor([[-1.0, 1.0]])
    report = outsan.check(nn.Sequential(nn.ReLU(inplace=True), nn.Linear(2, 1)), batch)
    assert found(report) == [("input-mutated", "warning", "")]
    assert report.findings[0].file is None
    assert batch.tolist() == [[-1.0, 1.0]]
