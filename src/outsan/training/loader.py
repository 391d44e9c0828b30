"""What an evaluation dataloader gives this rank at each step.

To keep the ranks in step, accelerate fills the last batches with examples from the start of the dataset.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sized
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

from torch.utils.data import DistributedSampler

from outsan.errors import OutsanValueError
from outsan.training.overrides import overridden


class Share(NamedTuple):
    """One rank's batch."""

    shard: int  # Ranks that split a model between them have the same shard, and the same batch.
    examples: int  # Not always the number of rows: a collator may make several of an example.
    real: int  # The examples after these are repeats.
    positions: list[int] | None  # Of the real examples in the dataset, if they come out of order.


class _Recorder:
    """A sampler that notes its order."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.order: list[int] = []

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[int]:
        self.order = [int(position) for position in self._sampler]
        return iter(self.order)


class _Counter:
    """An iterable dataset that counts the examples read from it."""

    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset
        self.count = 0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._dataset, name)

    def __iter__(self) -> Iterator[Any]:
        self.count = 0
        for example in self._dataset:
            self.count += 1
            yield example


class Loader:
    """Reads a dataloader's sharding from its samplers, by the attributes that accelerate gives them."""

    def __init__(self, dataloader: Any, rank: int, ranks: int) -> None:
        self._dataloader, self._rank, self._ranks = dataloader, rank, ranks
        candidates = (getattr(dataloader, name, None) for name in ("batch_sampler", "sampler", "dataset"))
        self._shard: Any = next((each for each in candidates if hasattr(each, "process_index")), None)
        self._batches: Any = getattr(
            dataloader if self._shard is None else self._shard, "batch_sampler", None
        )
        self._sampler = getattr(self._batches, "sampler", None)
        self._strided = self._shard is None and isinstance(self._sampler, DistributedSampler)
        # Any other order is the user's own, who may be undoing it afterwards.
        shuffles = self._strided or type(self._sampler).__name__ == "LengthGroupedSampler"
        self._recorder = _Recorder(self._sampler) if shuffles else None
        # A shard reads the examples of all ranks before it yields its own, so the count is never behind.
        stream = getattr(self._shard, "dataset", None)
        countable = stream is not None and not isinstance(stream, Sized) and not dataloader.num_workers
        self._counter = _Counter(stream) if countable else None

        shard: Any = self._shard
        batches: Any = self._batches
        uneven = not getattr(shard, "even_batches", True) and not shard.split_batches and not shard.drop_last
        if uneven and len(batches) % shard.num_processes:
            raise OutsanValueError(
                f"With even_batches=False, {len(batches)} batches do not go round "
                f"{shard.num_processes} ranks, and Trainer would hang on the last. Set even_batches=True: "
                "the examples that it repeats are removed again."
            )

    @property
    def hides_repeats(self) -> bool:
        """Whether examples may be repeated with no way to tell which."""
        return self._shard is not None and not self._shard.drop_last and self._total() is None

    def watched(self) -> AbstractContextManager[None]:
        """The context to iterate the dataloader in."""
        if self._counter is not None:
            return overridden(self._shard, dataset=self._counter)
        return (
            overridden(self._batches, sampler=self._recorder) if self._recorder is not None else nullcontext()
        )

    def share(self, step: int, rows: int) -> Share:
        """This rank's batch at `step`, which has `rows` rows."""
        if type(self._dataloader).__name__ == "DataLoaderDispatcher":
            # Rank 0 reads for all and deals out rows. At the end, `remainder` is how many it had read.
            left = (
                self._dataloader.remainder - self._rank * rows if self._dataloader.end_of_dataloader else rows
            )
            return Share(self._rank, rows, min(max(left, 0), rows), None)

        shard, total = self._shard, self._total()
        index, shards = (self._rank, 1) if shard is None else (shard.process_index, shard.num_processes)
        turn = step if shard is None else step * shards + index
        size = getattr(self._batches if shard is None else shard, "batch_size", None)
        if size is None or total is None:
            repeated = shard is not None and size is None and turn >= len(self._batches)
            return Share(index, rows, 0 if repeated else rows, None)

        size //= shards if getattr(shard, "split_batches", False) else 1
        real = examples = min(max(total - turn * size, 0), size)
        if shard is not None and getattr(shard, "even_batches", True):
            examples = size
        if self._strided:
            sampler: Any = self._sampler
            own = len(range(sampler.rank, len(sampler.dataset), sampler.num_replicas))
            real = min(max(own - turn * size, 0), examples)
        positions = self._recorder.order[turn * size :][:real] if self._recorder is not None else None
        return Share(index, examples, real, positions)

    def _total(self) -> int | None:
        """The number of examples that the batches are cut from."""
        if self._counter is not None:
            return self._counter.count
        sources: Iterable[Any] = (self._sampler, getattr(self._shard, "dataset", None))
        if self._shard is not None and self._batches is not None:
            sources = (self._sampler, self._dataloader.dataset)
        return next((len(source) for source in sources if isinstance(source, Sized)), None)
