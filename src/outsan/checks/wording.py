"""The sentences and fixes that several findings share."""

from __future__ import annotations

from typing import Any

from outsan.checks.trial.evaluation import Evaluation

PATCH = "outsan.patch(trainer)"


def paste(fix: str, trainer: Any) -> None:
    """Run a fix as the user would, so that a report prints what was seen to work."""
    exec(fix, {"trainer": trainer, "model": getattr(trainer, "model", None)})


def consequence(evaluation: Evaluation) -> str:
    """How evaluation ends, in upstream's own words where it was seen to fail."""
    if evaluation.failure is None:
        return "An unpatched Trainer fails on that when it collects predictions."
    if evaluation.hidden_from_evaluate and "prediction_step" not in evaluation.failure.stages:
        return f"predict fails, as will evaluate once there is a compute_metrics: {evaluation.failure.text}"
    return f"Evaluation fails: {evaluation.failure.text}"


def subject(paths: list[str]) -> str:
    """The first of several faulty leaves, and how many more there are."""
    first = paths[0] or "The output"
    return first if len(paths) == 1 else f"{first} (and {len(paths) - 1} more)"
