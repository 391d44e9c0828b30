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
    "is left, predictions[0] is now its first row. To confirm, patch with drop={path!r}.",
    "dropped": "Dropped {where} from the evaluation: a value of type {kind} cannot be converted to a tensor. "
    "{advice}.",
    "order": "Predictions and labels are in the order of your DistributedSampler, not the dataset's, because "
    "{reason}. Leave the sharding to accelerate, which keeps the order.",
    "local inputs": "With batch_eval_metrics, inputs is this rank's own batch, as in Trainer, so its rows do "
    "not line up with predictions and label_ids. Return what you need from preprocess_logits_for_metrics.",
    "entries": "The lists at {place} are joined end to end, but a batch of {examples} examples has {entries} "
    "entries there, so the entries do not line up with the examples.",
    "dimension": "{place} is joined along dimension {dim}, because its dimension {dim} has the size of a "
    "batch. To have the examples along dimension 0, transpose it in preprocess_logits_for_metrics.",
    "unmeasured rows": "{place} is taken to have one row per example, as its size suggests. A batch of "
    "another size would confirm that, but {error}.",
    "unmeasured padding": "The padding that the dataset's examples have could not be cut from their "
    "predictions, because the model failed on a batch of another length ({error}).",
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
    # Why results cannot be sorted, once that has turned out. Batches are then no longer grouped by length.
    unsortable: list[str] = field(default_factory=list, repr=False, compare=False)
    _warned: set[object] = field(default_factory=set, repr=False, compare=False)

    def warn(self, topic: str, keys: Keys = (), **details: object) -> None:
        """Warn about the value at `keys` once, however many batches and evaluations there are."""
        if (topic, keys) not in self._warned:
            message = _WARNINGS[topic].format(place=place(keys), path=dotted(keys), **details)
            warnings.warn(message, OutsanWarning, stacklevel=2)
            self._warned.add((topic, keys))
