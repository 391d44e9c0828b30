"""`non-finite-loss`: the loss or a gradient is NaN or infinite."""

from __future__ import annotations

from collections.abc import Iterator

from outsan.checks.report import Finding, Skipped
from outsan.checks.trial.training import Training

CODE = "non-finite-loss"
_SEARCH = "# Run one step under torch.autograd.detect_anomaly() to find the operation that gives it."


def find(training: Training) -> Iterator[Finding]:
    if not training.outcomes:
        raise Skipped("the training step fails")
    if all(outcome.labels == 0 for outcome in training.outcomes):
        return  # That is `no-learning`.
    problem = next(filter(None, (o.non_finite(training.scales_gradients) for o in training.outcomes)), None)
    if problem is None:
        return
    weights = training.model.named_parameters()
    broken = [name for name, weight in weights if not weight.is_meta and not weight.isfinite().all()]
    if not broken:
        yield Finding(CODE, "error", "", f"In a training step, {problem}.", _SEARCH)
        return
    fix = (
        "# Find out how the weight got its values. To train in spite of them:\n"
        f"for name in {broken!r}:\n"
        "    model.get_parameter(name).data.nan_to_num_(0, 0, 0)"
    )
    message = f"In a training step, {problem}. {broken[0]} holds NaN or infinity before training starts."
    yield Finding(CODE, "error", broken[0], message, fix)
