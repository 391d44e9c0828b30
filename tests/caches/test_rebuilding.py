import copy
import sys
import types

import pytest
import torch
import transformers
from torch.testing import assert_close

from outsan.caches import from_legacy, to_legacy
from outsan.errors import OutsanTypeError, OutsanValueError, UnsupportedCacheError
from outsan.testing import example_batch, tiny_model
from tests.caches.decoding import cache_of, keyword
from tests.caches.kinds import KINDS, WINDOW, Kind, label, named, require
from tests.same import flatten


def converted(name, length):
    kind = named(name)
    run = kind.run()
    return run, to_legacy(kind.cache(run, length))


def trimmed(legacy, tokens):
    return tuple(tuple(tensor[:, :, -tokens:] for tensor in entry) for entry in legacy)


@pytest.mark.parametrize(("name", "length"), [("dynamic", 9), ("hybrid", 9), ("hybrid", 4), ("sliding", 2)])
def test_length_is_inferred_where_a_layer_holds_every_token(name, length):
    run, legacy = converted(name, length)
    assert_close(
        run.decode(from_legacy(legacy, run.model.config, max_length=12), length),
        run.cacheless(length),
        rtol=0,
        atol=1e-4,
    )


@pytest.mark.parametrize("tokens", [WINDOW - 1, WINDOW])
def test_length_is_never_guessed(tokens):
    run, legacy = converted("sliding", 9)
    with pytest.raises(OutsanValueError, match="Pass length="):
        from_legacy(trimmed(legacy, tokens), run.model.config)


def test_a_recurrent_cache_needs_its_length():
    run, legacy = converted("mamba", 5)
    with pytest.raises(OutsanValueError, match="Pass length="):
        from_legacy(legacy, run.model.config)


def test_a_trimmed_window_is_rebuilt_exactly_or_refused():
    run, legacy = converted("sliding", 9)
    legacy = trimmed(legacy, WINDOW - 1)
    if hasattr(transformers.cache_utils, "QuantizedCache"):  # From 4.42.
        logits = run.decode(from_legacy(legacy, run.model.config, length=9), 9)
        assert_close(logits, run.cacheless(9), rtol=0, atol=1e-4)
    else:
        with pytest.raises(UnsupportedCacheError, match="left the window"):
            from_legacy(legacy, run.model.config, length=9)


@pytest.mark.parametrize("length", [0, 4, 6])
def test_a_length_that_the_cache_contradicts_raises(length):
    run, legacy = converted("dynamic", 5)
    with pytest.raises(OutsanValueError, match=f"holds 5 tokens, but after {length}"):
        from_legacy(legacy, run.model.config, length=length)


def test_max_length_is_required_only_where_the_cache_is_preallocated():
    run, legacy = converted("hybrid", 5)
    if hasattr(transformers.cache_utils, "HybridCache") and not hasattr(run.model.config, "layer_types"):
        for max_length in (None, 4):
            with pytest.raises(OutsanValueError, match="Pass max_length="):
                from_legacy(legacy, run.model.config, max_length=max_length)
    else:
        assert from_legacy(legacy, run.model.config).get_seq_length() == 5


def each(change):
    return lambda legacy: tuple(tuple(map(change, entry)) for entry in legacy)


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda legacy: legacy[:1], "Layer 1 .* holds nothing"),
        (lambda legacy: legacy * 2, "the config has 2 layers"),
        (each(lambda t: t.repeat(1, 2, 1, 1)), "the config gives . heads"),
        (each(lambda t: t[..., :4]), "heads are 8 wide"),
        (each(lambda t: t[:, 0]), "holds conv, state"),
        (lambda legacy: (legacy[0], legacy[1][0]), "is a Tensor"),
        (lambda legacy: (legacy[0], tuple(t[:1] for t in legacy[1])), "1 rows"),
        (lambda legacy: (legacy[0], *trimmed(legacy[1:], 2)), "holds 2 tokens"),
        (lambda legacy: (legacy[0], {"key": legacy[1][0]}), "needs both"),
        (lambda legacy: [{"key": k, "value": v, "extra": k} for k, v in legacy], "holds key, value, extra"),
    ],
)
def test_a_cache_that_does_not_fit_the_config_raises(corrupt, message):
    run, legacy = converted("dynamic", 5)
    with pytest.raises(OutsanValueError, match=message):
        from_legacy(corrupt(legacy), run.model.config)


@pytest.mark.parametrize("model_type", ["dbrx", "mllama", "cohere_asr_v2"])
def test_heads_fit_where_the_config_does_not_state_them_plainly(model_type):
    require(model_type in transformers.CONFIG_MAPPING)
    model = tiny_model(model_type)
    inputs = example_batch(model)
    if not model.config.is_encoder_decoder:
        inputs[keyword(model)] = transformers.DynamicCache()
    legacy = to_legacy(cache_of(model(**inputs, use_cache=True)))
    assert_close(to_legacy(from_legacy(legacy, model.config)), legacy, rtol=0, atol=0)
    with pytest.raises(OutsanValueError, match=r"the config gives .* heads"):
        from_legacy(each(lambda tensor: tensor.repeat(1, 3, 1, 1))(legacy), model.config)


@pytest.mark.parametrize(
    "kind",
    [named("latent"), Kind("fewer decoder heads", "bart", None, {"decoder_attention_heads": 2}, "seq2seq")],
    ids=label,
)
def test_heads_are_not_inferred_from_the_config(kind):
    run = kind.run()
    legacy = to_legacy(run.prefill(5))
    config, (_, heads, _, width) = run.model.config, legacy[0][0].shape
    stated = getattr(config, "num_key_value_heads", config.num_attention_heads)
    assert heads != stated or width != config.head_dim
    assert_close(run.decode(from_legacy(legacy, config), 5), run.cacheless(5), rtol=0, atol=1e-4)
    with pytest.raises(OutsanValueError, match=f"the config gives {heads} heads"):
        from_legacy(each(lambda t: t.repeat(1, 3, 1, 1))(legacy), config)
    with pytest.raises(OutsanValueError, match=r"has a value of shape .* heads are \d+ wide"):
        from_legacy([(key, value[..., :3], *cross) for key, value, *cross in legacy], config)


def with_attention_changed(legacy, change):
    def changed(entry):
        if isinstance(entry, dict):
            return entry | {name: change(entry[name]) for name in ("key", "value") if name in entry}
        return tuple(map(change, entry)) if entry and entry[0].ndim == 4 else entry

    return tuple(map(changed, legacy))


# One kind per model. Those with their own layout have no dimension for the heads.
WITH_HEADS = list({kind.model_type: kind for kind in KINDS[::-1] if kind.name != "own layout"}.values())


def with_wrong_heads(kind, run):
    legacy = to_legacy(kind.cache(run, 5))
    changes = [lambda t: t[:, :1], lambda t: t.repeat(1, 2, 1, 1), lambda t: t[..., :1]]
    wrong = [with_attention_changed(legacy, change) for change in changes]
    wrong = [one for one in wrong if [t.shape for t in flatten(one)] != [t.shape for t in flatten(legacy)]]
    if not wrong:
        pytest.skip("this model has no attention")
    return wrong


@pytest.mark.parametrize("kind", WITH_HEADS, ids=label)
def test_wrong_heads_raise_by_the_models_first_step(kind):
    run = kind.run()
    for one in with_wrong_heads(kind, run):
        with pytest.raises((OutsanValueError, RuntimeError), match=r"heads|[Ss]ize|shape"):
            run.step(from_legacy(one, run.model.config, length=5, max_length=12), 5)


@pytest.mark.newest
@pytest.mark.parametrize("kind", WITH_HEADS, ids=label)
def test_wrong_heads_raise_in_from_legacy(kind):
    run = kind.run()
    for one in with_wrong_heads(kind, run):
        with pytest.raises(OutsanValueError, match="head"):
            from_legacy(one, run.model.config, length=5, max_length=12)


def test_a_single_cross_attention_head_is_not_broadcast():
    run, legacy = converted("t5", 5)
    legacy = [(key, value, *(tensor[:, :1] for tensor in cross)) for key, value, *cross in legacy]
    with pytest.raises(OutsanValueError, match="Layer 0 of the cache has a cross_key with 1 head"):
        from_legacy(legacy, run.model.config)


@pytest.mark.parametrize("name", ["mamba", "jamba", "qwen3_next"])
@pytest.mark.parametrize(
    "corrupt",
    [lambda conv, state: {"conv": conv}, lambda conv, state: {"state": state}, lambda c, s: (c[..., 1:], s)],
    ids=["no state", "no conv", "short conv"],
)
def test_a_recurrent_layer_that_does_not_fit_raises(name, corrupt):
    run, legacy = converted(name, 5)
    legacy = [corrupt(*entry) if entry[0].ndim == 3 else entry for entry in legacy]
    with pytest.raises(OutsanValueError, match=r"Layer \d of the cache"):
        from_legacy(legacy, run.model.config, length=5)


def test_bad_arguments_raise():
    run, legacy = converted("dynamic", 5)
    config = run.model.config
    with pytest.raises(OutsanTypeError, match=r"to_legacy\(cache\)"):
        from_legacy(transformers.DynamicCache(), config)
    with pytest.raises(OutsanTypeError, match=r"model\.config"):
        from_legacy(legacy, run.model)
    with pytest.raises(OutsanTypeError, match="length is a float"):
        from_legacy(legacy, config, length=5.0)
    with pytest.raises(OutsanValueError, match="max_length is -1"):
        from_legacy(legacy, config, max_length=-1)


def test_an_empty_cache_becomes_none():
    config = transformers.LlamaConfig()
    assert from_legacy((), config) is None
    with pytest.raises(OutsanValueError, match="empty"):
        from_legacy((), config, length=3)


@pytest.mark.parametrize("model_type", ["blt", "dory", "recurrent_gemma"])
def test_a_family_that_cannot_be_rebuilt_says_why(model_type):
    require(model_type in transformers.CONFIG_MAPPING)
    with pytest.raises(UnsupportedCacheError, match=f"{model_type} model cannot be rebuilt, because"):
        from_legacy((), transformers.CONFIG_MAPPING[model_type]())


@pytest.fixture
def remote(monkeypatch):
    """Make the config of remote code whose model file defines `names`."""

    def config(**names):
        module = types.ModuleType("transformers_modules.someone.modeling_x")
        vars(module).update(names)
        monkeypatch.setitem(sys.modules, module.__name__, module)
        where = {"__module__": "transformers_modules.someone.configuration_x"}
        cls = type("XConfig", (transformers.LlamaConfig,), where)
        return cls(hidden_size=4, num_attention_heads=1, num_key_value_heads=1, num_hidden_layers=1)

    return config


def test_remote_code_gets_the_cache_class_that_it_defines(remote):
    class OwnCache(transformers.DynamicCache):
        def __init__(self):
            super().__init__()

    class OddCache(OwnCache):
        def __init__(self, slots):
            super().__init__()

    legacy = ((torch.rand(2, 1, 3, 4), torch.rand(2, 1, 3, 4)),)
    for names, expected in [({}, tuple), ({"OwnCache": OwnCache}, OwnCache)]:
        rebuilt = from_legacy(legacy, remote(**names))
        assert type(rebuilt) is expected
        assert_close(to_legacy(rebuilt), legacy)
    with pytest.raises(UnsupportedCacheError, match=r"OddCache.*slots"):
        from_legacy(legacy, remote(OddCache=OddCache))


def test_blooms_two_layouts_are_never_confused():
    run, own = converted("bloom", 8)  # As many tokens as a head is wide, so both layouts have the same sizes.
    other = each(lambda t: t.flatten(0, 1) if t.ndim == 4 else t.unflatten(0, (2, -1)))(own)
    with pytest.raises((OutsanValueError, UnsupportedCacheError)):
        from_legacy(other, run.model.config)


@pytest.mark.parametrize("name", ["dynamic", "hybrid", "mamba", "t5"])
def test_the_config_is_unchanged_and_a_cache_built_in_inference_mode_works(name):
    run, legacy = converted(name, 9)
    before = copy.deepcopy(run.model.config.to_dict())
    with torch.inference_mode():
        rebuilt = from_legacy(legacy, run.model.config, length=9, max_length=12)
    assert run.model.config.to_dict() == before
    assert_close(run.decode(rebuilt, 9), run.cacheless(9), rtol=0, atol=1e-4)


# Not Llama, which on 4.40 cannot generate from any cache, its own included.
@pytest.mark.parametrize("name", ["phi", "sliding"])
@pytest.mark.parametrize("beams", [1, 3])
def test_generate_continues_from_a_rebuilt_cache(name, beams):
    run = named(name).run(tokens=7, padding=2)
    options = {"attention_mask": run.mask, "max_new_tokens": 5, "num_beams": beams, "pad_token_id": 0}
    expected = run.model.generate(run.ids, **options)

    legacy = each(lambda t: t.repeat_interleave(beams, dim=0))(to_legacy(cache_of(run.forward(0, 6))))
    rebuilt = from_legacy(legacy, run.model.config, length=6)
    assert torch.equal(run.model.generate(run.ids, **options, **{keyword(run.model): rebuilt}), expected)
