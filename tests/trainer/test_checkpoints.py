"""Under `patch`, a resume and the best model restore every weight.

The oracle is a copy of the model's state, taken after each step of an unbroken run of the plain Trainer.
"""

import copy
import functools
import logging
from contextlib import suppress

import peft
import pytest
import safetensors.torch
import torch
import transformers

import outsan
from outsan.testing import example_batch, tiny_model
from tests.gate.runs import let_old_releases_resume
from tests.ranks import run_on_ranks
from tests.trainers import arguments, has_argument, llama

MAJOR, MINOR = map(int, transformers.__version__.split(".")[:2])
converts = pytest.mark.skipif(MAJOR < 5, reason="only transformers 5 splits and joins weights in a save")


@pytest.fixture(autouse=True)
def _resumable(monkeypatch):
    let_old_releases_resume(monkeypatch)


class States(transformers.TrainerCallback):
    def __init__(self):
        self.after = {}

    def on_step_end(self, args, state, control, model, **_):
        self.after[state.global_step] = copy.deepcopy(model.state_dict())


class EarliestIsBest(transformers.Trainer):
    def evaluate(self, *args, **kwargs):
        self.control.should_evaluate = False
        return {"eval_loss": float(self.state.global_step)}


def trainer_for(model, folder, batch=None, cls=EarliestIsBest, **options):
    """Three steps, each of which is saved. The first is the best."""
    batch = batch or dict.fromkeys(("input_ids", "labels"), torch.arange(3, 15).view(2, 6))
    settings = {"max_steps": 3, "learning_rate": 0.01, "eval_strategy": "steps", "eval_steps": 1}
    settings |= {"save_strategy": "steps", "save_steps": 1, "load_best_model_at_end": True}
    args = arguments(output_dir=str(folder), **settings | options)
    data = list(range(12))
    trainer = cls(model, args, lambda _: copy.deepcopy(batch), data, data, callbacks=[states := States()])
    trainer.states = states.after
    return trainer


def differing(one, other):
    assert one.keys() == other.keys()
    return [name for name in one if not torch.equal(one[name], other[name])]


def faults(build, folder, prepare):
    """Which of the best model and the resume are wrong, for trainers that `prepare` was applied to."""
    (unbroken := build(folder / "plain", load_best_model_at_end=False)).train()
    expected, found = unbroken.states, set()
    assert differing(expected[1], expected[3])
    first, second = (prepare(build(folder / name)) for name in ("first", "second"))
    with suppress(*(() if prepare is outsan.patch else (Exception,))):
        first.train()
    if differing(first.model.state_dict(), expected[1]):
        found.add("best")
    with suppress(*(() if prepare is outsan.patch else (Exception,))):
        second.train(str(folder / "plain" / "checkpoint-2"))
    if 3 not in second.states or differing(second.states[3], expected[3]):
        found.add("resume")
    return found


def plain_faults_that_patch_cures(build, folder):
    assert faults(build, folder / "patched", outsan.patch) == set()
    return faults(build, folder / "unpatched", lambda trainer: trainer)


def of_type(kind, saving=None, **overrides):
    original = tiny_model(kind, **overrides)
    batch = example_batch(original, rows=2, length=6)

    def build(folder, **options):
        model = copy.deepcopy(original)
        if saving:
            model.save_pretrained = functools.partial(model.save_pretrained, **saving)
        return trainer_for(model, folder, batch, **options)

    return build


@pytest.mark.parametrize(
    ("kind", "since"),
    [("vit", (5, 13)), ("mixtral", (5, 0)), ("llava", (4, 52)), ("t5", None)],
)
def test_an_architecture(tmp_path, kind, since):
    plain = plain_faults_that_patch_cures(of_type(kind), tmp_path)
    if since is None:
        assert plain == set()
    elif since <= (MAJOR, MINOR):
        assert plain == {"best", "resume"}


@converts
@pytest.mark.newest
def test_a_config_that_only_its_own_class_can_read(tmp_path):
    assert "resume" in plain_faults_that_patch_cures(of_type("deepseek_v4"), tmp_path)


@pytest.mark.parametrize("kind", ["mixtral", "llava"])
def test_shards(tmp_path, kind):
    plain_faults_that_patch_cures(of_type(kind, {"max_shard_size": 5000}), tmp_path)
    assert len(list((tmp_path / "patched" / "plain" / "checkpoint-2").glob("model-*"))) > 2


@converts
@pytest.mark.newest
def test_weights_that_are_computed_from_several_shards(tmp_path):
    build = of_type("axk2", {"max_shard_size": 2000})
    assert plain_faults_that_patch_cures(build, tmp_path) == {"best", "resume"}


@pytest.mark.skipif(not has_argument("save_safetensors"), reason="transformers 5 writes only safetensors")
def test_pickled_shards(tmp_path):
    build = functools.partial(of_type("llava", {"max_shard_size": 50_000}), save_safetensors=False)
    assert faults(build, tmp_path, outsan.patch) == set()


@converts
def test_a_checkpoint_by_the_models_own_names(tmp_path):
    assert (
        plain_faults_that_patch_cures(of_type("mixtral", {"save_original_format": False}), tmp_path) == set()
    )


@converts
def test_a_checkpoint_that_this_model_would_save_otherwise(tmp_path):
    (first := of_type("mixtral", {"max_shard_size": 5000})(tmp_path / "first")).train()
    first.model.load_state_dict(first.states[3])
    type(first.model).save_pretrained(first.model, tmp_path / "start", save_original_format=False)
    model = type(first.model).from_pretrained(tmp_path / "start")
    outsan.patch(trainer_for(model, tmp_path))._load_from_checkpoint(str(tmp_path / "first" / "checkpoint-2"))
    assert differing(model.state_dict(), first.states[2]) == []


@converts
def test_tied_weights_stay_tied_and_nothing_false_is_logged(tmp_path, caplog):
    trainer = outsan.patch(of_type("mixtral", tie_word_embeddings=True)(tmp_path))
    weights, logger = list(trainer.model.parameters()), logging.getLogger("transformers.trainer")
    logger.addHandler(caplog.handler)
    try:
        trainer.train()
    finally:
        logger.removeHandler(caplog.handler)
    assert differing(trainer.model.state_dict(), trainer.states[1]) == []
    assert list(map(id, trainer.model.parameters())) == list(map(id, weights))
    assert trainer.model.lm_head.weight is trainer.model.model.embed_tokens.weight
    assert "experts" not in caplog.text
    assert "load_state_dict" not in vars(trainer.model)


@converts
@pytest.mark.newest
def test_an_override_that_calls_trainers_method(tmp_path):
    class Logging(EarliestIsBest):
        def _load_from_checkpoint(self, checkpoint, model=None):
            super()._load_from_checkpoint(checkpoint, model)

        def _load_best_model(self):
            super()._load_best_model()

    build = functools.partial(of_type("mixtral"), cls=Logging)
    assert plain_faults_that_patch_cures(build, tmp_path) == {"best", "resume"}


@pytest.mark.newest
def test_an_override_with_its_own_way_is_left_alone(tmp_path):
    class KeepsTheLast(EarliestIsBest):
        def _load_best_model(self):
            pass

    (trainer := outsan.patch(trainer_for(llama(), tmp_path, cls=KeepsTheLast))).train()
    assert differing(trainer.model.state_dict(), trainer.states[3]) == []


def lora(**options):
    return peft.LoraConfig(target_modules=["q_proj", "v_proj"], init_lora_weights=False, **options)


def beside_a_reference():
    model = peft.get_peft_model(llama(), lora())
    model.add_adapter("reference", lora())
    model.set_adapter("default")
    return model


def second_is_active():
    model = beside_a_reference()
    model.set_adapter("reference")
    return model


def both_are_active():
    model = beside_a_reference()
    model.base_model.set_adapter(["default", "reference"])
    return model


def compiled():
    """It has the wrapper of `torch.compile`, and runs eagerly, which is quicker."""
    model = torch.compile(inner := peft.get_peft_model(llama(), lora()))
    vars(model)["forward"] = inner.forward
    return model


def added_in_place():
    (model := llama()).add_adapter(lora())
    return model


ADAPTERS = {
    "default": (lambda: peft.get_peft_model(llama(), lora(modules_to_save=["lm_head"])), set()),
    "prompt": (
        lambda: peft.get_peft_model(
            llama(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
        ),
        set(),
    ),
    "named": (lambda: peft.get_peft_model(llama(), lora(), adapter_name="mine"), {"best"}),
    "beside a reference": (beside_a_reference, set()),
    "the second is active": (second_is_active, {"best"}),
    "both are active": (both_are_active, {"best", "resume"}),
    "added in place": (added_in_place, {"best", "resume"}),
}


@pytest.mark.parametrize("case", ADAPTERS)
def test_adapters(tmp_path, case):
    make, always = ADAPTERS[case]
    plain = plain_faults_that_patch_cures(lambda folder, **o: trainer_for(make(), folder, **o), tmp_path)
    assert plain >= always


def test_a_compiled_adapter(tmp_path):
    trainer_for(compiled(), tmp_path).save_model()
    if all(map(safetensors.torch.load_file, tmp_path.glob("*.safetensors"))):
        plain_faults_that_patch_cures(lambda folder, **o: trainer_for(compiled(), folder, **o), tmp_path)
    else:  # The newest versions save it empty.
        with pytest.raises(outsan.OutsanError, match=r"lora_A.* torch_compile=True"):
            outsan.patch(trainer_for(compiled(), tmp_path)).train()


@pytest.mark.newest
def test_only_a_resume_adds_an_adapter_that_the_model_lacks(tmp_path):
    (first := trainer_for(beside_a_reference(), tmp_path)).train()
    second = outsan.patch(trainer_for(peft.get_peft_model(llama(), lora()), tmp_path))
    second.state.best_model_checkpoint = first.state.best_model_checkpoint
    second._load_best_model()
    assert list(second.model.peft_config) == ["default"]
    second.train(str(tmp_path / "checkpoint-2"))
    assert differing(second.states[3], first.states[3]) == []


def test_a_trained_weight_that_the_adapters_save_lacks(tmp_path):
    def build():
        model = peft.get_peft_model(llama(), lora())
        model.get_base_model().model.norm.requires_grad_()
        return trainer_for(model, tmp_path)

    (plain := build()).train()
    assert differing(plain.model.state_dict(), plain.states[1]) == ["base_model.model.model.norm.weight"]
    for checkpoint in (str(tmp_path / "checkpoint-2"), None):
        with pytest.raises(outsan.OutsanError, match=r"^base_model\S+norm.weight cannot .* modules_to_save"):
            outsan.patch(build()).train(checkpoint)
    outsan.unpatch(outsan.patch(build())).train()


def resume_after(change, build, folder, prepare=outsan.patch):
    """Resume from a checkpoint whose tensors `change` has edited."""
    (first := build(folder)).train()
    tensors = safetensors.torch.load_file(file := folder / "checkpoint-2" / "model.safetensors")
    tensors = {key: tensor.clone() for key, tensor in tensors.items()}
    change(tensors)
    safetensors.torch.save_file(tensors, file, {"format": "pt"})
    (second := prepare(build(folder / "second", load_best_model_at_end=False))).train(str(file.parent))
    return differing(first.states[3], second.states[3])


def with_a_frozen_norm(folder, **options):
    (model := llama()).model.norm.requires_grad_(False)
    return trainer_for(model, folder, **options)


def test_a_missing_weight_is_named(tmp_path):
    def change(tensors):
        del tensors["lm_head.weight"]

    assert resume_after(change, with_a_frozen_norm, tmp_path / "plain", lambda trainer: trainer)
    with pytest.raises(outsan.OutsanError, match=r"^lm_head.weight cannot be restored from .*checkpoint-2"):
        resume_after(change, with_a_frozen_norm, tmp_path)


def test_a_frozen_weight_may_be_left_out_but_not_misnamed(tmp_path):
    def rename(tensors):
        tensors["final_norm.weight"] = tensors.pop("model.norm.weight")

    assert resume_after(lambda t: t.pop("model.norm.weight"), with_a_frozen_norm, tmp_path / "left out") == []
    with pytest.raises(outsan.OutsanError, match=r"^model.norm.weight cannot .* holds final_norm.weight"):
        resume_after(rename, with_a_frozen_norm, tmp_path)


@converts
@pytest.mark.parametrize("fault", ["missing", "of one row"])
def test_a_faulty_expert_is_named(tmp_path, fault):
    def change(tensors):
        expert = tensors.pop(key := "model.layers.0.block_sparse_moe.experts.1.w1.weight")
        if fault == "of one row":  # A copy would broadcast it.
            tensors[key] = expert[:1].clone()

    with pytest.raises(outsan.OutsanError, match=r"^model.layers.0.mlp.experts.gate_up_proj cannot be"):
        resume_after(change, of_type("mixtral"), tmp_path)


def test_a_best_checkpoint_that_is_gone(tmp_path):
    def load(trainer):
        trainer.state.best_model_checkpoint = str(tmp_path / "checkpoint-1")
        trainer._load_best_model()

    load(trainer_for(llama(), tmp_path))
    with pytest.raises(outsan.OutsanError, match="save_on_each_node"):
        load(outsan.patch(trainer_for(llama(), tmp_path)))


def faults_on_a_rank(folder):
    with pytest.MonkeyPatch.context() as monkeypatch:
        let_old_releases_resume(monkeypatch)
        return plain_faults_that_patch_cures(of_type("mixtral"), folder)


@pytest.mark.newest
def test_two_ranks(tmp_path):
    assert run_on_ranks(2, faults_on_a_rank, tmp_path) == [{"best", "resume"}] * 2
