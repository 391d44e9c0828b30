"""`missing-loss`: evaluation has labels and reports no loss."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from outsan.checks.report import Finding

CODE = "missing-loss"


def finding(trainer: Any, metrics: Mapping[str, Any], keys: Sequence[str]) -> Finding | None:
    """`keys` are those of an evaluation batch."""
    labels = [key for key in keys if "label" in key or key.endswith("_positions")]  # As Trainer finds them.
    if not labels or any(name.endswith("_loss") for name in metrics):
        return None
    message = f"The batches have {', '.join(labels)}, and evaluation reports no loss."
    if set(trainer.label_names) == set(labels):
        return Finding(CODE, "warning", "", message, "# Return the loss from prediction_step.")
    message += (
        f" The trainer's label_names are {trainer.label_names}, so it never calls compute_metrics either."
    )
    fix = f"trainer.label_names = {labels!r}  # Or pass label_names to TrainingArguments."
    return Finding(CODE, "warning", "", message, fix)
