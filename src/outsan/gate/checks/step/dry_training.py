"""A forward and backward in training mode on a few batches, which is then undone."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import nn

from outsan.gate.checks import remedies
from outsan.gate.checks.remedies import Remedy
from outsan.gate.checks.step.facts import Accumulation, Training
from outsan.gate.failure import Failure
from outsan.gate.jobs import dry_run, faults, gpu
from outsan.gate.jobs.batches import Batch, Copy, call, choose, draw, locate_edits
from outsan.gate.jobs.outcome import Outcome
from outsan.gate.jobs.stepping import Stepper, observe
from outsan.gate.journal import Journal, Skipped
from outsan.trainer.leaves import tensors
from outsan.trainer.patch import options


class DryTraining:
    """Takes steps of a trainer, or of a model that is checked by itself on the given `batches`.

    Attributes:
        batches: For a trainer, `run` draws them. Later stages use them too.
        drawn: The batches that those were chosen from.
        fact: What `run` saw.
    """

    def __init__(self, model: nn.Module, trainer: Any = None, batches: list[Batch] | None = None) -> None:
        self.model, self.trainer, self.batches = model, trainer, batches or []
        self.drawn: list[Batch] = []
        self._size: int = 0 if trainer is None else trainer._train_batch_size
        self.fact = Training(None if trainer is None else list(trainer.label_names))

    @contextmanager
    def stepping(self) -> Iterator[Callable[..., Outcome]]:
        """Gives the function that takes one step on a batch's inputs. No step outlasts the context."""
        if self.trainer is None:
            with dry_run.of_model(self.model):
                yield lambda inputs: observe(self.model, inputs, (), partial(self._backward, inputs))[1]
        else:
            with dry_run.of_trainer(self.trainer, self.trainer.train_dataset):
                yield Stepper(self.trainer)

    def run(self, journal: Journal) -> None:
        trainer, fact, weights = self.trainer, self.fact, dict(self.model.named_parameters())
        fact.trainable = {name: weight.requires_grad for name, weight in weights.items()}
        if trainer is None and not any(fact.trainable.values()):
            raise Skipped("the model has no trainable parameter")
        if trainer is not None:
            if trainer.train_dataset is None:
                raise Skipped("the trainer has no train_dataset")
            fact.patched, fact.scaled = options(trainer) is not None, trainer.accelerator.scaler is not None
            groups = getattr(trainer.optimizer, "param_groups", ())
            if held := {id(weight) for group in groups for weight in group["params"]}:
                fact.optimized = {name for name, weight in weights.items() if id(weight) in held}
        try:
            self._step_on_batches_that_fit()
        except Skipped:
            raise
        except Exception as error:
            fact.failure = Failure.of(error)
        if any(outcome.non_finite(fact.scaled) for outcome in fact.outcomes):
            fact.non_finite = [
                name for name, w in weights.items() if not w.is_meta and not w.isfinite().all()
            ]
        journal.add(fact)
        journal.tried(*["forward"] * bool(fact.batches), *["backward"] * bool(fact.outcomes))

    def _step_on_batches_that_fit(self) -> None:
        """With `auto_find_batch_size`, halve the batch where `train` would make it smaller."""
        while True:
            try:
                return self._step_on_each_batch()
            except gpu.OutOfMemory:
                if self._size <= 1 or not self.trainer.args.auto_find_batch_size:
                    raise
            self._size = math.ceil(self._size / 2)
            self.fact.outcomes.clear()

    def _step_on_each_batch(self) -> None:
        trainer, fact, calls = self.trainer, self.fact, list[None]()

        def make_loader(dataset: object) -> Any:
            trainer.train_dataset = dataset
            return trainer.get_train_dataloader()

        with self.stepping() as step:
            if trainer is not None:
                trainer._train_batch_size = self._size
                self.drawn = draw(trainer.train_dataset, self._size, make_loader)
                self.batches = choose(self.drawn)
            fact.batches, copies = len(self.batches), list(map(Copy, self.batches))
            self.model.register_forward_pre_hook(lambda *_: calls.append(None))
            for each in copies:
                fact.outcomes.append(step(each.inputs))
                fact.forwards = max(
                    fact.forwards, len(calls) // (max(trainer.args.n_gpu, 1) if trainer else 1)
                )
                calls.clear()
            fact.edits = locate_edits(copies, step)

    def _backward(self, inputs: Any) -> torch.Tensor:
        results = tensors(call(self.model.train(), inputs))
        losses = [results["loss"]] if "loss" in results else [t for t in results.values() if t.requires_grad]
        if not losses:
            raise Skipped("the model returns neither a loss nor a tensor with a gradient")
        totals = [loss.sum().real for loss in losses]
        torch.autograd.backward(totals)
        # Outputs other than a loss may rightly be infinite, as masked logits are.
        return totals[0] if "loss" in results else torch.zeros(())


def accumulate(training: DryTraining, journal: Journal) -> None:
    """Compare the gradient that accumulates from copies of one batch with that of the batch alone."""
    steps = training.trainer.args.gradient_accumulation_steps
    if steps == 1:
        return
    useful = [b for b, o in zip(training.batches, training.fact.outcomes, strict=False) if o.norm > 0]
    if not useful:
        raise Skipped("no training step gives a gradient")

    def norm(copies: int, remedy: Remedy | None = None) -> float:
        with training.stepping() as step:
            if remedy:
                remedy.apply(training.trainer)
            inputs = Copy(useful[0]).inputs
            with faults.probe(f"the step fails with {copies} accumulation steps"):
                size = copies * step(inputs, [inputs] * (copies - 1)).norm
        if not math.isfinite(size):
            raise Skipped("the gradient is not finite, as in the first steps under fp16")
        return size

    if (alone := norm(1)) > 0:
        growth = norm(steps) / alone
        # Which of these works depends on the release.
        tried = map(Remedy, (remedies.divide_in_trainer, remedies.divide_in_loss)) if growth > 1.1 else ()
        cure = next((remedy.text for remedy in tried if 0.9 < norm(steps, remedy) / alone < 1.1), "")
        journal.add(Accumulation(steps, growth, cure))
