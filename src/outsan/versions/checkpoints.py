"""A model as the target: each environment loads one checkpoint, and runs it on the baseline's batch."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from outsan.errors import OutsanValueError
from outsan.testing import example_batch, tasks, tiny_model
from outsan.versions import behaviour, weights
from outsan.versions.results import Result, one_line

# Longer than a tiny model's sliding window.
_LENGTH = 12


@dataclass
class ModelBaseline:
    """All that another environment needs of the baseline."""

    task: str
    load: weights.Load
    weights: dict[str, Tensor]
    behaviour: behaviour.Behaviour


def save_twin(model_type_or_config: Any, folder: Path) -> None:
    """Save a tiny random model in which a change to any module shows in the outputs."""
    model = tiny_model(model_type_or_config)
    weights.redraw(model)
    model.save_pretrained(folder)


def read_config(name: str, trust_remote_code: bool) -> Any:
    import transformers

    try:
        # Left as None, the argument would make transformers ask at the terminal.
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)
    except (OSError, ValueError) as error:
        if "trust_remote_code" in str(error):
            raise OutsanValueError(
                "it brings its own code. Read that, then pass --trust-remote-code."
            ) from error
        raise OutsanValueError(f"no such model type, and no config loads: {one_line(error)}") from error


def load(checkpoint: str, task: str | None, trust_remote_code: bool = False) -> tuple[Any, str, weights.Load]:
    """The model in float32, its task, and what was loaded."""
    config = read_config(checkpoint, trust_remote_code)
    task, auto = tasks.choose(config, task)
    # The argument is called `dtype` from 4.56, when the config got a field of that name.
    dtype = {"dtype" if hasattr(config, "dtype") else "torch_dtype": torch.float32}
    torch.manual_seed(0)
    model, loading_info = auto.from_pretrained(
        checkpoint, trust_remote_code=trust_remote_code, output_loading_info=True, **dtype
    )
    return model, task, weights.Load.of(model, loading_info)


def record(model: Any, task: str, loaded: weights.Load, result: Result) -> ModelBaseline:
    """Run the baseline."""
    # A copy, since RWKV rescales its weights when it runs.
    state = {name: weight.detach().clone() for name, weight in weights.state(model).items()}
    result.compared.append("weights")
    return ModelBaseline(
        task, loaded, state, behaviour.record(model, example_batch(model, length=_LENGTH), result)
    )


def contrast(model: Any, loaded: weights.Load, baseline: ModelBaseline, result: Result) -> None:
    """Run the model as the baseline was run, and add to `result`."""
    differences, changed = weights.loaded_differently(baseline.load, loaded)
    result.differences += differences
    state = weights.state(model)
    new = {name: state[name] for name in loaded.new - changed}
    weights.adopt(new, baseline.weights)
    result.compared.append("weights")
    behaviour.contrast(model, baseline.behaviour, weights.baseline_names(model, baseline.weights), result)
    weights.judge_unloaded(result)
