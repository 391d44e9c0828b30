"""Tiny models, their batches, and assertions, for your tests as much as for outsan's.

`outsan.testing.strategies` holds the hypothesis strategies. Importing this package needs torch alone.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from outsan.testing.assertions import assert_plain
    from outsan.testing.batches import example_batch
    from outsan.testing.models import tiny_model
else:
    # Loaded on first use: the command imports `hooks` and `twins`, and leaves torch for the script to import.
    _HOMES = {"assert_plain": "assertions", "example_batch": "batches", "tiny_model": "models"}

    def __getattr__(name):
        if name == "strategies":
            return _import_module(f"{__name__}.{name}")
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        value = globals()[name] = getattr(_import_module(f"{__name__}.{_HOMES[name]}"), name)
        return value

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = ["assert_plain", "example_batch", "tiny_model"]
