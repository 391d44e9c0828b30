import logging
import threading
import types

import pytest
import torch
import transformers
from torch.testing import assert_close
from transformers import DynamicCache, cache_utils

from outsan import sanitize
from outsan.caches import fake_forward, from_legacy, is_cache, read, to_legacy
from outsan.errors import UnsupportedCacheError
from outsan.registry import register
from tests.caches.decoding import Run, sensitive_model
from tests.caches.kinds import named, preallocated, require
from tests.same import flatten


def leaves(legacy):
    return [tensor for entry in legacy for tensor in entry]


def one_layer(cls=DynamicCache):
    cache = cls()
    cache.update(torch.rand(2, 1, 3, 4), torch.rand(2, 1, 3, 4), 0)
    return cache


def test_the_result_equals_that_of_the_removed_to_legacy_cache():
    require(hasattr(DynamicCache, "to_legacy_cache"))
    cache = named("dynamic").cache(named("dynamic").run(), 5)
    expected = cache if isinstance(cache, tuple) else cache.to_legacy_cache()
    assert_close(to_legacy(cache), expected, rtol=0, atol=0)


@pytest.mark.parametrize("padded", [slice(0, 0), slice(0, 2), slice(3, 5)], ids=["none", "left", "right"])
def test_a_static_cache_gives_what_a_dynamic_one_does(padded):
    run = named("static").run()
    run.ids[:, padded] = 0  # The padding token's keys are zero in the first layer, like an unwritten slot.
    legacy = to_legacy(named("static").cache(run, 5))
    assert not legacy[0][0][:, :, padded].any()
    assert_close(legacy, to_legacy(named("dynamic").cache(run, 5)))


def test_sixteen_tokens_in_4096_slots_cost_the_memory_of_sixteen():
    run = named("static").run(tokens=16)
    legacy = to_legacy(run.prefill(16, preallocated("StaticCache", slots=4096)(run)))
    config = run.model.config
    token = 2 * config.num_key_value_heads * (config.hidden_size // config.num_attention_heads) * 4
    sizes = [tensor.untyped_storage().nbytes() for tensor in leaves(legacy)]
    assert sizes == [16 * token] * 2 * config.num_hidden_layers


def test_the_first_static_caches_hold_one_layer_each():
    run = Run(sensitive_model("llama"))
    require(hasattr(run.model, "_setup_cache"))
    expected = run.prefill(5)
    run.model._setup_cache(cache_utils.StaticCache, 2, 24)
    run.model(run.ids[:, :5], cache_position=torch.arange(5))
    for layer, entry in zip(run.model.model.layers, expected, strict=True):
        assert_close(to_legacy(layer.self_attn.past_key_value), (entry,))


def test_an_unwritten_cache_holds_nothing():
    run = named("static").run()
    assert not any(to_legacy(DynamicCache()))
    assert not any(to_legacy(named("static").start(run)))


@pytest.mark.parametrize("name", ["dynamic", "static", "static sliding", "mamba"])
def test_later_generation_does_not_change_the_legacy_tuple(name):
    kind = named(name)
    run = kind.run()
    cache = kind.cache(run, 6)
    legacy = to_legacy(cache)
    before = [tensor.clone() for tensor in leaves(legacy)]
    run.decode(cache, 6)
    run.decode(from_legacy(legacy, run.model.config, length=6), 6)
    assert_close(leaves(legacy), before, rtol=0, atol=0)


def test_copies_are_ordinary_tensors_and_reading_keeps_the_graph():
    source = torch.rand(2, 3, 1, 4, requires_grad=True)
    cache = DynamicCache()
    cache.update(source.transpose(1, 2), source.transpose(1, 2), 0)
    with torch.inference_mode():
        copies = leaves(to_legacy(cache))
    assert [(t.requires_grad, t.is_inference(), t.is_contiguous()) for t in copies] == [
        (False, False, True)
    ] * 2
    assert all(tensor.requires_grad for tensor in leaves(read(cache)))


@pytest.mark.parametrize("name", ["dynamic", "static", "t5", "mamba", "falcon_h1"])
def test_sanitize_gives_the_same_tuple(name):
    kind = named(name)
    cache = kind.cache(kind.run(), 5)
    plain = sanitize({"past_key_values": cache}, cache="legacy")
    assert_close(plain["past_key_values"], to_legacy(cache), rtol=0, atol=0)


def test_a_tuple_keeps_its_layout():
    given = [(None, torch.ones(2)), torch.zeros(3), {"self": [torch.ones(1)]}]
    legacy = to_legacy(given)
    assert_close(legacy, tuple(given))
    assert legacy[1].data_ptr() != given[1].data_ptr()


@pytest.mark.parametrize(
    ("value", "message"),
    [(None, "use_cache=True"), (object(), "outsan.register"), (((torch.ones(1), "text"),), r"`0\.1`.* str")],
)
def test_a_value_that_is_not_a_cache_raises(value, message):
    with pytest.raises(UnsupportedCacheError, match=message):
        to_legacy(value)


@pytest.mark.parametrize("wrap", [lambda t: t, lambda t: {0: [t]}, lambda t: types.SimpleNamespace(inner=t)])
def test_an_unclaimed_tensor_raises_with_its_name(wrap):
    for holder in (lambda cache: cache, lambda cache: vars(cache).get("layers", [cache])[0]):
        cache = one_layer()
        holder(cache).scores = wrap(torch.ones(1))
        with pytest.raises(UnsupportedCacheError, match=r"`scores`.*outsan\.register"):
            to_legacy(cache)


def test_a_subclass_converts_and_a_registration_overrides_it():
    class Scored(DynamicCache):
        pass

    cache = one_layer(Scored)
    cache.notes = [1, "two"]
    cache.notes.append(cache.notes)
    assert [tensor.shape for tensor in leaves(to_legacy(cache))] == [(2, 1, 3, 4)] * 2

    cache.scores = torch.ones(2)
    register(Scored, lambda cache: ({"scores": cache.scores},), cache=True)
    assert_close(to_legacy(cache), ({"scores": torch.ones(2)},))
    register(Scored, lambda cache: cache.scores, cache=True)
    with pytest.raises(UnsupportedCacheError, match="must return a tuple"):
        to_legacy(cache)


def test_remote_code_that_copied_an_older_class_converts():
    class HybridMambaAttentionDynamicCache:
        pass

    key, conv, state, empty = (
        torch.rand(2, 1, 3, 4),
        torch.rand(2, 5, 4),
        torch.rand(2, 5, 6),
        torch.ones(2, 0),
    )
    cache = HybridMambaAttentionDynamicCache()
    cache.key_cache, cache.value_cache = [empty, key, []], [empty, -key, []]
    cache.conv_states, cache.ssm_states = [conv, empty, None], {0: state}
    assert_close(to_legacy(cache), ((conv, state), (key, -key), ()))


@pytest.mark.parametrize("name", ["dynamic", "static", "hybrid", "t5", "mamba", "quantized, hqq"])
def test_conversion_logs_nothing(name, caplog, monkeypatch):
    kind = named(name)
    run = kind.run()
    cache = kind.cache(run, 5)
    # transformers deprecates through its own logger too, and logs each message only once.
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    logging.Logger.warning_once.cache_clear()
    caplog.clear()
    from_legacy(to_legacy(cache), run.model.config, length=5, max_length=9)
    assert caplog.messages == []


def test_other_threads_still_log_while_a_model_is_asked_for_its_heads(caplog):
    def log(*_):
        logging.getLogger("model").warning("from the model")
        other = threading.Thread(target=logging.getLogger("server").warning, args=["from another thread"])
        other.start()
        other.join()

    config = transformers.LlamaConfig(hidden_size=24, num_attention_heads=3, num_hidden_layers=1)
    with torch.nn.modules.module.register_module_forward_pre_hook(log):
        assert fake_forward.cached_heads(config)[0, "key"] == (3, 8)
    assert set(caplog.messages) == {"from another thread"}
    assert caplog.handler.filters == []


def attended(cache, layer, like):
    """The past keys and values that the cache itself passes to attention."""
    token = torch.zeros_like(like[:, :, :1])
    return tuple(tensor[:, :, :-1] for tensor in cache.update(token, token, layer))


@pytest.mark.parametrize("backend", ["hqq", "fp8"])
def test_a_quantized_cache_gives_what_attention_would_see(backend):
    run = named("quantized, hqq").run()
    if backend == "fp8":
        require(hasattr(cache_utils, "Fp8QuantizedLayer"))
        cache = cache_utils.QuantizedCache("fp8", run.model.config)
    else:
        cache = named("quantized, hqq").start(run)
    cache = run.reorder(run.step(run.prefill(8, cache), 8), torch.tensor([1, 0]))
    legacy = to_legacy(cache)
    assert legacy[0][0].shape[2] == 9
    assert_close(legacy, tuple(attended(cache, i, key) for i, (key, _) in enumerate(legacy)), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["sliding", "jamba"])
def test_recording_for_assisted_decoding_changes_nothing(name):
    require(hasattr(DynamicCache, "activate_past_recording"))
    run = named(name).run()
    recording = DynamicCache(config=run.model.config)
    recording.activate_past_recording()
    assert_close(to_legacy(run.prefill(9, recording)), to_legacy(run.prefill(9)))


def test_a_static_compressed_cache_continues_decoding():
    require(hasattr(cache_utils, "StaticCompressedLayer"))
    run = named("compressed").run()
    legacy = to_legacy(run.prefill(9, run.preallocated("StaticCache", slots=64)))
    assert max(len(rows[0]) for entry in legacy for rows in entry["compressed"].values()) <= 9
    logits = run.decode(from_legacy(legacy, run.model.config, length=9), 9)
    assert_close(logits, run.cacheless(9), rtol=0, atol=1e-4)


def test_beams_that_an_offloaded_cache_has_yet_to_reorder_are_reordered():
    # The state of OffloadedCache up to 4.53, which cannot be constructed without a GPU.
    class OffloadedCache:
        pass

    key, cache = torch.rand(2, 1, 3, 4), OffloadedCache()
    cache.key_cache, cache.value_cache = [key], [-key]
    cache.original_device, cache.beam_idx = [torch.device("cpu")], torch.tensor([1, 0])
    assert_close(to_legacy(cache), ((key.flip(0), -key.flip(0)),))


@pytest.mark.parametrize("name", ["dynamic", "static", "qwen3_next", "spare layers"])
def test_an_offloaded_cache_is_read_only_after_its_copies_finish(name, monkeypatch):
    kind = named("static" if name == "spare layers" else name)
    cache = kind.cache(kind.run(), 5)
    require(is_cache(cache))
    expected = to_legacy(cache)
    if name == "spare layers":  # OffloadedStaticCache, up to 4.53.
        require("key_cache" in vars(cache))
        cache._device_key_cache = cache._device_value_cache = [torch.zeros(1)] * 2
    elif "offloading" in vars(cache):
        cache.offloading = True
    else:
        require("key_cache" in vars(cache))
        cache.original_device = [torch.device("cpu")] * len(cache.key_cache)

    # Without a GPU, copies in flight are imitated: their targets hold zeros until the device is synchronized.
    holders = [vars(holder) for holder in (cache, *vars(cache).get("layers", ()))]
    targets = [t for t in flatten(holders) if isinstance(t, torch.Tensor) and t.is_floating_point()]
    sources = [target.clone() for target in targets]
    torch._foreach_zero_(targets)
    monkeypatch.setattr(torch.cpu, "synchronize", lambda device: torch._foreach_copy_(targets, sources))
    assert_close(to_legacy(cache), expected, rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("implementation", ["offloaded", "offloaded_static"])
def test_an_offloaded_cache_continues_decoding(implementation):
    require(hasattr(cache_utils, "OffloadedStaticCache") or hasattr(cache_utils.Cache, "offload"))
    run = Run(sensitive_model("llama", num_hidden_layers=4).cuda())
    output = run.model.generate(
        run.ids[:, :8],
        attention_mask=run.mask[:, :8],
        max_new_tokens=1,
        cache_implementation=implementation,
        return_dict_in_generate=True,
    )
    legacy = to_legacy(next(value for value in output.values() if is_cache(value)))
    assert {tensor.device.type for tensor in leaves(legacy)} == {"cuda"}
    assert_close(run.decode(from_legacy(legacy, run.model.config), 8), run.cacheless(8), rtol=0, atol=1e-3)


class Step(torch.nn.Module):
    def forward(self, key):
        cache = DynamicCache()
        cache.update(key, key + 1, 0)
        pair = transformers.EncoderDecoderCache(cache, cache)
        return read(pair) if is_cache(pair) and not is_cache(key) else ()


def test_reading_can_be_compiled_and_exported():
    require(not hasattr(DynamicCache, "to_legacy_cache"))
    key = torch.rand(2, 1, 3, 4)
    expected = ((key, key + 1, key, key + 1),)
    assert_close(torch.compile(Step(), fullgraph=True, backend="eager")(key), expected)
    assert_close(torch.export.export(Step(), (key,)).module()(key), expected)

    run = named("hybrid").run()
    cache = run.prefill(6)
    assert_close(torch.compile(read, fullgraph=True, backend="eager")(cache), to_legacy(cache))
