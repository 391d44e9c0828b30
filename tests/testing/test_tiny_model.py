import copy
import json
import random
import sys

import numpy as np
import pytest
import torch
import transformers

import outsan
from outsan.testing import example_batch, tiny_model


def needs(model_type):
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    return model_type


def module_names(model):
    return " ".join(type(module).__name__ for module in model.modules())


def test_it_is_the_same_on_every_call_and_leaves_the_random_state():
    def states():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    first = tiny_model("llama")
    torch.rand(1)
    before = states()
    second = tiny_model("llama")
    batch = example_batch(second)
    assert states() == before
    torch.testing.assert_close(first.state_dict(), second.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(batch, example_batch(first), rtol=0, atol=0)
    assert not second.training
    assert second.num_parameters() < 50_000


@pytest.mark.parametrize(
    ("model_type", "task", "name"),
    [
        ("bert", None, "BertForMaskedLM"),
        ("bart", None, "BartForConditionalGeneration"),
        ("gpt2", None, "GPT2LMHeadModel"),
        ("bart", "causal", "BartForCausalLM"),
        ("wav2vec2", None, "Wav2Vec2ForCTC"),
    ],
)
def test_the_task_chooses_the_head(model_type, task, name):
    assert type(tiny_model(model_type, task)).__name__ == name


def test_a_causal_bert_does_not_look_ahead():
    model = tiny_model("bert", "causal")
    logits = model(torch.tensor([[5, 6, 7], [5, 6, 8]])).logits
    torch.testing.assert_close(logits[0, :2], logits[1, :2], rtol=0, atol=0)


@pytest.mark.parametrize(
    ("model_type", "kinds"),
    [
        ("jamba", ["MambaDecoderLayer", "AttentionDecoderLayer", "SparseMoeBlock"]),
        ("bamba", ["BambaMixer", "BambaAttention"]),
        ("lfm2", ["ShortConv", "Lfm2Attention"]),
        ("qwen3_next", ["GatedDeltaNet", "Qwen3NextAttention"]),
        ("recurrent_gemma", ["RecurrentBlock", "Attention"]),
    ],
)
def test_a_hybrid_keeps_each_kind_of_layer(model_type, kinds):
    names = module_names(tiny_model(needs(model_type), "causal"))
    assert [kind for kind in kinds if kind not in names] == []


def test_experts_grouped_keys_and_the_window_remain():
    mixtral = tiny_model("mixtral").config
    assert 1 < mixtral.num_experts_per_tok < mixtral.num_local_experts
    assert 1 < mixtral.num_key_value_heads < mixtral.num_attention_heads
    model = tiny_model("mistral")
    attention = model(**example_batch(model, length=9), output_attentions=True).attentions[0]
    assert attention[0, 0, -1, 0] == 0 < attention[0, 0, -1, -3]


def test_overrides_win_and_derived_fields_follow():
    config = tiny_model("llama", hidden_size=48, num_attention_heads=6, num_hidden_layers=3).config
    assert (config.hidden_size, config.num_key_value_heads, config.num_hidden_layers) == (48, 6, 3)
    assert getattr(config, "head_dim", 8) == 8
    assert tiny_model("gpt2", hidden_size=16).config.n_embd == 16
    text = tiny_model("llava", text_config={"num_hidden_layers": 1}).config.text_config
    assert (text.num_hidden_layers, text.hidden_size) == (1, 32)


def test_a_config_keeps_its_choices_and_is_not_changed():
    config = transformers.BertConfig(
        hidden_act="relu", num_labels=5, architectures=["BertForTokenClassification"], torch_dtype="bfloat16"
    )
    config.output_attentions = True
    before = copy.deepcopy(config.to_dict())
    model = tiny_model(config)
    assert config.to_dict() == before
    assert model(**example_batch(model)).logits.shape == (2, 5, 5)
    assert tiny_model(config, num_labels=3).config.num_labels == 3
    assert (model.config.hidden_act, model.config.output_attentions, model.dtype) == (
        "relu",
        True,
        torch.float32,
    )


def test_special_tokens_stay_distinct_inside_the_vocabulary():
    config = transformers.LlamaConfig(bos_token_id=31000, eos_token_id=[31001, 2], pad_token_id=127)
    tiny = tiny_model(config).config
    assert (tiny.bos_token_id, tiny.eos_token_id, tiny.pad_token_id) == (126, [125, 2], 127)


REMOTE = """
import torch, transformers

class OwnConfig(transformers.PretrainedConfig):
    model_type = "own"

    def __init__(self, vocab_size=50000, d_model=4096, mystery=1, **kwargs):
        self.vocab_size, self.d_model, self.mystery = vocab_size, d_model, mystery
        super().__init__(**kwargs)

class OwnModel(transformers.PreTrainedModel):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.embed = torch.nn.Embedding(config.vocab_size * config.mystery, config.d_model)

    def forward(self, input_ids, labels=None):
        return {"loss": self.embed(input_ids).sum()}
"""


@pytest.fixture
def remote_config(tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    # An earlier test may have imported this package from another folder.
    for name in [name for name in sys.modules if name.startswith("transformers_modules")]:
        monkeypatch.delitem(sys.modules, name)
    before = set(sys.modules)
    classes = {"AutoConfig": "own.OwnConfig", "AutoModelForCausalLM": "own.OwnModel"}
    (tmp_path / "own.py").write_text(REMOTE)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    yield transformers.AutoConfig.from_pretrained(str(tmp_path), trust_remote_code=True)
    for name in set(sys.modules) - before:
        if name.startswith("transformers_modules"):
            del sys.modules[name]


def test_remote_code_builds_its_own_twin_unless_it_stays_huge(remote_config):
    model = tiny_model(remote_config)
    assert model.embed.weight.shape == (128, 32)
    assert model(**example_batch(model))["loss"].isfinite()
    remote_config.mystery = 100_000
    with pytest.raises(outsan.OutsanError, match=r"Embedding\.weight, of shape .* Pass small values"):
        tiny_model(remote_config)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        (["lama"], ValueError, "has no model type 'lama'"),
        (["llama", "speech"], ValueError, "no model for the task 'speech'. Pass one of: causal"),
        (["encodec"], ValueError, "a model for none of the tasks"),
        ([torch.nn.Linear(1, 1)], TypeError, "not a Linear"),
    ],
)
def test_wrong_arguments_say_what_to_pass(arguments, kind, message):
    with pytest.raises(kind, match=message) as caught:
        tiny_model(*arguments)
    assert isinstance(caught.value, outsan.OutsanError)
