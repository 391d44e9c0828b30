"""Every cache class in the installed transformers is converted, or is listed here with the reason why not."""

import re
import types
from pathlib import Path

import pytest
import torch
import transformers
from torch.testing import assert_close

from outsan.caches import is_cache, to_legacy
from tests.caches.kinds import KINDS, SLIDING_IS_BROKEN, require

NOT_CONVERTED = {
    r"Cache|CacheLayerMixin|LinearAttentionCacheLayerMixin|BaseQuantizedLayer|QuantizedLayer|CacheProcessor"
    r"|QuantizedCacheProcessor": "a base class",
    r"\w*CacheConfig|KeyValuesWrapper|HFCacheProxy|_BCCacheNameMeta|HookedDummyCache|\w+WithStaticCache"
    r"|\w+WithHybridCache|AssistantVocabTranslatorCache|OmDetTurboLRUCache": "not a cache of past tokens",
    r"KVSharingDict|ModelOutput": "a mapping, whose contents are data",
    r"PagedAttentionCache|\w*CacheAllocator|CachePool": "a pool that many requests share; no output holds it",
    r"\w+VideoInferenceCache": "image features, kept in a session that the caller owns",
    r"LiquidCodecISTFTCache|Nemotron3DiarizationSpeakerCache": "the state of a stream, with no layers",
}
# Converted, but not created by any test. Each has the same attributes as a class that is tested.
NOT_RUN = {
    r"Offloaded\w+": "needs a GPU, and has a test for one",
    r"Quanto\w+": "differs from hqq in `_dequantize` alone, and compiles for minutes",
    r"MtpCache|DFlashCache": "a DynamicCache with an offset",
    r"(Kyutai|MuseSpark|Nemotron|Pocket|VibeVoice)\w+(PaddingCache|CacheLayer)": "as Mimi's or Voxtral's",
    r"(Nemotron\w+|ParakeetTDT)DecoderCache": "as ParakeetRNNTDecoderCache",
    r"SinkCache": "run where it works; from 4.53 its constructor only raises",
    r"ReformerDynamicCache": "run where it is returned; on 4.55 the model turns it into a tuple",
    r"(ChunkedSliding|SlidingWindow)Layer": "run on 4.55; later, old names of StaticSlidingWindowLayer",
    r"Lfm2MoeHybridConvCache|Qwen3_5\w*DynamicCache": "as Lfm2's and Qwen3Next's",
    r"HQQQuantizedCache": "run up to 4.55; later, an old name of QuantizedCache",
}
if SLIDING_IS_BROKEN:
    NOT_RUN["SlidingWindowCache"] = "fails without outsan too"
    NOT_RUN["EncoderDecoderCache"] = "only Whisper has one this early, and `nox -s releases` runs that"
# Converted by tests of their own, in this file or in test_reading.py.
TESTED_SEPARATELY = {
    "Fp8QuantizedLayer",
    "MimiConv1dPaddingCache",
    "ParakeetRNNTDecoderCache",
    "StaticCache",  # As it is up to 4.40.
    "StaticSlidingWindowCompressedLayer",
    "VoxtralRealtimeConv1dCacheLayer",
    "VoxtralRealtimeConv1dPaddingCache",
}


def defined_classes():
    """Cache classes by name, base or file. They are read from source: importing every model takes minutes."""
    for path in Path(transformers.__file__).parent.rglob("*.py"):
        if re.search(r"modular_|dummy_|_tf_|_flax_", path.name):
            continue
        for name, bases in re.findall(rb"^class (\w+)(\(.*\))?:", path.read_bytes(), re.MULTILINE):
            inherits = re.search(rb"Cache|\b(Dynamic|Static|LinearAttention|Quantized)\w*Layer\b", bases)
            if b"Cache" in name or inherits or path.name == "cache_utils.py":
                yield name.decode()


def classes_in(cache):
    held = getattr(cache, "__dict__", {})
    parts = [*held.get("layers", ()), held.get("cache_processor"), held.get("self_attention_cache")]
    own = {cls.__name__ for cls in type(cache).__mro__}
    return own.union(*(classes_in(part) for part in parts if part is not None))


def test_every_cache_class_is_accounted_for():
    converted = set(TESTED_SEPARATELY)
    for kind in KINDS:
        try:
            run = kind.run()
            cache = kind.cache(run, 2)
        except pytest.skip.Exception:
            continue
        assert any(len(entry) for entry in to_legacy(cache))
        converted |= classes_in(cache)
    found = set(defined_classes())
    assert "DynamicCache" in found & converted
    listed = "|".join(NOT_CONVERTED | NOT_RUN)
    assert sorted(name for name in found - converted if not re.fullmatch(listed, name)) == []


def local_class(module, name):
    cls = getattr(pytest.importorskip(f"transformers.models.{module}"), name, None)
    require(cls)
    return cls


def test_mimis_padding():
    cache = local_class("mimi.modeling_mimi", "MimiConv1dPaddingCache")(2, [2, 2], ["constant"] * 2, [3, 3])
    audio = torch.rand(1, 3, 5)
    cache.update(audio, 0)
    assert is_cache(cache)
    assert_close(to_legacy(cache), ({"conv": audio[..., -2:]}, ()))


def test_voxtrals_padding():
    cache = local_class("voxtral_realtime.modeling_voxtral_realtime", "VoxtralRealtimeConv1dPaddingCache")()
    audio = torch.rand(1, 3, 5)
    cache.update(audio, "first", types.SimpleNamespace(left_pad=2, in_channels=3))
    assert_close(to_legacy(cache), ({"conv": audio[..., -2:]},))


def test_parakeets_lstm():
    config = types.SimpleNamespace(decoder_hidden_size=4, num_decoder_layers=2)
    cache = local_class("parakeet.generation_parakeet", "ParakeetRNNTDecoderCache")(config)
    output, hidden, cell = torch.rand(3, 1, 4), torch.rand(2, 3, 4), torch.rand(2, 3, 4)
    cache.update(output, hidden, cell)
    expected = ({"state": (hidden[0], cell[0])}, {"state": (hidden[1], cell[1]), "output": output})
    assert_close(to_legacy(cache), expected)
