"""Runs a trainer's own `prediction_step` so that it cannot fail on the output, and returns plain results.

The step gets the output from `compute_loss`, from calling the model or from `generate`. Up to 4.40 it crashes
on a cache right there, and it always forgets the fields' names, so all three are watched while it runs.
"""

from __future__ import annotations

import copy
import sys
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from torch import Tensor, nn

from outsan.plain.sanitize import sanitize
from outsan.training import cleaning
from outsan.training.options import Options
from outsan.training.overrides import overridden, replaced
from outsan.training.precision import caches_spared_from_casting, generation_autocast
from outsan.training.rows import count_rows, main_input


class Step:
    """One call of `prediction_step`."""

    def __init__(
        self, trainer: Any, options: Options, loss_only: bool, ignore_keys: list[str] | None
    ) -> None:
        self._trainer, self._options, self._loss_only = trainer, options, loss_only
        if ignore_keys is None:
            config = getattr(trainer.model, "config", None)
            ignore_keys = getattr(config, "keys_to_ignore_at_inference", None) or []
        self._ignored = ignore_keys
        self._nested = False  # Inside `compute_loss` or `generate`, where the model's output is their own.
        self._generated = False
        self._output: Any = None

    def run(self, call: Callable[[], Any], model: Any, inputs: Any) -> tuple[Any, Any, Any]:
        """The loss, predictions and labels of `call`, the trainer's step on `model` and `inputs`."""
        with ExitStack() as stack:
            for owner in {model, self._trainer.model}:
                if hasattr(owner, "generate"):
                    stack.enter_context(overridden(owner, generate=partial(self._generate, owner.generate)))
            stack.enter_context(caches_spared_from_casting(model))
            if not self._loss_only:
                compute_loss = partial(self._compute_loss, self._trainer.compute_loss)
                stack.enter_context(overridden(self._trainer, compute_loss=compute_loss))
                stack.enter_context(model.register_forward_pre_hook(self._before_forward, with_kwargs=True))
                stack.enter_context(model.register_forward_hook(self._after_forward))
            loss, returned, labels = call()
        if returned is not None:
            returned = self._predictions(returned, inputs)
        return loss, returned, cleaning.tolerate(labels, ("label_ids",), self._options)

    def _predictions(self, returned: Any, inputs: Any) -> Any:
        output, keep, drop = self._output, self._options.keep, self._options.drop
        if keep is not None:
            if self._generated:  # The step has padded the tokens.
                output = {**(output if isinstance(output, Mapping) else {}), "sequences": returned}
            return cleaning.kept(returned if output is None else output, keep, drop)
        if not self._generated and _is_cut(returned, output, count_rows(self._trainer, inputs)):
            return output
        plain = cleaning.predictions(returned, self._options)
        return sanitize(plain, drop=drop, copy=False) if output is None and drop else plain

    @contextmanager
    def _nesting(self) -> Iterator[bool]:
        outer, self._nested = self._nested, True
        try:
            yield outer
        finally:
            self._nested = outer

    def _compute_loss(
        self, compute_loss: Callable[..., Any], model: Any, inputs: Any, *args: Any, **kwargs: Any
    ) -> Any:
        with self._nesting() as nested, ExitStack() as stack:
            if isinstance(inputs, MutableMapping):
                stack.enter_context(replaced(inputs, self._spare_copies(inputs)))
            result = compute_loss(model, inputs, *args, **kwargs)
        if nested or not (isinstance(result, tuple) and len(result) == 2):
            return result
        return result[0], self._disarm(result[1])

    def _before_forward(self, _model: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
        return None if self._nested else (args, kwargs | self._spare_copies(kwargs))

    def _after_forward(self, _model: nn.Module, _args: Any, output: Any) -> Any:
        # After generating, a step calls the model for the loss alone.
        return None if self._nested or self._generated else self._disarm(output)

    def _generate(self, generate: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self._nested:
            return generate(*args, **kwargs)
        with (
            self._nesting(),
            generation_autocast(self._trainer, self._trainer.model, (*args, *kwargs.values())),
        ):
            output = generate(*args, **kwargs | self._spare_copies(kwargs))
        self._generated, self._output = True, output
        # Stock can take nothing but the tokens. A subclass that asks for a dict means to read it.
        from_stock = sys._getframe(1).f_globals.get("__name__", "").startswith("transformers.")
        return output["sequences"] if from_stock and isinstance(output, Mapping) else output

    def _disarm(self, output: Any) -> Any:
        if not self._generated:
            self._output = output
        return cleaning.disarm(output, self._ignored, self._options)

    def _spare_copies(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Copies for the model to edit of all that `compute_metrics` may get."""
        names = {*self._trainer.label_names, "labels", main_input(self._trainer)}
        return {
            name: value.clone() if isinstance(value, Tensor) else copy.deepcopy(value)
            for name, value in inputs.items()
            if name in names
        }


def _is_cut(returned: Any, output: Any, rows: int) -> bool:
    """Whether stock took a bare tensor for a tuple, and dropped a row as the loss or unwrapped a lone one."""
    if not (isinstance(output, Tensor) and isinstance(returned, Tensor) and output.shape[:1] == (rows,)):
        return False
    cuts = (output[1:], *output[:2][-1:]) if rows <= 2 else (output[1:],)
    return any(returned.shape == cut.shape and returned.data_ptr() == cut.data_ptr() for cut in cuts)
