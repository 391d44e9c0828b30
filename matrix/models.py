"""Tiny models for the sweeps."""

from outsan.testing import tiny_model
from outsan.versions.weights import redraw


def sensitive_model(model_type, task=None, **overrides):
    """A frozen tiny model whose logits depend strongly on the past."""
    model = tiny_model(model_type, task, **overrides)
    redraw(model)
    return model.requires_grad_(False)
