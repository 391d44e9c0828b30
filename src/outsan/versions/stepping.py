"""One optimizer step of a trainer, on given batches."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from outsan.gate.jobs import dry_run
from outsan.gate.jobs.stepping import Stepper
from outsan.versions import behaviour
from outsan.versions.results import Result
from outsan.versions.tracing import TOLERANCE

# Two are enough to show how a release accumulates gradients.
MAX_BATCHES = 2


@dataclass
class OptimizerStep:
    """The loss that a step would log, the gradients that the optimizer got, and the weights afterwards."""

    loss: Tensor = field(default_factory=lambda: torch.zeros(()))
    gradients: dict[str, Tensor] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)


def isolate(trainer: Any) -> None:
    """Leave the trainer fit for `take` alone: in float32, and without dropout."""
    model, accelerator, args = trainer.model, trainer.accelerator, trainer.args
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.dtype in (torch.float16, torch.bfloat16):
            tensor.data = tensor.data.float()
    accelerator.native_amp, accelerator.scaler, trainer.use_cpu_amp = False, None, False
    # Releases draw dropout masks in different ways, so no seed would make them agree.
    model.eval().train = lambda mode=True: model
    args.gradient_accumulation_steps = min(args.gradient_accumulation_steps, MAX_BATCHES)


def take(
    trainer: Any, batches: list[Any], names: Mapping[str, str], baseline: OptimizerStep | None = None
) -> OptimizerStep:
    """Take a step and undo it. The results go by the baseline's `names`.

    The optimizer gets the baseline's gradients once its own are recorded. Adam's first step follows only the
    sign of a gradient, so it would turn the rounding of a gradient near zero into a whole step.
    """
    trained = {names.get(name, name): w for name, w in trainer.model.named_parameters() if w.requires_grad}
    with dry_run.of_trainer(trainer, None), behaviour.without_cache(trainer.model):
        torch.manual_seed(0)
        trainer.create_optimizer()
        stepper, batches = Stepper(trainer), copy.deepcopy(batches)
        losses = [stepper(batch, batches[:at] + batches[at + 1 :]).loss for at, batch in enumerate(batches)]
        if trainer.args.max_grad_norm:
            torch.nn.utils.clip_grad_norm_(trained.values(), trainer.args.max_grad_norm)
        step = OptimizerStep(torch.tensor(sum(losses)))
        for name, weight in trained.items():
            gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
            step.gradients[name] = gradient.to_dense().to("cpu", copy=True)
            given = baseline.gradients.get(name) if baseline else None
            if given is not None and given.shape == weight.shape and not gradient.is_sparse:
                gradient.copy_(given)
        if baseline is None or baseline.weights:  # Otherwise there is no update to compare with.
            for group in trainer.optimizer.param_groups:  # A warm-up starts at 0.
                group["lr"] = group.get("initial_lr", group["lr"])
            for weight in trained.values():  # The dry run puts back the tensors that these replace.
                weight.data = weight.data.clone()
            trainer.optimizer.step()
            step.weights = {name: weight.detach().cpu() for name, weight in trained.items()}
    return step


def differences(
    expected: OptimizerStep, found: OptimizerStep, before: Mapping[str, Tensor], result: Result
) -> tuple[dict[str, str], dict[str, str], dict[str, str]]:
    """How the loss, the gradients and the updated weights differ. `before` holds the baseline's weights."""
    loss = behaviour.describe(expected.loss, found.loss, rtol=2 * TOLERANCE, atol=1e-7)
    updates = {}
    for name, weight in expected.weights.items():
        if name in found.weights and found.weights[name].shape == weight.shape and weight.numel():
            size = behaviour.magnitude(weight - before[name])
            # The weight's own rounding may be larger than a thousandth of its update.
            rtol = 2 * torch.finfo(weight.dtype).eps
            updates[name] = behaviour.describe(weight, found.weights[name], rtol=rtol, atol=size / 1000)
    return (
        {"training loss": loss} if loss else {},
        behaviour.of_gradients(expected.gradients, found.gradients, result),
        {name: message for name, message in updates.items() if message},
    )
