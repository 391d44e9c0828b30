"""`patch` and `unpatch`."""

from __future__ import annotations

import sys
from collections.abc import Callable
from functools import cached_property, partial
from types import MethodType
from typing import Any, Literal, NamedTuple, TypeVar

from outsan import paths
from outsan.collect.memory import Folder, parse_folder
from outsan.errors import OutsanTypeError, OutsanValueError
from outsan.paths import Paths
from outsan.trainer import checkpoints
from outsan.trainer.ddp import protect
from outsan.trainer.loop import run_loop
from outsan.trainer.options import Options
from outsan.trainer.prediction_step import PredictionStep
from outsan.undo import finish_restoring

Trainer = TypeVar("Trainer")

_STATE = "_outsan"


class _State(NamedTuple):
    """This holds no reference to the trainer, so a copy of the trainer can share it."""

    options: Options
    replaced: dict[str, Any]  # The methods that were set on the instance before.
    unprotect: Callable[[], None]


def patch(
    trainer: Trainer,
    *,
    keep: Paths | None = None,
    drop: Paths = (),
    spill: Folder | None = None,
    per_example: Paths | None = None,
    pad: int = -100,
    loss: Literal["auto", "exact", "stock"] = "auto",
) -> Trainer:
    """Make one trainer evaluate whatever its model returns: exactly, in linear time, on any number of ranks.

    Caches never reach `compute_metrics`, every dimension is padded, and each example arrives once, in dataset
    order. A resume and `load_best_model_at_end` restore every weight, or raise and name one that they cannot.
    `ddp_safe` is applied to the model. Calling this again replaces the options.

    Args:
        trainer: A `transformers.Trainer`, or an instance of any subclass.
        keep: A path in the model's output, to get that value as `predictions`; or a sequence of paths, to
            get a dict by path. By default `predictions` has Trainer's order and nesting.
        drop: The path or paths to leave out. Neither this nor `keep` affects the loss.
        spill: A folder to keep predictions in. They then arrive memory-mapped, and may exceed memory.
        per_example: The path or paths of all the lists with one entry per example: in the model's output, a
            label's name, or `predictions.<path>` after preprocessing. By default this is measured.
        pad: The padding that outsan adds to integer predictions and inputs. Floats and labels get -100.
        loss: `"auto"` gives the mean over all counted labels, whatever the batch size, the padding and the
            number of ranks. If the trainer's loss is of another kind, it gives that and warns once, where
            `"exact"` raises. `"stock"` gives Trainer's mean of batch means. Unless it is `"stock"`, a
            left-padded batch gets `position_ids` if the model needs them, which changes predictions.

    Returns:
        `trainer`.
    """
    require_trainer(trainer, "patch")
    wanted = None if keep is None else paths.parse(keep, "keep")
    if wanted == ():
        raise OutsanValueError("keep is empty, so there would be no predictions. Pass None to keep all.")
    if loss not in ("auto", "exact", "stock"):
        raise OutsanValueError(f"loss is {loss!r}. Pass 'auto', 'exact' or 'stock'.")
    if isinstance(pad, bool) or not hasattr(pad, "__index__"):
        raise OutsanTypeError(f"pad is {pad!r}. Pass an integer, such as tokenizer.pad_token_id.")
    chosen = Options(
        keep=keep if isinstance(keep, str) else wanted,
        drop=paths.parse(drop, "drop"),
        per_example=None if per_example is None else paths.parse(per_example, "per_example"),
        pad=int(pad),
        loss=loss,
        spill=None if spill is None else parse_folder(spill),
    )
    finish_restoring()
    attributes = vars(trainer)
    if _STATE in attributes:
        attributes[_STATE] = attributes[_STATE]._replace(options=chosen)
    else:
        replaced = {name: attributes[name] for name in _METHODS if name in attributes}
        attributes[_STATE] = _State(chosen, replaced, protect(getattr(trainer, "model")))  # noqa: B009
        _bind(trainer, list(_METHODS)).replaced = replaced
    return trainer


def unpatch(trainer: Trainer) -> Trainer:
    """Undo `patch`, `ddp_safe` included. A trainer that is not patched is left as it is.

    Returns:
        `trainer`.
    """
    require_trainer(trainer, "unpatch")
    finish_restoring()
    attributes = vars(trainer)
    if _STATE in attributes:
        state = attributes[_STATE]
        for name in _bound(trainer):
            del attributes[name]
            if name in state.replaced:
                attributes[name] = state.replaced[name]
        state.unprotect()
        del attributes[_STATE]
    return trainer


def options(trainer: object) -> Options | None:
    """What `trainer` is patched with, if it is."""
    state: _State | None = vars(trainer).get(_STATE)
    return state.options if state else None


def trainer_class() -> Any:
    """`transformers.Trainer` if the program has imported it, and otherwise `()`."""
    return getattr(sys.modules.get("transformers.trainer"), "Trainer", ())


def is_trainer(value: object) -> bool:
    """Whether `value` is a `transformers.Trainer`, found out without importing transformers."""
    return isinstance(value, trainer_class())


def require_trainer(trainer: object, function: str) -> None:
    """Validate the `trainer` argument of `function`."""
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


class _Methods:
    """Stands in for some of a trainer's methods, and calls the trainer's own.

    Once the trainer is unpatched it only passes calls on, since someone may have wrapped it.
    """

    def __init__(self, trainer: Any) -> None:
        self._trainer = trainer

    @cached_property
    def replaced(self) -> dict[str, Any]:
        # Not in `__init__`: a copy of a trainer gets its stand-ins before its other attributes.
        replaced: dict[str, Any] = vars(self._trainer)[_STATE].replaced
        return replaced

    def _own(self, name: str) -> Callable[..., Any]:
        method: Callable[..., Any] | None = self.replaced.get(name)
        return method or MethodType(getattr(type(self._trainer), name), self._trainer)

    def _options(self) -> Options | None:
        state: _State | None = vars(self._trainer).get(_STATE)
        return state.options if state and state.replaced is self.replaced else None

    def prediction_step(
        self, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        own, options = self._own("prediction_step"), self._options()
        if options is None:
            return own(model, inputs, prediction_loss_only, *args, **kwargs)
        step = vars(self._trainer).pop(PredictionStep.NEXT, None) or PredictionStep(self._trainer, options)
        return step.run(own, model, inputs, prediction_loss_only, *args, **kwargs)

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        own, options = self._own("evaluation_loop"), self._options()
        if options is None:
            return own(*args, **kwargs)
        is_stock = getattr(own, "__func__", None) is trainer_class().evaluation_loop
        return run_loop(self._trainer, options, partial(own, *args, **kwargs), is_stock)

    def call_model_init(self, *args: Any, **kwargs: Any) -> Any:
        model, attributes = self._own("call_model_init")(*args, **kwargs), vars(self._trainer)
        if self._options() is not None:
            attributes[_STATE].unprotect()
            attributes[_STATE] = attributes[_STATE]._replace(unprotect=protect(model))
        return model

    def load_from_checkpoint(self, *args: Any, **kwargs: Any) -> Any:
        return self._load("_load_from_checkpoint", checkpoints.resume)(*args, **kwargs)

    def load_best_model(self, *args: Any, **kwargs: Any) -> Any:
        return self._load("_load_best_model", checkpoints.load_best)(*args, **kwargs)

    def _load(self, name: str, stand_in: Callable[..., Any]) -> Callable[..., Any]:
        own = self._own(name)
        return own if self._options() is None else partial(stand_in, self._trainer, own)

    def reduce(self, protocol: int) -> Any:
        """How `copy` and `pickle` take the trainer apart. They look `__reduce_ex__` up on the instance."""
        make, arguments, state, *rest = self._own("__reduce_ex__")(protocol)
        names = list(_bound(self._trainer))
        state = {name: value for name, value in state.items() if name not in names}
        return _rebuild, (make, arguments, names), state, *rest


_METHODS = {name: name for name in ("prediction_step", "evaluation_loop", "call_model_init")}
_METHODS |= {f"_{name}": name for name in ("load_from_checkpoint", "load_best_model")}
_METHODS["__reduce_ex__"] = "reduce"


def _bind(trainer: Any, names: list[str]) -> _Methods:
    methods = _Methods(trainer)
    vars(trainer).update({name: getattr(methods, _METHODS[name]) for name in names})
    return methods


def _bound(trainer: Any) -> list[str]:
    """The names of the stand-ins that no one has replaced since."""
    return [name for name in _METHODS if type(getattr(vars(trainer).get(name), "__self__", None)) is _Methods]


def _rebuild(make: Callable[..., Any], arguments: tuple[Any, ...], names: list[str]) -> Any:
    trainer = make(*arguments)
    _bind(trainer, names)
    return trainer
