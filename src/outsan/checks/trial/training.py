"""A forward and backward in training mode on each batch."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import nn

from outsan.checks.report import Skipped
from outsan.checks.trial import sandbox
from outsan.checks.trial.batches import Batch, copied, sample
from outsan.checks.trial.failure import Failure, Place
from outsan.checks.trial.leaves import tensors
from outsan.checks.trial.outcome import Outcome, observe

# Takes a batch's inputs, and for a trainer the number of copies of it to accumulate over.
Step = Callable[..., Outcome]


@dataclass
class Training:
    """What happened in training.

    Attributes:
        trainer: None for a model that was checked by itself.
        outcomes: The loss and gradients for each batch, up to the one that failed.
        forwards: The most calls of the model in one step.
        changed: The tensors of a batch that were edited in place.
    """

    model: nn.Module
    trainer: Any
    batches: list[Batch] = field(default_factory=list)
    outcomes: list[Outcome] = field(default_factory=list)
    failure: Failure | None = None
    forwards: int = 0
    changed: dict[str, Place] = field(default_factory=dict)

    @property
    def scales_gradients(self) -> bool:
        """Whether an fp16 scaler multiplies the gradients, and skips the steps in which they overflow."""
        return self.trainer is not None and self.trainer.accelerator.scaler is not None

    @contextmanager
    def stepping(self) -> Iterator[Step]:
        """Gives the function that takes one step on a batch's inputs. No step outlasts the context."""
        if self.trainer is None:
            with sandbox.of_model(self.model):
                yield lambda inputs: observe(
                    self.model, inputs, (), partial(_model_step, self.model, inputs)
                )[1]
        else:
            with sandbox.of_trainer(self.trainer, self.trainer.train_dataset):
                yield _trainer_step(self.trainer)


def of_model(model: nn.Module, batches: list[Batch]) -> Training:
    if not any(parameter.requires_grad for parameter in model.parameters()):
        raise Skipped("the model has no trainable parameter")
    return _run(Training(model, None, batches))


def of_trainer(trainer: Any) -> Training:
    if trainer.train_dataset is None:
        raise Skipped("the trainer has no train_dataset")
    return _run(Training(trainer.model, trainer))


def call(model: nn.Module, inputs: Any) -> Any:
    """Call a model on a batch, which may be keyword arguments, positional ones, or one tensor."""
    if isinstance(inputs, Mapping):
        return model(**inputs)
    return model(*inputs) if isinstance(inputs, (tuple, list)) else model(inputs)


def _run(training: Training) -> Training:
    trainer = training.trainer
    calls: list[None] = []

    def make_loader(dataset: object) -> Any:
        trainer.train_dataset = dataset
        return trainer.get_train_dataloader()

    try:
        with training.stepping() as step:
            if trainer is not None:
                training.batches = sample(trainer.train_dataset, trainer._train_batch_size, make_loader)
            training.model.register_forward_pre_hook(lambda *_: calls.append(None))
            for batch in training.batches:
                with copied(batch, training.changed) as inputs:
                    training.outcomes.append(step(inputs))
                replicas = max(trainer.args.n_gpu, 1) if trainer else 1
                training.forwards = max(training.forwards, len(calls) // replicas)
                calls.clear()
    except Skipped:
        raise
    except Exception as error:
        training.failure = Failure.of(error)
    return training


def _model_step(model: nn.Module, inputs: Any) -> torch.Tensor:
    results = tensors(call(model.train(), inputs))
    losses = [results["loss"]] if "loss" in results else [t for t in results.values() if t.requires_grad]
    if not losses:
        raise Skipped("the model returns neither a loss nor a tensor with a gradient")
    totals = [loss.sum().real for loss in losses]
    torch.autograd.backward(totals)
    # Outputs other than a loss may rightly be infinite, as masked logits are.
    return totals[0] if "loss" in results else torch.zeros(())


def _trainer_step(trainer: Any) -> Step:
    """Set up what `train` would have by the time of its first step, short of DDP and a real optimizer."""
    args, model = trainer.args, trainer.model
    _enable_checkpointing(model, args)
    if not any(model is prepared for prepared in trainer.accelerator._models):
        # This adds autocast. `evaluation_mode` only leaves out the distributed wrapper.
        model = trainer.accelerator.prepare_model(model, evaluation_mode=True)
    if args.n_gpu > 1 and not getattr(model, "is_loaded_in_8bit", False):
        model = nn.DataParallel(model)  # A batch holds the examples of every GPU.
    # A subclass's step may read these. Some real optimizers hook themselves into the parameters for good.
    if trainer.optimizer is None:
        trainer.optimizer = torch.optim.SGD(model.parameters(), lr=0.0)
        trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, lambda _: 1.0)
    trainer.state.max_steps = trainer.state.max_steps or max(args.max_steps, 1)
    trainer.state.epoch = trainer.state.epoch or 0
    trainer.is_in_train, trainer._past = True, None
    # Up to transformers 4.45 it is accelerate that divides the loss by the number of accumulation steps.
    accumulating = trainer.accelerator.gradient_accumulation_steps > 1
    configured = args.gradient_accumulation_steps

    def step(inputs: Any, accumulation: int = configured) -> Outcome:
        args.gradient_accumulation_steps = trainer.current_gradient_accumulation_steps = accumulation
        if accumulating:
            trainer.accelerator.gradient_accumulation_steps = accumulation
        arguments = [inputs]
        if _counts_items(trainer):
            takes_device = "device" in inspect.signature(trainer.get_batch_samples).parameters
            batches = iter([inputs] * accumulation)
            (inputs, *_), items = trainer.get_batch_samples(
                batches, accumulation, *[args.device] * takes_device
            )
            arguments = [inputs, items]
        run = partial(trainer.training_step, model, *arguments)
        return observe(trainer.model, inputs, trainer.label_names, run)[1]

    return step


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
