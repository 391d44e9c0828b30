"""Loading a checkpoint, for a resume or as the best model, so that every weight is restored.

The trainer's own method still finds and reads the files. What it gives to `load_state_dict` is converted on
the way, what it leaves out is loaded after it, and a weight that nothing has written is an error.
"""

from __future__ import annotations

import inspect
import json
import sys
from collections.abc import Callable, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import nn
from torch.nn.modules.module import _IncompatibleKeys

from outsan.errors import OutsanValueError
from outsan.trainer import adapters
from outsan.trainer.conversions import Conversion, ConversionPlan, named_weights, plan_for, uncompiled
from outsan.trainer.leaves import address
from outsan.undo import Overrides, restore_on_exit

_INDEXES = ("model.safetensors.index.json", "pytorch_model.bin.index.json")


def resume(trainer: Any, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `own`, the trainer's `_load_from_checkpoint`."""
    given = (*args, *kwargs.values())  # Overrides rename both parameters.
    folder = next((each for each in given if isinstance(each, str | Path)), None)
    model = next((each for each in given if isinstance(each, nn.Module)), trainer.model)
    return _restore(trainer, model, folder, partial(own, *args, **kwargs), resuming=True)


def load_best(trainer: Any, own: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Stands in for `own`, the trainer's `_load_best_model`."""
    folder = trainer.state.best_model_checkpoint
    return _restore(trainer, trainer.model, folder, partial(own, *args, **kwargs), resuming=False)


def has_own_format(trainer: Any) -> bool:
    """FSDP, DeepSpeed and SageMaker save shards by the model's own names, and load them themselves."""
    is_sharded = any(getattr(trainer, name, False) for name in ("is_fsdp_enabled", "is_deepspeed_enabled"))
    return is_sharded or bool(sys.modules["transformers.trainer"].is_sagemaker_mp_enabled())


def _restore(
    trainer: Any, model: nn.Module, folder: str | Path | None, own: partial[Any], resuming: bool
) -> Any:
    if folder is None or has_own_format(trainer):
        return own()
    stock = sys.modules["transformers.trainer"].Trainer
    function = getattr(inspect.unwrap(own.func), "__func__", None)
    is_stock = function in (stock._load_from_checkpoint, stock._load_best_model)
    load = _Load(model, Path(folder))

    def run(undo: Overrides) -> Any:
        undo.wrap(model, "load_state_dict", load.convert_and_load)
        undo.wrap(trainer, "_issue_warnings_after_load", load.report)
        if is_stock and (folders := adapters.misread(model, load.folder)):
            return adapters.load(uncompiled(model), folders, resuming)
        if not is_stock:
            return own()
        try:
            own()
        except Exception:
            if load.has_begun or not _refuses_config(load.folder):
                raise
        if not load.has_begun:  # 4.37 also overlooks a best model that is in shards of safetensors.
            for file in sorted({*load.files.values()} or {load.folder / "model.safetensors"}):
                if file.suffix == ".safetensors" and file.is_file():
                    model.load_state_dict(_read(file), strict=False)
        return None

    result = restore_on_exit(run)
    # An override that never calls `load_state_dict` has a way of its own, which cannot be followed.
    if (is_stock or load.has_begun) and (lost := load.unrestored()):
        raise OutsanValueError(load.explain(lost))
    return result


def _refuses_config(folder: Path) -> bool:
    """A resume reads the config with the base class, for its version. That refuses DeepSeek-V4's."""
    from transformers import PretrainedConfig

    try:
        PretrainedConfig.from_json_file(folder / "config.json")
    except Exception as error:
        return not isinstance(error, OSError)
    return False


class _Load:
    """The loading of one folder into one model, in a call of `load_state_dict` per file."""

    def __init__(self, model: nn.Module, folder: Path) -> None:
        self._model, self.folder = model, folder
        self._before = {name: _stamp(weight) for name, weight in named_weights(model).items()}
        self._plan, self._planned = ConversionPlan(), set[str]()
        self._given: set[str] = set()
        self._unexpected: list[str] = []
        self.has_begun = False

    @cached_property
    def files(self) -> dict[str, Path]:
        """The file of each key, if the checkpoint is in shards."""
        index = next((self.folder / name for name in _INDEXES if (self.folder / name).is_file()), None)
        names = json.loads(index.read_text(encoding="utf-8"))["weight_map"] if index else {}
        return {key: self.folder / name for key, name in names.items()}

    @cached_property
    def _state(self) -> dict[str, Any]:
        return self._model.state_dict()

    def convert_and_load(
        self, original: Callable[..., Any], /, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any
    ) -> Any:
        self.has_begun = True
        if not self._planned >= state_dict.keys():
            self._planned = set(self.files if self.files.keys() >= state_dict.keys() else state_dict)
            self._plan = plan_for(self._model, self._state, self._planned)
        whole = self._convert(original, state_dict) if self._plan else state_dict
        result = original(whole, strict=False) if self._plan else original(whole, *args, **kwargs)
        self._given.update(whole)
        self._unexpected += getattr(result, "unexpected_keys", ())
        return result

    def _convert(self, load: Callable[..., Any], tensors: Mapping[str, Any]) -> dict[str, Any]:
        """Load what needs converting, one weight at a time. Return the rest, by the model's names."""
        whole = {}
        for key, tensor in tensors.items():
            if conversion := self._plan.conversions.get(key):
                if conversion.name not in self._given:
                    self._apply(conversion, load, tensors)
            elif key in self._plan.parts:
                name, part = self._plan.parts[key]
                if part.shape == tensor.shape:
                    part.copy_(tensor)
                    self._given.add(name)
                elif key == name:  # The save may transpose it, and this one did not.
                    whole[name] = tensor
                else:
                    shapes = f"its part {key} has the shape {tuple(tensor.shape)}, not {tuple(part.shape)}"
                    raise self._unfit(name, shapes)
            else:
                whole[self._plan.names.get(key, key)] = tensor
        return whole

    def _apply(self, conversion: Conversion, load: Callable[..., Any], tensors: Mapping[str, Any]) -> None:
        def read(key: str) -> Any:
            return tensors[key] if key in tensors else _read(self.files[key], key)[key]

        try:
            weights = conversion.apply(uncompiled(self._model), read)
            load(weights, strict=False)
        except (RuntimeError, ValueError, LookupError) as error:
            raise self._unfit(conversion.name, " ".join(str(error).split()).rstrip(".")) from error
        self._given.update(weights)

    def _unfit(self, name: str, reason: str) -> OutsanValueError:
        return OutsanValueError(
            f"{name} cannot be restored from {self.folder}: {reason}. Use a checkpoint of this model."
        )

    def report(self, original: Callable[[Any], None], result: Any) -> None:
        """Trainer logs the keys that did not fit, and has listed them before they were converted."""
        missing = [name for name in self._state if name not in self._given]
        original(_IncompatibleKeys(missing, self._unexpected) if self._plan else result)

    def unrestored(self) -> list[str]:
        """A save may leave out what does not train, as that of an adapter does."""
        if self._given >= self._before.keys():
            return []
        weights = named_weights(self._model)
        written = {
            address(weight) or id(weight)  # Tied weights are saved under one of their names.
            for name, weight in weights.items()
            if name in self._given or _stamp(weight) != self._before.get(name)
        }
        unsaved = getattr(self._model, "_keys_to_ignore_on_save", None) or ()
        # Beside tensors that found no place, a frozen weight or a buffer may well have been saved.
        saved = self._state if self._unexpected and not hasattr(self._model, "peft_config") else ()
        return [
            name
            for name, weight in weights.items()
            if (weight.requires_grad and isinstance(weight, nn.Parameter)) or name in saved
            if weight.numel() and name not in unsaved and (address(weight) or id(weight)) not in written
        ]

    def explain(self, lost: list[str]) -> str:
        if not self.folder.is_dir():
            why = "That folder does not exist. Without a shared file system, set save_on_each_node=True."
        elif self._unexpected:
            why = f"It holds {self._unexpected[0]}, which the model lacks. Use a checkpoint of this model."
        elif hasattr(self._model, "peft_config") and uncompiled(self._model) is not self._model:
            why = "The save of a compiled adapter may be empty. Set torch_compile=True in place of compiling."
        elif hasattr(self._model, "peft_config"):
            why = "It trains, and the adapter's save lacks it. Add it to modules_to_save, or freeze it."
        else:
            why = "It trains, and the checkpoint lacks it. Save it, or freeze it."
        more = f" (and {len(lost) - 1} more)" if len(lost) > 1 else ""
        return (
            f"{lost[0]}{more} cannot be restored from "
            f"{self.folder}. {why} To accept a model that is partly restored, call outsan.unpatch(trainer)."
        )


def _stamp(weight: torch.Tensor) -> tuple[int, int]:
    """This changes when the weight is written or replaced, under whatever name and by whatever module."""
    return address(weight), 0 if weight.is_inference() else weight._version


def _read(file: Path, *keys: str) -> dict[str, Any]:
    """The tensors of a shard, on the CPU: those with these `keys`, or all."""
    if file.suffix != ".safetensors":
        return dict(torch.load(file, map_location="cpu", weights_only=True, mmap=True))
    from safetensors import safe_open

    with safe_open(file, "pt") as opened:
        return {key: opened.get_tensor(key) for key in keys or opened.keys()}
