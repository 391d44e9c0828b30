"""`eval-step`: evaluation fails in a way that no other code describes."""

from __future__ import annotations

from collections.abc import Iterator

from outsan.checks.report import Finding
from outsan.checks.trial.evaluation import Evaluation
from outsan.checks.wording import PATCH, consequence

CODE = "eval-step"


def find(evaluation: Evaluation, explained: bool) -> Iterator[Finding]:
    """`explained` says whether another check has put the stock loop's failure down to an error of its own."""
    if failure := evaluation.incurable:
        fix = "# outsan.patch does not cure this. Run the evaluation for the full traceback."
        yield Finding(CODE, "error", "", f"Evaluation fails: {failure.text}", fix, *failure.place)
    elif (failure := evaluation.failure) and not explained:
        yield Finding(CODE, "error", "", consequence(evaluation), PATCH, *failure.place)
