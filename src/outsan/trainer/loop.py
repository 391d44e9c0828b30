"""Runs a trainer's own `evaluation_loop`, but keeps and joins the predictions in its place.

Each step returns real values. Trainer's loop pads, preprocesses and gathers them through attributes of the
trainer. The stand-ins for those know the values by identity: they skip the work, and the gathered value is a
`Deferred`. Everything else passes through, so a subclass's loop that takes another way keeps its values.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from outsan.collect.ranks import Ranks
from outsan.errors import OutsanValueError
from outsan.trainer.batch_runner import BatchRunner, ranks_of
from outsan.trainer.deferred import Deferred
from outsan.trainer.evaluation import EvaluationPass
from outsan.trainer.loader import Loader
from outsan.trainer.measuring import Unsortable
from outsan.trainer.options import Options
from outsan.trainer.reported_loss import FollowedLoss, do_without_exact_loss
from outsan.undo import Overrides, restore_on_exit

_FIELDS = ("predictions", "label_ids", "inputs", "losses")
_OWN_WAY = "this trainer does not gather its losses as Trainer's evaluation_loop does with torch.distributed."


def run_loop(trainer: Any, options: Options, loop: partial[Any], is_stock: bool) -> Any:
    """What `loop`, a call of the trainer's `evaluation_loop`, should have returned.

    `is_stock` says that this is Trainer's own loop, and no subclass's.
    """
    while True:
        try:
            return restore_on_exit(partial(_run, trainer, options, loop, is_stock))
        except Unsortable as error:
            if options.unsortable:
                raise OutsanValueError(
                    f"Predictions cannot be put in dataset order, because {options.unsortable[0]}. Patch "
                    "with drop, or leave the order and the sharding of the examples to accelerate."
                ) from None
            options.unsortable.append(str(error))


def _run(trainer: Any, options: Options, loop: partial[Any], is_stock: bool, overrides: Overrides) -> Any:
    given = dict(zip(("dataloader", "description"), loop.args, strict=False)) | loop.keywords
    pause_evaluation(trainer, overrides)
    own = _Loop(trainer, options, given.get("description") == "Prediction", is_stock, overrides)
    own.watch(given.get("dataloader"))
    try:
        output = loop()
    except Exception:
        with own.ranks.sharing_errors() if own.involves_all_ranks else nullcontext():
            raise
    if own.involves_all_ranks:  # Hear of an exception that another rank met after its last step.
        own.ranks.all_gather(None, "has finished evaluating")
    reports_loss = any(name.endswith("_loss") for name in getattr(output, "metrics", None) or ())
    if own.loss_is_unread and (reports_loss or options.loss == "exact"):
        do_without_exact_loss(options, _OWN_WAY)
    return output


def pause_evaluation(trainer: Any, overrides: Overrides) -> None:
    """A callback or `compute_metrics` may predict within an evaluation, which must not record those steps."""
    outer = getattr(vars(trainer).get("prediction_step"), "__self__", None)
    if isinstance(outer, _Loop):
        outer.pause(overrides)


class _Loop:
    """The stand-ins for one call of `evaluation_loop`.

    `_gathers` says that the loop is known to pass the step's values to `gather_function`, and `_own_way` that
    it is known not to.
    """

    def __init__(
        self, trainer: Any, options: Options, predicting: bool, is_stock: bool, overrides: Overrides
    ) -> None:
        self._trainer, self._options, self._overrides = trainer, options, overrides
        self._predicting, self._is_stock = predicting, is_stock
        self._step = trainer.prediction_step
        self._loaders: dict[int, Loader] = {}
        self._evaluation: EvaluationPass | None = None
        self._stand_ins = Overrides()
        self._gather: object = None
        self._returned: list[tuple[str, Any]] = []  # The values of this step that are not yet gathered.
        self._preprocessed: Any = None
        self._gathers = self._in_loop = self._paused = self.loss_is_unread = False
        ranks = ranks_of(trainer)
        self.ranks, self._own_way = ranks or Ranks(), ranks is None

        count = trainer.num_examples

        def num_examples(dataloader: Any) -> Any:
            # Trainer's loop asks this before it iterates, and a subclass may pass it another dataloader.
            if not self._paused:
                self.watch(dataloader)
            return count(dataloader)

        overrides.on_exit(self._stop)
        overrides.set(trainer, prediction_step=self._prediction_step, num_examples=num_examples)
        # Trainer's loop, and any copy of it, sets this before the first step.
        overrides.set(trainer.callback_handler, eval_dataloader=None)

    @property
    def involves_all_ranks(self) -> bool:
        return not self._own_way and self._trainer.callback_handler.eval_dataloader is not None

    def watch(self, dataloader: Any) -> None:
        """Follow a dataloader that the loop is about to read."""
        concatenated = getattr(self._trainer.args, "eval_do_concat_batches", True)
        self._loader(dataloader).keep_order(concatenated and not self._options.unsortable, self._overrides)

    def _loader(self, dataloader: Any) -> Loader:
        if id(dataloader) not in self._loaders:
            self._loaders[id(dataloader)] = Loader(dataloader, self._overrides)
        return self._loaders[id(dataloader)]

    def pause(self, overrides: Overrides) -> None:
        overrides.set(self, _paused=True)
        if self._in_loop:  # The inner loop resets this when it ends.
            overrides.on_exit(partial(vars(self._trainer).update, gather_function=self._gather))

    def _prediction_step(self, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if self._paused:
            return self._step(model, inputs, *args, **kwargs)
        # Trainer's loop resets `gather_function` when it ends, and a subclass may run it again.
        running = self._evaluation is not None and vars(self._trainer).get("gather_function") is self._gather
        if running and not self._gathers and any(name != "inputs" for name, _ in self._returned):
            self._stop()
            self._own_way = True
        if not self.involves_all_ranks:
            result = self._step(model, inputs, *args, **kwargs)
            self.loss_is_unread |= result[0] is not None and self._options.loss != "stock"
            return result
        if not running:
            self._start(
                BatchRunner(self._trainer, self._options, self.ranks, self._step, model, args, kwargs)
            )
        assert self._evaluation is not None
        self._returned, self._preprocessed = [], None

        batch, same_on_all_ranks = self._evaluation.step(inputs)
        self._gathers |= not same_on_all_ranks  # Padding these across ranks would hang.
        # Every `()` is the same object, so it could not be known by identity.
        returned: dict[str, Any] = {
            name: value if torch.is_tensor(value) or value else [] for name, value in batch.returned.items()
        }
        self._returned, self._preprocessed = list(returned.items()), batch.values.get("predictions")
        loss = batch.loss
        self.loss_is_unread = loss is not None and self._evaluation.loss is not None
        # Also once the exact loss has been given up: transformers 4.37 joins only tensors of one class.
        if self._options.loss != "stock" and torch.is_tensor(loss):
            loss = FollowedLoss.of(loss, partial(self._exact_loss, self._evaluation))
        return loss, returned.get("predictions"), returned.get("label_ids")

    def _exact_loss(self, evaluation: EvaluationPass) -> Any:
        """None if there is none, or if the loop reads its losses before it has taken its last step."""
        if evaluation.loss is None or vars(self._trainer).get("gather_function") is self._gather:
            return None
        self.loss_is_unread = False
        return evaluation.loss.as_array()

    def _start(self, runner: BatchRunner) -> None:
        self._stop()
        trainer, accelerator = self._trainer, self._trainer.accelerator
        self._evaluation = EvaluationPass(
            runner, self._loader(trainer.callback_handler.eval_dataloader), self._predicting
        )
        self._in_loop, self._gather = True, partial(self._gather_function, trainer.gather_function)
        self._gathers = self._is_stock
        self._stand_ins.set(trainer, gather_function=self._gather)
        pad = partial(self._pad, accelerator.pad_across_processes)
        self._stand_ins.set(accelerator, pad_across_processes=pad)
        if (own := trainer.preprocess_logits_for_metrics) is not None:
            self._stand_ins.set(trainer, preprocess_logits_for_metrics=partial(self._preprocess, own))
        if (own := trainer.compute_metrics) is not None:
            self._stand_ins.set(trainer, compute_metrics=partial(self._metrics, own))
        self._stand_ins.set(trainer.args, eval_accumulation_steps=None)  # Dataset order needs one join.

    def _stop(self) -> None:
        self._stand_ins.undo()
        self._evaluation = self._gather = self._preprocessed = None
        self._returned, self._in_loop = [], False

    def _field(self, value: Any) -> str | None:
        return next((name for name, returned in self._returned if returned is value), None)

    def _follow(self, name: str | None, value: Any) -> Any:
        """Take `value` for the field `name` from now on."""
        self._returned = [(key, value if key == name else each) for key, each in self._returned]
        return value

    def _pad(self, own: Callable[..., Any], value: Any, *args: Any, **kwargs: Any) -> Any:
        # Until a subclass's loop has been seen to call `gather_function`, it may need the padding.
        name = self._field(value)
        if type(value) is Deferred or (name and (self._gathers or self.ranks.size == 1)):
            return value
        return self._follow(name, own(value, *args, **kwargs))

    def _preprocess(self, own: Callable[..., Any], value: Any, *args: Any) -> Any:
        name = self._field(value)
        if name == "predictions" and self._gathers:
            return value
        return self._follow(name, self._preprocessed if name and self.ranks.size == 1 else own(value, *args))

    def _gather_function(self, own: Callable[..., Any], value: Any, *args: Any, **kwargs: Any) -> Any:
        if type(value) is FollowedLoss:
            return FollowedLoss.of(own(value.as_subclass(torch.Tensor), *args, **kwargs), value.exact)
        name = self._field(value)
        if name is None or self._evaluation is None:
            return value if type(value) is Deferred else own(value, *args, **kwargs)
        self._gathers = True
        del self._returned[[key for key, _ in self._returned].index(name)]
        steps = self._evaluation.steps
        return Deferred.of(partial(self._read, name), range(steps - 1, steps))

    def _read(self, name: str, steps: range) -> Any:
        assert self._evaluation is not None
        # If the loop has kept some field in its own way, the others must stay in the order of that one.
        sort = all(key == "inputs" for key, _ in self._returned)
        return self._evaluation.arrays(steps, sort).get(name)

    def _metrics(self, own: Callable[..., Any], given: Any, *args: Any, **kwargs: Any) -> Any:
        if self._paused or not self._in_loop or self._evaluation is None or not self._gathers:
            return own(given, *args, **kwargs)
        self._in_loop = self._evaluation.metrics_at_each_step
        fields = {name: value for name in _FIELDS if (value := getattr(given, name, None)) is not None}
        ours = {name: value for name, value in self._evaluation.for_metrics().items() if name in fields}
        return own(type(given)(**fields | ours), *args, **kwargs)
