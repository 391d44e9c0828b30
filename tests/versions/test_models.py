"""A model against itself, with a change planted in it to stand for another release."""

import pytest
import torch

from outsan.versions import behaviour, checkpoints, weights
from outsan.versions.results import Incomparable, Result

pytestmark = pytest.mark.newest


@pytest.fixture(scope="module")
def contrast(tmp_path_factory):
    baselines = {}

    def contrast(model_type, change):
        if model_type not in baselines:
            folder = str(tmp_path_factory.mktemp(model_type))
            checkpoints.save_twin(model_type, folder)
            baselines[model_type] = folder, checkpoints.record(*checkpoints.load(folder, None), Result("old"))
        folder, baseline = baselines[model_type]
        model, _, loaded = checkpoints.load(folder, None)
        replaced = change(model)
        loaded = replaced if isinstance(replaced, weights.Load) else loaded
        checkpoints.contrast(model, loaded, baseline, result := Result("new"))
        result.decide()
        return result

    return contrast


def scale(module, factor):
    module.register_forward_hook(lambda module, inputs, output: output * factor)


def causes(result):
    return {each.kind: each.cause for each in result.differences}


@pytest.mark.parametrize(
    ("model_type", "name"),
    [
        ("llama", "model.layers.1.self_attn.q_proj"),
        ("gpt2", "transformer.h.0.mlp.act"),
        ("mixtral", "model.layers.0.post_attention_layernorm"),
        ("gemma2", "model.layers.1.mlp.gate_proj"),
        ("mamba", "backbone.layers.0.mixer.out_proj"),
        ("bert", "bert.encoder.layer.0.attention.self.value"),
        ("t5", "encoder.block.1.layer.1.DenseReluDense.wi"),
        ("whisper", "model.encoder.layers.0.fc1"),
        ("vit", "vit.layernorm"),
        ("llava", "model.multi_modal_projector.linear_1"),
    ],
)
def test_a_change_of_one_percent_is_traced_to_its_module(contrast, model_type, name):
    assert contrast(model_type, lambda model: None).verdict == "same"
    result = contrast(model_type, lambda model: scale(model.get_submodule(name), 1.01))
    assert result.verdict == "differs"
    assert causes(result)["output"].startswith(f"the module {name} (")


def test_a_difference_that_is_undone_is_not_the_cause(contrast):
    def move_a_factor(model):
        scale(model.model.layers[0].mlp.up_proj, 4)
        model.model.layers[0].mlp.down_proj.register_forward_pre_hook(lambda _, inputs: (inputs[0] / 4,))

    def and_plant(model):
        move_a_factor(model)
        scale(model.model.layers[1].mlp, 1.01)

    assert contrast("llama", move_a_factor).verdict == "same"
    assert causes(contrast("llama", and_plant))["output"].startswith("the module model.layers.1.mlp (")


def test_a_difference_that_nothing_reads_is_not_the_cause(contrast):
    def change(model):
        attention = model.model.layers[0].self_attn
        attention.register_forward_hook(lambda _, inputs, output: (output[0], output[0] + 1))
        scale(model.model.norm, 1.01)

    assert causes(contrast("llama", change))["output"].startswith("the module model.norm (")


def test_a_change_of_the_loss_alone(contrast):
    def change(model):
        model.register_forward_hook(lambda _, inputs, output: _double_loss(output))

    result = contrast("llama", change)
    assert [each.path for each in result.differences if each.kind == "output"] == ["loss"]
    assert causes(result) == dict.fromkeys(
        ["output", "gradient"], "the loss, as LlamaForCausalLM computes it"
    )


def _double_loss(output):
    if "loss" in output:
        output["loss"] = output["loss"] * 2


def test_a_change_of_the_gradients_alone(contrast):
    result = contrast("llama", lambda model: model.model.norm.weight.register_hook(lambda grad: grad * 1.01))
    assert [(each.path, each.cause) for each in result.differences] == [
        ("model.norm.weight", "the backward pass")
    ]


def test_a_change_of_generation_alone(contrast):
    def change(model):
        model.generation_config.suppress_tokens = list(range(100))

    assert causes(contrast("llama", change)) == {"tokens": "generate"}


def test_a_tie_between_two_tokens_is_no_difference():
    old = {"tokens": torch.tensor([[1, 2, 3]]), "lead": torch.tensor([[0.5, 1e-6, 0.5]])}
    assert not behaviour._of_tokens(old, {"tokens": torch.tensor([[1, 7, 8]])})
    assert behaviour._of_tokens(old, {"tokens": torch.tensor([[1, 2, 8]])})


@pytest.mark.parametrize(
    ("missing", "factor", "verdict", "text"),
    [
        ([], 2, "differs", "is loaded with other values"),
        (["model.norm.weight"], 2, "fails", "is newly initialised"),
    ],
)
def test_a_weight_that_loads_differently_is_the_cause(contrast, missing, factor, verdict, text):
    def change(model):
        model.model.norm.weight.data *= factor
        return weights.Load.of(model, {"missing_keys": missing, "mismatched_keys": []})

    result = contrast("llama", change)
    assert result.verdict == verdict
    assert causes(result)["output"].startswith(f"model.norm.weight {text}")


def test_a_renamed_module_is_still_traced(contrast):
    def change(model):
        mlp = model.model.layers[0].mlp
        mlp.renamed = mlp._modules.pop("up_proj")
        vars(mlp)["up_proj"] = mlp.renamed
        scale(mlp.renamed, 1.01)

    assert causes(contrast("llama", change))["output"].startswith("the module model.layers.0.mlp.renamed (")


def test_a_model_that_is_random_in_evaluation_is_not_called_different(contrast):
    def change(model):
        model.model.norm.register_forward_hook(lambda _, inputs, output: torch.dropout(output, 0.5, True))

    with pytest.raises(Incomparable, match="random"):
        contrast("llama", change)
