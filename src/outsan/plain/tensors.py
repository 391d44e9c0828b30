"""Creates the tensors of a plain value: copies, moves between devices, and ranges."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from outsan.caches.entries import compiling
from outsan.errors import OutsanValueError

Device = torch.device | str | int


def parse_device(device: Device) -> torch.device:
    """Validate a `device` argument."""
    try:
        return torch.device(device)
    except (RuntimeError, TypeError) as error:
        raise OutsanValueError(f"device is {device!r}. Pass a device such as 'cpu' or 'cuda:0'.") from error


def transfer(tensors: list[Tensor], *, copy: bool, detach: bool, device: torch.device | None) -> list[Tensor]:
    """Move `tensors`, copy them, or both in one step."""
    if device is not None and device.type == "mps":
        # A Python float stays on the CPU rather than lose digits. torch mixes CPU scalars with any device.
        return [
            _transfer([t], copy, detach, None if lacks(device, t.dtype) and not t.ndim else device)[0]
            for t in tensors
        ]
    return _transfer(tensors, copy, detach, device)


def _transfer(tensors: list[Tensor], copy: bool, detach: bool, device: torch.device | None) -> list[Tensor]:
    if not copy:
        return [(tensor.detach() if detach else tensor).to(device) for tensor in tensors]
    # A copy made in inference mode could never be changed in place or used for training afterwards.
    inference = not compiling() and torch.is_inference_mode_enabled()
    if not (inference or True in [tensor.requires_grad for tensor in tensors]):
        return _copy(tensors, device)  # The contexts would cost as much as copying a small tensor.
    with torch.inference_mode(False) if inference else nullcontext(), torch.set_grad_enabled(not detach):
        return _copy(tensors, device)


def _copy(tensors: list[Tensor], device: torch.device | None) -> list[Tensor]:
    if device is not None or False in [_is_dense(tensor) for tensor in tensors]:
        return [t.to(device or t.device, copy=True, memory_format=_format(t)) for t in tensors]
    if len(tensors) >= 8 and hasattr(torch, "_foreach_clone"):  # torch 2.2 and 2.5 lack it.
        return list(torch._foreach_clone(tensors, memory_format=torch.contiguous_format))
    return [tensor.clone(memory_format=torch.contiguous_format) for tensor in tensors]


def lacks(device: torch.device, dtype: torch.dtype) -> bool:
    """Whether `device` cannot hold tensors of `dtype`. Apple's MPS has no double precision."""
    return dtype in (torch.float64, torch.complex128) and device.type == "mps"


def _is_dense(tensor: Tensor) -> bool:
    return tensor.layout is torch.strided and not tensor.is_nested


def _format(tensor: Tensor) -> torch.memory_format:
    return torch.contiguous_format if _is_dense(tensor) else torch.preserve_format


def arange(numbers: range, device: torch.device) -> Tensor:
    """`numbers` as an int64 tensor."""
    # torch.arange computes its length in floating point, and rejects an empty range that runs backwards.
    return torch.arange(len(numbers), device=device).mul_(numbers.step).add_(numbers.start)


def first_device(output: Any) -> torch.device:
    """The device of the first tensor in `output`, or the CPU if it has none."""
    # No converter is called here, since the output may contain values that `keep` or `drop` excludes.
    pending, seen = [output], {}
    while pending:
        value = pending.pop()
        if isinstance(value, Tensor):
            return value.device
        if id(value) in seen:
            continue
        seen[id(value)] = value
        if isinstance(value, Mapping):
            pending += reversed(list(value.values()))
        elif isinstance(value, (tuple, list)):
            pending += reversed(value)
        elif hasattr(type(value), "__dataclass_fields__"):
            pending += [getattr(value, name, None) for name in reversed(value.__dataclass_fields__)]
    return torch.device("cpu")
