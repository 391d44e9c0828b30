"""Gathers the examples of one rank into shards, in a folder or in memory."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from outsan.collect.exchange import join
from outsan.collect.plan import Plan
from outsan.collect.ranks import Ranks
from outsan.collect.store import Store
from outsan.predictions.result import Predictions
from outsan.predictions.shards import POSITIONS, Encoded, Shard, pack

# A shard ends at whichever comes first. Its examples are held twice while it is packed.
_BYTES, _EXAMPLES, _SECONDS = 32 << 20, 1 << 14, 30


class Writer:
    """Hands `write` a shard whenever one is full, or has waited long enough."""

    def __init__(self, write: Callable[[dict[str, Tensor], str], None]) -> None:
        self._write, self._nbytes = write, 0
        self._pending: list[Encoded] = []
        self._written_at = self._added_at = time.monotonic()

    def add(self, examples: Sequence[Encoded]) -> None:
        self._pending += examples
        self._nbytes += sum(tensor.nbytes for example in examples for tensor in example.tensors.values())
        now = time.monotonic()
        next_chance, self._added_at = 2 * now - self._added_at, now
        if (
            self._nbytes >= _BYTES
            or len(self._pending) >= _EXAMPLES
            or next_chance > self._written_at + _SECONDS
        ):
            self.flush()
        elif examples:
            self._pending[-len(examples) :] = [example.copy() for example in examples]

    def flush(self) -> None:
        if self._pending:
            self._write(*pack(self._pending))
        self._pending, self._nbytes, self._written_at = [], 0, time.monotonic()


class InMemory:
    """Keeps each shard as a record, and joins those of all ranks as a list."""

    def __init__(self) -> None:
        self._store = Store(0)

    def write(self, tensors: dict[str, Tensor], structures: str) -> None:
        text = torch.frombuffer(bytearray(structures.encode()), dtype=torch.uint8)
        self._store.add([(tensors, text)], lists=[()])

    def result(self, ranks: Ranks) -> Predictions:
        shards: Any = join(ranks, self._store, lambda records: Plan(records, str), consume=True)
        positions = {number: tensors[POSITIONS] for number, (tensors, _) in enumerate(shards)}
        readers = [
            Shard(list(tensors), tensors.__getitem__, bytes(text.tolist()).decode())
            for tensors, text in shards
        ]
        return Predictions(sum(map(len, positions.values())), positions, readers.__getitem__)
