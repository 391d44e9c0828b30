"""Keeps the ranks in step between batches, with no exchange of its own."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple, TypeVar

from outsan.collect.ranks import Ranks
from outsan.errors import OutsanValueError
from outsan.predictions.examples import Round

Result = TypeVar("Result")


class RankStatus(NamedTuple):
    """What a rank adds to the exchange of a step: whether it has failed, and what its next round holds."""

    failed: bool
    upcoming: object


class Lockstep:
    """Reads one round ahead, and holds an error back until the other ranks have heard of it.

    A rank that raised between steps would leave the others waiting within a sharded model's next forward.
    """

    def __init__(self, ranks: Ranks, rounds: Iterator[Round]) -> None:
        self._ranks, self._next = ranks, partial(next, rounds, None)
        self._failure: Exception | None = None
        self._upcoming: Round | None = None
        self.notes: Sequence[RankStatus] = ()  # Every rank's, from the latest exchange.

    def __iter__(self) -> Iterator[Round]:
        self._upcoming = self.attempt(self._next)
        self.notes = self._ranks.all_gather(self.note(), "is reading its first batch")
        while current := self._agreed():
            self._upcoming = self.attempt(self._next)
            yield current
        self._ranks.run(self._raise)

    def attempt(self, action: Callable[[], Result]) -> Result | None:
        """Call `action`. If it fails, every rank raises after the next exchange."""
        try:
            return action()
        except Exception as error:
            self._failure = self._failure or error
            return None

    def note(self) -> RankStatus:
        return RankStatus(self._failure is not None, self._upcoming and self._upcoming.identity)

    def _agreed(self) -> Round | None:
        if self._ranks.size == 1 or any(note.failed for note in self.notes):
            self._ranks.run(self._raise)
        if self._ranks.size > 1 and any(note != self.notes[0] for note in self.notes):
            raise OutsanValueError(
                "The ranks read different examples from this dataset, so some would be lost. predict divides "
                "the examples itself: give every rank the whole dataset, with the same order and seed."
            )
        return self._upcoming

    def _raise(self) -> None:
        if self._failure is not None:
            raise self._failure
