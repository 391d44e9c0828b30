"""Random audio in the layout that a model takes."""

from __future__ import annotations

import inspect
import math
from typing import Any

import torch

from outsan.testing.configs import field


def audio(model: Any, rows: int, length: int, generator: torch.Generator) -> dict[str, torch.Tensor]:
    """A waveform or a spectrogram that is long enough to say `length` tokens."""
    config = model.config
    accepted = inspect.signature(model.forward).parameters
    # CTC needs a blank between repeated tokens, and SpecAugment masks ten frames at a time.
    frames = 2 * length + 12
    strides = field(config, "conv_stride")
    if "input_features" not in accepted or (strides and model.main_input_name != "input_features"):
        name = "input_values"
        values = torch.randn(rows, (frames + 1) * math.prod(strides or [320]), generator=generator)
    else:
        name = "input_features"
        sizes = ("feature_projection_input_dim", "input_feat_per_channel", "num_mel_bins", "input_dim")
        bins = config.d_model if config.model_type == "pop2piano" else field(config, *sizes, default=80)
        if config.model_type == "whisper":  # It takes one length only, with time last.
            return {name: torch.randn(rows, bins, 2 * config.max_source_positions, generator=generator)}
        frames *= field(config, "subsampling_factor", default=4)
        values = torch.randn(rows, frames, bins, generator=generator)
    mask = {"attention_mask": torch.ones(values.shape[:2], dtype=torch.long)}
    return {name: values} | (mask if "attention_mask" in accepted else {})
