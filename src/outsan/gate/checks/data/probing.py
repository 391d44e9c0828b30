"""Running chosen rows through the real collator and model."""

from __future__ import annotations

import copy
import math
import pickle
import random
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.data import DataLoader

from outsan.gate.checks.data.scan import Scan
from outsan.gate.failure import Failure, is_out_of_memory
from outsan.gate.jobs import dry_run, faults, gpu
from outsan.gate.jobs.datasets import Source, is_one_shot, is_stream
from outsan.gate.jobs.stepping import Stepper
from outsan.gate.journal import Skipped
from outsan.trainer.leaves import same_tensors, tensors

# An exception, a sentence on what is not finite, or None where all is well.
Problem = Failure | str | None


def loader_of(trainer: Any, source: Source, dataset: Any) -> Any:
    """The trainer's own loader. Its dataset has only the columns in use, and its collator is the real one."""
    if is_stream(dataset) and is_one_shot(dataset):
        raise Skipped(f"{source} holds an iterator or a queue, which reading would use up")
    with dry_run.of_trainer(trainer, None), faults.probe(f"no loader can be made for {source}"):
        if source.trains and source.key is not None:
            trainer.train_dataset = type(trainer.train_dataset)({source.key: dataset})
        loader = trainer.get_train_dataloader() if source.trains else trainer.get_eval_dataloader(dataset)
    if not isinstance(loader, DataLoader):
        raise Skipped(f"the loader of {source} is not a DataLoader")
    return loader


class RowProbe:
    """Runs rows through the collator and the model, in batches of the run's own size.

    `shrinks(error)` says whether the run would answer an error with a smaller batch.

    Attributes:
        good: A row that works, to fill batches with.
        problems: The result for each row that was tried by itself.
    """

    def __init__(
        self,
        scanned: Scan,
        loader: Any,
        size: int,
        run: Callable[[Any], Problem],
        shrinks: Callable[[Exception], bool],
    ) -> None:
        self.scan, self._loader, self._run, self._shrinks = scanned, loader, run, shrinks
        # Without a batch sampler, each of the dataset's items is a whole batch.
        self._batched = getattr(loader, "base_dataloader", loader).batch_sampler is not None
        self.size = size if self._batched else 1
        self.good = 0
        self.problems: dict[int, Problem] = {}

    def collate(self, rows: list[int]) -> Any:
        # Copies, since a collator or a model may edit what it gets.
        examples = [copy.deepcopy(self.scan.example(row)) for row in rows]
        return self._loader.collate_fn(examples if self._batched else examples[0])

    def is_random(self) -> bool:
        """Whether reading or collating draws random numbers, as masking and augmentation do."""
        import numpy as np

        def generators() -> object:
            return random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist()

        before = generators()
        with faults.probe("a row that was collated once cannot be collated again"):
            one, other = (self.collate([self.good] * self.size) for _ in range(2))
        return generators() != before or not same_tensors(tensors(one), tensors(other))

    def of_batch(self, rows: list[int]) -> Problem:
        """Try the rows together, with copies of the good row to fill the batch."""
        if len(rows) > self.size:
            return self.of_batch(rows[: self.size]) or self.of_batch(rows[self.size :])
        try:
            return self._run(self.collate([self.good] * (self.size - len(rows)) + rows))
        except Exception as error:
            shrinks = self._shrinks(error)
            if not (shrinks or is_out_of_memory(error)):
                return Failure.of(error)
            if not shrinks or self.size == 1:
                raise
        self.size = math.ceil(self.size / 2)
        return self.of_batch(rows)

    def of_row(self, row: int) -> Problem:
        if row not in self.problems:
            self.problems[row] = self.of_batch([row])
        return self.problems[row]


@contextmanager
def probing(trainer: Any, source: Source, loader: Any, scanned: Scan) -> Iterator[RowProbe]:
    """Nothing that the probe does to the trainer outlasts this context."""
    with dry_run.of_trainer(trainer, trainer.train_dataset):
        with faults.probe("no training step can be set up"):
            step = Stepper(trainer)

        def train(inputs: Any) -> Problem:
            return step(inputs).non_finite(scaled=trainer.accelerator.scaler is not None)

        def evaluate(inputs: Any) -> Problem:
            # A batch without labels that count has a loss of NaN too, and does no harm.
            finite = all(tensor.isfinite().all() for tensor in tensors(inputs).values())
            loss = trainer.prediction_step(trainer.model.eval(), inputs, True)[0]
            return None if finite or loss is None or math.isfinite(loss) else f"the loss is {float(loss)}"

        def shrinks(error: Exception) -> bool:
            return source.trains and gpu.shrinks_batch(trainer, error)

        size = trainer._train_batch_size if source.trains else trainer.args.eval_batch_size
        yield RowProbe(
            scanned, loader, min(size, scanned.read), train if source.trains else evaluate, shrinks
        )
