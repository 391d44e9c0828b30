"""When `from_legacy` asks the model for its heads, and that asking leaves no trace."""

import copy
import logging

import pytest
import torch
import transformers
from torch.nn.modules.module import register_module_forward_pre_hook

from outsan.caches import from_legacy, heads, to_legacy
from outsan.errors import OutsanValueError
from tests.caches.kinds import require


def legacy_of(count, hidden_size=32):
    return [(torch.ones(1, count, 3, hidden_size // count),) * 2] * 2


@pytest.fixture
def config(request):
    """A new BART, whose `num_attention_heads` gives the four heads of the encoder. The decoder has one."""
    sizes = {"d_model": 32, "encoder_layers": 2, "decoder_layers": 2}
    counts = {"encoder_attention_heads": 4, "decoder_attention_heads": 1}
    return transformers.BartConfig(**sizes, **counts, test=request.node.name)


@pytest.fixture
def calls():
    """The modules that have run."""
    found = []
    with register_module_forward_pre_hook(lambda module, _: found.append(type(module))):
        yield found


def test_a_cache_with_the_standard_heads_runs_no_model(config, calls):
    config.decoder_attention_heads = 4
    from_legacy(legacy_of(4), config)
    assert not calls


def test_the_answer_is_remembered_by_the_contents_of_the_config(config, calls):
    from_legacy(legacy_of(1), copy.deepcopy(config))
    assert calls
    calls.clear()
    from_legacy(legacy_of(1), copy.deepcopy(config))
    assert not calls
    config.decoder_attention_heads = 4
    with pytest.raises(OutsanValueError, match="the config gives 4 heads"):
        from_legacy(legacy_of(1), config)


@pytest.mark.parametrize(
    "context",
    [torch.enable_grad, torch.inference_mode, lambda: torch.autocast("cpu")],
    ids=["grad", "inference", "autocast"],
)
def test_asking_changes_nothing(config, context):
    settings, state = copy.deepcopy(vars(config)), torch.get_rng_state()
    with context(), pytest.raises(OutsanValueError, match="the config gives 1 heads"):
        from_legacy(legacy_of(2), config)
    assert vars(config) == settings
    assert torch.equal(torch.get_rng_state(), state)
    assert logging.getLogger().isEnabledFor(logging.CRITICAL)


def test_a_model_larger_than_any_memory_is_asked():
    config = transformers.MixtralConfig(
        intermediate_size=2**30, num_hidden_layers=2, attn_implementation="flash_attention_2"
    )
    with pytest.raises(OutsanValueError, match="the config gives 8 heads"):
        from_legacy(legacy_of(4, hidden_size=512), config)


@pytest.mark.parametrize(
    "settings",
    [{"vocab_size": -1}, {"note": lambda: None}, {"auto_map": {"AutoModel": "modeling_own.OwnModel"}}],
    ids=["cannot be built", "cannot be pickled", "remote code"],
)
def test_a_cache_is_accepted_where_the_model_cannot_be_asked(config, settings):
    vars(config).update(settings)
    assert from_legacy(legacy_of(2), config) is not None


def test_the_model_of_a_derived_config_is_not_taken_for_the_built_in_one(config, calls):
    config.__class__ = type("OwnConfig", (type(config),), {})
    assert from_legacy(legacy_of(2), config) is not None
    assert not calls


@pytest.mark.newest
@pytest.mark.parametrize("strict", [False, True])
def test_no_model_is_asked_under_export(config, strict, monkeypatch):
    class RoundTrip(torch.nn.Module):
        def forward(self, legacy):
            return to_legacy(from_legacy(legacy, config))

    monkeypatch.setattr(heads, "cached_heads", lambda _: pytest.fail("the model was asked"))
    config.is_encoder_decoder = False
    legacy = tuple((key.clone(), value.clone()) for key, value in legacy_of(1))
    exported = torch.export.export(RoundTrip(), (legacy,), strict=strict)
    torch.testing.assert_close(exported.module()(legacy), legacy)


def test_a_type_that_borrows_its_model_is_asked():
    require("internlm3" in transformers.CONFIG_MAPPING)
    config = transformers.CONFIG_MAPPING["internlm3"](num_hidden_layers=2, num_key_value_heads=2)
    with pytest.raises(OutsanValueError, match="the config gives 2 heads"):
        from_legacy(legacy_of(4), config)
