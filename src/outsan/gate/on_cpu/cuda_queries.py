"""What `torch.cuda` answers without a GPU.

The user's own code sees an idle A100 per rank, wherever and however it asks. Libraries see no GPU, since they
would choose its kernels.
"""

from __future__ import annotations

import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from types import ModuleType, SimpleNamespace
from typing import Any

from outsan.gate.callers import called_by_user
from outsan.gate.hooks import AddNote, Wrapper, after_import, wrap_everywhere
from outsan.undo import Overrides

_NAME, _MEMORY, _VERSION = "NVIDIA A100-SXM4-80GB", 80 << 30, "12.8"
_COUNTERS = ("memory_allocated", "memory_reserved", "max_memory_allocated", "max_memory_reserved")


class Event:
    """Work on a CPU is done when its call returns, so an event is a reading of the clock."""

    def __init__(self) -> None:
        self.record()

    def record(self, stream: object = None) -> None:
        self._seconds = time.perf_counter()

    def elapsed_time(self, end_event: Event) -> float:
        return 1000 * (end_event._seconds - self._seconds)

    def query(self) -> bool:
        return True

    def wait(self, stream: object = None) -> None:
        """There is nothing to wait for."""

    synchronize = wait


class Stream(nullcontext[None]):
    """A stream whose work is always done."""

    def record_event(self, event: Event | None = None) -> Event:
        event = event or Event()
        event.record()
        return event

    def query(self) -> bool:
        return True

    def synchronize(self, *_: object, **__: object) -> None:
        """There is nothing to wait for."""

    wait_event = wait_stream = synchronize


def answer_queries(note: AddNote, undo: Overrides) -> None:
    """Answer for CUDA until `undo` is done."""

    def presence(name: str, seen: Callable[[], object], hidden: object) -> Wrapper:
        def answer(original: Any, /, *args: Any, **kwargs: Any) -> object:
            if not called_by_user():
                return hidden
            note(f"{name} answered for an idle {_NAME}.")
            return seen()

        return answer

    def use(name: str, result: Callable[..., object]) -> Wrapper:
        """A library that was handed a CUDA device gets these answers too."""

        def answer(original: Any, /, *args: Any, **kwargs: Any) -> object:
            if called_by_user():
                note(f"{name} answered for an idle {_NAME}.")
            return result(*args, **kwargs)

        return answer

    table = defaultdict[str, dict[str, Wrapper]](dict)
    for module, name, seen, hidden in _presence():
        table[module][name] = presence(f"{module}.{name}", seen, hidden)
    for module, results in _uses().items():
        for name, result in results.items():
            table[module][name] = use(f"{module}.{name.removesuffix('.__new__')}", result)
    table["torch.cuda"]["device.__init__"] = _select_no_device
    wrap_everywhere(table, undo)
    after_import({"torch.version"}, lambda _, module: _give_version(module, undo), undo)


def _presence() -> list[tuple[str, str, Callable[[], object], object]]:
    """The functions that tell whether there is a GPU, with the answers for the script and for a library."""

    def count() -> int:
        return int(os.environ.get("LOCAL_WORLD_SIZE", 1))

    def yes() -> bool:
        return True

    of_transformers = ("is_torch_cuda_available", "is_torch_bf16_gpu_available", "is_torch_tf32_available")
    return [
        *(
            ("torch.cuda", f"is_{name}", yes, False)
            for name in ("available", "bf16_supported", "tf32_supported")
        ),
        ("torch.cuda", "device_count", count, 0),
        ("torch.cuda", "get_rng_state_all", lambda: [sys.modules["torch"].get_rng_state()] * count(), []),
        ("torch.accelerator", "is_available", yes, False),
        ("torch.accelerator", "device_count", count, 0),
        ("torch.accelerator", "current_accelerator", lambda: sys.modules["torch"].device("cuda"), None),
        ("torch.backends.cuda", "is_built", yes, False),
        ("torch.backends.cudnn", "is_available", yes, False),
        ("torch.backends.cudnn", "version", lambda: 91002, None),
        *(("transformers.utils.import_utils", name, yes, False) for name in of_transformers),
        ("accelerate.utils.imports", "is_cuda_available", yes, False),
    ]


def _uses() -> dict[str, dict[str, Callable[..., object]]]:
    """The functions that need a GPU, by module, with what takes their place."""

    def always(value: object, *names: str) -> dict[str, Callable[..., object]]:
        return dict.fromkeys(names, lambda *_, **__: value)

    def select(device: Any) -> None:
        index = device if isinstance(device, int) else sys.modules["torch"].device(device).index
        selected[0] = selected[0] if index is None else index

    selected, stream = [0], Stream()
    properties = SimpleNamespace(
        name=_NAME, major=8, minor=0, total_memory=_MEMORY, multi_processor_count=108
    )
    shared = {
        **always(None, "synchronize", "set_stream", "empty_cache"),
        **always(None, "reset_peak_memory_stats", "reset_accumulated_memory_stats"),
        **always(0, *_COUNTERS),
        **always(stream, "current_stream"),
        "memory_stats": lambda *_, **__: defaultdict(int),
    }
    return {
        "torch.cuda": {
            **shared,
            **always(_NAME, "get_device_name"),
            **always((8, 0), "get_device_capability"),
            **always(properties, "get_device_properties"),
            **always((_MEMORY, _MEMORY), "mem_get_info"),
            **always("", "memory_summary"),
            **always(0, "utilization", "memory_usage"),
            **always(None, "init", "ipc_collect", "set_per_process_memory_fraction"),
            **always(None, "reset_max_memory_allocated", "reset_max_memory_cached"),
            **always(False, "is_current_stream_capturing"),
            **always(stream, "default_stream", "stream"),
            "set_device": select,
            "current_device": lambda: selected[0],
            "get_rng_state": lambda *_, **__: sys.modules["torch"].get_rng_state(),
            "set_rng_state": lambda new_state, *_, **__: sys.modules["torch"].set_rng_state(new_state),
            # The classes themselves stay, since libraries derive from them.
            "Stream.__new__": lambda *_, **__: Stream(),
            "Event.__new__": lambda *_, **__: Event(),
        },
        "torch.accelerator": {
            **shared,
            "set_device_index": select,
            "current_device_index": lambda: selected[0],
        },
        "torch.cuda.nvtx": always(0, "range_push", "range_pop", "range_start", "range_end", "mark"),
    }


def _select_no_device(original: Any, context: Any, /, *_: Any, **__: Any) -> None:
    original(context, -1)  # With a negative index, `torch.cuda.device` does nothing.


def _give_version(module: ModuleType, undo: Overrides) -> None:
    """`torch.version.cuda` is None in a build for the CPU, and libraries have to see that."""

    def look_up(name: str) -> str | None:
        if name != "cuda":
            raise AttributeError(f"module {module.__name__!r} has no attribute {name!r}")
        return _VERSION if called_by_user() else None

    if module.cuda is None:
        undo.on_exit(partial(setattr, module, "cuda", None))
        del module.cuda
        undo.set(module, __getattr__=look_up)
