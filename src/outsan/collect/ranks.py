"""Exchanges between ranks, through torch.distributed. An exception on one rank is raised on all."""

from __future__ import annotations

import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from outsan.errors import OutsanError, OutsanTypeError, OutsanValueError

Value = TypeVar("Value")

# `dist.all_gather_object` always takes two collectives. A message of up to this size takes one here.
_FIRST_BYTES = 4 << 10
_HEADER = 8
# If gloo's thread is the last to hold a collective, it needs the GIL to free the tensors. If the program
# ends right after an exchange, asking for the GIL aborts it. So the latest small one is held here.
_latest_work: list[object] = []


class _Failure(NamedTuple):
    classes: list[tuple[str, str]]  # The module and name of the exception's class, and of each base.
    message: str

    @classmethod
    def of(cls, error: Exception) -> _Failure:
        name = "" if isinstance(error, OutsanError) else f"{type(error).__name__}: "
        return cls([(base.__module__, base.__name__) for base in type(error).__mro__], f"{name}{error}")

    def error(self, rank: int) -> Exception:
        """An exception that the program's handler for the original catches, so that all ranks take it."""
        known = (getattr(sys.modules.get(module), name, None) for module, name in self.classes)
        kind = next(each for each in known if isinstance(each, type) and issubclass(each, Exception))
        message = f"On rank {rank}: {self.message}"
        if issubclass(kind, OutsanError):
            return kind(message)
        plain = {name: getattr(Exception, name) for name in ("__init__", "__str__")}
        error: Exception = type(kind.__name__, (OutsanError, kind), plain)(message)
        return error


class Ranks:
    """The processes that take part in a join. By default, this one alone."""

    def __init__(
        self, group: dist.ProcessGroup | None = None, rank: int = 0, size: int = 1, device: str = "cpu"
    ) -> None:
        self.rank, self.size, self.device = rank, size, torch.device(device)
        self._group = group

    @classmethod
    def of(cls, group: dist.ProcessGroup | None) -> Ranks:
        """The ranks of `group`, or of the default group if there is one."""
        running = dist.is_available() and dist.is_initialized()
        if group is not None and not (running and isinstance(group, dist.ProcessGroup)):
            raise OutsanTypeError(f"group is {group!r}. Pass None, or a process group that this rank is in.")
        if not running:
            return cls()
        # The backend's name may be "undefined" or "cuda:nccl,cpu:gloo". This is how torch itself chooses.
        kinds = [device.type for device in (group or dist.group.WORLD)._device_types]  # type: ignore[union-attr]
        device = "cpu" if "cpu" in kinds or not kinds else kinds[0]
        return cls(group, dist.get_rank(group), dist.get_world_size(group), device)

    @contextmanager
    def sharing_errors(self) -> Iterator[None]:
        """An exception in the block is raised on the other ranks too, by their next exchange."""
        try:
            yield
        except Exception as error:
            if self.size > 1 and not hasattr(error, "_is_shared"):
                self._exchange(pickle.dumps(("", _Failure.of(error))), error)
            raise

    def run(self, action: Callable[[], Value]) -> Value:
        """This rank's `action()`. If it raises on any rank, every rank raises."""
        with self.sharing_errors():
            result = action()
        self.all_gather(None, "is storing or joining")
        return result

    def all_gather(self, value: Value, stage: str = "is joining") -> list[Value]:
        """Every rank's `value`. If a rank shares an error instead, or is at another `stage`, all raise."""
        if self.size == 1:
            return [value]
        with self.sharing_errors():
            message = pickle.dumps((stage, value))
        stages, values = zip(*self._exchange(message, None), strict=True)
        for rank, other in enumerate(stages):
            if other != stages[0]:
                raise OutsanValueError(
                    f"Rank 0 {stages[0]} but rank {rank} {other}. Give every rank the same number of batches."
                )
        return list(values)

    def _exchange(self, message: bytes, cause: Exception | None) -> list[tuple[str, Any]]:
        message = len(message).to_bytes(_HEADER, "little") + message
        received = self._all_gather_bytes(message[:_FIRST_BYTES], _FIRST_BYTES)
        longest = _HEADER + max(int.from_bytes(each[:_HEADER], "little") for each in received)
        if longest > _FIRST_BYTES:
            received = self._all_gather_bytes(message, longest)
        messages = [pickle.loads(each[_HEADER:]) for each in received]  # pickle ignores the padding.
        for rank, (_, value) in enumerate(messages):
            if type(value) is _Failure:
                error = value.error(rank)
                vars(error)["_is_shared"] = True
                raise error from cause
        return messages

    def _all_gather_bytes(self, data: bytes, length: int) -> list[memoryview]:
        own = torch.frombuffer(bytearray(data.ljust(length, b"\0")), dtype=torch.uint8)
        received = bytearray(length * self.size)
        host = torch.frombuffer(received, dtype=torch.uint8)
        gathered = host.to(self.device)
        parts = list(gathered.chunk(self.size))
        work = dist.all_gather(parts, own.to(self.device), group=self._group, async_op=True)
        work.wait()
        if gathered.is_cpu and length == _FIRST_BYTES:
            _latest_work[:] = [work]
        host.copy_(gathered)
        return [memoryview(received)[start : start + length] for start in range(0, len(received), length)]

    def broadcast(self, tensor: Tensor, rank: int) -> None:
        """Fill a contiguous tensor on `device` with that of `rank`."""
        source = rank if self._group is None else dist.get_global_rank(self._group, rank)
        # As bytes, since each backend refuses some dtypes.
        dist.broadcast(tensor.view(-1).view(torch.uint8), source, group=self._group)
