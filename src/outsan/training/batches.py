"""Turns each step's results on every rank into batches that hold each example once."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import Tensor

from outsan.collect.outline import Outline, dissect
from outsan.collect.transport import Ranks
from outsan.paths import Keys, place
from outsan.plain.tree import Plain, map_leaves
from outsan.training import collator
from outsan.training.lists import ExampleLists
from outsan.training.loader import Loader, Share
from outsan.training.options import Options
from outsan.training.rows import without_repeats


class Batch(NamedTuple):
    rank: int
    values: Plain
    positions: list[int] | None


class Batches:
    """The batches of one evaluation. Every rank sees them all, and so draws the same conclusions."""

    def __init__(self, trainer: Any, dataloader: Any, ranks: Ranks, options: Options) -> None:
        self._dataloader, self.ranks, self._options = dataloader, ranks, options
        self.loader = Loader(dataloader, ranks.rank, ranks.size)
        self.lists = ExampleLists(trainer, dataloader, options)
        self._generating = getattr(trainer.args, "predict_with_generate", False)
        self._step = 0
        self._sortable = True

    def exchange(self, make: Callable[[], Plain], rows: int) -> list[Batch]:
        """This step's batches, given how to `make` this rank's values from its `rows` rows of input."""
        share = self.loader.share(self._step, rows)
        received = self._from_every_rank(make, share, rows)
        if self._step == 0:
            self._warn_of_limits(*received[0][1:])
        self._step += 1

        batches, shards = [], set()
        for rank, (values, share, rows) in enumerate(received):
            if share.shard in shards or share.real == 0 < share.examples:
                continue
            shards.add(share.shard)
            self.lists.observe(values, rows)
            if share.real < share.examples:
                blocks = self._blocks(rows, share.examples)
                values = without_repeats(
                    values, self.lists.keys, share.examples, share.real, blocks, self._stuck, self._doubtful
                )
            batches.append(Batch(rank, values, share.positions if self._sortable else None))
        return batches

    def _from_every_rank(
        self, make: Callable[[], Plain], share: Share, rows: int
    ) -> list[tuple[Plain, Share, int]]:
        if self.ranks.size == 1:
            return [(make(), share, rows)]
        own: list[Tensor] = []

        def write() -> tuple[Outline, Share, int]:
            outline, own[:] = dissect(make())
            return outline, share, rows

        notes = self.ranks.agree(write)
        arrivals = self.ranks.stream([note[0].forms for note in notes], own.__getitem__, lambda *_: None)
        tensors: list[dict[int, Any]] = [{} for _ in notes]
        for rank, number, tensor in arrivals:
            tensors[rank][number] = tensor
        return [
            (map_leaves(theirs.__getitem__, outline.skeleton), share, rows)
            for theirs, (outline, share, rows) in zip(tensors, notes, strict=True)
        ]

    def _warn_of_limits(self, share: Share, rows: int) -> None:
        if share.positions is not None and self._blocks(rows, share.examples) != 1:
            self._sortable = False
            self._options.warn(
                "order",
                "Predictions are in the sampler's order, not the dataset's, because an example's rows are "
                "not adjacent in a batch. Evaluate without grouping by length for dataset order.",
            )
        if self.loader.hides_repeats:
            self._options.warn(
                "repeats",
                "The last batch may repeat examples, because this iterable dataset has no length. Give it "
                "one, leave dispatch_batches on, or set dataloader_num_workers=0.",
            )

    def _blocks(self, rows: int, examples: int) -> int | None:
        if rows == examples:
            return 1
        return None if rows % examples else collator.count_blocks(self._dataloader, rows // examples)

    def _stuck(self, keys: Keys) -> None:
        self._options.warn(
            keys,
            f"The last rows of {place(keys)} include examples that were repeated to fill the last batch, as "
            "its rows cannot be matched to examples. Drop it, or choose a batch size whose product with the "
            "number of ranks divides the dataset's length.",
        )

    def _doubtful(self, keys: Keys) -> None:
        if not self._generating:  # There, more rows than examples are beams.
            self._options.warn(
                keys,
                f"The last rows of {place(keys)} were cut as examples that were repeated to fill the last "
                "batch, but its dimension 1 has the size of a batch. If its examples lie along that one, "
                "drop it, or transpose it in preprocess_logits_for_metrics.",
            )
