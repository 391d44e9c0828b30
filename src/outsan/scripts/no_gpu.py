"""Running a script for GPUs on a CPU. What needs a GPU becomes the nearest thing that does not."""

from __future__ import annotations

import functools
import linecache
import os
import re
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from types import SimpleNamespace
from typing import Any

from outsan.scripts.hooks import Wrapper, wrapping
from outsan.scripts.trainers import Note

_GPU_LOADING = (
    *("quantization_config", "load_in_4bit", "load_in_8bit"),
    *("device_map", "tp_plan", "use_flash_attention_2", "use_kernels"),
)
_GPU_TRAINING: dict[str, Any] = {
    "tf32": None,
    "use_liger_kernel": False,
    "torch_compile": False,
    "torch_compile_backend": None,
    "torch_compile_mode": None,
}
_GPU_OPTIMIZERS = re.compile(r"paged_|_bnb|[48]bit|32bit|apex|npu|xla")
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


@contextmanager
def on_cpu(note: Note, load: Wrapper | None = None) -> Iterator[None]:
    """Within this context nothing asks for a GPU. `load(from_pretrained, ...)` loads models, if given."""
    wrappers: list[tuple[str, str, Wrapper]] = [
        ("transformers.modeling_utils", "PreTrainedModel.from_pretrained", partial(_load, note, load)),
        ("transformers.training_args", "TrainingArguments.__post_init__", partial(_train_on_cpu, note)),
        ("transformers.utils.quantization_config", "BitsAndBytesConfig.post_init", _need_no_bitsandbytes),
        *(("torch.cuda", name, partial(_answer, note, name)) for name in _ANSWERS),
        ("torch.nn.modules.module", "Module.to", partial(_move_to_cpu, note)),
        ("torch._tensor", "Tensor.to", partial(_move_to_cpu, note)),
        ("torch.nn.modules.module", "Module.cuda", _stay_on_cpu),
        ("torch._tensor", "Tensor.cuda", _stay_on_cpu),
        ("builtins", "__import__", partial(_import, note)),
    ]
    with ExitStack() as stack:
        for module, name, wrapper in wrappers:
            stack.enter_context(wrapping(module, name, wrapper))
        yield


def _load(note: Note, load: Wrapper | None, original: Any, cls: Any, /, *args: Any, **kwargs: Any) -> Any:
    from outsan.scripts.quantised import mark_layers

    name = args[0] if args else kwargs["pretrained_model_name_or_path"]
    quantization = kwargs.get("quantization_config")
    bits = 8 if kwargs.get("load_in_8bit") or getattr(quantization, "load_in_8bit", False) else 4
    removed = [key for key in _GPU_LOADING if kwargs.pop(key, None) not in (None, False)]
    attention = kwargs.get("attn_implementation") or getattr(
        kwargs.get("config"), "_attn_implementation_internal", None
    )
    if attention not in (None, "eager", "sdpa"):
        note(f"attn_implementation={attention!r} became 'eager'.")
        kwargs["attn_implementation"] = "eager"
    loaded = (partial(load, original) if load else original)(cls, *args, **kwargs)
    if {"quantization_config", "load_in_4bit", "load_in_8bit"}.intersection(removed):
        mark_layers(loaded[0] if isinstance(loaded, tuple) else loaded, bits)
    for key in removed:
        note(f"{key} was left out when loading {name}.")
    return loaded


def _train_on_cpu(note: Note, original: Any, args: Any) -> None:
    changes = {key: off for key, off in _GPU_TRAINING.items() if getattr(args, key, None)}
    for half, brain in (("fp16", "bf16"), ("fp16_full_eval", "bf16_full_eval")):
        if getattr(args, half) and not getattr(args, brain) and not _has_deepspeed(args):
            note(f"{half}=True became {brain}=True.")
            vars(args).update({half: False, brain: True})
    if _GPU_OPTIMIZERS.search(getattr(args.optim, "value", args.optim)):
        changes |= {"optim": "adamw_torch"} | ({"optim_args": None} if args.optim_args else {})
    if args.ddp_backend not in (None, "gloo"):
        changes["ddp_backend"] = "gloo"
    if not args.use_cpu:
        note("Training ran on the CPU.")
        args.use_cpu = True
    for key, value in changes.items():
        before = getattr(args, key)
        note(f"{key}={getattr(before, 'value', before)!r} became {value!r}.")
        setattr(args, key, value)
    original(args)


def _need_no_bitsandbytes(original: Any, config: Any) -> None:
    # In transformers 4.x, the last thing that it checks is the package's version.
    with suppress(ImportError):
        original(config)


def _has_deepspeed(args: Any) -> bool:
    """DeepSpeed computes in float16 on a CPU too, and its config has to agree with the arguments."""
    is_kept = os.environ.get("DS_ACCELERATOR") == "cpu" and os.environ.get("WORLD_SIZE", "1") != "1"
    return is_kept and bool(args.deepspeed or os.environ.get("ACCELERATE_USE_DEEPSPEED") == "true")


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
