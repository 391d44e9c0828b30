"""`non-batch-output`: a field or label whose first dimension is not the batch."""

from __future__ import annotations

from collections.abc import Iterator

from outsan.checks.report import Finding, Skipped
from outsan.checks.trial.evaluation import Evaluation
from outsan.checks.trial.leaves import by_field
from outsan.checks.wording import PATCH, subject

CODE = "non-batch-output"


def find(evaluation: Evaluation) -> Iterator[Finding]:
    if evaluation.patched:
        return
    odd: dict[str, str] = {}
    for step in evaluation.steps:
        for path, (shape, _) in step.collected.items():
            if shape is not None and step.rows is not None and shape[:1] != (step.rows,):
                odd.setdefault(path, f"has shape {shape} in a batch of {step.rows}")

    for field, paths in by_field(odd).items():
        message = (
            f"{subject(paths)} {odd[paths[0]]}. Trainer takes the first dimension for the examples, "
            "so rows are cut from the last batch or mixed between examples."
        )
        yield Finding(CODE, "warning", field, message, PATCH)

    if evaluation.failure and not any(step.collected for step in evaluation.steps):
        raise Skipped("evaluation stops before it has collected a batch")
