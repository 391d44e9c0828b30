"""`train-step`: a forward and backward in training mode fails."""

from __future__ import annotations

from collections.abc import Iterator

from outsan.checks.report import Finding
from outsan.checks.trial.training import Training
from outsan.checks.unset_attribute import assignment

CODE = "train-step"


def find(training: Training) -> Iterator[Finding]:
    failure = training.failure
    if failure is None:
        return
    path = next((name for name, module in training.model.named_modules() if module is failure.module), "")
    if failure.module is not None and failure.missing:
        fix = assignment(training.model, type(failure.module), failure.missing)
    else:
        fix = "# Correct the line that raises. The command's --verbose shows the traceback."
    what = "A training step" if training.batches else "Loading a training batch"
    yield failure.finding(CODE, f"{what} fails", fix, path)
