"""What the scan of the data shows."""

from __future__ import annotations

from typing import NamedTuple

from outsan.gate.failure import Failure


class BadRows(NamedTuple):
    """Rows of a dataset that fail alike.

    Attributes:
        traits: What sets the first of them apart.
        whole: Whether no other rows are like them.
        problem: Its exception, or a phrase on what is not finite.
        all_bad: Every bad row of the dataset, where that is known.
        arrow: Whether it is a `datasets.Dataset`.
    """

    dataset: str
    rows: list[int]
    traits: list[str]
    whole: bool
    problem: Failure | str
    all_bad: list[int] | None = None
    arrow: bool = False

    def show(self, failure: Failure) -> bool:
        """Whether these rows fail in the same way."""
        return isinstance(self.problem, Failure) and self.problem.gist == failure.gist
