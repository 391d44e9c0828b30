"""A folder is never taken for another model's, also where rounding or sampling hides the difference."""

import contextlib

import peft
import pytest
import torch
import transformers

import outsan
from outsan import Predictions
from tests.predictions import released
from tests.predictions.test_folder import contents, stored
from tests.ranks import run_on_ranks
from tests.same import assert_same
from tests.trainers import collate, llama, make_trainer, texts

DATA = texts([3, 5, 4, 6])
SAMPLING = {"do_sample": True, "max_new_tokens": 4, "min_new_tokens": 4}


def predict(folder, model, sampling=False, collator=collate, batch_size=2):
    args = {
        "label_names": ["labels"],
        "predict_with_generate": sampling,
        "per_device_eval_batch_size": batch_size,
    }
    data = texts([3, 5, 4, 6], labels=not sampling)
    trainer = make_trainer(model, data, cls=transformers.Seq2SeqTrainer, args=args, data_collator=collator)
    return outsan.predict(trainer, folder=folder, **SAMPLING if sampling else {})


def lora():
    config = {"task_type": "CAUSAL_LM", "r": 2, "lora_alpha": 1, "init_lora_weights": False}
    model = peft.get_peft_model(llama(), peft.LoraConfig(**config))
    model.add_adapter("other", peft.LoraConfig(**config))
    return model.bfloat16().eval()


@contextlib.contextmanager
def other_adapter(model):
    model.set_adapter("other")
    yield
    model.set_adapter("default")


@contextlib.contextmanager
def halved(model):
    layers = [each for each in model.modules() if isinstance(each, peft.tuners.lora.LoraLayer)]
    for layer in layers:
        layer.set_scale("default", 0.5)
    yield
    for layer in layers:
        layer.set_scale("default", 1)


@pytest.mark.parametrize("sampling", [False, True])
def test_the_active_adapters_are_part_of_the_model(tmp_path, sampling):
    model = lora()
    first, before = list(predict(tmp_path, model, sampling)), contents(tmp_path)
    for change in (type(model).disable_adapter, other_adapter, halved):
        with change(model), pytest.raises(outsan.OutsanError, match=r"other adapters\. Pass a new folder"):
            predict(tmp_path, model, sampling)
    assert contents(tmp_path) == before
    for same in (model, lora()):
        assert_same(list(predict(tmp_path, same, sampling, batch_size=3)), first)


def test_a_learned_prompt_is_an_adapter(tmp_path):
    config = peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=1)
    model = peft.get_peft_model(llama(), config).bfloat16()
    trainer = make_trainer(model, texts([9] * 2, labels=False))
    assert_same(*(list(outsan.predict(trainer, folder=tmp_path)) for _ in range(2)))
    with model.disable_adapter(), pytest.raises(outsan.OutsanError, match="Pass a new folder"):
        outsan.predict(trainer, folder=tmp_path)


def steered(strength):
    model = llama().bfloat16()
    model.model.norm.register_forward_hook(lambda _, __, output: output * strength)
    return model


CHANGES = {
    "config": lambda changed: llama(rms_norm_eps=1e-5 if changed else 1e-6).bfloat16(),
    "hook": lambda changed: steered(1.02 if changed else 1.01),
}


@pytest.mark.parametrize("sampling", [False, True])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_within_the_rounding_of_bfloat16_is_refused(tmp_path, change, sampling):
    build = CHANGES[change]
    with torch.no_grad():
        one, other = (build(changed)(DATA[1]["input_ids"][None]).logits.float() for changed in (False, True))
    assert 0 < (one - other).norm() / one.norm() < 0.03
    assert_same(*(list(predict(tmp_path, build(False), sampling)) for _ in range(2)))
    with pytest.raises(outsan.OutsanError, match="made by another model"):
        predict(tmp_path, build(True), sampling)


def test_settings_without_an_effect_may_change(tmp_path):
    model = llama().bfloat16()
    first = list(predict(tmp_path, model))
    model.config.note, model.calls = "for the second run", 7
    assert_same(list(predict(tmp_path, model)), first)


def test_sampled_sequences_for_other_prompts_are_refused(tmp_path):
    predict(tmp_path, llama(), True)
    with pytest.raises(outsan.OutsanError, match="from other inputs"):
        predict(
            tmp_path, llama(), True, lambda rows: {name: each[:, :5] for name, each in collate(rows).items()}
        )


def test_a_sampled_folder_resumes_on_a_machine_that_draws_other_numbers(tmp_path, monkeypatch):
    first = list(predict(tmp_path, llama(), True))
    multinomial = torch.multinomial
    monkeypatch.setattr(torch, "multinomial", lambda *args, **kwargs: multinomial(*args, **kwargs) // 2)
    with pytest.raises(outsan.OutsanError, match="with the same seed this trainer draws others"):
        predict(tmp_path, llama(), True)
    monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: "another")
    assert_same(list(predict(tmp_path, llama(), True)), first)
    with pytest.raises(outsan.OutsanError, match="made by another model"):
        predict(tmp_path, llama(rms_norm_eps=1e-5), True)


def test_the_fixed_seed_leaves_no_trace(tmp_path):
    def run(folder, seed):
        trainer = make_trainer(
            llama(), DATA, cls=transformers.Seq2SeqTrainer, args={"predict_with_generate": True}
        )
        torch.manual_seed(seed)
        return [
            each.tolist() for each in outsan.predict(trainer, folder=folder, **SAMPLING).column("sequences")
        ]

    assert run(tmp_path / "one", 1) == run(None, 1) != run(tmp_path / "other", 2)


def resumed_on_ranks(folder):
    model = lora()
    with model.disable_adapter(), pytest.raises(outsan.OutsanError, match="other adapters"):
        predict(folder, model, True)
    return predict(folder, model, True).complete


@pytest.mark.newest
def test_a_sampled_folder_resumes_on_other_ranks(tmp_path):
    predict(tmp_path, lora(), True)
    max(tmp_path.glob("shard-*")).unlink()
    assert run_on_ranks(2, resumed_on_ranks, tmp_path) == [True] * 2
    min(tmp_path.glob("shard-*")).unlink()
    assert run_on_ranks(2, resumed_on_ranks, tmp_path) == [True] * 2
    assert stored(tmp_path) == [0, 1, 2, 3]


@pytest.mark.parametrize("commit", released.COMMITS)
def test_an_earlier_folder_resumes_only_with_its_own_adapter(tmp_path, commit):
    folder, model = released.copy_of(f"{commit}-adapters", tmp_path), released.with_adapters()
    before = contents(folder)
    for change in (type(model).disable_adapter, other_adapter):
        with change(model), pytest.raises(outsan.OutsanError, match="does not record its adapters"):
            released.predict_with_adapters(folder, model=model)
    assert contents(folder) == before
    assert not Predictions.load(folder, partial=True).complete
    found = released.predict_with_adapters(folder, model=model).column("logits")
    assert contents(folder).items() > before.items()
    for logits, example in zip(found, released.DATA, strict=True):
        assert_same(logits, released.with_adapters()(example["input_ids"][None])["logits"][0].detach())


@pytest.mark.parametrize("commit", released.COMMITS)
def test_an_earlier_folder_of_random_values_resumes(tmp_path, commit):
    folder = released.copy_of(f"{commit}-draws", tmp_path)
    before = contents(folder)
    with pytest.warns(outsan.OutsanWarning, match="made with these weights, examples and arguments"):
        assert released.predict_draws(folder).complete
    assert contents(folder).items() > before.items()
