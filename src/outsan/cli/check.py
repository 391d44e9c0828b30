"""`outsan check`: a script or a model in, a report and an exit status out."""

from __future__ import annotations

import argparse
import inspect
from functools import partial
from pathlib import Path
from typing import Any

from outsan.checks.report import CHECK_CODES, Report
from outsan.cli import gate, script, twin


def add_to(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    check = commands.add_parser(
        "check",
        usage="%(prog)s [options] TARGET [-- script arguments]",
        help="try a few batches of training and evaluation, in seconds",
        description="Run a script up to its first train, evaluate or predict and check that trainer, "
        "or check a tiny random twin of a model.",
        epilog=gate.EPILOG,
        allow_abbrev=False,
    )
    check.add_argument(
        "target", metavar="TARGET", help="a script, a model type, a model's folder or a Hub id"
    )
    gate.add_options(check)
    check.set_defaults(execute=_execute)


def _execute(options: argparse.Namespace, passed_on: list[str]) -> int:
    path = Path(options.target)
    if path.is_file():
        methods = ("train", "evaluate", "predict")
        return gate.run(options, CHECK_CODES, partial(script.until, path, passed_on, methods, check_call))
    if path.suffix == ".py" and not path.is_dir():
        gate.refuse(options, f"there is no script {options.target!r}")
    if passed_on:
        gate.refuse(options, f"arguments after -- are for a script, and {options.target!r} is not a file")
    return gate.run(options, CHECK_CODES, partial(twin.check, options.target, options.trust_remote_code))


def check_call(call: script.Call) -> Report:
    """Check the trainer, with the dataset and the arguments of the script's call."""
    from outsan.checks.results import Results
    from outsan.checks.run import check_trainer
    from outsan.checks.trial.evaluation import Request

    results = Results()
    check_trainer(call.trainer, Request(**request_of(call)), results)
    return results.report(call.place)


def request_of(call: script.Call) -> dict[str, Any]:
    """What the call asks of evaluation."""
    trainer, name, args, kwargs, _ = call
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
