"""Runs the stock `evaluation_loop`, but gathers and joins the predictions in its place.

The loop is handed `()` for predictions, labels and inputs, which it pads, gathers and joins at no cost. The
real arrays are swapped in where it calls `compute_metrics` and where it returns. The loss is left to it.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor

from outsan.collect.joining import join
from outsan.collect.outline import dissect
from outsan.collect.store import Store
from outsan.collect.transport import Ranks
from outsan.errors import OutsanError, StructureMismatchError
from outsan.plain.tree import Plain, map_leaves
from outsan.training import cleaning
from outsan.training.batches import Batch, Batches
from outsan.training.options import Options
from outsan.training.overrides import overridden
from outsan.training.rows import count_rows, main_input

_PAD = -100
_NUMPY_FLOATS = (torch.float16, torch.float32, torch.float64)


def run_collecting(
    trainer: Any,
    options: Options,
    stock: Callable[..., Any],
    dataloader: Any,
    description: str,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """What `stock`, the trainer's bound stock loop, should have returned."""
    ranks = Ranks.of(None)
    if trainer.accelerator.num_processes not in (1, ranks.size):  # XLA has a transport of its own.
        return stock(dataloader, description, *args, **kwargs)
    if trainer.accelerator.num_processes == 1:  # The program's process group is not this trainer's.
        ranks = Ranks()
    outer = getattr(
        trainer.prediction_step, "__self__", None
    )  # A callback may evaluate within an evaluation.
    with outer.stepped_aside() if isinstance(outer, _Loop) else nullcontext():
        loop = _Loop(trainer, options, Batches(trainer, dataloader, ranks, options), description)
        with loop.in_charge(), loop.batches.loader.watched():
            output = stock(dataloader, description, *args, **kwargs)
    fields = ("predictions", "label_ids")
    return output._replace(
        **{name: loop.arrays()[name] for name in fields if getattr(output, name) is not None}
    )


class _Loop:
    def __init__(self, trainer: Any, options: Options, batches: Batches, description: str) -> None:
        self._trainer, self._options, self.batches = trainer, options, batches
        names = ("prediction_step", "gather_function", "preprocess_logits_for_metrics", "compute_metrics")
        self._own = {name: getattr(trainer, name) for name in names}

        args = trainer.args
        self._joined = getattr(args, "eval_do_concat_batches", True)
        self._each_step = getattr(args, "batch_eval_metrics", False)
        self._stored = not self._each_step or description == "Prediction"
        self._with_inputs = (
            "inputs" in (getattr(args, "include_for_metrics", None) or ())
            or getattr(args, "include_inputs_for_metrics", False)
        ) and not (self._each_step or trainer.compute_metrics is None)

        self._store: Store | None = Store(
            pad=_PAD, device=torch.device("cpu"), folder=options.spill, strict=False
        )
        self._arrays: dict[str, Any] = {}
        self._lists_known = 0
        self._latest: list[Batch] = []
        self._loss_is_next = False

    def in_charge(self) -> AbstractContextManager[None]:
        return overridden(
            self._trainer,
            prediction_step=self._prediction_step,
            gather_function=self._gather,
            preprocess_logits_for_metrics=None,
            compute_metrics=None if self._own["compute_metrics"] is None else self._compute_metrics,
        )

    def stepped_aside(self) -> AbstractContextManager[None]:
        """The context for the user's code, which must find the trainer as the user made it."""
        return overridden(self._trainer, **self._own)

    def _prediction_step(
        self, model: Any, inputs: Any, loss_only: bool, **kwargs: Any
    ) -> tuple[Any, Any, Any]:
        self._latest = []
        rows, fault = count_rows(self._trainer, inputs), None
        loss = predictions = labels = None

        def values() -> Plain:
            if fault is not None:
                raise fault
            found = {"predictions": predictions, "label_ids": labels}
            if predictions is not None and (preprocess := self._own["preprocess_logits_for_metrics"]):
                found["predictions"] = cleaning.preprocessed(preprocess(predictions, labels), self._options)
            if self._with_inputs:
                found["inputs"] = cleaning.tolerate(
                    inputs[main_input(self._trainer)], ("inputs",), self._options
                )
            return {
                name: map_leaves(Tensor.detach, value) for name, value in found.items() if value is not None
            }

        with self.stepped_aside():
            try:
                loss, predictions, labels = self._own["prediction_step"](model, inputs, loss_only, **kwargs)
            except OutsanError as error:  # It may be this rank's alone, so the others must hear of it.
                fault = error
            nothing = loss_only and fault is None and predictions is None and labels is None
            batches = [] if nothing else self.batches.exchange(values, rows)
        if batches and self._stored:
            try:
                self._storing(partial(self._keep, batches))
            except StructureMismatchError as error:
                raise StructureMismatchError(f"{error} To choose fields, patch with keep or drop.") from None
        if self._each_step:
            self._latest = batches
        self._loss_is_next = loss is not None
        found = batches[0].values if batches else {}
        return loss, () if "predictions" in found else None, () if "label_ids" in found else None

    def _gather(self, value: Any) -> Any:
        # After a step, stock gathers the loss before anything else.
        is_loss, self._loss_is_next = self._loss_is_next, False
        return self._own["gather_function"](value) if is_loss else ()

    def _storing(self, action: Callable[[], Any]) -> Any:
        """Every rank stores the same batches, so only a disk can fail on one rank alone."""
        return action() if self._options.spill is None else self.batches.ranks.together(action)

    def _keep(self, batches: list[Batch]) -> None:
        assert self._store is not None
        if self._joined:
            for keys in self.batches.lists.keys[self._lists_known :]:
                self._store.mark_per_example(keys)
            self._lists_known = len(self.batches.lists.keys)
            for batch in batches:
                values = map_leaves(_widen, batch.values)
                self._store.add(*dissect(values, self.batches.lists.keys, batch.positions))
        else:
            steps = {name: [map_leaves(_widen, value)] for name, value in self._join(batches).items()}
            self._store.add(*dissect(steps, [(name,) for name in steps]))

    def _join(self, batches: list[Batch]) -> Plain:
        if self._trainer.accelerator.num_processes == 1:
            return batches[0].values
        names = [f"rank {batch.rank}" for batch in batches]
        return join([batch.values for batch in batches], names, self.batches.lists.keys, _PAD)

    def arrays(self) -> dict[str, Any]:
        """All that was kept, as NumPy arrays."""
        if self._store is not None:
            self._arrays, self._store = map_leaves(Tensor.numpy, self._storing(self._store.join)), None
        return self._arrays

    def _compute_metrics(self, stand_in: Any, **kwargs: Any) -> Any:
        if self._each_step:
            values = map_leaves(lambda tensor: tensor.to(self._trainer.args.device), self._join(self._latest))
        else:
            values = self.arrays()
        extras = {
            name: value
            for name in ("inputs", "losses")
            if (value := getattr(stand_in, name, None)) is not None
        }
        with self.stepped_aside():
            return self._own["compute_metrics"](type(stand_in)(**extras | values), **kwargs)


def _widen(tensor: Tensor) -> Tensor:
    """NumPy has no bfloat16 or float8, so like stock this gives float32."""
    return tensor.float() if tensor.is_floating_point() and tensor.dtype not in _NUMPY_FLOATS else tensor
