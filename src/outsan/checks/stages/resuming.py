"""The `resume` stage's measurement: the state in which the step after a checkpoint begins."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from outsan.checks.facts import Resumed
from outsan.checks.stages.samples import Sample, local_samples, weights_of
from outsan.training.leaves import same_tensors, tensors

# Loading casts the optimizer's state to the dtype of the weights, and a checkpoint may be in 16 bits.
_ROUNDING = 0.01


@dataclass
class StepState:
    """The state in which a step begins, and the loss that it gives. It holds this rank's shards only.

    Attributes:
        keeps_order: False within a later epoch of a run that saves only between epochs. Some releases
            shuffle again when they resume there, which that run never does.
    """

    weights: dict[str, Sample]
    trainable: set[str]
    moments: dict[str, Sample]
    rates: list[float]
    batch: dict[str, torch.Tensor]
    keeps_order: bool
    loss: float = math.nan

    @classmethod
    def of(cls, trainer: Any, inputs: object) -> StepState:
        weights, optimizer = weights_of(trainer.model), trainer.optimizer
        while hasattr(optimizer, "optimizer"):  # The wrappers of accelerate and DeepSpeed.
            optimizer = optimizer.optimizer
        names = {id(weight): name for name, weight in weights.items()}
        held = (weight for group in optimizer.param_groups for weight in group["params"])
        # DeepSpeed's optimizer holds flat copies of the weights, which have no names.
        moments = tensors({names.get(id(w), n): optimizer.state.get(w, {}) for n, w in enumerate(held)})
        moments = {path: tensor for path, tensor in moments.items() if not tensor.is_sparse}
        trainable = {name for name, weight in weights.items() if weight.requires_grad}
        rates = [float(group.get("lr") or 0) for group in trainer.optimizer.param_groups]
        batch = {path: tensor.detach().to("cpu", copy=True) for path, tensor in tensors(inputs).items()}
        epochs, fraction = divmod(trainer.state.epoch or 0, 1)
        keeps_order = not (trainer.args.save_strategy == "epoch" and epochs and fraction)
        return cls(local_samples(weights), trainable, local_samples(moments), rates, batch, keeps_order)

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


def _differing(before: Mapping[str, Sample], after: Mapping[str, Sample]) -> dict[str, float]:
    distances = {name: sample.distance(after.get(name)) for name, sample in before.items()}
    return {name: distance for name, distance in distances.items() if distance > _ROUNDING}
