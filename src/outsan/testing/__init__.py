"""Tiny models, their batches, and assertions, for your tests as much as for outsan's.

`outsan.testing.strategies` holds the hypothesis strategies. Importing this package needs torch alone.
"""

import importlib
from types import ModuleType

from outsan.testing.assertions import assert_plain
from outsan.testing.batches import example_batch
from outsan.testing.models import tiny_model

__all__ = ["assert_plain", "example_batch", "tiny_model"]


def __getattr__(name: str) -> ModuleType:
    if name == "strategies":
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
