"""A model by itself, with given batches."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import torch
from torch import nn

from outsan.gate.jobs import dry_run
from outsan.gate.jobs.batches import Batch, call
from outsan.gate.jobs.job import Job
from outsan.gate.jobs.outcome import Outcome
from outsan.gate.jobs.stepping import observe
from outsan.gate.journal import Skipped
from outsan.trainer.leaves import tensors


class ModelJob(Job):
    """Its step differentiates the model's loss, or else every output."""

    optimizer, scales_loss = None, False

    def __init__(self, model: nn.Module, batches: list[Batch]) -> None:
        self.owner, self._batches = model, batches

    @property
    def model(self) -> Any:
        return self.owner

    def require_training(self) -> None:
        if not any(weight.requires_grad for weight in self.model.parameters()):
            raise Skipped("the model has no trainable parameter")

    def dry_run(self) -> AbstractContextManager[None]:
        return dry_run.of_model(self.model)

    def draw(self, size: int) -> list[Batch]:
        return self._batches

    def stepper(self) -> Callable[..., Outcome]:
        return lambda inputs: observe(self.model, inputs, (), partial(self._backward, inputs))[1]

    def _backward(self, inputs: Any) -> torch.Tensor:
        results = tensors(call(self.model.train(), inputs))
        losses = [results["loss"]] if "loss" in results else [t for t in results.values() if t.requires_grad]
        if not losses:
            raise Skipped("the model returns neither a loss nor a tensor with a gradient")
        totals = [loss.sum().real for loss in losses]
        torch.autograd.backward(totals)
        # Outputs other than a loss may rightly be infinite, as masked logits are.
        return totals[0] if "loss" in results else torch.zeros(())
