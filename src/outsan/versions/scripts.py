"""A script as the target: its trainer as it was made, and then on the baseline's weights and batches."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from outsan.errors import OutsanError
from outsan.undo import Overrides
from outsan.versions import behaviour, data, stepping, weights
from outsan.versions.loading import Loads
from outsan.versions.results import Incomparable, Result, one_line

# These name folders, often by the time of day.
_IGNORED_ARGUMENTS = ("output_dir", "logging_dir", "run_name")


@dataclass
class ScriptBaseline:
    """All that another environment needs of the baseline."""

    loads: list[weights.Load]
    loaded_dtypes: list[dict[str, str]]
    dtypes: dict[str, str]
    arguments: dict[str, Any]
    fields: data.Fields
    random_fields: list[str]
    weights: dict[str, Tensor]
    batches: list[Any]
    called: str
    behaviour: behaviour.Behaviour
    step: stepping.OptimizerStep | None


def record(trainer: Any, loads: Loads, folder: Path, result: Result) -> ScriptBaseline:
    """Run the baseline. The trainer is used up."""
    model = trainer.model
    loaded_dtypes, dtypes, arguments = (
        loads.dtypes(),
        weights.dtypes(weights.state(model)),
        _arguments(trainer),
    )
    fields = data.sample(trainer)
    random_fields = list(data.changed(fields, data.sample(trainer, seed=1)))
    if random_fields:
        result.notes.append(f"These fields are random, so they are not compared: {', '.join(random_fields)}.")
    result.compared += ["weights", "arguments", "token ids"]

    stepping.isolate(trainer)
    state = {name: weight.detach().to("cpu", copy=True) for name, weight in weights.state(model).items()}
    inner = _transformers_model(model)
    if inner is not None and not any(map(loads.was_read, inner.parameters())):
        # Without this file, weights can still be passed on by name.
        with contextlib.suppress(Exception):
            own = {name: weight.detach() for name, weight in _without_adapters(inner).items()}
            inner.save_pretrained(folder / "model", state_dict=own)

    trains = trainer.train_dataset is not None
    loader = (
        trainer.get_train_dataloader()
        if trains
        else trainer.get_eval_dataloader(_first(trainer.eval_dataset))
    )
    count = min(trainer.args.gradient_accumulation_steps, stepping.MAX_BATCHES)
    batches = [_portable(batch) for batch in islice(cycle(loader), count)]
    if not batches:
        raise OutsanError("The dataset gives no batch.")
    called, inputs = _model_inputs(trainer, batches[0])
    observed = behaviour.record(model.get_submodule(called), inputs, result, gradients=not trains)
    step = stepping.take(trainer, batches, {}) if trains else None
    result.compared += ["gradients", "one optimizer step"] if trains else []
    return ScriptBaseline(
        loads.so_far(),
        loaded_dtypes,
        dtypes,
        arguments,
        fields,
        random_fields,
        state,
        batches,
        called,
        observed,
        step,
    )


def contrast(trainer: Any, loads: Loads, baseline: ScriptBaseline, folder: Path, result: Result) -> None:
    """Run the trainer as the baseline was run, and add to `result`. The trainer is used up."""
    changed_weights = _contrast_loads(trainer.model, loads, baseline, result)
    own = _arguments(trainer)
    # Releases write "not set" as None, False, 0 or an empty container.
    changed = {
        name: value
        for name, value in baseline.arguments.items()
        if name in own and own[name] != value and (own[name] or value)
    }
    result.notes += [
        f"The argument {name} is {own[name]!r}, not {value!r}." for name, value in changed.items()
    ]
    result.compared += ["weights", "arguments"]
    data.contrast(baseline.fields, baseline.random_fields, data.sample(trainer), result)

    stepping.isolate(trainer)
    _adopt_weights(trainer.model, loads, changed_weights, baseline.weights, folder / "model")
    names = weights.baseline_names(trainer.model, baseline.weights)
    prefix = f"{baseline.called}." if baseline.called else ""
    inner_names = {new.removeprefix(prefix): old.removeprefix(prefix) for new, old in names.items()}
    behaviour.contrast(trainer.model.get_submodule(baseline.called), baseline.behaviour, inner_names, result)
    if baseline.step is not None:
        _contrast_step(trainer, baseline, baseline.step, names, changed, result)
    weights.judge_unloaded(result)


def _contrast_loads(
    model: nn.Module, loads: Loads, baseline: ScriptBaseline, result: Result
) -> set[tuple[int, str]]:
    """Compare what was loaded, and return the origins of the weights whose values differ."""
    own = loads.so_far()
    if len(own) != len(baseline.loads):
        result.notes.append(f"from_pretrained is called {len(own)} times, not {len(baseline.loads)}.")
    changed: set[tuple[int, str]] = set()
    for index, (expected, found, dtypes) in enumerate(zip(baseline.loads, own, loads.dtypes(), strict=False)):
        # If the script casts both to one dtype, only a load that has rounded the values matters.
        rounded = any(expected.checksums.get(name, each) != each for name, each in found.checksums.items())
        pair = (expected.dtypes, found.dtypes) if rounded else (baseline.loaded_dtypes[index], dtypes)
        result.differences += weights.of_dtypes(*pair, found.model, "from_pretrained loads")
        differences, names = weights.loaded_differently(expected, found)
        result.differences += differences
        changed |= {(index, name) for name in names}
    if not any(each.kind == "dtype" for each in result.differences):
        dtypes = weights.dtypes(weights.state(model))
        result.differences += weights.of_dtypes(
            baseline.dtypes, dtypes, type(model).__name__, "weights are made"
        )
    return changed


def _adopt_weights(
    model: nn.Module, loads: Loads, changed: set[tuple[int, str]], baseline: Mapping[str, Tensor], saved: Path
) -> None:
    """Take the baseline's weights. One that loaded differently stays, so that its effect shows."""
    state = {
        name: weight for name, weight in weights.state(model).items() if loads.origin(weight) not in changed
    }
    settled = {id(state[name]) for name in weights.adopt(state, baseline)}

    def left() -> list[str]:
        unread = (
            (name, w) for name, w in state.items() if isinstance(w, nn.Parameter) and not loads.was_read(w)
        )
        return [name for name, weight in unread if id(weight) not in settled]

    inner = _transformers_model(model)
    if left() and saved.exists():
        # from_pretrained knows how this release has renamed and fused the weights.
        loads.tiny = False  # A saved twin is really read.
        try:
            converted = type(inner).from_pretrained(saved, config=copy.deepcopy(inner.config))
        except Exception as error:
            raise Incomparable(f"the baseline's random weights do not load: {one_line(error)}") from error
        read = {name: w for name, w in weights.state(converted).items() if loads.was_read(w)}
        own = _without_adapters(inner)
        settled |= {id(own[name]) for name in weights.adopt(own, read)}
    if names := left():
        raise Incomparable(f"the random weight {names[0]} has no counterpart in the baseline")


def _contrast_step(
    trainer: Any,
    baseline: ScriptBaseline,
    step: stepping.OptimizerStep,
    names: dict[str, str],
    changed: dict[str, Any],
    result: Result,
) -> None:
    def take(expected: stepping.OptimizerStep, result: Result) -> tuple[dict[str, str], ...]:
        own = stepping.take(trainer, baseline.batches, names, expected)
        return stepping.differences(expected, own, baseline.weights, result)

    def cures(*arguments: str) -> bool:
        """Whether the step agrees once these arguments have the baseline's values."""
        own = {name: getattr(trainer.args, name) for name in arguments}
        vars(trainer.args).update({name: changed[name] for name in arguments})
        try:
            # If the updates agree, they need not be made again.
            return not any(
                take(step if updates else stepping.OptimizerStep(step.loss, step.gradients), Result(""))
            )
        except Exception:  # This release does not take the baseline's values.
            return False
        finally:
            vars(trainer.args).update(own)

    loss, gradients, updates = found = take(step, result)
    explained = not updates and any(each.kind in ("weight", "output") for each in result.differences)
    cause = None
    # Each try costs a step, so the arguments are tried one by one only if they help together.
    if any(found) and changed and not explained and cures(*changed):
        single = next((name for name in changed if cures(name)), None)
        cause = f"the argument {single}" if single else f"some of the arguments {', '.join(changed)}"
    behaviour.report(result, "output", loss, cause or "the trainer's loss, or how it is accumulated")
    behaviour.report(result, "gradient", gradients, cause or "the backward pass, accumulation or clipping")
    # The optimizer was given the baseline's gradients, so no earlier difference explains this one.
    behaviour.report(result, "update", updates, cause or "the optimizer")
    result.compared += ["gradients", "one optimizer step"]


def _arguments(trainer: Any) -> dict[str, Any]:
    """The arguments in effect that are plain values. `to_dict` hides tokens."""
    return {
        name: value
        for name, value in trainer.args.to_dict().items()
        if name not in _IGNORED_ARGUMENTS
        and not name.startswith("_")
        and all(
            type(each) in (bool, int, float, str, type(None))
            for each in (value if type(value) is list else [value])
        )
    }


def _first(dataset: Any) -> Any:
    return next(iter(dataset.values())) if isinstance(dataset, dict) else dataset


def _portable(value: Any) -> Any:
    """A batch in float32, without classes of transformers, which another release could not unpickle."""
    if isinstance(value, Mapping):
        return {key: _portable(item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(_portable, value))
    half = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if half else value


def _transformers_model(model: nn.Module) -> Any:
    import transformers

    return next(
        (module for module in model.modules() if isinstance(module, transformers.PreTrainedModel)), None
    )


def _without_adapters(inner: nn.Module) -> dict[str, Tensor]:
    """The weights under the names that they had before PEFT wrapped their layers."""
    state = weights.state(inner).items()
    return {name.replace(".base_layer.", ".").replace(".original_module.", "."): w for name, w in state}


class _Called(BaseException):
    """Carries the name of the module that was called, and its arguments."""


def _model_inputs(trainer: Any, batch: Any) -> tuple[str, dict[str, Any]]:
    """The module that `compute_loss` calls with keywords, and those. It may first rearrange the batch."""
    modules = (trainer.model, _transformers_model(trainer.model))
    names = {
        module: name for name, module in trainer.model.named_modules() if any(module is m for m in modules)
    }

    def stop(module: nn.Module, positional: Any, keywords: dict[str, Any]) -> None:
        if not positional:
            raise _Called(names[module], keywords)

    with Overrides() as undo, torch.no_grad():
        for module in names:
            undo.hook(module, stop, lambda *_: None)
        try:
            trainer.compute_loss(trainer.model, trainer._prepare_inputs(copy.deepcopy(batch)))
        except _Called as called:
            name, keywords = called.args
            # Flags and counts are the trainer's own additions, which another release may not know.
            return name, {key: _portable(v) for key, v in keywords.items() if not isinstance(v, int | None)}
    raise OutsanError("The trainer never calls its model, or a transformers model in it, with keywords.")
