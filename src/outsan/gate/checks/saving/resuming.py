"""The `resume` stage's measurement: the state in which the step after a checkpoint begins."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch

from outsan.gate.checks.saving.facts import Resumed, ResumedWithPatch
from outsan.gate.failure import failure_of
from outsan.gate.jobs.job import TrainingJob
from outsan.gate.jobs.samples import Sample, innermost, local_samples, weights_of
from outsan.trainer import checkpoints
from outsan.trainer.leaves import same_tensors, tensors

# Loading casts the optimizer's state to the dtype of the weights, and a checkpoint may be in 16 bits.
_ROUNDING = 0.01


@dataclass
class StepState:
    """The state in which a step begins, and the loss that it gives. It holds this rank's shards only.

    Attributes:
        keeps_order: Whether a resume should give it the same batch.
    """

    weights: dict[str, Sample]
    moments: dict[str, Sample]
    trainable: set[str]
    rates: list[float]
    batch: dict[str, torch.Tensor]
    keeps_order: bool
    loss: float = math.nan

    @classmethod
    def of(cls, job: TrainingJob, inputs: object) -> StepState:
        weights, optimizer = weights_of(job.model), innermost(job.optimizer)
        names = {id(weight): name for name, weight in weights.items()}
        held = (weight for group in optimizer.param_groups for weight in group["params"])
        # DeepSpeed's optimizer holds flat copies of the weights, which have no names.
        moments = tensors({names.get(id(w), n): optimizer.state.get(w, {}) for n, w in enumerate(held)})
        moments = {path: tensor for path, tensor in moments.items() if not tensor.is_sparse}
        trainable = {name for name, weight in weights.items() if weight.requires_grad}
        rates = [float(group.get("lr") or 0) for group in job.optimizer.param_groups]
        batch = {path: tensor.detach().to("cpu", copy=True) for path, tensor in tensors(inputs).items()}
        samples = local_samples(weights), local_samples(moments)
        return cls(*samples, trainable, rates, batch, job.resumes_in_order)

    def against(self, resumed: StepState, random_data: bool) -> Resumed:
        return Resumed(
            _differing(self.weights, resumed.weights),
            self.trainable,
            _differing(self.moments, resumed.moments),
            (self.rates, resumed.rates),
            same_tensors(self.batch, resumed.batch),
            random_data or not self.keeps_order,
            (self.loss, resumed.loss),
        )


def try_patch(
    trainer: Any, checkpoint: Path, saved: StepState | None, resumed: StepState | None
) -> ResumedWithPatch:
    """Find out whether `patch` restores what the resume did not. This uses the trainer up."""
    is_restored = saved and resumed and not changed(saved.weights, resumed.weights)
    if not saved or is_restored or checkpoints.has_own_format(trainer):
        return ResumedWithPatch({}, False)
    own = trainer._load_from_checkpoint
    fails = failure_of(partial(own, str(checkpoint)))
    wrong = changed(saved.weights, local_samples(weights_of(trainer.model)))
    if failure_of(partial(checkpoints.resume, trainer, own, str(checkpoint))):
        return ResumedWithPatch({}, False)
    left = changed(saved.weights, local_samples(weights_of(trainer.model)))
    return ResumedWithPatch({name: size for name, size in wrong.items() if name not in left}, bool(fails))


def changed(before: Mapping[str, Sample], after: Mapping[str, Sample]) -> dict[str, float]:
    """The weights that differ at all, and by how much. A step early in a warm-up moves them very little."""
    cast = {name for name in before.keys() & after.keys() if before[name].dtype != after[name].dtype}
    rounded = {name for name in cast if before[name].equals(after[name])}
    return {name: size for name, size in _differing(before, after, 0).items() if name not in rounded}


def _differing(
    before: Mapping[str, Sample], after: Mapping[str, Sample], tolerance: float = _ROUNDING
) -> dict[str, float]:
    distances = {name: sample.distance(after.get(name)) for name, sample in before.items()}
    return {name: distance for name, distance in distances.items() if distance > tolerance}
