"""`unsupported-output`: evaluation meets a cache, `None` or another value that it cannot handle."""

from __future__ import annotations

from collections.abc import Iterator

from outsan.checks.report import Finding, Skipped
from outsan.checks.trial.evaluation import Evaluation
from outsan.checks.trial.leaves import by_field
from outsan.checks.wording import PATCH, consequence, subject

CODE = "unsupported-output"


def find(evaluation: Evaluation) -> Iterator[Finding]:
    failure = evaluation.failure
    if failure is None and evaluation.trainer is not None:
        return  # Whatever the model returns, this trainer copes.
    kinds = {
        path: leaf.kind
        for step in evaluation.steps
        for path, leaf in [*step.returned.items(), *step.collected.items()]
        if leaf.shape is None
    }
    if failure and evaluation.incurable and failure.text == evaluation.incurable.text:
        raise Skipped("evaluation fails for another reason")
    for field, paths in by_field(kinds).items():
        message = f"{subject(paths)} is {kinds[paths[0]]}. {consequence(evaluation)}"
        yield Finding(CODE, "error", field, message, PATCH)
    # `Seq2SeqTrainer` reads `.shape` from what `generate` returns, so that never gets as far as the loop.
    if failure and not kinds and "Output' object has no attribute 'shape'" in failure.text:
        message = f"generate returns an object in place of tokens. {consequence(evaluation)}"
        yield Finding(CODE, "error", "", message, PATCH)
