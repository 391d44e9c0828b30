"""Running a user's unchanged script: as Python would, or up to its first real work."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import os
import runpy
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from outsan.checks.report import Report
from outsan.cli.trainers import on_each_trainer
from outsan.errors import OutsanValueError


class _Stop(BaseException):
    """Ends the script. It is no `Exception`, so that the script's own handlers let it through."""


def check(script: Path, arguments: list[str]) -> Report:
    """Run the script up to its first `train`, `evaluate` or `predict`, and check that trainer."""
    outcomes: list[Report | Exception] = []

    def intercept(trainer: Any, name: str) -> Callable[..., NoReturn]:
        # The check happens inside the call, while the script's temporary folders and contexts are open.
        @functools.wraps(getattr(trainer, name))
        def stop(*args: Any, **kwargs: Any) -> NoReturn:
            if not outcomes:
                try:
                    outcomes.append(_check_call(trainer, name, args, kwargs))
                except Exception as error:
                    outcomes.append(error)
            raise _Stop

        return stop

    def prepare(trainer: Any) -> None:
        # On the instance, since an override need not call the method that it overrides.
        for name in ("train", "evaluate", "predict"):
            setattr(trainer, name, intercept(trainer, name))

    ending = "it ended"
    with on_each_trainer(prepare), contextlib.ExitStack() as undo:
        undo.callback(os.chdir, Path.cwd())
        try:
            execute(script, arguments)
        except _Stop:
            pass
        except SystemExit as exit:
            ending = f"it exited with {exit.code!r}"
        except Exception as error:
            traceback.print_exc()
            ending = f"it raised {type(error).__name__}"
    if not outcomes:
        raise OutsanValueError(f"{ending} before calling a Trainer's train, evaluate or predict.")
    if isinstance(outcomes[0], Exception):
        raise outcomes[0]
    return outcomes[0]


def _check_call(trainer: Any, name: str, args: Any, kwargs: dict[str, Any]) -> Report:
    from outsan.checks.run import check_trainer
    from outsan.checks.trial.evaluation import Request
    from outsan.checks.trial.failure import users_line

    report = check_trainer(trainer, Request(**_request(trainer, name, args, kwargs)))
    # What has no line of its own happens in this call.
    file, line = users_line(traceback.walk_stack(inspect.currentframe()))
    findings = (f if f.file else dataclasses.replace(f, file=file, line=line) for f in report.findings)
    return dataclasses.replace(report, findings=tuple(findings))


def _request(trainer: Any, name: str, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """What a call of the method `name` asks of evaluation."""
    signature = inspect.signature(getattr(trainer, name))
    given = signature.bind(*args, **kwargs).arguments | kwargs
    if name == "train":
        return {"dataset": trainer.eval_dataset, "ignore_keys": given.get("ignore_keys_for_eval")}
    # Overrides rename the dataset, to `predict_dataset` for one, or take `*args`. But it comes first.
    candidates = [*args[:1], *(value for key, value in kwargs.items() if key.endswith("dataset"))]
    own = {*signature.parameters, "eval_dataset", "test_dataset", "ignore_keys", "metric_key_prefix"}
    return {
        "dataset": next((dataset for dataset in candidates if dataset is not None), trainer.eval_dataset),
        "ignore_keys": given.get("ignore_keys"),
        "generation": {key: value for key, value in kwargs.items() if key not in own},
        "predicting": name == "predict",
    }


def execute(script: Path, arguments: list[str]) -> None:
    """Run the script as `python script arguments` would."""
    argv, path = sys.argv, sys.path[:]
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        runpy.run_path(str(script.absolute()), run_name="__main__")
    finally:
        sys.argv, sys.path[:] = argv, path
