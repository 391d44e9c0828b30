"""What several ranks show."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from outsan.gate.checks.finding import Finding
from outsan.gate.failure import Failure, Place
from outsan.gate.journal import Journal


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


class AllRanks(NamedTuple):
    """What all the ranks have shown.

    Attributes:
        journals: The facts of each.
        findings: What the rules have found in those, each once, with the ranks that have it.
        stuck: What the ranks waited in, if they had to be ended for that.
        alone: What the rules have found when the script was run again in one process, if it was.
    """

    journals: Sequence[Journal]
    findings: Sequence[Finding]
    stuck: Stuck | None = None
    alone: Sequence[Finding] | None = None
