"""The trainer's own `train()`, stopped after three steps, with an evaluation and a checkpoint after two.

`max_steps` and the training data stay as they are, so the schedule and the sampler are the real ones.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from outsan.checks import non_finite_loss
from outsan.checks.rehearsal import callbacks
from outsan.checks.rehearsal.attempt import BY_HAND, Attempt
from outsan.checks.rehearsal.resuming import Snapshot, fix_for
from outsan.checks.report import Finding
from outsan.checks.trial.failure import Failure, staged
from outsan.checks.trial.outcome import observe
from outsan.checks.trial.restore import same_random_state

STEPS = 3
# Of the batches that accumulate into one step. More would only repeat the same code.
_BATCHES = 2
_OWN_OPTIMIZER = 'trainer.args.optim = "adamw_torch"  # Or install the package that the error names.'


class ShortRun:
    """Guards the training steps and the optimizer. It is also the callback that shortens the run.

    Attributes:
        checkpoint_step: The step after which the run evaluates and saves.
        snapshot: The step after that one, once it has been taken.
        optimizer_fails: Whether a stand-in has taken the optimizer's place.
    """

    def __init__(self, attempt: Attempt, resuming: bool = False) -> None:
        self._attempt, self._trainer, self._resuming = attempt, attempt.trainer, resuming
        self._optimizing = self._step_fails = False
        self._batches = 0
        self.checkpoint_step = STEPS - 1
        self.snapshot: Snapshot | None = None
        self.optimizer_fails = False

        callbacks.guard(attempt)
        # After Trainer's own flow, which it overrules, and before the user's callbacks, which overrule it.
        attempt.trainer.callback_handler.callbacks.insert(1, self)
        attempt.guard(self._trainer, "training_step", self._training_step)
        for name in ("create_optimizer", "create_scheduler", "create_optimizer_and_scheduler"):
            attempt.guard(self._trainer, name, partial(staged, "optimizer"))

    def run(self, train: Callable[[], object]) -> None:
        attempt = self._attempt
        try:
            self._optimizing = False
            with same_random_state():  # A second try then draws the batches that the resumed run will.
                train()
            return
        except Exception as error:
            failure = Failure.of(error)
        if self._resuming:
            fix = fix_for(failure) or BY_HAND
            attempt.fail("resume-step", "Training cannot resume from its own checkpoint", failure, fix)
        elif self.optimizer_fails or not (self._optimizing or "optimizer" in failure.stages):
            attempt.fail("train-step", "train() fails", failure)
        else:
            if not (self._optimizing and self._step_fails):  # Without gradients, the fp16 scaler raises.
                attempt.results.tried.add("optimizer")
                what = f"The optimizer or its scheduler cannot {'step' if self._optimizing else 'be built'}"
                fix = (
                    _OWN_OPTIMIZER
                    if issubclass(failure.kind, ImportError) or "install" in failure.text
                    else BY_HAND
                )
                attempt.fail("optimizer-step", what, failure, fix)
            self.replace_optimizer()
            self.run(train)

    def replace_optimizer(self) -> None:
        """Go on to the later stages with an optimizer that changes nothing."""
        trainer, self.optimizer_fails = self._trainer, True

        def create(*_: object, **__: object) -> None:
            if not isinstance(trainer.optimizer, torch.optim.SGD):
                trainer.optimizer = torch.optim.SGD(trainer.model.parameters(), lr=0.0)
            trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(trainer.optimizer, lambda _: 1.0)

        def create_scheduler(*_: object, **__: object) -> None:
            if trainer.lr_scheduler is None:
                create()

        trainer.optimizer = trainer.lr_scheduler = trainer.accelerator.scaler = None
        trainer.create_optimizer = trainer.create_optimizer_and_scheduler = create
        trainer.create_scheduler = create_scheduler

    def _training_step(
        self, original: Callable[..., Any], model: Any, inputs: Any, /, *args: Any, **kwargs: Any
    ) -> Any:
        attempt, trainer, self._optimizing = self._attempt, self._trainer, False
        self._batches += 1
        if self._batches > _BATCHES:
            attempt.results.notes.append(f"Each step accumulated {_BATCHES} batches, and skipped the rest.")
            self._optimizing = True
            return torch.zeros((), device=trainer.args.device)
        step, snapshot = trainer.state.global_step, None
        if step == self.checkpoint_step and self.snapshot is None:
            snapshot = Snapshot.of(trainer, inputs)
        attempt.results.tried.add("forward")
        try:
            run = partial(original, model, inputs, *args, **kwargs)
            loss, outcome = observe(trainer.model, inputs, trainer.label_names, run)
        except Exception as error:
            code = "resume-step" if self._resuming else "train-step"
            attempt.fail(code, f"Training step {step + 1} fails", Failure.of(error))
            self._optimizing = self._step_fails = True
            return torch.zeros((), device=trainer.args.device)
        attempt.results.tried.update(["backward", "optimizer"])
        problem = outcome.non_finite(scaled=trainer.accelerator.scaler is not None)
        if problem and not attempt.failed(non_finite_loss.CODE, "no-learning", "bad-example"):
            fix = "# Lower the learning rate, and keep the trainable weights in float32."
            message = f"In training step {step + 1}, {problem}."
            attempt.findings.append(Finding(non_finite_loss.CODE, "error", "", message, fix))
        if snapshot:
            snapshot.loss, self.snapshot = outcome.loss, snapshot
        self._optimizing = True
        return loss

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: object) -> None:
        self.checkpoint_step, self._batches = max(min(STEPS, state.max_steps) - 1, 1), 0

    def on_substep_end(self, *_: object, **__: object) -> None:
        self._optimizing = False

    def on_step_end(self, args: Any, state: Any, control: Any, **_: object) -> None:
        self._optimizing, self._batches = False, 0
        due = state.global_step == self.checkpoint_step and not self._resuming
        strategy = args.eval_strategy if hasattr(args, "eval_strategy") else args.evaluation_strategy
        control.should_log |= args.logging_strategy != "no"
        control.should_evaluate = due and strategy != "no"
        control.should_save = due and args.save_strategy != "no"
        control.should_training_stop |= state.global_step >= STEPS

    def on_epoch_end(self, args: Any, state: Any, control: Any, **_: object) -> None:
        control.should_evaluate = control.should_save = False

    def __getattr__(self, event: str) -> Callable[..., None]:
        """The other events, whose list grows with each release."""
        if not event.startswith("on_"):
            raise AttributeError(event)
        return lambda *_, **__: None
