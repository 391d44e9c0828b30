"""The `resume` stage's measurement: the state in which the step after a checkpoint begins."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from outsan.checks.facts import Resumed
from outsan.training.leaves import same_tensors, tensors

_SAMPLED = 1024


@dataclass
class StepState:
    """The state in which a step begins, and the loss that it gives. Large tensors are sampled."""

    weights: dict[str, torch.Tensor]
    moments: dict[str, torch.Tensor]
    rates: list[float]
    batch: dict[str, torch.Tensor]
    loss: float = math.nan

    @classmethod
    def of(cls, trainer: Any, inputs: object) -> StepState:
        weights = dict(trainer.model.named_parameters())
        moments = tensors({name: trainer.optimizer.state.get(weight, {}) for name, weight in weights.items()})
        rates = [float(group.get("lr") or 0) for group in trainer.optimizer.param_groups]
        batch = {path: tensor.detach().to("cpu", copy=True) for path, tensor in tensors(inputs).items()}
        return cls(sampled(weights), sampled(moments), rates, batch)

    def against(self, resumed: StepState, random_data: bool) -> Resumed:
        return Resumed(
            _differing(self.weights, resumed.weights),
            _differing(self.moments, resumed.moments),
            (self.rates, resumed.rates),
            same_tensors(self.batch, resumed.batch),
            random_data,
            (self.loss, resumed.loss),
        )


def sampled(named: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """About a thousand values from all over each tensor."""
    dense = {name: t.detach().flatten() for name, t in named.items() if not (t.is_meta or t.is_sparse)}
    # An odd stride does not keep to one column.
    return {
        name: t[:: len(t) // _SAMPLED | 1].to("cpu", torch.float32, copy=True) for name, t in dense.items()
    }


def _differing(before: Mapping[str, torch.Tensor], after: Mapping[str, torch.Tensor]) -> list[str]:
    def agree(one: torch.Tensor, other: torch.Tensor | None) -> bool:
        return other is not None and one.shape == other.shape and one.allclose(other, atol=0, equal_nan=True)

    return [name for name, tensor in before.items() if not agree(tensor, after.get(name))]
