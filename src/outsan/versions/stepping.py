"""One optimizer step of Trainer's own loop, on given batches."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from outsan.gate.jobs import dry_run
from outsan.gate.sandbox import training_has_begun
from outsan.undo import Overrides
from outsan.versions import behaviour
from outsan.versions.results import Result
from outsan.versions.tracing import TOLERANCE

# Two are enough to show how a release accumulates gradients.
MAX_BATCHES = 2


@dataclass
class OptimizerStep:
    """A step's logged loss, the gradients that the optimizer got, and the weights afterwards."""

    loss: Tensor = field(default_factory=lambda: torch.zeros(()))
    gradients: dict[str, Tensor] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)


def isolate(trainer: Any) -> None:
    """Leave the trainer fit for `take` alone: in float32, and without dropout."""
    model, accelerator = trainer.model, trainer.accelerator
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.dtype in (torch.float16, torch.bfloat16):
            tensor.data = tensor.data.float()
    accelerator.native_amp, accelerator.scaler, trainer.use_cpu_amp = False, None, False
    # Releases draw dropout masks in different ways, so no seed would make them agree.
    model.eval().train = lambda mode=True: model


def take(
    trainer: Any, batches: list[Any], names: Mapping[str, str], baseline: OptimizerStep | None = None
) -> OptimizerStep:
    """Take a step and undo it. The results go by the baseline's `names`.

    The optimizer gets the baseline's gradients once its own are recorded. Adam's first step follows only the
    sign of a gradient, so it would turn the rounding of a gradient near zero into a whole step.
    """
    trained = {names.get(name, name): w for name, w in trainer.model.named_parameters() if w.requires_grad}
    step = OptimizerStep()

    def update(optimizer_step: Callable[[], object]) -> None:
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
            optimizer_step()
            step.weights = {name: weight.detach().cpu() for name, weight in trained.items()}

    with dry_run.of_trainer(trainer, None), behaviour.without_cache(trainer.model):
        torch.manual_seed(0)
        step.loss = torch.tensor(_train_one_step(trainer, batches, update))
    return step


def _train_one_step(trainer: Any, batches: Any, update: Callable[[Callable[[], object]], None]) -> float:
    """Accumulate `batches`, hand the optimizer's `step` to `update`, and return the logged loss.

    Call this within a dry run, which takes back the changes to the trainer.
    """
    import transformers

    def begin(_: object, state: object, control: Any) -> Any:
        undo.wrap(trainer.optimizer, "step", update)  # Only now is it made, and prepared by accelerate.
        return control

    def end(_: object, state: object, control: Any) -> Any:
        control.should_training_stop = True
        return control

    args, handler = trainer.args, trainer.callback_handler
    args.gradient_accumulation_steps = len(batches)
    if trainer.accelerator.gradient_accumulation_steps > 1:  # Up to 4.45, accelerate counts the batches too.
        trainer.accelerator.gradient_accumulation_steps = len(batches)
    args.max_steps, args.eval_on_start = max(args.max_steps, 1), False
    handler.on_train_begin, handler.on_step_end = begin, end
    trainer.get_train_dataloader = lambda: DataLoader(batches, batch_size=None, collate_fn=copy.deepcopy)
    trainer.model_init = None  # It would replace the model that has the baseline's weights.
    trainer.log = lambda *_, **__: None  # An override may report to a tracker.
    training_has_begun()
    with Overrides() as undo:
        # An override of `train` may evaluate, save or run a loop of its own, which nothing here would stop.
        return float(transformers.Trainer.train(trainer).training_loss)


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
