"""Which examples an evaluation dataloader gives this rank at each step.

To keep the ranks in step, accelerate fills the last batches with examples from the start of the dataset.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator, Sequence, Sized
from functools import partial
from numbers import Integral
from typing import Any

from torch.utils.data import DistributedSampler, IterableDataset

from outsan.errors import OutsanValueError
from outsan.training.overrides import Overrides


class _Watched:
    """A batch sampler or a stream that notes what is read from it: all of it, or only how much."""

    def __init__(self, source: Any, keep: bool) -> None:
        self.source, self.count = source, 0
        self.unread: deque[Any] = deque(maxlen=None if keep else 0)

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
        self.unread.append(item)
        return item


class Loader:
    """Follows a dataloader, through the attributes that torch and accelerate give it.

    Attributes:
        shuffled: The order is not the user's own choice, so dataset order is to be restored.
        indexed: The positions are real ones. Those of a stream only tell real examples from fillers.
    """

    def __init__(self, dataloader: Any, overrides: Overrides) -> None:
        self._dataloader = dataloader
        self._dispatched = type(dataloader).__name__ == "DataLoaderDispatcher"
        base = getattr(dataloader, "base_dataloader", dataloader)
        dataset = getattr(base, "dataset", None)
        batch_sampler = getattr(base, "batch_sampler", None)
        # With `batch_size=None`, the sampler may be the one that makes batches.
        batches = getattr(base, "sampler", None) if batch_sampler is None else batch_sampler
        self._shard: Any = next((each for each in (batches, dataset) if hasattr(each, "process_index")), None)
        self._batches: Any = getattr(self._shard, "batch_sampler", batches)
        self._sampler: Any = getattr(self._batches, "sampler", None)
        self._strided = self._shard is None and isinstance(self._sampler, DistributedSampler)
        # Any other order is the user's own, who may be undoing it afterwards.
        self.shuffled = self._strided or type(self._sampler).__name__ == "LengthGroupedSampler"
        self.indexed = False
        self._watched: _Watched | None = None
        self._stream: _Watched | None = None

        if isinstance(dataset, IterableDataset):
            stream = getattr(self._shard, "dataset", None)
            if stream is not None and not isinstance(stream, Sized) and not base.num_workers:
                # A shard reads the examples of all ranks before it yields its own, so the count is ahead.
                self._stream = _Watched(stream, keep=False)
                overrides.set(self._shard, dataset=self._stream)
        elif batch_sampler is not None and not self._dispatched:
            self._watched = _Watched(batch_sampler, keep=True)
            overrides.on_exit(partial(_point_workers, base, batch_sampler, getattr(base, "in_order", True)))
            overrides.set(base, batch_sampler=self._watched, in_order=True)
            _point_workers(base, self._watched, True)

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

    @property
    def hides_fillers(self) -> bool:
        """Whether examples may be repeated with no way to tell which."""
        return self._shard is not None and not self._shard.drop_last and self._total() is None

    def positions(self, step: int, rank: int, rows: int) -> list[int]:
        """The dataset position of each example of the batch at `step`. A filler's position `p` is `~p`."""
        keys = (
            list(self._watched.unread.popleft()) if self._watched is not None and self._watched.unread else []
        )
        self.indexed = bool(keys) and all(isinstance(key, Integral) and key >= 0 for key in keys)  # type: ignore[operator]
        shard = self._shard
        size: Any = getattr(self._batches if shard is None else shard, "batch_size", None)
        turn = step if shard is None else step * shard.num_processes + shard.process_index
        if size and getattr(shard, "split_batches", False):
            size //= shard.num_processes
        real = examples = len(keys) or (size if shard is not None and size else rows)
        if self._dispatched and self._dataloader.end_of_dataloader:
            # Rank 0 reads for all and deals out rows. At the end, `remainder` is how many it had read.
            real = self._dataloader.remainder - rank * rows
        elif self._strided:
            real = len(range(self._sampler.rank, len(self._sampler.dataset), self._sampler.num_replicas))
            real -= turn * size
        elif shard is not None and size is None:
            real = examples * (turn < len(self._batches))
        elif shard is not None and (total := self._total()) is not None:
            real = total - turn * size
        known = [int(key) for key in keys] if self.indexed else [0] * examples
        return [position if slot < real else ~position for slot, position in enumerate(known)]

    def collate(self, positions: Sequence[int]) -> Any:
        """The batch of the examples at these positions."""
        return self._dataloader.collate_fn(fetch(self._dataloader.dataset, positions))

    def _total(self) -> int | None:
        """The number of examples that a shard's batches are cut from."""
        if self._stream is not None:
            return self._stream.count
        sources = (
            (self._shard.dataset,)
            if hasattr(self._shard, "dataset")
            else (self._sampler, self._dataloader.dataset)
        )
        return next((len(source) for source in sources if isinstance(source, Sized)), None)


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
