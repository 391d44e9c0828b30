"""What a trainer was patched with, and what its evaluations have found and warned of."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from pathlib import Path

from outsan.errors import OutsanWarning
from outsan.paths import Keys, dotted, place

# What Trainer pads with, and what marks a label that does not count.
IGNORED = -100

_WARNINGS = {
    "cache": "The cache {place} is no longer among the predictions, which changes their shape: if one field "
    "is left, predictions[0] is now its first row. To confirm, pass keep, or patch with drop={path!r}.",
    "dropped": "Dropped {where} from the evaluation: a value of type {kind} cannot be converted to a tensor. "
    "{advice}.",
    "dimension": "{place} is joined along dimension {dim}, because its dimension {dim} has the size of a "
    "batch. To have the examples along dimension 0, transpose it in preprocess_logits_for_metrics.",
    "no exact loss": "predict gives no loss for {examples}, because {reason}",
    "stock loss": "The loss is the trainer's own mean of batch means, which may change with the batch size, "
    "because {reason} To confirm, patch with loss='stock'.",
    "aux_loss": "The exact loss leaves out the model's aux_loss, which belongs to no label.",
}


@dataclass(frozen=True)
class Options:
    keep: str | tuple[str, ...] | None = None
    drop: tuple[str, ...] = ()
    spill: Path | None = None
    per_example: tuple[str, ...] | None = None
    pad: int = IGNORED
    loss: str = "stock"
    # Why results cannot be sorted, once that has turned out. Batches are then read in dataset order.
    unsortable: list[str] = field(default_factory=list, repr=False, compare=False)
    _warned: set[object] = field(default_factory=set, repr=False, compare=False)

    def warn(self, topic: str, keys: Keys = (), **details: object) -> None:
        """Warn about the value at `keys` once, however many batches and evaluations there are."""
        if (topic, keys) not in self._warned:
            message = _WARNINGS[topic].format(place=place(keys), path=dotted(keys), **details)
            warnings.warn(message, OutsanWarning, stacklevel=2)
            self._warned.add((topic, keys))
