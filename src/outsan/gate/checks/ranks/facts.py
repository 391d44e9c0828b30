"""What several ranks show."""

from __future__ import annotations

from typing import NamedTuple

from outsan.gate.checks.finding import Finding
from outsan.gate.failure import Failure, Place


class BadConfig(NamedTuple):
    """A library refuses a config of the launcher or of the sharding, at this key."""

    failure: Failure
    key: str
    place: Place


class Joined(NamedTuple):
    """This process is a rank."""

    process: int


class Waiting(NamedTuple):
    """A rank is blocked in a collective, `within` a method of the trainer or none.

    It is `for_good` if the other ranks are known to be in another collective, or to have left.
    """

    call: str
    within: str
    place: Place
    for_good: bool = False


class Working(NamedTuple):
    """A rank has stopped waiting."""


class Stuck(NamedTuple):
    """What each rank waits in, when none can go on. None stands for one that has ended."""

    ranks: list[Waiting | None]


class Replica(NamedTuple):
    """Some values of each trainable weight that a rank holds whole, after this many steps."""

    step: int
    samples: dict[str, list[float]]


class Replicas(NamedTuple):
    """The weights of rank 0 before a step, and those of each rank after it."""

    before: Replica
    after: tuple[Replica, ...]


class OnlyOnRanks(NamedTuple):
    """A failure that the same script does not have in one process."""

    finding: Finding
