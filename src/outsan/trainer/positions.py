"""Keeps padding on the left from shifting the absolute positions of a batch."""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn


def missing_positions(model: Any, inputs: Mapping[str, Any]) -> dict[str, Tensor]:
    """The `position_ids` that give each row the positions that it has alone, if `model` needs them for that.

    `generate` passes the same, but no collator of transformers does.
    """
    mask, tokens = inputs.get("attention_mask"), inputs.get("input_ids")
    if not (isinstance(mask, Tensor) and isinstance(tokens, Tensor) and inputs.get("position_ids") is None):
        return {}
    if mask.ndim != 2 or mask.shape != tokens.shape or all(mask[:, 0].tolist()) or not _counts_from_0(model):
        return {}
    padding = (mask.cumsum(1) == 0).sum(1, keepdim=True)
    return {"position_ids": (torch.arange(mask.shape[1], device=mask.device) - padding).clamp_(min=0)}


def _counts_from_0(model: Any) -> bool:
    """Whether it has a table of positions like GPT-2's. RoBERTa and OPT skip padding by themselves."""
    for module in model.modules():
        cls = type(module)
        if hasattr(cls, "config_class") and "position_ids" in inspect.signature(cls.forward).parameters:
            length = getattr(module.config, "max_position_embeddings", None)
            tables = (each for each in module.modules() if type(each) is nn.Embedding)
            tokens = module.get_input_embeddings()
            return any(
                table.num_embeddings == length and table.padding_idx is None and table is not tokens
                for table in tables
            )
    return False
