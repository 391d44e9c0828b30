"""`generate-dtype`: generation fails outside the mixed-precision context."""

from __future__ import annotations

from collections.abc import Iterator

from outsan.checks.report import Finding, Skipped
from outsan.checks.trial.evaluation import Evaluation
from outsan.checks.wording import PATCH

CODE = "generate-dtype"


def find(evaluation: Evaluation) -> Iterator[Finding]:
    if evaluation.trainer is None:
        raise Skipped("needs a trainer, which sets the precision")
    failure, incurable = evaluation.failure, evaluation.incurable
    if failure is None or not getattr(evaluation.trainer.args, "predict_with_generate", False):
        return
    # The wording differs from kernel to kernel. But all that `patch` changes inside `generate` is autocast.
    if "generate" in failure.stages and not (incurable and "generate" in incurable.stages):
        yield failure.finding(CODE, "generate runs outside the trainer's mixed precision, and fails", PATCH)
    elif incurable:
        raise Skipped("evaluation fails for another reason")
