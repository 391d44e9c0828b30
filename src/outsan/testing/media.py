"""Random images and audio, in the layout that a model takes."""

from __future__ import annotations

import inspect
import math
from typing import Any

import torch

from outsan.testing.configs import parts


def _field(config: Any, *names: str, default: Any = None) -> Any:
    """The first of the named fields that the config, or one nested in it, sets."""
    values = (getattr(part, name, None) for name in names for part in parts(config))
    return next((value for value in values if value is not None), default)


def audio(model: Any, rows: int, length: int, generator: torch.Generator) -> dict[str, torch.Tensor]:
    """Audio long enough to hold `length` tokens."""
    config = model.config
    frames = 2 * length + 12
    if model.main_input_name == "input_values":
        samples = (frames + 1) * math.prod(_field(config, "conv_stride", default=[384]))
        return {"input_values": torch.randn(rows, samples, generator=generator)}
    bins = _field(
        config,
        "num_mel_bins",
        "feature_projection_input_dim",
        "input_feat_per_channel",
        "input_dim",
        default=80,
    )
    if config.model_type == "whisper":
        shape = (bins, 2 * config.max_source_positions)
    else:
        shape = (frames * _field(config, "subsampling_factor", default=1), bins)
    return {"input_features": torch.randn(rows, *shape, generator=generator)}


def pixels(config: Any, rows: int, generator: torch.Generator) -> torch.Tensor:
    size = _field(config, "image_size", default=64)
    height, width = (size, size) if isinstance(size, int) else size
    return torch.randn(rows, _field(config, "num_channels", default=3), height, width, generator=generator)


def with_images(model: Any, ids: torch.Tensor, generator: torch.Generator) -> dict[str, torch.Tensor]:
    return {"input_ids": ids}
