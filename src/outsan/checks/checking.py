"""`check`: the stages that can be undone."""

from __future__ import annotations

import dataclasses
import inspect
import sys
import traceback
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from outsan.checks import verdict
from outsan.checks.facts import Called, Evaluation, Memory, SavedBuffers, Training, UnsetAttribute
from outsan.checks.failure import users_line
from outsan.checks.journal import Journal, Skipped
from outsan.checks.judging import judge
from outsan.checks.report import Report
from outsan.checks.stages import attributes, buffers, dry_evaluation, gpu, ranks
from outsan.checks.stages.batches import Batch
from outsan.checks.stages.datasets import by_source
from outsan.checks.stages.dry_evaluation import Request
from outsan.checks.stages.dry_training import DryTraining
from outsan.errors import OutsanError, OutsanTypeError
from outsan.scripts.trainers import Call
from outsan.training.patch import is_trainer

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
        The verdict, the findings, the checks that could not run, and the stages that were tried.
    """
    journal = Journal()
    if isinstance(target, nn.Module):
        if not isinstance(batch, (Mapping, tuple, list, torch.Tensor, type(None))):
            raise OutsanTypeError(
                f"batch is a {type(batch).__name__}. Pass a dict of arguments, a tuple or a tensor."
            )
        _check_model(target, batch, journal)
    elif not is_trainer(target):
        advice = _FOR_LIGHTNING if _is_lightnings(target) else _FOR_A_NAME
        raise OutsanTypeError(
            f"check takes a transformers.Trainer or a torch.nn.Module, not a {qualified(target)}. {advice}"
        )
    elif batch is not None:
        raise OutsanTypeError("A trainer is checked on its own data. Leave out batch, or pass trainer.model.")
    else:
        check_trainer(target, Request(target.eval_dataset), journal)
    return verdict.unless_the_job_ran(judge(journal), [journal], rehearsed=False, script=False)


def check_call(call: Call, journal: Journal) -> None:
    """Check a script's trainer, with the dataset and the arguments of its call."""

    def stages() -> None:
        if call.name == "train":
            gpu.apply_kernels(call.trainer)
        check_trainer(call.trainer, request_of(call), journal)

    ranks.on_main_rank(journal, stages)


def announce(call: Call, journal: Journal) -> None:
    """Record the script's line that makes the call. A wrong call raises as it would for real."""
    inspect.signature(call.method).bind(*call.args, **call.kwargs)
    journal.add(Called(call.name, users_line(traceback.walk_stack(None))))


def check_trainer(trainer: Any, request: Request | None, journal: Journal) -> DryTraining:
    """Try a trainer's training, and its evaluation with the arguments in `request` if there is one."""
    _train(training := DryTraining(trainer.model, trainer), journal)
    if request:
        evaluate(trainer, request, journal)
    with journal.recording(UnsetAttribute):
        attributes.scan(trainer.model, journal)
    return training


def evaluate(trainer: Any, request: Request, journal: Journal) -> None:
    """Try the evaluation loop on each dataset of the request."""
    for dataset in by_source(dataset=request.dataset).values() or [None]:
        with journal.during("evaluate"), journal.recording(Evaluation, Memory):
            dry_evaluation.of_trainer(trainer, dataclasses.replace(request, dataset=dataset), journal)


def request_of(call: Call) -> Request:
    """What a script's call asks of evaluation."""
    if call.name == "train":
        return Request(call.dataset, call.keywords.get("ignore_keys_for_eval"))
    own = {
        *inspect.signature(call.method).parameters,
        "eval_dataset",
        "test_dataset",
        "ignore_keys",
        "metric_key_prefix",
    }
    generation = {key: value for key, value in call.kwargs.items() if key not in own}
    return Request(call.dataset, call.keywords.get("ignore_keys"), generation, call.name == "predict")


def _check_model(model: nn.Module, batch: object, journal: Journal) -> None:
    with journal.recording(Training, SavedBuffers, Evaluation, Memory):
        batches = _batches(model, batch)
        _train(DryTraining(model, batches=batches), journal)
        with journal.recording(Evaluation, Memory):
            dry_evaluation.of_model(model, batches, journal)
    with journal.recording(UnsetAttribute):
        attributes.scan(model, journal)


def _train(training: DryTraining, journal: Journal) -> None:
    with journal.during("backward"), journal.recording(Training, SavedBuffers):
        training.run(journal)
        with journal.recording(SavedBuffers):
            buffers.watch(training, journal)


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


def qualified(value: object) -> str:
    """The name of a value's class, with its package where that is a `Trainer` of another library."""
    cls = type(value)
    return f"{cls.__module__.partition('.')[0]}.Trainer" if cls.__name__ == "Trainer" else cls.__name__


def _is_lightnings(value: object) -> bool:
    return any(cls.__module__.startswith(_LIGHTNING) for cls in type(value).__mro__)
