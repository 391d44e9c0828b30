"""Tiny models, their batches, and assertions, for your tests as much as for outsan's.

`outsan.testing.strategies` holds the hypothesis strategies. Importing this package needs torch alone.
"""

from typing import TYPE_CHECKING

from outsan.lazy import on_first_use as _on_first_use

if TYPE_CHECKING:
    from outsan.testing.assertions import assert_plain
    from outsan.testing.batches import example_batch
    from outsan.testing.models import tiny_model
else:
    _HOMES = {
        "assert_plain": "assertions",
        "example_batch": "batches",
        "tiny_model": "models",
        "strategies": "strategies",
    }
    __getattr__, __dir__ = _on_first_use(globals(), _HOMES)

__all__ = ["assert_plain", "example_batch", "tiny_model"]
