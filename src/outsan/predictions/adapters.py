"""Which of a model's PEFT adapters are in use. Switching them changes no weight."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from torch import nn

from outsan.undo import Overrides


def in_use(model: nn.Module) -> list[Any]:
    """For each place with adapters, the active ones with their scales. Empty if the model has none."""
    found: list[Any] = []
    for layer in _layers(model):
        active, scales = layer._active_adapter, getattr(layer, "scaling", None)
        active = [active] if isinstance(active, str) else active
        names = [] if layer._disable_adapters else active
        found.append([[name, scales.get(name) if isinstance(scales, dict) else None] for name in names])
    for module in model.modules():
        if "prompt_encoder" in module._modules and "active_adapter" in vars(module):  # Learned prompts.
            found.append([] if getattr(module, "_adapters_disabled", False) else [module.active_adapter])
    return found


def choices(model: nn.Module) -> Iterator[str | None]:
    """Each adapter that `switch` can make the active one, and None for no adapter."""
    layers = _layers(model)
    # A merged layer that runs with its adapter off takes the adapter out of its weights for good.
    if layers and not any(getattr(layer, "merged_adapters", None) for layer in layers):
        yield None
        yield from sorted({name for each in model.modules() for name in vars(each).get("peft_config", ())})


def switch(model: nn.Module, name: str | None, overrides: Overrides) -> None:
    """PEFT's own methods would also change which weights are trainable."""
    for layer in _layers(model):
        overrides.set(layer, _disable_adapters=name is None)
        if name is not None:
            overrides.set(layer, _active_adapter=name if isinstance(layer._active_adapter, str) else [name])


def _layers(model: nn.Module) -> list[Any]:
    """From peft 0.6, tuned layers and `modules_to_save` have this switch. Wrappers only pass it on."""
    return [each for each in model.modules() if "_disable_adapters" in {*vars(each), *dir(type(each))}]
