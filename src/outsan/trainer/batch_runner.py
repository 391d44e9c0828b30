"""Runs the trainer's step on one batch, on all ranks together: for the evaluation, or aside from it."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from outsan.collect.ranks import Ranks
from outsan.paths import Keys
from outsan.plain.tree import Plain, map_leaves, nodes, replace
from outsan.trainer import cleaning
from outsan.trainer.exact_loss import ExactLoss, Scored, Terms
from outsan.trainer.formulas import lacks_scores
from outsan.trainer.options import Options
from outsan.trainer.prediction_step import PredictionStep, main_input
from outsan.undo import Overrides, preserve_random_state, restore_on_exit

Result = TypeVar("Result")


def ranks_of(trainer: Any) -> Ranks | None:
    """The trainer's ranks. None under XLA, which has a transport of its own."""
    ranks, size = Ranks.of(None), trainer.accelerator.num_processes
    # With one process, the program's process group is not this trainer's.
    return Ranks() if size == 1 else ranks if size == ranks.size else None


class LoadedBatch(NamedTuple):
    """What one step gave.

    Attributes:
        returned: The fields that the loop gets.
        values: The fields to keep: plain, detached and preprocessed.
        terms: The exact loss of each row.
        lists: Whether the list at some keys of `values` has one entry per example, where the step shows it.
        stacked: The keys of the tensors that stand for a tuple with one entry per generated token.
    """

    step: PredictionStep
    inputs: dict[str, Any]
    loss: Any
    returned: dict[str, Any]
    values: dict[str, Plain]
    terms: Terms | None
    lists: dict[Keys, bool]
    stacked: set[Keys]


class BatchRunner:
    """Calls `step(model, inputs, *args, **kwargs)`, a patched `prediction_step`, on any inputs."""

    def __init__(
        self,
        trainer: Any,
        options: Options,
        ranks: Ranks,
        step: Callable[..., Any],
        model: Any,
        args: tuple[Any, ...],
        kwargs: Mapping[str, Any],
    ) -> None:
        self.trainer, self.options, self.ranks = trainer, options, ranks
        self._step, self._model, self._args, self._kwargs = step, model, args, kwargs
        self._preprocess = trainer.preprocess_logits_for_metrics
        self._loss_only = bool(args[0] if args else kwargs.get("prediction_loss_only"))
        self._unscaled = False  # The loss has been confirmed without Trainer's scaling by ranks.
        self.exact_loss: ExactLoss | None = None
        self.included: set[str] = set()  # What `compute_metrics` gets besides predictions and labels.
        if trainer.compute_metrics is not None:
            self.included.update(getattr(trainer.args, "include_for_metrics", None) or ())
            if getattr(trainer.args, "include_inputs_for_metrics", False):
                self.included.add("inputs")

    def new_step(self) -> PredictionStep:
        return PredictionStep(self.trainer, self.options, for_exact_loss=self.exact_loss is not None)

    def run(self, inputs: Any) -> LoadedBatch:
        """Run a step. Call this within `ranks.sharing_errors`, so that all ranks hear of a failure."""
        return restore_on_exit(partial(self._run, inputs))

    def _run(self, inputs: Any, overrides: Overrides) -> LoadedBatch:
        trainer, options = self.trainer, self.options
        if self.ranks.size > 1:
            # A step may itself wait for the other ranks, as TRL's do. It must first hear if one has failed.
            for name in ("gather", "reduce", "pad_across_processes"):
                own = getattr(trainer.accelerator, name)
                overrides.set(trainer.accelerator, **{name: partial(self._after_status, own)})
        given = dict(inputs) if isinstance(inputs, Mapping) else {}  # Label smoothing takes the labels out.
        spare = copy.copy(inputs)
        if self.exact_loss and self._may_scale(given):
            # Before the step, so that only one set of logits is held at a time.
            self._confirm_unscaled(self.exact_loss, spare, given)
        step = self.new_step()
        overrides.set(trainer, **{PredictionStep.NEXT: step})
        loss, predictions, labels = self._step(self._model, inputs, *self._args, **self._kwargs)
        # Before preprocessing, which may edit the logits and labels in place.
        terms, may_be_fused = None, loss is not None and self._loss_only
        if self.exact_loss and may_be_fused and lacks_scores(step.scored.output, given):
            terms = self.exact_loss.confirm_again(partial(self._again, spare, "exact"), given)
        elif self.exact_loss:
            terms = self.exact_loss.confirm(loss, step.scored, given)

        fields = {"predictions": predictions, "label_ids": labels}
        returned = _detached({name: value for name, value in fields.items() if value is not None})
        values, stacked = dict(returned), set()
        lists: dict[Keys, bool] = {("label_ids",): False} if len(trainer.label_names) > 1 else {}
        if predictions is not None and self._preprocess is not None:
            preprocessed = self._preprocess(returned["predictions"], returned.get("label_ids"))
            if (plain := cleaning.preprocessed(preprocessed, options)) is None:
                del returned["predictions"], values["predictions"]
            else:
                values["predictions"] = _detached(plain)
        elif step.has_fields:
            lists["predictions",] = False
        elif step.generated:
            # `generate` gives scores as a tuple with one entry per token. As one tensor, they can be padded.
            for keys, node in list(nodes(values.get("predictions"), ("predictions",))):
                if type(node) is tuple and _are_tensors_of_one_shape(node):
                    values = replace(values, keys, torch.stack(node, 1))
                    stacked.add(keys)
        if values and "inputs" in self.included and (main := given.get(main_input(trainer))) is not None:
            returned["inputs"] = main
            wanted = main
            if getattr(trainer.args, "batch_eval_metrics", False):
                # Trainer then passes the whole batch, but only this rank's.
                wanted = given if self.ranks.size > 1 else None
            plain = None if wanted is None else cleaning.convertible(wanted, ("inputs",), options)
            if plain is not None:
                values["inputs"] = _detached(plain)
        if values and options.per_example:
            lists |= dict.fromkeys(step.named_lists(values), True)
        return LoadedBatch(step, given, loss, returned, values, terms, lists, stacked)

    def _may_scale(self, inputs: Mapping[str, Any]) -> bool:
        """Whether it is still open if a factor in the loss is Trainer's, for the ranks, or the user's own."""
        args = self.trainer.args
        averages = self.ranks.size > 1 and getattr(args, "average_tokens_across_devices", False)
        generates = getattr(args, "predict_with_generate", False) and not self._loss_only
        labelled = any(isinstance(inputs.get(name), Tensor) for name in self.trainer.label_names)
        return averages and labelled and self.options.loss == "auto" and not (generates or self._unscaled)

    def _confirm_unscaled(self, exact_loss: ExactLoss, inputs: Any, given: Mapping[str, Any]) -> None:
        self._unscaled = True
        loss, scored = self._again(inputs, "stock")
        if not lacks_scores(scored.output, given):  # Otherwise each batch is confirmed without the scaling.
            exact_loss.confirm(loss, scored, given)

    def _again(self, inputs: Any, loss: str) -> tuple[Any, Scored]:
        """The loss, and its source, of an extra step that counts no other rank's labels.

        With `loss="exact"` it is asked for logits, which a fused loss such as Liger's otherwise skips.
        """
        options = dataclasses.replace(self.options, loss=loss, keep=())

        def run() -> tuple[Any, Scored]:
            step = PredictionStep(self.trainer, options, for_exact_loss=True)
            with Overrides() as overrides:
                overrides.set(self.trainer, **{PredictionStep.NEXT: step})
                overrides.set(self.trainer.args, predict_with_generate=False)
                result = self._step(self._model, copy.copy(inputs), *self._args, **self._kwargs)
            return result[0], step.scored

        return self.aside(run)

    def _after_status(self, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        self.ranks.all_gather(None, "is gathering within a step")
        return collective(*args, **kwargs)

    def probe(self, collate: Callable[[], Any], read: Callable[[LoadedBatch], Result]) -> Result:
        """Run a step that is no part of the evaluation, and return what rank 0 has `read` from it."""
        with self.ranks.sharing_errors():
            result = self.aside(lambda: read(self.run(self.trainer._prepare_input(collate()))))
        return self.ranks.all_gather(result, "is measuring")[0]

    def aside(self, action: Callable[[], Result]) -> Result:
        """Call `action`, and restore the random state and the trainer: TRL's steps add to its metrics."""

        def run(overrides: Overrides) -> Result:
            preserve_attributes(self.trainer, overrides)
            preserve_random_state(overrides.on_exit, [self.trainer.args.device])
            return action()

        return restore_on_exit(run)


def _are_tensors_of_one_shape(values: tuple[Any, ...]) -> bool:
    return all(isinstance(each, Tensor) for each in values) and len({each.shape for each in values}) == 1


def _detached(values: Plain) -> Plain:
    return map_leaves(Tensor.detach, values)


def preserve_attributes(trainer: Any, overrides: Overrides) -> None:
    """Restore the trainer's attributes on exit. Until then, it has copies of its dicts, lists and sets."""
    overrides.preserve(trainer)
    vars(trainer).update(
        {key: _copied(value, 3) for key, value in vars(trainer).items() if "dataset" not in key}
    )


def _copied(value: Any, depth: int) -> Any:
    if not depth or not isinstance(value, dict | list | set):
        return value
    twin: Any = copy.copy(value)
    if not isinstance(value, set):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            twin[key] = _copied(item, depth - 1)
    return twin
