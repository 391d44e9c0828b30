"""Checking a model by name, through a tiny random twin built from its config alone."""

from __future__ import annotations

from pathlib import Path

import outsan
from outsan.checks.report import Report


def check(name: str, trust_remote_code: bool) -> Report:
    """Check a model type, a folder or a Hub id. No weights are read."""
    import transformers

    from outsan.testing import example_batch, tiny_model
    from outsan.versions.checkpoints import read_config

    is_type = name in transformers.CONFIG_MAPPING and not Path(name).is_dir()
    config = name if is_type else read_config(name, trust_remote_code)
    model = tiny_model(config)
    example_batch(model)  # With no batch nearly every check would be skipped, and the status would be 0.
    return outsan.check(model)
