"""Every kind of cache that the tests make with a real model: the rows of the table in docs/caches.md."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, field

import pytest
import torch
import transformers
from packaging.specifiers import SpecifierSet
from transformers import cache_utils

from tests.caches.decoding import Run, sensitive_model

WINDOW = 4
# On 4.42 SlidingWindowCache fails once its window is full, and on 4.44 and 4.45 its constructor does.
SLIDING_IS_BROKEN = transformers.__version__ in SpecifierSet(">=4.42,<4.46")


def require(condition):
    if not condition:
        pytest.skip("not in this version of transformers")


def dynamic(run):
    return cache_utils.DynamicCache()


def preallocated(name, **options):
    def start(run):
        require(inspect.isclass(getattr(cache_utils, name, None)))
        # Up to 4.40 a static cache is hidden inside each attention module, and no model takes or returns one.
        require(hasattr(cache_utils, "QuantizedCache"))
        return run.preallocated(name, **options)

    return start


def static_pair(run):
    require(hasattr(cache_utils, "EncoderDecoderCache"))
    require(
        getattr(run.model, "_supports_static_cache", False) or hasattr(run.model, "_can_compile_fullgraph")
    )
    own, cross = run.preallocated("StaticCache"), run.preallocated("StaticCache", slots=run.source.shape[1])
    return cache_utils.EncoderDecoderCache(own, cross)


def sliding(run):
    require(not SLIDING_IS_BROKEN)
    return preallocated("SlidingWindowCache" if "SlidingWindowCache" in vars(cache_utils) else "StaticCache")(
        run
    )


def hybrid(run):
    return preallocated("HybridCache" if "HybridCache" in vars(cache_utils) else "StaticCache")(run)


def chunked(run):
    if hasattr(cache_utils, "CacheProcessor"):  # Here the class does not find the size of a chunk by itself.
        run.model.config.sliding_window = WINDOW
    return preallocated("HybridChunkedCache" if "HybridChunkedCache" in vars(cache_utils) else "StaticCache")(
        run
    )


def sink(run):
    require(hasattr(cache_utils, "SinkCache") and "update" in vars(cache_utils.SinkCache))
    return cache_utils.SinkCache(window_length=32, num_sink_tokens=2)


def hqq(run):
    require(hasattr(cache_utils, "QuantizedCache"))
    # On 4.54 and 4.55 the mask leaves out the quantized tokens, so the model fails whenever it needs one.
    require(run.mask.all() or not hasattr(cache_utils, "CacheProcessor"))
    options = {"nbits": 4, "axis_key": 1, "axis_value": 1, "q_group_size": 8, "residual_length": 32}
    if hasattr(cache_utils, "HQQQuantizedLayer"):
        return cache_utils.QuantizedCache("hqq", run.model.config, **options)
    options |= {"backend": "HQQ", "compute_dtype": torch.float32, "device": "cpu"}
    if hasattr(cache_utils, "HQQQuantizedCacheProcessor"):
        return cache_utils.HQQQuantizedCache(**options)
    return cache_utils.HQQQuantizedCache(cache_utils.QuantizedCacheConfig(**options))


@dataclass(frozen=True, eq=False)
class Kind:
    name: str
    model_type: str
    start: Callable | None = None  # The cache to begin with; by default the model's own.
    overrides: dict = field(default_factory=dict)
    task: str = "causal"
    rows: int = 2
    prompt: int = 2 * WINDOW  # The tokens that go in at once. The rest follow one per step.
    beams: bool = True
    lossy: bool = False
    # Why, on some versions, the model's own cache does not give the logits of a pass without one.
    defect: str | None = None

    def run(self, tokens=12, padding=0):
        require(self.model_type in transformers.CONFIG_MAPPING)
        return Run(_model(self), tokens, padding, self.rows)

    def cache(self, run, length):
        """A cache of this kind after `length` tokens."""
        cache = run.prefill(min(length, self.prompt), self.start(run) if self.start else None)
        for position in range(self.prompt, length):
            # On 4.54, models like Jamba never mark their own cache as started, and so ignore its state.
            require(getattr(cache, "has_previous_state", True))
            cache = run.step(cache, position)
        return cache


@functools.cache
def _model(kind):
    return sensitive_model(kind.model_type, kind.task, **kind.overrides)


SLIDING = {"sliding_window": WINDOW}
DENSE = {"moe_layers": []}  # On 4.55 the experts mix up the tokens of a batch.
SPARSE = {
    "layer_types": None,
    "sparse_attention_config": {
        "sparse_attention_freq": [0, 1],
        "sparse_num_index_heads": 2,
        "sparse_block_size": 2,
        "sparse_topk_blocks": 3,
    },
}
NO_KERNELS = {"use_mamba_kernels": False}
# The scan without kernels is wrong between chunks on some versions, and clamps its step only in the prompt.
ONE_CHUNK = {"chunk_size": 16, "time_step_min": 1e-8}
EARLY_HYBRID = "HybridCache slides one token early as its window fills, and its mask does not slide at all"
ALL_PROMPT = "a pass without a cache takes every token for the prompt"
PARTLY_REORDERED = "`reorder_cache` moves only the keys and values"

KINDS = [
    Kind("dynamic", "llama", dynamic),
    Kind("the model's own", "gpt2"),
    Kind("multi-query", "falcon"),
    Kind("static", "llama", preallocated("StaticCache")),
    Kind("sink", "phi", sink),
    Kind("sliding", "mistral", overrides=SLIDING),
    Kind("static sliding", "mistral", sliding, SLIDING, prompt=WINDOW),
    Kind("hybrid", "gemma2", overrides=SLIDING, defect=EARLY_HYBRID),
    Kind("static hybrid", "gemma2", hybrid, SLIDING, defect=EARLY_HYBRID),
    Kind("chunked", "llama4_text", overrides=DENSE),
    Kind("static chunked", "llama4_text", chunked, DENSE),
    Kind("shared layers", "gemma3n_text"),
    Kind("quantized, hqq", "llama", hqq, {"attn_implementation": "sdpa"}, lossy=True),
    Kind("encoder-decoder", "t5", task="seq2seq"),
    Kind("encoder-decoder, fewer decoder layers", "bart", overrides={"encoder_layers": 3}, task="seq2seq"),
    Kind("static encoder-decoder", "t5", static_pair, task="seq2seq"),
    Kind("latent", "deepseek_v3"),
    Kind("indexed", "deepseek_v32"),
    Kind("static indexed", "deepseek_v32", preallocated("StaticCache"), defect=PARTLY_REORDERED),
    Kind(
        "sparse",
        "minimax_m3_vl_text",
        overrides=SPARSE,
        defect="on 5.13, decoding a padded batch gives other logits",
    ),
    Kind("static sparse", "minimax_m3_vl_text", preallocated("StaticCache"), SPARSE, defect=PARTLY_REORDERED),
    Kind("compressed", "deepseek_v4", defect=PARTLY_REORDERED),
    Kind("prefix and window", "unlimited_ocr", task="image-text", prompt=2, defect=ALL_PROMPT),
    Kind(
        "static prefix and window",
        "unlimited_ocr",
        preallocated("StaticCache"),
        task="image-text",
        beams=False,  # Reordering separates its window from the buffer that attention reads.
        prompt=2,
        defect=ALL_PROMPT,
    ),
    Kind("recurrent", "mamba"),
    Kind("recurrent", "mamba2", overrides=ONE_CHUNK, defect="decoding without kernels is wrong on 4.47"),
    Kind("recurrent", "falcon_mamba"),
    Kind("recurrent", "xlstm", overrides={"chunk_size": 64}),
    Kind("mixed", "jamba", overrides=NO_KERNELS),
    Kind("mixed", "zamba", overrides=NO_KERNELS),
    Kind("mixed", "zamba2", overrides=ONE_CHUNK),
    Kind("mixed", "bamba"),
    Kind("mixed", "granitemoehybrid"),
    Kind("mixed", "falcon_h1"),
    Kind("mixed", "lfm2"),
    Kind("mixed", "qwen3_next"),
    Kind("mixed", "olmo_hybrid"),
    Kind("mixed", "minimax", defect=PARTLY_REORDERED),
    Kind("mixed", "nemotron_h", overrides=ONE_CHUNK),
    Kind("mixed", "inkling_text"),
    Kind("mixed", "zaya", overrides=SLIDING | {"layer_types": ["hybrid", "hybrid_sliding"]}),
    # Inkling decodes wrongly from its own static cache, which is therefore given the prompt alone.
    Kind("static mixed", "inkling_text", preallocated("StaticCache"), prompt=2 * WINDOW + 1),
    Kind("own layout", "bloom"),
    Kind("own layout", "gpt_bigcode"),
    Kind("own layout", "reformer", defect="decoding ignores the attention mask"),
    Kind("own layout", "rwkv", rows=1),
    Kind("own layout", "xlnet", defect="a pass without a cache attends ahead"),
]


def label(kind):
    return f"{kind.name} ({kind.model_type})"


def named(text):
    return next(kind for kind in KINDS if text in (kind.name, kind.model_type))
