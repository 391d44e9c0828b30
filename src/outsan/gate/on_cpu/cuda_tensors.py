"""Putting on the CPU whatever is sent to a CUDA device, by the script or by a library."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from outsan.gate.hooks import AddNote, Wrapper, set_until, wrap_everywhere
from outsan.undo import Overrides

_TYPES = ("BFloat16", "Bool", "Byte", "Char", "Double", "Float", "Half", "Int", "Long", "Short")


def keep_on_cpu(note: AddNote, undo: Overrides) -> None:
    """Redirect CUDA devices until `undo` is done, in this thread and in those that start later."""

    def place(device: object) -> object:
        is_named = isinstance(device, (str, torch.device)) and str(device).partition(":")[0] == "cuda"
        if not (is_named or (type(device) is int and device >= 0)):
            return device
        note("What was sent to a GPU stayed on the CPU.")
        return "cpu"

    mode = _OnCpu(place)

    def within_mode(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        with mode:
            return original(*args, **kwargs)

    placing = partial(_placing, place)
    wrap_everywhere(
        {
            # A mode holds for one thread, and is off in `backward`, where checkpointing runs a forward.
            "threading": {"Thread._bootstrap_inner": within_mode},
            "torch.autograd": {"_engine_run_backward": within_mode},
            "torch": {"set_default_tensor_type": lambda original, t: original(_cpu_type(t))},
            "torch.utils._device": {"DeviceContext.__init__": placing(1, "device")},
            "torch.serialization": {"default_restore_location": placing(1, "location")},
            "torch.jit._serialization": {"validate_map_location": placing(0, "map_location")},
            "torch.storage": {"_StorageBase.cuda": lambda _, storage, *args, **kwargs: storage},
            "torch.amp.autocast_mode": {"autocast.__init__": _autocast},
            "torch.nn.parallel.distributed": {"DistributedDataParallel.__init__": _without_devices},
            # It raises for the number of a GPU that it does not see, in transformers 4.37.
            "transformers.pipelines.base": {"Pipeline.__init__": placing(None, "device")},
            "safetensors.torch": {"load_file": placing(1, "device")},
        },
        undo,
    )
    set_until(undo, torch, "Generator", _generator_class(place))
    set_until(undo, Tensor, "record_stream", lambda tensor, stream: None)
    for name in _TYPES:
        set_until(undo, torch.cuda, f"{name}Tensor", getattr(torch, f"{name}Tensor"))
    mode.__enter__()  # type: ignore[no-untyped-call]
    undo.on_exit(partial(mode.__exit__, None, None, None))


class _OnCpu(TorchFunctionMode):
    """Wrapping torch's factories instead would hide them from TorchScript and `with torch.device("meta")`."""

    def __init__(self, place: Callable[[object], object]) -> None:
        self._place = place
        self._by_position: dict[object, Wrapper] = {
            Tensor.to: _placing(place, 1, "device"),
            torch._C._nn._parse_to: _placing(place, 0, "device"),  # For `Module.to`.
            Tensor.cuda: lambda _, tensor, *args, **kwargs: tensor.to(place("cuda")),
            Tensor.type: lambda original, *args, **kwargs: original(*map(_cpu_type, args), **kwargs),
            Tensor.pin_memory: lambda _, tensor, *args, **kwargs: tensor,
            torch.device: _device,
        }

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        # This runs for every operation on a tensor, so the usual call costs two tests.
        if func in self._by_position:
            return self._by_position[func](func, *args, **kwargs or {})
        if not kwargs:
            return func(*args)
        if "device" in kwargs:
            kwargs = kwargs | {"device": self._place(kwargs["device"])}
        if "pin_memory" in kwargs:
            kwargs = kwargs | {"pin_memory": False}
        return func(*args, **kwargs)


def _placing(place: Callable[[object], object], position: int | None, name: str) -> Wrapper:
    """A wrapper for a function that takes a device at this position, or by this name."""

    def call(original: Any, /, *args: Any, **kwargs: Any) -> Any:
        if name in kwargs:
            kwargs[name] = place(kwargs[name])
        elif position is not None and position < len(args):
            args = (*args[:position], place(args[position]), *args[position + 1 :])
        return original(*args, **kwargs)

    return call


def _device(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A bare number names a GPU. The device keeps its type, which the script may test."""
    return original("cuda", *args) if args and type(args[0]) is int else original(*args, **kwargs)


def _cpu_type(name: object) -> object:
    return name.replace("torch.cuda.", "torch.") if isinstance(name, str) else name


def _autocast(
    original: Any, context: Any, device_type: str, dtype: Any = None, *args: Any, **kwargs: Any
) -> None:
    if isinstance(device_type, str) and device_type.partition(":")[0] == "cuda":
        device_type, dtype = "cpu", torch.bfloat16 if dtype in (None, torch.float16) else dtype
    original(context, device_type, dtype, *args, **kwargs)


def _without_devices(original: Any, wrapper: Any, /, *args: Any, **kwargs: Any) -> None:
    """DDP refuses `device_ids` and `output_device`, its second and third arguments, for a CPU."""
    args = tuple(None if position in (1, 2) else value for position, value in enumerate(args))
    original(wrapper, *args, **{k: v for k, v in kwargs.items() if k not in ("device_ids", "output_device")})


def _generator_class(place: Callable[[object], object]) -> type:
    """A class in place of `torch.Generator`, which is native: no mode sees it, and it cannot be changed."""
    native: Any = torch.Generator

    class OfNative(type(native)):  # type: ignore[misc]
        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, native)

    class Generator(native, metaclass=OfNative):  # type: ignore[misc]
        def __new__(cls, device: object = "cpu") -> Any:
            return native.__new__(native if cls is Generator else cls, place(device))

    Generator.__module__, Generator.__qualname__ = "torch", "Generator"  # Where pickle looks for it.
    return Generator
