"""One optimizer step of a trainer's own `train()`, on given batches."""

from __future__ import annotations

import copy
import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from outsan.versions import behaviour
from outsan.versions.results import Result
from outsan.versions.tracing import TOLERANCE

# Two are enough to show how a release accumulates gradients.
MAX_BATCHES = 2


@dataclass
class Step:
    """The loss that a step would log, the gradients that the optimizer got, and the weights afterwards."""

    loss: Tensor = field(default_factory=lambda: torch.zeros(()))
    gradients: dict[str, Tensor] = field(default_factory=dict)
    weights: dict[str, Tensor] = field(default_factory=dict)


class _Done(BaseException):
    """Leaves `train()` before anything is logged, evaluated or saved."""


def isolate(trainer: Any) -> None:
    """Leave the trainer fit for `take` alone: in float32, without dropout, callbacks or compilation."""
    model, accelerator, args = trainer.model, trainer.accelerator, trainer.args
    for tensor in (*model.parameters(), *model.buffers()):
        if tensor.dtype in (torch.float16, torch.bfloat16):
            tensor.data = tensor.data.float()
    accelerator.native_amp, accelerator.scaler, trainer.use_cpu_amp = False, None, False
    dynamo = accelerator.state.dynamo_plugin
    dynamo.backend = type(dynamo.backend).NO
    # Releases draw dropout masks in different ways, so no seed would make them agree.
    model.eval().train = lambda mode=True: model
    trainer.callback_handler.callbacks, trainer.model_init = [], None
    args.max_steps, args.eval_on_start, args.push_to_hub, args.auto_find_batch_size = 1, False, False, False
    args.gradient_accumulation_steps = min(args.gradient_accumulation_steps, MAX_BATCHES)
    accelerator.gradient_accumulation_steps = min(accelerator.gradient_accumulation_steps, MAX_BATCHES)


def take(trainer: Any, batches: list[Any], names: Mapping[str, str], baseline: Step | None = None) -> Step:
    """Take a step and undo it. The results go by the baseline's `names`.

    The optimizer gets the baseline's gradients once its own are recorded. Adam's first step follows only the
    sign of a gradient, so it would turn the rounding of a gradient near zero into a whole step.
    """
    import transformers

    trained = {names.get(name, name): w for name, w in trainer.model.named_parameters() if w.requires_grad}
    before = {name: weight.detach().clone() for name, weight in trained.items()}
    step, hooks = Step(), []

    def before_optimizer(*_: Any) -> None:
        for name, weight in trained.items():
            gradient = torch.zeros_like(weight) if weight.grad is None else weight.grad
            step.gradients[name] = gradient.to_dense().to("cpu", copy=True)
            given = baseline.gradients.get(name) if baseline else None
            if given is not None and given.shape == weight.shape and not gradient.is_sparse:
                gradient.copy_(given)
        if baseline and not baseline.weights:  # There is no update to compare with.
            raise _Done

    class OneStep(transformers.TrainerCallback):  # type: ignore[misc]
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            optimizer = trainer.optimizer
            while hasattr(optimizer, "optimizer"):  # accelerate's wrapper
                optimizer = optimizer.optimizer
            hooks.append(optimizer.register_step_pre_hook(before_optimizer))
            optimizer.state.clear()
            for group in optimizer.param_groups:  # A warm-up starts at 0.
                group["lr"] = group.get("initial_lr", group["lr"])

        def on_step_end(self, *_: Any, **__: Any) -> None:
            raise _Done

    training_step = trainer.training_step

    @functools.wraps(training_step)
    def summing(*args: Any, **kwargs: Any) -> Any:
        loss = training_step(*args, **kwargs)
        step.loss = step.loss + loss.detach().float().mean().cpu()
        return loss

    kept = {name: getattr(trainer, name) for name in ("optimizer", "lr_scheduler", "training_step")}
    trainer.training_step = summing
    trainer.get_train_dataloader = lambda: DataLoader(batches, batch_size=None, collate_fn=copy.deepcopy)  # type: ignore[arg-type]
    trainer.callback_handler.callbacks = [OneStep()]
    torch.manual_seed(0)
    try:
        with TemporaryDirectory() as trainer.args.output_dir, behaviour.without_cache(trainer.model):
            type(trainer).train(trainer)
    except _Done:
        step.weights = {name: weight.detach().cpu() for name, weight in trained.items()}
    finally:
        vars(trainer).update(kept)
        for hook in hooks:
            hook.remove()
        for name, weight in trained.items():
            weight.data = before[name]
    return step


def differences(
    expected: Step, found: Step, before: Mapping[str, Tensor], result: Result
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
