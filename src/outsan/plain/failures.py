"""Explains why `sanitize` could not create a tensor, with its path. None of this runs on success."""

from __future__ import annotations

import re

import torch
from torch import Tensor

from outsan.errors import OutsanError, UnsupportedValueError
from outsan.paths import Keys, dotted, place
from outsan.plain.nodes import Array
from outsan.plain.sizes import size
from outsan.plain.tensors import lacks
from outsan.plain.tree import Plain, nodes

# Except on CUDA, torch reports a failed allocation as a plain RuntimeError.
_ALLOCATION_FAILED = re.compile(r"allocate|out of memory|Invalid buffer size|size calculation overflowed")


class AllocationError(OutsanError, torch.cuda.OutOfMemoryError, MemoryError):
    """A tensor does not fit in memory.

    It has the types and quotes the text of the allocators' own errors, because code that retries with a
    smaller batch, such as accelerate's `find_executable_batch_size`, recognises the failure by them.
    """


def is_allocation_failure(error: Exception) -> bool:
    return isinstance(error, (MemoryError, OverflowError)) or bool(_ALLOCATION_FAILED.search(str(error)))


def too_large(value: Tensor | Array | range, cause: str, keys: Keys) -> AllocationError:
    """The error for a value whose tensor could not be allocated."""
    if isinstance(value, range):  # Its `len` may overflow.
        kind, nbytes = "range", 8 * -((value.start - value.stop) // value.step)
    elif isinstance(value, Array):
        kind, nbytes = "array", value.value.nbytes
    else:
        kind, nbytes = "tensor", _nbytes(value)
    cure = f"Leave it out with drop={dotted(keys)!r}, or make it smaller" if keys else "Make it smaller"
    return AllocationError(
        f"Ran out of memory. The {kind} at {place(keys)} needs {size(nbytes)}. {cure}. Caused by: {cause}"
    )


def raise_if_explained(error: Exception, plain: Plain, device: torch.device | None) -> None:
    """Copying or moving `plain` failed with `error`. If the cause is known, raise an error that names it."""
    tensors = [(keys, node) for keys, node in nodes(plain) if isinstance(node, Tensor)]
    if is_allocation_failure(error):
        keys, largest = max(tensors, key=lambda item: _nbytes(item[1]))
        raise too_large(largest, str(error), keys) from None
    for keys, tensor in tensors:
        if device is not None and tensor.ndim and lacks(device, tensor.dtype):
            raise UnsupportedValueError(
                f"The value at {place(keys)} is {tensor.dtype}, which the device {device} does not support. "
                "Cast it to single precision, or pass device='cpu'."
            ) from None


def _nbytes(tensor: Tensor) -> int:
    return tensor.numel() * tensor.element_size()
