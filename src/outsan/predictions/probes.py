"""Batches that are run only to measure or check something."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from outsan.predictions.steps import Output, PredictingRunner
from outsan.trainer.bounds import checked_indices
from outsan.undo import Overrides, restore_on_exit


class Probes:
    """Runs each probe on all ranks, and once per step however many questions it answers."""

    def __init__(self, runner: PredictingRunner, collate: Callable[[Sequence[int]], Any]) -> None:
        self._runner, self.collate = runner, collate
        self._outputs: dict[tuple[int, ...], Output] = {}

    def of(self, positions: Sequence[int]) -> Output:
        """What the examples at these positions give as a batch."""
        if (key := tuple(positions)) not in self._outputs:
            self._outputs[key] = self._run(lambda: self._runner.output(self.collate(key), len(key)).copy())
        return self._outputs[key]

    def made_up(self, collate: Callable[[], Any]) -> Output:
        """What a batch of one made-up example gives. It may be beyond the model. It gets no loss."""

        def run(overrides: Overrides) -> Output:
            overrides.set(self._runner, exact_loss=None)
            inputs = collate()
            with checked_indices(self._runner.trainer.model):
                return self._runner.output(inputs, 1)

        return self._run(lambda: restore_on_exit(run))

    def _run(self, action: Callable[[], Output]) -> Output:
        return self._runner.ranks.run(lambda: self._runner.aside(action))

    def forget(self) -> None:
        self._outputs.clear()
