"""Where collected tensors live: in a few large mappings, of memory or of files.

One allocation a batch fragments the heap, which then keeps two or three times the data. A mapping goes back
to the system when the last tensor in it dies. The files have no name, so nothing can leave them behind.
"""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import accumulate
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from outsan.collect.outline import Form
from outsan.errors import OutsanTypeError, SpillError
from outsan.plain.describe import size

Folder = str | os.PathLike[str]

_ALIGNMENT = 64
_SMALLEST_BLOCK = 4 << 20


def aligned(nbytes: int) -> int:
    """`nbytes` rounded up, so that what follows can be of any dtype."""
    return -(-nbytes // _ALIGNMENT) * _ALIGNMENT


def parse_folder(spill: Folder) -> Path:
    """Validate a `spill` argument, making the folder if need be."""
    if not isinstance(spill, str | os.PathLike):
        raise OutsanTypeError(f"spill is {spill!r}. Pass the path of a folder.")
    folder = Path(spill).expanduser().absolute()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise SpillError(f"Cannot spill to {folder}: {error.strerror}. Pass a writable folder.") from error
    return folder


class Stored(NamedTuple):
    """Where a tensor is. Keeping the tensor itself would leave a small allocation in the heap between each
    two large ones of the model's, which then cannot be reused."""

    block: mmap.mmap | bytes
    offset: int

    def view(self, form: Form) -> Tensor:
        shape, dtype = form
        count = math.prod(shape)
        if not count:
            return torch.empty(shape, dtype=dtype, device="cpu")
        flat = torch.frombuffer(self.block, dtype=dtype, count=count, offset=self.offset)
        return flat.view(*shape) if shape else flat[0]


class Arena:
    """Holds copies of tensors end to end, in blocks of memory or, given a folder, of disk."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._block: mmap.mmap | bytes = b""
        self._used = self._total = 0

    def store(self, tensor: Tensor, form: Form) -> Stored:
        """Copy `tensor`."""
        nbytes = aligned(tensor.nbytes)
        if self._used + nbytes > len(self._block):
            # A block is a small share of the whole, as a join holds one twice; yet there are few of them.
            self._block, self._used = self._new_block(max(nbytes, self._total // 16, _SMALLEST_BLOCK)), 0
        stored = Stored(self._block, self._used)
        stored.view(form).copy_(tensor)
        self._used += nbytes
        self._total += nbytes
        return stored

    def _new_block(self, nbytes: int) -> mmap.mmap:
        if self._folder is not None:
            with _file(self._folder, nbytes) as descriptor:
                return mmap.mmap(descriptor, nbytes)
        block = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
        if sys.platform == "linux":
            with suppress(OSError):  # Faulting in small pages costs several times the copy itself.
                block.madvise(mmap.MADV_HUGEPAGE)
        return block


class Slab:
    """The tensors of a large result, mapped twice over the same pages.

    The collector writes `targets` and then keeps them in place of its batches. The caller gets `results`,
    which are copied on write, so changing them cannot change what the collector returns next time.
    """

    def __init__(self, forms: Sequence[Form], folder: Path | None) -> None:
        *offsets, nbytes = accumulate((aligned(form.nbytes) for form in forms), initial=0)
        with _file(folder, nbytes) as descriptor:
            self._shared = mmap.mmap(descriptor, nbytes)
            private = _map_privately(descriptor, nbytes)
            self._file = os.fdopen(os.dup(descriptor), "r+b")
        self._address = torch.frombuffer(self._shared, dtype=torch.uint8).data_ptr()
        self.targets, self.results = (
            [Stored(block, offset).view(form) for offset, form in zip(offsets, forms, strict=True)]
            for block in (self._shared, private)
        )

    def write(self, window: Tensor, source: Stored) -> Stored:
        """Fill a contiguous part of a target from `source`. Through the file, this faults in no page."""
        offset = window.data_ptr() - self._address
        self._file.seek(offset)
        self._file.write(memoryview(source.block)[source.offset : source.offset + window.nbytes])
        self._file.flush()
        return Stored(self._shared, offset)

    def close(self) -> None:
        """End the writing, and unmap the collector's side, or its pages would count as resident twice."""
        self._file.close()
        if sys.platform == "linux":
            self._shared.madvise(mmap.MADV_DONTNEED)


@contextmanager
def _file(folder: Path | None, nbytes: int) -> Iterator[int]:
    """A nameless file of `nbytes`: in `folder`, or in memory where the system has such files."""
    if folder is None and (descriptor := _file_in_memory()) >= 0:
        with open(descriptor, "wb") as memory:  # noqa: PTH123
            memory.truncate(nbytes)
            yield memory.fileno()
        return
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            # The space is claimed now, because a full disk under a mapping kills the process.
            if sys.platform == "linux":
                os.posix_fallocate(file.fileno(), 0, nbytes)
            else:
                file.writelines(bytes(min(1 << 20, left)) for left in range(nbytes, 0, -(1 << 20)))
                file.flush()
            yield file.fileno()
    except OSError as error:
        raise SpillError(
            f"Cannot spill {size(nbytes)} more to {folder or tempfile.gettempdir()}: {error.strerror}. "
            "Free some space there, choose another folder, or collect less."
        ) from error


def _file_in_memory() -> int:
    """A descriptor, or -1. From the C library, since conda's Python is built without `os.memfd_create`."""
    create = getattr(ctypes.CDLL(None), "memfd_create", None) if sys.platform == "linux" else None
    close_on_exec = 1
    return int(create(b"outsan", close_on_exec)) if create else -1


def _map_privately(descriptor: int, nbytes: int) -> mmap.mmap:
    if sys.platform != "linux":
        return mmap.mmap(descriptor, nbytes, access=mmap.ACCESS_COPY)
    # Without MAP_NORESERVE, which Python names only from 3.13, Linux refuses more than its memory.
    return mmap.mmap(descriptor, nbytes, flags=mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000))


def to_host(tensors: list[Tensor]) -> list[Tensor]:
    """`tensors` on the CPU, for one wait on each CUDA device instead of one a tensor."""
    if all(tensor.is_cpu for tensor in tensors):
        return tensors
    moved = [tensor.to("cpu", non_blocking=tensor.is_cuda) for tensor in tensors]
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    return moved
