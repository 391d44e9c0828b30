"""Running the trials, and every check on what they record."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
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
    no_learning,
    non_batch_output,
    non_finite_loss,
    ragged_output,
    train_step,
    unset_attribute,
    unsupported_output,
)
from outsan.checks.report import Finding, Report, Skipped
from outsan.checks.results import Results
from outsan.checks.trial import evaluation, training
from outsan.checks.trial.batches import Batch
from outsan.checks.trial.evaluation import Evaluation, Request
from outsan.checks.trial.training import Training
from outsan.errors import OutsanError, OutsanTypeError
from outsan.plain.describe import render
from outsan.training.patch import is_trainer

# Each of these explains a failure of the unpatched loop when it finds an error.
_OF_OUTPUTS = (unsupported_output, ragged_output, non_batch_output, generate_dtype)
_OF_TRAINING = (train_step, ddp_buffer, non_finite_loss, no_learning)
_FOR_A_NAME = 'For a model type such as "llama", pass outsan.testing.tiny_model("llama").'
_LIGHTNING = ("lightning.", "pytorch_lightning.")
_FOR_LIGHTNING = (
    "With Lightning, call outsan.check(model, batch) on the model inside the LightningModule, "
    "and try the loop with Trainer(fast_dev_run=True)."
)


def check(target: Any, /, batch: Any = None) -> Report:
    """Find what would go wrong in training or evaluation, by trying a few batches now.

    Weights, buffers, gradients, the optimizer, random state, mode and data order are afterwards as they
    were. The model is not copied, and neither callbacks nor `compute_metrics` are called: `rehearse`
    tries those, the optimizer and the checkpoints.

    Args:
        target: A `transformers.Trainer`, whose own steps are run on its own data, or a model.
        batch: For a model only: its keyword arguments, a tuple of positional ones, or one tensor. Left out,
            batches are made up for a transformers model.

    Returns:
        The findings, the checks that could not run, and the stages that were tried.
    """
    results = Results()
    if isinstance(target, nn.Module):
        if not isinstance(batch, (Mapping, tuple, list, torch.Tensor, type(None))):
            raise OutsanTypeError(
                f"batch is a {type(batch).__name__}. Pass a dict of arguments, a tuple or a tensor."
            )
        evaluations = [lambda: evaluation.of_model(target, _batches(target, batch))]
        _check(target, evaluations, lambda: training.of_model(target, _batches(target, batch)), results)
    elif not is_trainer(target):
        advice = _FOR_LIGHTNING if _is_lightnings(target) else _FOR_A_NAME
        raise OutsanTypeError(
            f"check takes a transformers.Trainer or a torch.nn.Module, not a {qualified(target)}. {advice}"
        )
    elif batch is not None:
        raise OutsanTypeError("A trainer is checked on its own data. Leave out batch, or pass trainer.model.")
    else:
        check_trainer(target, Request(target.eval_dataset), results)
    return results.report()


def qualified(value: object) -> str:
    """The name of a value's class, with its package where that is a `Trainer` of another library."""
    cls = type(value)
    return f"{cls.__module__.partition('.')[0]}.Trainer" if cls.__name__ == "Trainer" else cls.__name__


def _is_lightnings(value: object) -> bool:
    return any(cls.__module__.startswith(_LIGHTNING) for cls in type(value).__mro__)


def check_trainer(trainer: Any, request: Request, results: Results) -> list[Evaluation | Training]:
    """Check a trainer's training, and its evaluation with the arguments in `request`. Return the trials."""
    datasets = request.dataset.values() if isinstance(request.dataset, dict) else [request.dataset]
    requests = [Request(**vars(request) | {"dataset": dataset}) for dataset in datasets]
    evaluations = [
        partial(evaluation.of_trainer, trainer, request) for request in requests or [Request(None)]
    ]
    return _check(trainer.model, evaluations, partial(training.of_trainer, trainer), results)


def _batches(model: nn.Module, batch: object) -> list[Batch]:
    if _is_lightnings(model) and (batch is None or type(model).forward.__module__.startswith(_LIGHTNING)):
        raise Skipped(f"training_step is not called. {_FOR_LIGHTNING}")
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


def _check(
    model: nn.Module,
    evaluations: Sequence[Callable[[], Evaluation]],
    train: Callable[[], Training],
    results: Results,
) -> list[Evaluation | Training]:
    trials: list[Evaluation | Training] = []
    with results.skipping(*(each.CODE for each in _OF_TRAINING), input_mutated.CODE):
        trials.append(trained := train())
        results.tried.update(["forward"] * bool(trained.batches), ["backward"] * bool(trained.outcomes))
        for each in _OF_TRAINING:
            results.add(each.CODE, each.find(trained))
    for evaluate in evaluations:
        with results.skipping(*(each.CODE for each in (*_OF_OUTPUTS, eval_step, eval_memory, input_mutated))):
            trials.append(evaluated := evaluate())
            results.tried.update(["evaluate"], ["generate"] * evaluated.generates)
            errors = [results.add(each.CODE, each.find(evaluated)) for each in _OF_OUTPUTS]
            results.add(eval_step.CODE, eval_step.find(evaluated, explained=any(errors)))
            results.add(eval_memory.CODE, eval_memory.find(evaluated))
            results.tree = results.tree or _marked(evaluated, results.findings.values())
    for trial in trials:
        results.skipped.pop(input_mutated.CODE, None)
        results.add(input_mutated.CODE, input_mutated.find(trial))
    failures = [trial.failure for trial in trials if trial.failure]
    results.add(unset_attribute.CODE, unset_attribute.find(model, failures))
    return trials


def _marked(evaluated: Evaluation, findings: Iterable[Finding]) -> str:
    """The model's output as a tree, if it has a fault to show."""
    codes = {each.CODE for each in _OF_OUTPUTS}
    paths = [path for path, _ in evaluation.output_leaves(evaluated.output)]
    marks: dict[str, str] = {}
    for finding in findings:
        if finding.code in codes and any(f"{path}.".startswith(f"{finding.path}.") for path in paths):
            marks[finding.path] = ", ".join(filter(None, [marks.get(finding.path), finding.code]))
    return render(evaluated.output, marks) if marks and evaluated.output is not None else ""
