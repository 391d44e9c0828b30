"""Loading the PEFT adapters of a checkpoint that Trainer overlooks.

PEFT saves an adapter that is not called "default" in a subfolder. Trainer never looks there for the best
model, and on a resume 4.x then skips the one at the top. It reads no adapter at all into a model that is
compiled, or that got it from transformers' own `add_adapter`.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def misread(model: Any, checkpoint: Path) -> dict[str, Path]:
    """The folder of each saved adapter, by name. Empty if there is none, or Trainer reads them rightly."""
    if not hasattr(model, "peft_config") or not checkpoint.is_dir():
        return {}
    places = [checkpoint, *sorted(checkpoint.iterdir())]
    found = [place for place in places if any((place / name).is_file() for name in _FILES)]
    if found != [checkpoint]:
        folders = {"default" if place == checkpoint else place.name: place for place in found}
        return folders if folders.keys() & model.peft_config.keys() else {}
    if _is_wrapper(model):
        return {}
    active = model.active_adapters
    return {(active() if callable(active) else active)[0]: checkpoint}


def load(model: Any, folders: Mapping[str, Path], resuming: bool) -> None:
    """A resume also adds the saved adapters that the model lacks, as that of Trainer does."""
    from peft import load_peft_weights, set_peft_model_state_dict

    prefix = "" if _is_wrapper(model) else "base_model.model."  # transformers adds it for PEFT's sake.
    trains = [(weight, weight.requires_grad) for weight in model.parameters()]
    for name, folder in folders.items():
        if name in model.peft_config:
            saved = load_peft_weights(str(folder), device="cpu")
            weights = {key.removeprefix(prefix).removeprefix("_orig_mod."): t for key, t in saved.items()}
            set_peft_model_state_dict(model, weights, name)
        elif resuming:
            model.load_adapter(str(folder), name)
    for weight, requires_grad in trains:  # Adding an adapter may freeze the others.
        weight.requires_grad_(requires_grad)
    if not resuming:
        model.eval()  # As PEFT's `load_adapter` leaves the best model.


def _is_wrapper(model: object) -> bool:
    return isinstance(model, sys.modules["peft"].PeftModel)
