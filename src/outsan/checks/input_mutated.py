"""`input-mutated`: the model or the loss changes its batch in place."""

from __future__ import annotations

from collections.abc import Iterator

from outsan.checks.report import Finding
from outsan.checks.trial.evaluation import Evaluation
from outsan.checks.trial.leaves import by_field
from outsan.checks.trial.training import Training
from outsan.checks.wording import PATCH, subject
from outsan.training.patch import options

CODE = "input-mutated"


def find(trial: Evaluation | Training) -> Iterator[Finding]:
    trainer = trial.trainer
    for field, paths in by_field(trial.changed).items():
        if trainer is None or field.partition(".")[0] not in trainer.label_names:
            effect = "so whatever shares that tensor changes too, a dataset included"
            fix = f"# Edit a copy: call .clone() on {paths[0] or 'the input'!r} first."
        elif options(trainer) is None:
            effect, fix = "so compute_metrics gets the edited values", PATCH
        else:
            continue  # Under `patch`, metrics get the labels as they were.
        message = f"{subject(paths) if field else 'The input'} is changed in place, {effect}."
        yield Finding(CODE, "warning", field, message, fix, *trial.changed[paths[0]])
