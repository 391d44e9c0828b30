"""The batches that one process holds."""

from __future__ import annotations

from array import array
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outsan.collect.joining import Join
from outsan.collect.memory import Arena, Block, to_host
from outsan.collect.record import BatchRecord, Layout, flatten
from outsan.paths import Keys
from outsan.plain.tensors import lacks
from outsan.plain.tree import Plain

CPU = torch.device("cpu")

# Small batches cost more to join one by one than to copy, so they share a record up to this size.
_SHARED_BYTES = 1 << 20


def device_for(device: torch.device, dtype: torch.dtype) -> torch.device:
    """`device`, or the CPU if it cannot hold `dtype`: Python's floats are float64, which MPS lacks."""
    return CPU if lacks(device, dtype) else device


# A block, and where in it the data starts. A named tuple takes longer to make than a small batch to copy.
_InBlock = tuple[Block, int]


class _InResult(NamedTuple):
    join: Join
    record: int


class Store:
    """Holds a record of each batch, and its data.

    Attributes:
        device: Where copies are kept and results are made. With None, nothing is copied or moved.
        folder: Where the data is kept, if not in memory.
    """

    def __init__(self, pad: float, device: torch.device | None = CPU, folder: Path | None = None) -> None:
        self.pad, self.device, self.folder, self.on_host = pad, device, folder, device == CPU
        self.records: list[BatchRecord] = []
        self._data: list[_InBlock | _InResult | list[Tensor]] = []
        self._arena = Arena(folder)
        self._layouts: dict[object, Layout] = {}

    def add(
        self,
        plain: Plain,
        positions: Sequence[int] | None = None,
        lists: Collection[Keys] = (),
        *,
        number: int | None = None,
        check: Callable[[BatchRecord], None] | None = None,
    ) -> BatchRecord | None:
        """Keep a batch, and return its record if its layout is new. If this raises, the store is as it was.

        Args:
            lists: The keys of its per-example lists.
            number: Its place among the batches. Without one it comes next, and may share the last record.
            check: May refuse a batch whose layout is new.
        """
        skeleton, tensors = flatten(plain, lists)
        examples, kept = (None, None) if positions is None else (len(positions), array("q", positions))
        specs = tuple([(tensor.shape, tensor.dtype) for tensor in tensors])
        last = self.records[-1] if self.records else None
        following = last.number + last.count if last else 0
        form = (specs, examples, skeleton)
        if last and form == (last.layout.specs, last.layout.examples, last.layout.skeleton):
            layout, new = last.layout, False
            data = self._copy(tensors, layout.starts)
            if number is None and not lists and self._continues(last.nbytes, data):
                last.count += 1
                if last.positions is not None and kept:
                    last.positions += kept
                return None
        else:
            key = (repr(skeleton), specs, examples)
            new = key not in self._layouts
            layout = Layout.of(skeleton, tensors, examples) if new else self._layouts[key]
            if new and check:
                check(BatchRecord(layout, kept, following))
            data = self._copy(tensors, layout.starts)
            self._layouts[key] = layout
        self._data[len(self.records) :] = [data]
        self.records.append(BatchRecord(layout, kept, following if number is None else number))
        return self.records[-1] if new else None

    def replace(self, index: int, plain: Plain, positions: Sequence[int]) -> None:
        """Keep another batch in place of the record at `index`, which has one batch."""
        self.add(plain, positions, number=self.records[index].number)
        self.records[index], self._data[index] = self.records.pop(), self._data.pop()

    def _copy(self, tensors: list[Tensor], starts: list[int]) -> _InBlock | list[Tensor]:
        if self.device is None:
            return [each[None] for each in tensors]
        if not self.on_host:
            return [each.to(device_for(self.device, each.dtype), copy=True)[None] for each in tensors]
        block, offset = self._arena.reserve(starts[-1])
        for number, tensor in enumerate(to_host(tensors)):
            block.write(offset + starts[number], tensor)
        return block, offset

    def _continues(self, nbytes: int, data: object) -> bool:
        """Whether `data` lies right after the last record, which has `nbytes`, and that is still small."""
        last = self._data[len(self.records) - 1]
        return type(last) is tuple and nbytes < _SHARED_BYTES and data == (last[0], last[1] + nbytes)

    def load(self, index: int) -> list[Tensor]:
        """The tensors of a record, each with its batches stacked along a new first dimension."""
        record, data = self.records[index], self._data[index]
        specs, starts = record.layout.specs, record.layout.starts
        if isinstance(data, _InResult):
            return [data.join.take(data.record, number) for number in range(len(specs))]
        if isinstance(data, list):
            return data
        (block, offset), pairs = data, zip(starts, specs, strict=False)
        return [block.view(offset + start, spec, record.count, starts[-1]) for start, spec in pairs]

    def release(self, index: int, copy: tuple[Join, int] | None) -> None:
        """Let go of a record's data. It is read from its `copy` in a result from now on, or never again."""
        self._data[index] = _InResult(*copy) if copy else []
        self._arena.close_block()

    def __getstate__(self) -> dict[str, Any]:
        data = [[tensor.clone() for tensor in self.load(index)] for index in range(len(self.records))]
        return vars(self) | {"_data": data, "_arena": Arena(self.folder)}
