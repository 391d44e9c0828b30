"""`patch` and `unpatch`."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any, TypeVar

from outsan import paths
from outsan.collect.memory import Folder, parse_folder
from outsan.errors import OutsanTypeError, OutsanValueError
from outsan.paths import Paths
from outsan.training.ddp import protect
from outsan.training.loop import run_collecting
from outsan.training.options import Options
from outsan.training.step import Step

Trainer = TypeVar("Trainer")

_STATE = "_outsan"
_METHODS = ("prediction_step", "evaluation_loop", "call_model_init")


def patch(
    trainer: Trainer, *, keep: Paths | None = None, drop: Paths = (), spill: Folder | None = None
) -> Trainer:
    """Make one trainer evaluate whatever its model returns: exactly, in linear time, on any number of ranks.

    Caches never reach `compute_metrics`, every dimension is padded, and each example arrives once, in dataset
    order. `ddp_safe` is applied to the model. Calling this again replaces the options.

    Args:
        trainer: A `transformers.Trainer`, or an instance of any subclass.
        keep: A path in the model's output, to get that value as `predictions`; or a sequence of paths, to
            get a dict by path. By default `predictions` has stock's order and nesting.
        drop: The path or paths to leave out. Neither this nor `keep` affects the loss.
        spill: A folder to keep predictions in. They then arrive memory-mapped, and may exceed memory.

    Returns:
        `trainer`.
    """
    _require_trainer(trainer, "patch")
    wanted = None if keep is None else paths.parse(keep, "keep")
    if wanted == ():
        raise OutsanValueError("keep is empty, so there would be no predictions. Pass None to keep all.")
    chosen = Options(
        keep if isinstance(keep, str) else wanted,
        paths.parse(drop, "drop"),
        None if spill is None else parse_folder(spill),
    )
    if _STATE in vars(trainer):
        vars(trainer)[_STATE].options = chosen
    else:
        _Patch(trainer, chosen)
    return trainer


def unpatch(trainer: Trainer) -> Trainer:
    """Undo `patch`, `ddp_safe` included. A trainer that is not patched is left as it is.

    Returns:
        `trainer`.
    """
    _require_trainer(trainer, "unpatch")
    if _STATE in vars(trainer):
        vars(trainer)[_STATE].remove()
    return trainer


def options(trainer: object) -> Options | None:
    """What `trainer` is patched with, if it is."""
    state: _Patch | None = vars(trainer).get(_STATE)
    return state.options if state else None


def _stock_class() -> Any:
    return getattr(sys.modules.get("transformers.trainer"), "Trainer", ())


def is_trainer(value: object) -> bool:
    """Whether `value` is a `transformers.Trainer`, found out without importing transformers."""
    return isinstance(value, _stock_class())


def _require_trainer(trainer: object, function: str) -> None:
    if not is_trainer(trainer):
        found = (
            f"the class {trainer.__name__}" if isinstance(trainer, type) else f"a {type(trainer).__name__}"
        )
        raise OutsanTypeError(
            f"{function} takes an instance of transformers.Trainer, and got {found}. "
            "In a loop of your own, use outsan.sanitize or outsan.Collector."
        )
    if not hasattr(trainer, "model"):
        raise OutsanValueError(f"This trainer has no model yet. Call {function} at the end of __init__.")


class _Patch:
    """Stands in for three of a trainer's methods, and calls the trainer's own."""

    def __init__(self, trainer: Any, options: Options) -> None:
        self.options: Options | None = options
        self._trainer = trainer
        self._set_before = {name: vars(trainer)[name] for name in _METHODS if name in vars(trainer)}
        self._unprotect = protect(trainer.model)
        vars(trainer).update({name: getattr(self, name) for name in _METHODS} | {_STATE: self})

    def remove(self) -> None:
        attributes = vars(self._trainer)
        del attributes[_STATE]
        for name in _METHODS:
            if attributes.get(name) == getattr(self, name):
                del attributes[name]
                attributes.update({name: self._set_before[name]} if name in self._set_before else {})
        self._unprotect()
        self.options = None  # Someone may have wrapped the stand-ins, which then only pass calls on.

    def _own(self, name: str) -> Callable[..., Any]:
        method: Callable[..., Any] | None = self._set_before.get(name)
        return method or types.MethodType(getattr(type(self._trainer), name), self._trainer)

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        call = partial(self._own("prediction_step"), model, inputs, prediction_loss_only, *args, **kwargs)
        if self.options is None:
            return call()
        ignore_keys = args[0] if args else kwargs.get("ignore_keys")
        return Step(self._trainer, self.options, prediction_loss_only, ignore_keys).run(call, model, inputs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        trainer, cls = self._trainer, self._trainer.__class__
        if self.options is None or "evaluation_loop" in self._set_before:
            return self._own("evaluation_loop")(*args, **kwargs)
        if cls.evaluation_loop is _stock_class().evaluation_loop:
            return run_collecting(trainer, self.options, self._own("evaluation_loop"), *args, **kwargs)
        with _as_instance_of(_interposed(cls), trainer):
            return self._own("evaluation_loop")(*args, **kwargs)

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        model = self._own("call_model_init")(*args, **kwargs)
        if self.options is not None:
            self._unprotect()
            self._unprotect = protect(model)
        return model


@cache
def _interposed(cls: type) -> type:
    """A subclass of `cls` in which `super().evaluation_loop` reaches outsan just before it reaches stock.

    A subclass's own loop reads what stock's returns, so the real predictions must be in there already. One
    that never calls stock's gets real values from each step, and joins them itself.
    """
    stock = _stock_class()

    def evaluation_loop(trainer: Any, *args: Any, **kwargs: Any) -> Any:
        with _as_instance_of(cls, trainer):
            loop = partial(stock.evaluation_loop, trainer)
            return run_collecting(trainer, vars(trainer)[_STATE].options, loop, *args, **kwargs)

    between = type(stock.__name__, (stock,), {"evaluation_loop": evaluation_loop})
    return types.new_class(
        cls.__name__, (cls, between), exec_body=lambda body: body.update(__module__=cls.__module__)
    )


@contextmanager
def _as_instance_of(cls: type, trainer: Any) -> Iterator[None]:
    before, trainer.__class__ = trainer.__class__, cls
    try:
        yield
    finally:
        trainer.__class__ = before
