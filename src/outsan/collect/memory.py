"""Where collected tensors live: in a few large mappings, of memory or of files.

One allocation per batch fragments the heap, which then keeps two or three times the data. A mapping goes back
to the system when the last tensor in it dies. The files have no name, so nothing can leave them behind.
"""

from __future__ import annotations

import ctypes
import math
import mmap
import os
import sys
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import IO

import torch
from torch import Tensor

from outsan.collect.record import Spec, offsets
from outsan.errors import OutsanTypeError, SpillError
from outsan.plain.sizes import size

Folder = str | os.PathLike[str]

_SMALLEST_BLOCK = 4 << 20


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


class Block:
    """Bytes that hold tensors of any dtype."""

    def __init__(self, buffer: mmap.mmap | bytearray) -> None:
        self.buffer = buffer
        self._address = torch.frombuffer(buffer, dtype=torch.uint8).data_ptr() if len(buffer) else 0

    def view(self, offset: int, spec: Spec, count: int = 1, stride: int = 0) -> Tensor:
        """`count` tensors that start `stride` bytes apart, stacked."""
        (shape, dtype), length = spec, math.prod(spec.shape)
        if not length:
            return torch.empty((count, *shape), dtype=dtype, device="cpu")
        step = stride // dtype.itemsize
        flat = torch.frombuffer(self.buffer, dtype=dtype, count=(count - 1) * step + length, offset=offset)
        return (flat if count == 1 else flat.as_strided((count, length), (step, 1))).view(count, *shape)

    def views(self, specs: Sequence[Spec]) -> list[Tensor]:
        """Tensors that lie end to end."""
        return [self.view(offset, spec)[0] for offset, spec in zip(offsets(specs), specs, strict=False)]

    def write(self, offset: int, tensor: Tensor) -> None:
        # For a small tensor, making a view to copy into would cost several times the copy.
        source = tensor.data_ptr() if tensor.is_cpu and tensor.is_contiguous() else 0
        if source and not (tensor.is_conj() or tensor.is_neg()):
            ctypes.memmove(self._address + offset, source, tensor.nbytes)
        else:
            self.view(offset, Spec(tuple(tensor.shape), tensor.dtype))[0].copy_(tensor)


_NO_BLOCK = Block(bytearray())


def new_block(nbytes: int, folder: Path | None) -> Block:
    """A block of memory or, given a folder, of disk."""
    if folder is not None:
        with _disk_file(folder, nbytes) as file:
            return Block(mmap.mmap(file.fileno(), nbytes))
    buffer = mmap.mmap(-1, nbytes, access=mmap.ACCESS_COPY)
    prefer_huge_pages(torch.frombuffer(buffer, dtype=torch.uint8))
    return Block(buffer)


def prefer_huge_pages(tensor: Tensor) -> Tensor:
    """Advise Linux about a new tensor: faulting in small pages costs several times the copy into them."""
    if sys.platform == "linux" and tensor.nbytes >= _SMALLEST_BLOCK and tensor.is_cpu:
        skipped = -tensor.data_ptr() % mmap.PAGESIZE
        start, length = ctypes.c_void_p(tensor.data_ptr() + skipped), ctypes.c_size_t(tensor.nbytes - skipped)
        ctypes.CDLL(None).madvise(start, length, mmap.MADV_HUGEPAGE)
    return tensor


class Arena:
    """Hands out room in blocks, end to end."""

    def __init__(self, folder: Path | None) -> None:
        self._folder = folder
        self._block, self._used, self._total = _NO_BLOCK, 0, 0

    def reserve(self, nbytes: int) -> tuple[Block, int]:
        """A block, and the offset of `nbytes` free bytes in it."""
        if self._used + nbytes > len(self._block.buffer):
            # A block is a small share of the whole, as a join holds one twice; yet there are few of them.
            self._block = new_block(max(nbytes, self._total // 16, _SMALLEST_BLOCK), self._folder)
            self._used = 0
        self._used += nbytes
        self._total += nbytes
        return self._block, self._used - nbytes

    def close_block(self) -> None:
        """Use no more of the current block, so that it goes when its contents do."""
        self._block, self._used, self._total = _NO_BLOCK, 0, 0


class CopyOnWrite:
    """A file that is written through `block`, and can then be mapped again without a copy."""

    def __init__(self, nbytes: int, folder: Path | None, cleanup: ExitStack) -> None:
        self._file = cleanup.enter_context(_disk_file(folder, nbytes) if folder else _memory_file(nbytes))
        self._shared = mmap.mmap(self._file.fileno(), nbytes)
        self.block = Block(self._shared)

    def snapshot(self) -> Block:
        """A mapping whose changes stay private. On macOS it would not see what is written after this call."""
        descriptor, nbytes = self._file.fileno(), len(self._shared)
        if sys.platform != "linux":
            return Block(mmap.mmap(descriptor, nbytes, access=mmap.ACCESS_COPY))
        self._shared.madvise(mmap.MADV_DONTNEED)  # Or the pages would count as resident twice.
        # Without MAP_NORESERVE, which Python names only from 3.13, Linux refuses more than its memory.
        flags = mmap.MAP_PRIVATE | getattr(mmap, "MAP_NORESERVE", 0x4000)
        return Block(mmap.mmap(descriptor, nbytes, flags=flags))


def _disk_file(folder: Path | None, nbytes: int) -> IO[bytes]:
    try:
        with ExitStack() as on_failure:
            file = on_failure.enter_context(tempfile.TemporaryFile(dir=folder))
            # The space is claimed now, because a full disk under a mapping kills the process.
            if sys.platform == "linux":
                os.posix_fallocate(file.fileno(), 0, nbytes)
            else:
                file.writelines(bytes(min(1 << 20, left)) for left in range(nbytes, 0, -(1 << 20)))
                file.flush()
            on_failure.pop_all()
            return file
    except OSError as error:
        raise SpillError(
            f"Cannot spill {size(nbytes)} more to {folder}: {error.strerror}. "
            "Free some space there, choose another folder, or collect less."
        ) from error


def _memory_file(nbytes: int) -> IO[bytes]:
    # From the C library, since conda's Python is built without `os.memfd_create`.
    create = getattr(ctypes.CDLL(None), "memfd_create", None) if sys.platform == "linux" else None
    close_on_exec = 1
    if create is None or (descriptor := create(b"outsan", close_on_exec)) < 0:
        return _disk_file(None, nbytes)
    with ExitStack() as on_failure:
        file = on_failure.enter_context(os.fdopen(descriptor, "r+b"))
        file.truncate(nbytes)
        on_failure.pop_all()
        return file


def to_host(tensors: list[Tensor]) -> list[Tensor]:
    """`tensors` on the CPU, waiting once per CUDA device instead of once per tensor."""
    for tensor in tensors:
        if not tensor.is_cpu:
            break
    else:
        return tensors
    moved = [tensor.to("cpu", non_blocking=tensor.is_cuda) for tensor in tensors]
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    return moved
