"""Runs a real model step by step, on any version. Nothing here uses outsan's readers."""

import inspect

import torch
import transformers

from outsan.testing import tiny_model

FIELDS = ("cache", "cache_params", "past_key_values", "state", "mems", "past_buckets_states")
UNMASKED = ("falcon_mamba", "mamba", "mamba2", "reformer", "rwkv", "xlnet", "xlstm")


def sensitive_model(model_type, task=None, **overrides):
    """A tiny model whose logits depend strongly on the past. With the usual small weights they hardly do."""
    model = tiny_model(model_type, task, **overrides)
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim >= 2 and name.endswith("weight"):
            # A padding token's embedding stays zero, as it is in pretrained models.
            used = weight.any(dim=-1, keepdim=True) if "embed" in name else 1
            weight.data = used * torch.randn(weight.shape, generator=generator) / weight.shape[-1] ** 0.5
    return model.requires_grad_(False)


def cache_of(output):
    return next((value for name, value in output.items() if name in FIELDS), None)


def keyword(model):
    """The argument by which `model` takes its cache."""
    return next(name for name in FIELDS if name in inspect.signature(model.forward).parameters)


class Run:
    """A model, and a batch of tokens to feed it in pieces."""

    def __init__(self, model, tokens=12, padding=0, rows=2):
        generator = torch.Generator().manual_seed(1)
        self.model = model
        self.ids = torch.randint(5, 30, (rows, tokens), generator=generator).to(model.device)
        # The rows share a source, as beams do.
        self.source = torch.randint(5, 30, (1, 7), generator=generator).repeat(rows, 1).to(model.device)
        self.mask = torch.ones_like(self.ids)
        self.ids[0, :padding] = self.mask[0, :padding] = 0

    def forward(self, start, stop, cache=None, use_cache=True, grad=False):
        accepted = inspect.signature(self.model.forward).parameters
        ids, mask = self.ids[:, start:stop], self.mask[:, :stop]
        if self.model.config.is_encoder_decoder:
            inputs = {"input_ids": self.source, "decoder_input_ids": ids}
        else:
            inputs = {"input_ids": ids}
            # A model without attention has its padding in the prompt, and takes no mask after that.
            if "attention_mask" in accepted and (start == 0 or self.model.config.model_type not in UNMASKED):
                inputs["attention_mask"] = mask
            # Other models take the position from the cache, which is to be tested. Bamba starts again at 0.
            if "position_ids" in accepted and (not mask.all() or self.model.config.model_type == "bamba"):
                inputs["position_ids"] = (mask.cumsum(1) - 1).clamp(min=0)[:, start:]
        if cache is not None:
            inputs[keyword(self.model)] = cache
            if "cache_position" in accepted:
                inputs["cache_position"] = torch.arange(start, stop, device=ids.device)
                # Mamba reads it as a slot of its convolution, and `generate` counts from beyond the last.
                inputs["cache_position"] += getattr(self.model.config, "conv_kernel", 0) if start else 0
        with torch.set_grad_enabled(grad):
            return self.model(**inputs, use_cache=use_cache, return_dict=True)

    def prefill(self, length, cache=None):
        """The model's cache after `length` tokens."""
        output = self.forward(0, length, self.starting_cache() if cache is None else cache)
        assert cache_of(output) is not None
        return cache_of(output)

    def step(self, cache, position):
        """The cache after one more token."""
        return cache_of(self.forward(position, position + 1, cache))

    def reorder(self, cache, beams):
        """Keep the rows `beams` of the batch and of the cache, as beam search does. `None` if it cannot."""
        self.ids, self.mask = self.ids[beams], self.mask[beams]
        try:
            if isinstance(cache, (tuple, list)):
                return self.model._reorder_cache(cache, beams)
            cache.reorder_cache(beams)
        except (AttributeError, IndexError, NotImplementedError):
            return None
        return cache

    def decode(self, cache, start, stop=None):
        """The logits of the tokens from `start` on, fed one per step."""
        logits = []
        for position in range(start, stop or self.ids.shape[1]):
            output = self.forward(position, position + 1, cache)
            cache = cache_of(output)
            logits.append(output.logits[:, -1])
        return torch.stack(logits, dim=1)

    def cacheless(self, start):
        """The same logits from one pass over all the tokens."""
        return self.forward(0, self.ids.shape[1], use_cache=False).logits[:, start:]

    def starting_cache(self):
        """What `generate` would start with, for the models that do not make a usable cache themselves."""
        config = self.model.config
        names = vars(inspect.getmodule(type(self.model)))
        if str(getattr(config, "cache_implementation", "")).startswith("hybrid") and not hasattr(
            config, "layer_types"
        ):
            return self.preallocated("HybridChunkedCache" if "HybridChunkedCache" in names else "HybridCache")
        for name, cls in names.items():
            if name.endswith("DynamicCache") and ("Mamba" in name or "Zamba" in name):
                place = {"devices": ["cpu"] * config.num_hidden_layers} if "Falcon" in name else {}
                return cls(config, len(self.ids), dtype=self.model.dtype, **place)
        return transformers.DynamicCache(config=config) if config.model_type == "deepseek_v4" else None

    def preallocated(self, name, slots=24, **more):
        cls = getattr(transformers.cache_utils, name)
        options = {"config": self.model.config, "max_cache_len": slots, **more}
        if "max_batch_size" in inspect.signature(cls).parameters or hasattr(cls, "append_new_layers"):
            options |= {
                "max_batch_size": len(self.ids),
                "dtype": self.model.dtype,
                "device": self.model.device,
            }
        return cls(**options)
