"""Which examples an evaluation dataloader gives this rank at each step.

To keep the ranks in step, accelerate fills the last batches with examples from the start of the dataset.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Sequence, Sized
from functools import partial
from multiprocessing.sharedctypes import RawArray
from numbers import Integral
from typing import Any

from torch.utils.data import DistributedSampler, IterableDataset, get_worker_info

from outsan.errors import OutsanValueError
from outsan.undo import Overrides


class _Watched:
    """A batch sampler or a stream that counts what is read from it. With `keep`, batches wait in `unread`."""

    def __init__(self, source: Any, keep: bool) -> None:
        self.source, self.keep, self.count = source, keep, 0
        self.unread: deque[list[Any]] = deque()

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("source"), name)

    def __len__(self) -> int:
        return len(self.source)

    def __iter__(self) -> Iterator[Any]:
        self.count = 0
        self.unread.clear()
        return map(self._note, self.source)

    def _note(self, item: Any) -> Any:
        self.count += 1
        if self.keep:
            self.unread.append(list(item))  # A copy, since accelerate fills the last batch in place.
        return item

    def next_batch(self) -> list[Any]:
        return self.unread.popleft() if self.unread else []


class _WatchedInWorkers(_Watched):
    """A stream that workers read. Each counts in shared memory, and may be some batches ahead."""

    def __init__(self, source: Any, workers: int) -> None:
        super().__init__(source, keep=False)
        self._read, self._delivered, self._turn = RawArray("q", workers), [0] * workers, 0

    def _note(self, item: Any) -> Any:
        self._read[getattr(get_worker_info(), "id", 0)] += 1
        return item

    def left_at_next_step(self, per_step: int) -> int | None:
        """How many examples, at least, the worker whose batch comes next had left. None if none has read."""
        # Workers take turns, and one that has run out is passed over.
        for worker in (turn % len(self._read) for turn in range(self._turn, self._turn + len(self._read))):
            if (left := self._read[worker] - self._delivered[worker]) > 0:
                self._delivered[worker] += per_step
                self._turn = worker + 1
                return int(left)
        return None


class Loader:
    """Follows a dataloader, through the attributes that torch and accelerate give it.

    Attributes:
        shuffled: The order is not the user's own choice, so dataset order is to be restored.
        grouped: That order is Trainer's, by length.
        indexed: The positions are real ones. Those of a stream only tell real examples from fillers.
        hides_fillers: Examples may have been repeated, with no way to tell which.
    """

    def __init__(self, dataloader: Any, overrides: Overrides) -> None:
        self._dataloader = dataloader
        self._dispatched = type(dataloader).__name__ == "DataLoaderDispatcher"
        base = getattr(dataloader, "base_dataloader", dataloader)
        dataset, self._workers = getattr(base, "dataset", None), getattr(base, "num_workers", 0)
        batch_sampler = getattr(base, "batch_sampler", None)
        # With `batch_size=None`, the sampler may be the one that makes batches.
        batches = getattr(base, "sampler", None) if batch_sampler is None else batch_sampler
        self._shard: Any = next(filter(_is_shard, (batches, dataset)), None)
        self._batches: Any = getattr(self._shard, "batch_sampler", batches)
        self._sampler: Any = getattr(self._batches, "sampler", None)
        self._strided = self._shard is None and isinstance(self._sampler, DistributedSampler)
        # Any other order is the user's own, who may be undoing it afterwards.
        self.grouped = type(self._sampler).__name__ == "LengthGroupedSampler"
        self.shuffled = self._strided or self.grouped
        self.indexed = self.hides_fillers = False
        if self._strided:  # The examples of all ranks, and those of this one that are no fillers.
            sampler: Any = self._sampler
            self._total = len(getattr(sampler, "dataset", dataloader.dataset))
            self._real = len(range(sampler.rank, self._total, sampler.num_replicas))
        self._own, self._had = _Watched(batch_sampler, keep=True), 0

        # A shard reads what all ranks get before it yields its own part, and adds the fillers.
        source = "batch_sampler" if hasattr(self._shard, "batch_sampler") else "dataset"
        self._unsharded = _Watched(getattr(self._shard, source, None), keep=source == "batch_sampler")
        if self._shard is not None and self._workers and not self._unsharded.keep:
            self._unsharded = _WatchedInWorkers(self._unsharded.source, self._workers)
            overrides.set(base, in_order=True, persistent_workers=False)  # Old workers would not count.
        if self._shard is not None:
            overrides.set(self._shard, **{source: self._unsharded})
        if not (isinstance(dataset, IterableDataset) or batch_sampler is None or self._dispatched):
            overrides.on_exit(partial(_point_workers, base, batch_sampler, getattr(base, "in_order", True)))
            overrides.set(base, batch_sampler=self._own, in_order=True)
            _point_workers(base, self._own, True)

    def keep_order(self, sortable: bool, overrides: Overrides) -> None:
        """Before the first batch, read in dataset order if the results could not be sorted afterwards."""
        if self.grouped and (self._dispatched or not sortable):
            overrides.set(self._batches, sampler=range(len(self._sampler)))
            self.grouped = self.shuffled = False
        elif self._strided and self.shuffled and not (sortable or self._dispatched):
            sampler, total, size = self._sampler, self._total, getattr(self._batches, "batch_size", None)
            # A subclass may pick only some examples, and no one else knows which.
            if size and len(sampler) >= total // sampler.num_replicas:
                dealt = _dealt_in_order(len(sampler), size, sampler.rank, sampler.num_replicas)
                overrides.set(self._batches, sampler=[position % total for position in dealt])
                self._real, self.shuffled = sum(position < total for position in dealt), False

    def shard_index(self, rank: int, accelerator: Any) -> int:
        """A number that ranks have in common if they split a model between them, and get the same batches."""
        shard = self._shard
        uneven = not getattr(shard, "even_batches", True) and not shard.split_batches and not shard.drop_last
        if uneven and len(self._batches) % shard.num_processes:
            raise OutsanValueError(
                f"With even_batches=False, {len(self._batches)} batches do not go round "
                f"{shard.num_processes} ranks, and Trainer would hang on the last. Set even_batches=True: "
                "the examples that it repeats are removed again."
            )
        if self._shard is not None or self._strided:
            return int(self._sampler.rank if self._strided else self._shard.process_index)
        if self._dispatched:
            tensor_parallel = (
                getattr(self._dataloader, "submesh_tp", None) and not self._dataloader.split_batches
            )
            return 0 if tensor_parallel else rank
        return rank // ranks_per_batch(accelerator)  # With one replica, accelerate does not shard the loader.

    def positions(self, step: int, rank: int, rows: int) -> list[int]:
        """The dataset position of each example of the batch at `step`. A filler's position `p` is `~p`."""
        keys, shard = self._own.next_batch(), self._shard
        self._had = self._had if step else 0
        self.indexed = bool(keys) and all(isinstance(key, Integral) and key >= 0 for key in keys)  # type: ignore[operator]
        size: Any = getattr(self._batches if shard is None else shard, "batch_size", None)
        if size and getattr(shard, "split_batches", False):
            size //= shard.num_processes
        real = examples = len(keys) or (size if shard is not None and size else rows)
        if self._dispatched and self._dataloader.end_of_dataloader:
            # Rank 0 reads for all and deals out rows. At the end, `remainder` is how many it had read.
            real = self._dataloader.remainder - rank * rows
        elif self._strided:
            real = self._real - self._had
            self._had += len(keys) or size or rows
        elif shard is not None and not shard.drop_last:
            if self._unsharded.count and self._unsharded.keep:
                real = self._real_in_batch(keys, size)
            elif left := self._left_in_worker(examples * shard.num_processes):
                real = left - shard.process_index * examples
            else:
                total = self._unsharded.count or self._by_length(step, examples, bool(size))
                real = total - (step * shard.num_processes + shard.process_index) * examples
        known = [int(key) for key in keys] if self.indexed else [0] * examples
        return [position if slot < real else ~position for slot, position in enumerate(known)]

    def collate(self, positions: Sequence[int]) -> Any:
        """The batch of the examples at these positions."""
        return self._dataloader.collate_fn(fetch(self._dataloader.dataset, positions))

    def _real_in_batch(self, keys: list[Any], size: int) -> int:
        """How many of `keys` the batch sampler gave this rank."""
        index = self._shard.process_index
        if self._shard.split_batches:
            given = self._unsharded.next_batch()[index * size : (index + 1) * size]
        else:
            given = [self._unsharded.next_batch() for _ in range(self._shard.num_processes)][index]
        if keys and keys[: len(given)] != given:
            raise OutsanValueError(
                "accelerate has skipped examples, because the batch sampler has a batch_size but gives a "
                "smaller batch before the last. Remove that attribute, or fill the batches."
            )
        return len(given)

    def _left_in_worker(self, per_step: int) -> int | None:
        watched = self._unsharded
        return watched.left_at_next_step(per_step) if isinstance(watched, _WatchedInWorkers) else None

    def _by_length(self, step: int, examples: int, uniform: bool) -> int:
        """How many real examples the ranks have had, if the loop had begun unwatched."""
        per_step, stream = examples * self._shard.num_processes, not self._unsharded.keep
        had: int = (step + 1) * per_step
        if not getattr(self._dataloader, "end_of_dataloader", True):
            return had
        source = self._unsharded.source if stream else self._dataloader.dataset
        fillers = had - len(source) if uniform and isinstance(source, Sized) else -1
        # A stream's length may be an estimate, and each of its workers fills a last batch of its own.
        self.hides_fillers = not 0 <= fillers < (1 if stream and self._workers > 1 else per_step)
        return had if self.hides_fillers else had - fillers


def _dealt_in_order(each: int, size: int, rank: int, ranks: int) -> list[int]:
    """The `each` positions of one rank, if the ranks take neighbouring batches of `size` at each step."""
    batches = ((start * ranks, min(size, each - start)) for start in range(0, each, size))
    return [first + rank * rows + row for first, rows in batches for row in range(rows)]


def _is_shard(source: Any) -> bool:
    """Whether this is accelerate's BatchSamplerShard or IterableDatasetShard."""
    return all(hasattr(source, name) for name in ("process_index", "num_processes", "drop_last"))


def _point_workers(loader: Any, batch_sampler: Any, in_order: bool) -> None:
    """Persistent workers have an iterator that remembers the sampler, and whether to keep the order."""
    if (iterator := getattr(loader, "_iterator", None)) is not None:
        iterator._index_sampler, iterator._in_order = batch_sampler, in_order


def ranks_per_batch(accelerator: Any) -> int:
    """How many neighbouring ranks get the same batch, because they split the model or the sequence."""
    mesh = getattr(accelerator, "_prepare_device_mesh", lambda: None)()
    return math.prod(mesh[name].size() for name in ("tp", "cp") if mesh and name in mesh.mesh_dim_names)


def fetch(dataset: Any, positions: Sequence[int]) -> Any:
    """Read examples as a dataloader does."""
    several = getattr(dataset, "__getitems__", None)
    return several(list(positions)) if several else [dataset[position] for position in positions]
