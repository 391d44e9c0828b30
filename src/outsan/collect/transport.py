"""Moves outlines and tensors between ranks, through torch.distributed."""

from __future__ import annotations

import pickle
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, zip_longest
from typing import NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from outsan.collect.memory import aligned
from outsan.collect.outline import Form
from outsan.errors import OutsanError, OutsanTypeError

Note = TypeVar("Note")

# A tensor this large travels by itself. Smaller ones are packed, into parcels of up to _PARCEL bytes.
LARGE = 1 << 20
_PARCEL = 4 << 20
# Every note is cut or padded to this for a first collective, so most need no second one.
_ENVELOPE = 8 << 10
_LENGTH = 8


class _Failure(NamedTuple):
    kind: type[OutsanError]
    message: str


class Ranks:
    """The processes that take part in a join. By default, this one alone."""

    def __init__(
        self, group: dist.ProcessGroup | None = None, rank: int = 0, size: int = 1, device: str = "cpu"
    ) -> None:
        self.rank, self.size = rank, size
        self._group, self._device = group, torch.device(device)

    @classmethod
    def of(cls, group: dist.ProcessGroup | None) -> Ranks:
        """The ranks of `group`, or of the default group if there is one."""
        running = dist.is_available() and dist.is_initialized()
        if group is not None and not (running and isinstance(group, dist.ProcessGroup)):
            raise OutsanTypeError(f"group is {group!r}. Pass None, or a process group that this rank is in.")
        if not running:
            return cls()
        # The device follows from the backend alone, as the ranks must agree on it before they have spoken.
        backend = str(dist.get_backend(group))
        kinds = [
            kind for name, able in dist.Backend.backend_capability.items() if name in backend for kind in able
        ]
        device = "cpu" if "cpu" in kinds or not kinds else kinds[0]
        return cls(group, dist.get_rank(group), dist.get_world_size(group), device)

    def together(self, attempt: Callable[[], Note]) -> Note:
        """This rank's `attempt()`. If it raises on any rank, every rank raises."""
        results: list[Note] = []
        self.agree(lambda: results.append(attempt()))
        return results[0]

    def agree(self, write: Callable[[], Note]) -> list[Note]:
        """Every rank's `write()`. If it raises on any rank, every rank raises."""
        if self.size == 1:
            return [write()]
        cause = None
        try:
            payload = pickle.dumps(write())
        except Exception as error:
            cause = error
            ours = isinstance(error, OutsanError) and type(error).__module__ == OutsanError.__module__
            failure = (type(error), str(error)) if ours else (OutsanError, f"{type(error).__name__}: {error}")
            payload = pickle.dumps(_Failure(*failure))  # type: ignore[arg-type]
        notes = [pickle.loads(received) for received in self._swap(payload)]
        for rank, note in enumerate(notes):
            if type(note) is _Failure:
                raise note.kind(f"On rank {rank}: {note.message}") from cause
        return notes

    def _swap(self, payload: bytes) -> list[bytes]:
        letter = len(payload).to_bytes(_LENGTH, "little") + payload
        letters = self._swap_padded(letter[:_ENVELOPE], _ENVELOPE)
        longest = _LENGTH + max(int.from_bytes(each[:_LENGTH], "little") for each in letters)
        if longest > _ENVELOPE:
            letters = self._swap_padded(letter, longest)
        return [each[_LENGTH:] for each in letters]  # pickle ignores the padding.

    def _swap_padded(self, data: bytes, length: int) -> list[bytes]:
        received = bytearray(length * self.size)
        own = torch.frombuffer(bytearray(data.ljust(length, b"\0")), dtype=torch.uint8)
        torch.frombuffer(received, dtype=torch.uint8).copy_(self._all_gather(own.to(self._device)))
        return [bytes(received[start : start + length]) for start in range(0, len(received), length)]

    def _all_gather(self, own: Tensor) -> Tensor:
        received = own.new_empty(len(own) * self.size)
        dist.all_gather(list(received.chunk(self.size)), own, group=self._group)
        return received

    def stream(
        self,
        forms: Sequence[Sequence[Form]],
        load: Callable[[int], Tensor],
        window: Callable[[int, int], Tensor | None],
    ) -> Iterator[tuple[int, int, Tensor | None]]:
        """Yield every rank's tensors as (rank, number, tensor), holding one parcel at a time.

        Args:
            forms: Each rank's tensors.
            load: Gives this rank's tensor by its number.
            window: Gives the memory that a rank's tensor should end up in, or None. A tensor that was
                received straight into it is yielded as None.
        """
        if self.size == 1:
            yield from ((0, number, load(number)) for number in range(len(forms[0])))
            return
        sizes = [[form.nbytes for form in own] for own in forms]
        for parcels in zip_longest(*map(_pack, sizes), fillvalue=()):
            yield from self._swap_parcels(parcels, forms, sizes, load)
        large = [[number for number, nbytes in enumerate(own) if nbytes >= LARGE] for own in sizes]
        for numbers in zip_longest(*large):
            for rank, number in enumerate(numbers):
                if number is None:
                    continue
                if rank == self.rank:
                    tensor = load(number)
                    self._broadcast(tensor.to(self._device).resolve_conj().resolve_neg().contiguous(), rank)
                    yield rank, number, tensor
                elif (target := window(rank, number)) is not None and self._is_reachable(target):
                    self._broadcast(target, rank)
                    yield rank, number, None
                else:
                    shape, dtype = forms[rank][number]
                    yield (
                        rank,
                        number,
                        self._broadcast(torch.empty(shape, dtype=dtype, device=self._device), rank),
                    )

    def _swap_parcels(
        self,
        parcels: Sequence[Sequence[int]],
        forms: Sequence[Sequence[Form]],
        sizes: list[list[int]],
        load: Callable[[int], Tensor],
    ) -> Iterator[tuple[int, int, Tensor]]:
        offsets = [
            list(accumulate((aligned(own[number]) for number in parcel), initial=0))
            for own, parcel in zip(sizes, parcels, strict=True)
        ]
        length = max(aligned(1), *(own[-1] for own in offsets))
        packed = _Bytes(torch.zeros(length, dtype=torch.uint8, device=self._device))
        own = {number: load(number) for number in parcels[self.rank]}
        for (number, tensor), offset in zip(own.items(), offsets[self.rank], strict=False):
            packed.view(offset, forms[self.rank][number]).copy_(tensor)
        received = _Bytes(self._all_gather(packed.data))
        for rank, parcel in enumerate(parcels):
            for number, offset in zip(parcel, offsets[rank], strict=False):
                if rank == self.rank:
                    yield rank, number, own.pop(number)
                else:
                    yield rank, number, received.view(rank * length + offset, forms[rank][number])

    def _is_reachable(self, tensor: Tensor) -> bool:
        return tensor.device == torch.empty(0, device=self._device).device

    def _broadcast(self, tensor: Tensor, rank: int) -> Tensor:
        source = rank if self._group is None else dist.get_global_rank(self._group, rank)
        # As bytes, since each backend refuses some dtypes.
        dist.broadcast(tensor.view(-1).view(torch.uint8), source, group=self._group)
        return tensor


class _Bytes:
    """A buffer that tensors of any dtype are laid out in."""

    def __init__(self, data: Tensor) -> None:
        self.data = data
        self._typed: dict[torch.dtype, Tensor] = {}

    def view(self, offset: int, form: Form) -> Tensor:
        shape, dtype = form
        if dtype not in self._typed:
            self._typed[dtype] = self.data.view(dtype)
        strides, step = [], 1
        for extent in reversed(shape):
            strides.append(step)
            step *= extent
        return self._typed[dtype].as_strided(shape, strides[::-1], offset // dtype.itemsize)


def _pack(sizes: list[int]) -> list[list[int]]:
    """The numbers of a rank's small tensors, in parcels."""
    parcels: list[list[int]] = []
    room = -1
    for number, nbytes in enumerate(sizes):
        if nbytes < LARGE:
            if nbytes > room:
                parcels.append([])
                room = _PARCEL
            parcels[-1].append(number)
            room -= aligned(nbytes)
    return parcels
