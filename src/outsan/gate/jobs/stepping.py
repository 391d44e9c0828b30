"""The one way to take a training step: the trainer's own `training_step`, with its gradients measured."""

from __future__ import annotations

import inspect
import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import nn

from outsan.gate.jobs.outcome import Outcome
from outsan.trainer.leaves import tensors
from outsan.trainer.options import IGNORED
from outsan.undo import Overrides


def observe(
    model: nn.Module, inputs: Any, label_names: Sequence[str], step: Callable[[], Any]
) -> tuple[Any, Outcome]:
    """Run `step`, a forward and backward on `inputs`. Return the loss that it returns, and its outcome."""
    norms: list[tuple[str, torch.Tensor]] = []

    # Hooks, since optimizers that step during backward leave no `grad` behind.
    def record(name: str, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            values = gradient.coalesce().values() if gradient.is_sparse else gradient
            wide = torch.promote_types(values.dtype, torch.float32)
            norms.append((name, torch.linalg.vector_norm(values, dtype=wide).detach()))

    named = [t for path, t in tensors(inputs).items() if path.partition(".")[0] in {"labels", *label_names}]
    labels = sum(int((tensor != IGNORED).sum()) for tensor in named) if named else None
    with Overrides() as undo:
        for name, weight in model.named_parameters():
            if weight.requires_grad:
                undo.on_exit(weight.register_hook(partial(record, name)).remove)  # type: ignore[no-untyped-call]
        loss = step()
    by_name: dict[str, float] = {}
    for name, norm in norms:
        by_name[name] = math.hypot(by_name.get(name, 0), float(norm))
    return loss, Outcome(float(torch.as_tensor(loss).detach().sum()), by_name, labels)


class Stepper:
    """Takes a trainer's steps outside `train`, and leaves the optimizer to the caller.

    It sets up what `train` would have by its first step, short of DDP. That changes the trainer, so use it
    within `snapshot.restored`, or on a trainer that is not needed afterwards.
    """

    def __init__(self, trainer: Any) -> None:
        args, model = trainer.args, trainer.model
        _enable_checkpointing(model, args)
        if not any(model is prepared for prepared in trainer.accelerator._models):
            # This adds autocast. `evaluation_mode` only leaves out the distributed wrapper.
            model = trainer.accelerator.prepare_model(model, evaluation_mode=True)
        if args.n_gpu > 1 and not getattr(model, "is_loaded_in_8bit", False):
            model = nn.DataParallel(model)  # A batch holds the examples of every GPU.
        # A subclass's step may read these. Some real optimizers hook themselves into the parameters for good.
        if trainer.optimizer is None:
            set_idle_optimizer(trainer)
        trainer.state.max_steps = trainer.state.max_steps or max(args.max_steps, 1)
        trainer.state.epoch = trainer.state.epoch or 0
        trainer.is_in_train, trainer._past = True, None
        self._trainer, self._model, self._accumulation = trainer, model, args.gradient_accumulation_steps
        # Up to transformers 4.45 it is accelerate that divides the loss by the number of accumulation steps.
        self._accelerate_divides = trainer.accelerator.gradient_accumulation_steps > 1

    def __call__(self, inputs: Any, others: Sequence[Any] | None = None) -> Outcome:
        """Add the gradient of one batch. It accumulates with `others`: by default, copies of itself."""
        trainer, args = self._trainer, self._trainer.args
        batches = [inputs] * self._accumulation if others is None else [inputs, *others]
        args.gradient_accumulation_steps = trainer.current_gradient_accumulation_steps = len(batches)
        if self._accelerate_divides:
            trainer.accelerator.gradient_accumulation_steps = len(batches)
        arguments = [inputs]
        if _counts_items(trainer):
            takes_device = "device" in inspect.signature(trainer.get_batch_samples).parameters
            device = [args.device] if takes_device else []
            (inputs, *_), items = trainer.get_batch_samples(iter(batches), len(batches), *device)
            arguments = [inputs, items]
        step = partial(trainer.training_step, self._model, *arguments)
        return observe(trainer.model, inputs, trainer.label_names, step)[1]


def set_idle_optimizer(trainer: Any) -> None:
    """Give the trainer a schedule, and an optimizer that changes nothing unless it has that already."""
    if not isinstance(trainer.optimizer, torch.optim.SGD):
        trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), lr=0.0)
    trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, lambda _: 1.0)


def _counts_items(trainer: Any) -> bool:
    """From transformers 4.46 the loop passes `num_items_in_batch`, whether or not an override takes it."""
    base: Any = [cls for cls in type(trainer).__mro__ if "training_step" in vars(cls)][-1]
    return "num_items_in_batch" in inspect.signature(base.training_step).parameters


def _enable_checkpointing(model: Any, args: Any) -> None:
    # Late 5.x releases say `activation_`, and keep `gradient_` as a deprecated alias.
    for prefix in ("activation_checkpointing", "gradient_checkpointing"):
        if getattr(args, prefix, False) and hasattr(model, f"{prefix}_enable"):
            options = dict(getattr(args, f"{prefix}_kwargs") or {})
            own = {key: options.pop(key) for key in ("every_n_layers", "offload") if key in options}
            getattr(model, f"{prefix}_enable")(options or None, **own)
            return
