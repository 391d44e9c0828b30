"""The stages that can be undone, in order, for a trainer."""

from __future__ import annotations

import dataclasses
import inspect
import traceback
from typing import Any

from outsan.gate.checks.evaluation import dry_evaluation
from outsan.gate.checks.evaluation.dry_evaluation import Request
from outsan.gate.checks.evaluation.facts import Evaluation
from outsan.gate.checks.memory.facts import Memory
from outsan.gate.checks.script.facts import Called
from outsan.gate.checks.step import attributes, buffers
from outsan.gate.checks.step.dry_training import DryTraining
from outsan.gate.checks.step.facts import SavedBuffers, Training, UnsetAttribute
from outsan.gate.failure import users_line
from outsan.gate.jobs import gpu, ranks
from outsan.gate.jobs.datasets import by_source
from outsan.gate.jobs.job import Job
from outsan.gate.jobs.trainer_calls import Call
from outsan.gate.jobs.trainer_job import TrainerJob
from outsan.gate.journal import Journal

_NOT_FOR_GENERATE = ("eval_dataset", "test_dataset", "ignore_keys", "metric_key_prefix")


def check_call(call: Call, journal: Journal) -> None:
    """Check a script's trainer, with the dataset and the arguments of its call."""

    def stages() -> None:
        if call.name == "train":
            gpu.apply_kernels(call.trainer)
        check_trainer(TrainerJob(call.trainer), request_of(call), journal)

    ranks.on_main_rank(journal, stages)


def announce(call: Call, journal: Journal) -> None:
    """Record the script's line that makes the call. A wrong call raises as it would for real."""
    inspect.signature(call.method).bind(*call.args, **call.kwargs)
    journal.add(Called(call.name, users_line(traceback.walk_stack(None))))


def check_trainer(job: Job, request: Request | None, journal: Journal) -> DryTraining:
    """Try a trainer's training, and its evaluation with the arguments in `request` if there is one."""
    training = try_training(job, journal)
    if request:
        evaluate(job.owner, request, journal)
    with journal.recording(UnsetAttribute):
        attributes.scan(job.model, journal)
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
    own = {*inspect.signature(call.method).parameters, *_NOT_FOR_GENERATE}
    generation = {key: value for key, value in call.kwargs.items() if key not in own}
    return Request(call.dataset, call.keywords.get("ignore_keys"), generation, call.name == "predict")


def try_training(job: Job, journal: Journal) -> DryTraining:
    training = DryTraining(job)
    with journal.during("backward"), journal.recording(Training, SavedBuffers):
        training.run(journal)
        with journal.recording(SavedBuffers):
            buffers.watch(training, journal)
    return training
