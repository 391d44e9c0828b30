"""Checking a model by name, through a tiny random twin built from its config alone."""

from __future__ import annotations

from pathlib import Path

import outsan
from outsan.checks.report import Report
from outsan.errors import OutsanValueError


def check(name: str, trust_remote_code: bool) -> Report:
    """Check a model type, a folder or a Hub id. No weights are read."""
    import transformers

    from outsan.testing import example_batch, tiny_model

    config = name
    if Path(name).is_dir() or name not in transformers.CONFIG_MAPPING:
        try:
            # Left as None, the argument would make transformers ask at the terminal.
            config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
        except (OSError, ValueError) as error:
            if "trust_remote_code" in str(error):
                raise OutsanValueError(
                    "it brings its own code. Read that, then pass --trust-remote-code."
                ) from error
            raise OutsanValueError(
                f"transformers {transformers.__version__} has no such model type, and loads no config: "
                + " ".join(str(error).split())
            ) from error
    model = tiny_model(config)
    example_batch(model)  # With no batch nearly every check would be skipped, and the status would be 0.
    return outsan.check(model)
