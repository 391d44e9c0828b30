"""`ragged-output`: a shape changes between batches beyond dimension 1, the only one that Trainer pads."""

from __future__ import annotations

from collections.abc import Iterator

from outsan.checks.report import Finding, Skipped
from outsan.checks.trial.evaluation import Evaluation
from outsan.checks.trial.leaves import by_field
from outsan.checks.wording import PATCH, consequence, subject

CODE = "ragged-output"


def find(evaluation: Evaluation) -> Iterator[Finding]:
    if evaluation.patched or not evaluation.joins:
        return
    first: dict[str, tuple[int, ...]] = {}
    other: dict[str, tuple[int, ...]] = {}
    for step in evaluation.steps:
        for path, (shape, _) in step.collected.items():
            if shape is not None and first.setdefault(path, shape)[2:] != shape[2:]:
                other.setdefault(path, shape)

    for field, paths in by_field(other).items():
        one, two = first[paths[0]], other[paths[0]]
        change = (
            f"{subject(paths)} is {one} in one batch and {two} in another, and only dimension 1 is padded."
        )
        if evaluation.failure or evaluation.trainer is None:
            yield Finding(CODE, "error", field, f"{change} {consequence(evaluation)}", PATCH)
        elif 1 in (*one[2:], *two[2:]):
            message = f"{change} A dimension of size 1 is broadcast, which repeats its values."
            yield Finding(CODE, "warning", field, message, PATCH)

    if evaluation.failure:
        raise Skipped("evaluation stops before it has joined every batch")
    if evaluation.trainer is None and len(evaluation.batches) == 1:
        raise Skipped("one batch cannot show a change of shape; check a trainer, or leave out the batch")
