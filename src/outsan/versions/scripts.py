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
from outsan.gate.jobs.datasets import by_source
from outsan.testing.tasks import transformers_model
from outsan.undo import Overrides
from outsan.versions import behaviour, data, stepping, weights
from outsan.versions.results import Incomparable, Result, one_line
from outsan.versions.weights import Loads

# These name folders, often by the time of day.
_IGNORED_ARGUMENTS = ("output_dir", "logging_dir", "run_name")


@dataclass
class ScriptSetup:
    """What a script has made by its first call of a trainer, before anything is changed for comparing."""

    loads: list[weights.Load]
    loaded_dtypes: list[dict[str, str]]
    dtypes: dict[str, str]
    arguments: dict[str, Any]
    fields: data.Fields

    @classmethod
    def of(cls, trainer: Any, loads: Loads) -> ScriptSetup:
        dtypes = weights.dtypes(weights.state(trainer.model))
        return cls(list(loads.calls), loads.dtypes(), dtypes, _arguments(trainer), data.sample(trainer))


@dataclass
class ScriptBaseline:
    """All that another environment needs of the baseline."""

    setup: ScriptSetup
    random_fields: list[str]
    weights: dict[str, Tensor]
    batches: list[Any]
    called: str
    behaviour: behaviour.Behaviour
    step: stepping.OptimizerStep | None


def record(trainer: Any, loads: Loads, folder: Path, result: Result) -> ScriptBaseline:
    """Run the baseline. The trainer is used up."""
    model, setup = trainer.model, ScriptSetup.of(trainer, loads)
    random_fields = list(data.changed(setup.fields, data.sample(trainer, seed=1)))
    if random_fields:
        result.notes.append(f"These fields are random, so they are not compared: {', '.join(random_fields)}.")
    result.compared += ["weights", "arguments", "token ids"]

    stepping.isolate(trainer)
    state = {name: weight.detach().to("cpu", copy=True) for name, weight in weights.state(model).items()}
    inner = transformers_model(model)
    if inner is not None and not any(map(loads.was_read, inner.parameters())):
        # Without this file, weights can still be passed on by name.
        with contextlib.suppress(Exception):
            own = {name: weight.detach() for name, weight in _without_adapters(inner).items()}
            inner.save_pretrained(folder / "model", state_dict=own)

    if trains := trainer.train_dataset is not None:
        loader = trainer.get_train_dataloader()
    else:
        evaluated = by_source(dataset=trainer.eval_dataset).values()
        loader = trainer.get_eval_dataloader(next(iter(evaluated), None))
    count = min(trainer.args.gradient_accumulation_steps, stepping.MAX_BATCHES)
    batches = [_portable(batch) for batch in islice(cycle(loader), count)]
    if not batches:
        raise OutsanError("The dataset gives no batch.")
    called, inputs = _model_inputs(trainer, batches[0])
    observed = behaviour.record(model.get_submodule(called), inputs, result, gradients=not trains)
    step = stepping.take(trainer, batches, {}) if trains else None
    result.compared += ["gradients", "one optimizer step"] if trains else []
    return ScriptBaseline(setup, random_fields, state, batches, called, observed, step)


def contrast(trainer: Any, loads: Loads, baseline: ScriptBaseline, folder: Path, result: Result) -> None:
    """Run the trainer as the baseline was run, and add to `result`. The trainer is used up."""
    setup = ScriptSetup.of(trainer, loads)
    changed_weights = _contrast_loads(baseline.setup, setup, type(trainer.model).__name__, result)
    own = setup.arguments
    # Releases write "not set" as None, False, 0 or an empty container.
    changed = {
        name: value
        for name, value in baseline.setup.arguments.items()
        if name in own and own[name] != value and (own[name] or value)
    }
    for name, value in changed.items():
        result.notes.append(f"The argument {name} is {own[name]!r}, not {value!r}.")
    result.compared += ["weights", "arguments"]
    data.contrast(baseline.setup.fields, baseline.random_fields, setup.fields, result)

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
    baseline: ScriptSetup, own: ScriptSetup, model: str, result: Result
) -> set[tuple[int, str]]:
    """Compare what was loaded, and return the origins of the weights whose values differ."""
    if len(own.loads) != len(baseline.loads):
        result.notes.append(f"from_pretrained is called {len(own.loads)} times, not {len(baseline.loads)}.")
    changed: set[tuple[int, str]] = set()
    for index, (expected, found) in enumerate(zip(baseline.loads, own.loads, strict=False)):
        # If the script casts both to one dtype, only a load that has rounded the values matters.
        rounded = any(expected.checksums.get(name, each) != each for name, each in found.checksums.items())
        as_cast = baseline.loaded_dtypes[index], own.loaded_dtypes[index]
        pair = (expected.dtypes, found.dtypes) if rounded else as_cast
        result.differences += weights.of_dtypes(*pair, found.model, "from_pretrained loads")
        differences, names = weights.loaded_differently(expected, found)
        result.differences += differences
        changed |= {(index, name) for name in names}
    if not any(each.kind == "dtype" for each in result.differences):
        result.differences += weights.of_dtypes(baseline.dtypes, own.dtypes, model, "weights are made")
    return changed


def _adopt_weights(
    model: nn.Module, loads: Loads, changed: set[tuple[int, str]], baseline: Mapping[str, Tensor], saved: Path
) -> None:
    """Take the baseline's weights. One that loaded differently stays, so that its effect shows."""
    state = {name: w for name, w in weights.state(model).items() if loads.origins.get(w) not in changed}
    settled = {id(state[name]) for name in weights.adopt(state, baseline)}

    def left() -> list[str]:
        parameters = ((name, w) for name, w in state.items() if isinstance(w, nn.Parameter))
        return [name for name, weight in parameters if not (loads.was_read(weight) or id(weight) in settled)]

    inner = transformers_model(model)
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
        # If the updates agree, they need not be made again.
        expected = step if updates else stepping.OptimizerStep(step.loss, step.gradients)
        with Overrides() as undo:
            undo.set(trainer.args, **{name: changed[name] for name in arguments})
            try:
                return not any(take(expected, Result("")))
            except Exception:  # This release does not take the baseline's values.
                return False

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
    public = {name: value for name, value in trainer.args.to_dict().items() if not name.startswith("_")}
    return {
        name: value for name, value in public.items() if name not in _IGNORED_ARGUMENTS and _is_plain(value)
    }


def _is_plain(value: Any) -> bool:
    items = value if type(value) is list else [value]
    return all(type(each) in (bool, int, float, str, type(None)) for each in items)


def _portable(value: Any) -> Any:
    """A batch in float32, without classes of transformers, which another release could not unpickle."""
    if isinstance(value, Mapping):
        return {key: _portable(item) for key, item in value.items()}
    if type(value) in (tuple, list):
        return type(value)(map(_portable, value))
    half = isinstance(value, Tensor) and value.dtype in (torch.float16, torch.bfloat16)
    return value.float() if half else value


def _without_adapters(inner: nn.Module) -> dict[str, Tensor]:
    """The weights under the names that they had before PEFT wrapped their layers."""
    state = weights.state(inner).items()
    return {name.replace(".base_layer.", ".").replace(".original_module.", "."): w for name, w in state}


class _Called(BaseException):
    """Carries the name of the module that was called, and its arguments."""


def _model_inputs(trainer: Any, batch: Any) -> tuple[str, dict[str, Any]]:
    """The module that `compute_loss` calls with keywords, and those. It may first rearrange the batch."""
    wanted = (trainer.model, transformers_model(trainer.model))
    names = {module: name for name, module in trainer.model.named_modules() if module in wanted}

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
