"""What a script under `--tiny` gets when it asks for a GPU, or for bitsandbytes."""

from __future__ import annotations

import functools
import linecache
import re
import sys
from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

from outsan.scripts.trainers import Note

_MEMORY = 80 << 30
_NAME = "NVIDIA A100-SXM4-80GB"
_ANSWERS: dict[str, object] = {
    "get_device_name": _NAME,
    "get_device_capability": (8, 0),
    "get_device_properties": SimpleNamespace(
        name=_NAME, major=8, minor=0, total_memory=_MEMORY, multi_processor_count=108
    ),
    "is_bf16_supported": True,
    "mem_get_info": (_MEMORY, _MEMORY),
    "memory_summary": "",
    **dict.fromkeys(("current_device", "memory_allocated", "memory_reserved"), 0),
    **dict.fromkeys(("max_memory_allocated", "max_memory_reserved"), 0),
    **dict.fromkeys(("set_device", "synchronize", "reset_peak_memory_stats", "ipc_collect"), None),
    "device_count": 1,
    "is_available": True,
}
# A script that only chooses a device does best with the CPU. One that insists on a GPU has to see one.
_INSISTS = re.compile(r"\s*(assert|if not)\b")
_LIBRARY = re.compile(r"(site|dist)-packages")


def wrappers(note: Note) -> list[tuple[str, str, Callable[..., Any]]]:
    """For `hooks.wrapping`."""
    return [
        *(("torch.cuda", name, partial(_answer, note, name)) for name in _ANSWERS),
        ("torch.nn.modules.module", "Module.to", partial(_move_to_cpu, note)),
        ("torch._tensor", "Tensor.to", partial(_move_to_cpu, note)),
        ("torch.nn.modules.module", "Module.cuda", _stay_on_cpu),
        ("torch._tensor", "Tensor.cuda", _stay_on_cpu),
        ("builtins", "__import__", partial(_import, note)),
    ]


def _answer(note: Note, name: str, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    caller = sys._getframe(2)
    line = (
        linecache.getline(caller.f_code.co_filename, caller.f_lineno) if name == "is_available" else "assert"
    )
    if not (_is_users(caller.f_globals) and _INSISTS.match(line)):
        return original(*args, **kwargs)
    note(f"torch.cuda.{name} answered for one idle {_NAME}.")
    return _ANSWERS[name]


def _is_users(module_globals: dict[str, Any]) -> bool:
    package = str(module_globals.get("__name__")).partition(".")[0]
    libraries = ("outsan", "torch", "transformers", "accelerate", "peft")
    return package not in libraries and not _LIBRARY.search(module_globals.get("__file__") or "")


def _move_to_cpu(note: Note, original: Any, moved: Any, /, *args: Any, **kwargs: Any) -> Any:
    def on_cpu(value: object) -> object:
        is_device = type(value).__name__ in ("str", "device")
        if type(value) is not int and not (is_device and str(value).startswith("cuda")):
            return value
        note("What was sent to a GPU stayed on the CPU.")
        return "cpu"

    return original(moved, *map(on_cpu, args), **{key: on_cpu(value) for key, value in kwargs.items()})


def _stay_on_cpu(original: Any, moved: Any, /, *args: Any, **kwargs: Any) -> Any:
    return moved.to("cuda")


def _import(
    note: Note,
    original: Any,
    name: str,
    globals: Any = None,
    locals: Any = None,
    fromlist: Any = (),
    level: int = 0,
) -> Any:
    """Only the script sees the stand-in. A library that found one would call its kernels."""
    package, *inside = name.split(".")
    if package != "bitsandbytes" or level or not _is_users(globals or {}):
        return original(name, globals, locals, fromlist, level)
    from outsan.scripts.quantised import BITSANDBYTES

    note("bitsandbytes became a stand-in, whose layers and optimizers are torch's own.")
    return functools.reduce(getattr, inside if fromlist else [], BITSANDBYTES)
