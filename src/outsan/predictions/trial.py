"""One example, run alone with a fixed seed. A folder records it, to compare later runs with it bit for bit.

The stored values cannot serve for that: their last bits depend on their batch, and some are drawn at random.
"""

from __future__ import annotations

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from outsan.plain.sanitize import sanitize
from outsan.plain.tree import leaves
from outsan.predictions import fingerprint
from outsan.predictions.fingerprint import digest
from outsan.predictions.predictor import Predictor
from outsan.undo import Overrides, preserve_random_state, restore_on_exit


class Trial(NamedTuple):
    """Digests of that run.

    Attributes:
        position: The example that is run.
        long: An example that is only collated, since truncation would change it.
        machine: What decides rounding and random draws, besides the model and the seed.
        settings: What the model is made of, besides its weights.
        inputs: What the collator made of both.
        output: What the model's first forward gave. Unlike a token or a class, it shows any change.
        values: What `predict` would store, by name.
    """

    position: int
    long: int
    machine: str
    settings: str
    inputs: str
    output: str
    values: dict[str, str]


def run_trial(trainer: Any, model: nn.Module, predictor: Predictor, position: int, long: int) -> Trial:
    """Every rank must call this, and gets rank 0's trial. `model` is what the trainer's step is given."""
    ranks, device = predictor.ranks, trainer.args.device

    def run(overrides: Overrides) -> Trial:
        preserve_random_state(overrides.on_exit, [device])
        with ranks.sharing_errors():
            settings = fingerprint.of_settings(trainer.model)
            inputs = digest([_collated(predictor, each) for each in (position, long)])
        generators = [each for each in trainer.model.modules() if hasattr(type(each), "generate")]
        output = _first_output([model, *generators] if predictor.generating else [model], overrides)
        _seed(device)
        [example] = predictor.rerun([position])
        with ranks.sharing_errors():
            is_generated = predictor.generating and "sequences" in example
            example = predictor.beginning(example, position) if is_generated else example
            values = {name: digest(value) for name, value in example.items()}
        return Trial(position, long, _machine(device), settings, inputs, digest(output or values), values)

    trial: Trial = ranks.all_gather(restore_on_exit(run), "is running one example with a fixed seed")[0]
    return trial


def _collated(predictor: Predictor, position: int) -> str | None:
    fingerprint.seed_host()
    try:
        return digest(predictor.collate([position]))
    except Exception:  # A bad example is to raise in its turn, once those before it are stored.
        return None


def _first_output(modules: list[nn.Module], overrides: Overrides) -> list[str]:
    """A list that gets the digests of the next output of any of `modules`."""

    def note(found: list[str], _module: nn.Module, _args: Any, output: Any) -> None:
        for handle in handles:  # `generate` may compile the later calls, hooks included.
            handle.remove()
        found += map(digest, leaves(sanitize(output, copy=False, unknown="drop")))

    found: list[str] = []
    handles = [module.register_forward_hook(partial(note, found)) for module in dict.fromkeys(modules)]
    for handle in handles:
        overrides.on_exit(handle.remove)
    return found


def _seed(device: torch.device) -> None:
    """`torch.manual_seed` would also seed the devices whose state is not put back."""
    fingerprint.seed_host()
    backend: Any = getattr(torch, device.type, None)
    if device.type != "cpu" and hasattr(backend, "manual_seed"):
        backend.manual_seed(0)


def _machine(device: torch.device) -> str:
    backend: Any = getattr(torch, device.type, None)
    if hasattr(backend, "get_device_name"):
        return digest([torch.__version__, backend.get_device_name(device)])
    capability = torch.backends.cpu.get_cpu_capability()
    return digest([torch.__version__, device.type, capability, torch.get_num_threads()])
