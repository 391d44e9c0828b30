"""Running the trials, and every check on what they record."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from outsan.checks import (
    ddp_buffer,
    eval_memory,
    eval_step,
    generate_dtype,
    input_mutated,
    non_batch_output,
    ragged_output,
    train_step,
    unset_attribute,
    unsupported_output,
)
from outsan.checks.report import CODES, Finding, Report, Skipped
from outsan.checks.trial import evaluation, training
from outsan.checks.trial.batches import Batch
from outsan.checks.trial.evaluation import Evaluation, Request
from outsan.checks.trial.training import Training
from outsan.errors import OutsanError, OutsanTypeError
from outsan.plain.describe import render
from outsan.training.patch import is_trainer

# Each of these explains a failure of the stock loop when it finds an error.
_OF_OUTPUTS = (unsupported_output, ragged_output, non_batch_output, generate_dtype)
_OF_TRAINING = (train_step, ddp_buffer)


def check(target: Any, /, batch: Any = None) -> Report:
    """Find what would go wrong in training or evaluation, by trying a few batches now.

    Weights, buffers, gradients, the optimizer, random state, mode and data order are afterwards as they
    were. The model is not copied, and neither callbacks nor `compute_metrics` are called.

    Args:
        target: A `transformers.Trainer`, whose own steps are run on its own data, or a model.
        batch: For a model only: its keyword arguments, a tuple of positional ones, or one tensor. Left out,
            batches are made up for a transformers model.

    Returns:
        The findings, and the checks that could not run.
    """
    if isinstance(target, nn.Module):
        if not isinstance(batch, (Mapping, tuple, list, torch.Tensor, type(None))):
            raise OutsanTypeError(
                f"batch is a {type(batch).__name__}. Pass a dict of arguments, a tuple or a tensor."
            )
        return _check(
            target,
            [lambda: evaluation.of_model(target, _batches(target, batch))],
            lambda: training.of_model(target, _batches(target, batch)),
        )
    if not is_trainer(target):
        raise OutsanTypeError(
            f"check takes a transformers.Trainer or a torch.nn.Module, not a {type(target).__name__}. "
            'For a model type such as "llama", pass outsan.testing.tiny_model("llama").'
        )
    if batch is not None:
        raise OutsanTypeError("A trainer is checked on its own data. Leave out batch, or pass trainer.model.")
    return check_trainer(target, Request(target.eval_dataset))


def check_trainer(trainer: Any, request: Request) -> Report:
    """Check a trainer's training, and its evaluation with the arguments in `request`."""
    datasets = request.dataset.values() if isinstance(request.dataset, dict) else [request.dataset]
    requests = [Request(**vars(request) | {"dataset": dataset}) for dataset in datasets]
    evaluations = [
        partial(evaluation.of_trainer, trainer, request) for request in requests or [Request(None)]
    ]
    return _check(trainer.model, evaluations, partial(training.of_trainer, trainer))


def _batches(model: nn.Module, batch: object) -> list[Batch]:
    if batch is not None:
        return [Batch.of(batch)]
    if "transformers" not in sys.modules:
        raise Skipped("no batch was given")
    from outsan.testing import example_batch

    try:
        return [
            Batch(example_batch(model, rows=rows, length=length), rows) for rows, length in [(2, 5), (3, 7)]
        ]
    except OutsanError as error:
        raise Skipped(f"no batch was given, and none can be made up: {error}") from error


class _Results:
    def __init__(self) -> None:
        self.findings: dict[tuple[str, str], Finding] = {}
        self.skipped: dict[str, str] = {}

    @contextmanager
    def skipping(self, *codes: str) -> Iterator[None]:
        try:
            yield
        except Skipped as reason:
            self.skipped.update(dict.fromkeys(codes, str(reason)))

    def add(self, code: str, findings: Iterable[Finding]) -> bool:
        """Keep the gravest finding at each path, and return whether any is an error."""
        failed = False
        with self.skipping(code):
            for finding in findings:
                failed |= finding.severity == "error"
                if finding.severity == "error" or (code, finding.path) not in self.findings:
                    self.findings[code, finding.path] = finding
        return failed


def _check(
    model: nn.Module, evaluations: Sequence[Callable[[], Evaluation]], train: Callable[[], Training]
) -> Report:
    results = _Results()
    trials: list[Evaluation | Training] = []
    with results.skipping(*(each.CODE for each in _OF_TRAINING), input_mutated.CODE):
        trials.append(trained := train())
        for each in _OF_TRAINING:
            results.add(each.CODE, each.find(trained))
    tree = ""
    for evaluate in evaluations:
        with results.skipping(*(each.CODE for each in (*_OF_OUTPUTS, eval_step, eval_memory, input_mutated))):
            trials.append(evaluated := evaluate())
            errors = [results.add(each.CODE, each.find(evaluated)) for each in _OF_OUTPUTS]
            results.add(eval_step.CODE, eval_step.find(evaluated, explained=any(errors)))
            results.add(eval_memory.CODE, eval_memory.find(evaluated))
            tree = tree or _marked(evaluated, results.findings.values())
    for trial in trials:
        results.skipped.pop(input_mutated.CODE, None)
        results.add(input_mutated.CODE, input_mutated.find(trial))
    failures = [trial.failure for trial in trials if trial.failure]
    results.add(unset_attribute.CODE, unset_attribute.find(model, failures))

    findings = sorted(results.findings.values(), key=lambda f: (f.severity != "error", CODES.index(f.code)))
    # A check that was cut short after it found something has run far enough.
    unfinished = results.skipped.keys() - {finding.code for finding in findings}
    return Report(
        tuple(findings), {code: results.skipped[code] for code in CODES if code in unfinished}, tree
    )


def _marked(evaluated: Evaluation, findings: Iterable[Finding]) -> str:
    """The model's output as a tree, if it has a fault to show."""
    codes = {each.CODE for each in _OF_OUTPUTS}
    paths = [path for path, _ in evaluation.output_leaves(evaluated.output)]
    marks: dict[str, str] = {}
    for finding in findings:
        if finding.code in codes and any(f"{path}.".startswith(f"{finding.path}.") for path in paths):
            marks[finding.path] = ", ".join(filter(None, [marks.get(finding.path), finding.code]))
    return render(evaluated.output, marks) if marks and evaluated.output is not None else ""
