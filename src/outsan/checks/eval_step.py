"""`eval-step`: evaluation fails in a way that no other code describes."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

from outsan.checks.report import Finding
from outsan.checks.trial.evaluation import Evaluation
from outsan.checks.wording import PATCH, consequence

CODE = "eval-step"


def find(evaluation: Evaluation, explained: bool) -> Iterator[Finding]:
    """`explained` says whether another check has put the loop's failure down to an error of its own."""
    if failure := evaluation.incurable:
        fix = "# outsan.patch does not fix this. The command's --verbose shows the traceback."
        yield failure.finding(CODE, "Evaluation fails", fix)
    elif (failure := evaluation.failure) and not explained:
        yield dataclasses.replace(failure.finding(CODE, "", PATCH), message=consequence(evaluation))
