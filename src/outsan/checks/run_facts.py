"""What the stages record about the conditions of a run: plain values, like those of `facts`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from outsan.checks.facts import Training


class Overflowed(NamedTuple):
    """The fp16 scaler skipped each of the short run's `steps`."""

    steps: int


class ScratchFull(NamedTuple):
    """A `part` of the short run failed, and the `folder` that takes the rehearsal's files has no room."""

    part: str
    folder: str


def all_frozen(facts: Iterable[object]) -> bool:
    """Whether a dry run has found every weight frozen. That explains whatever fails in training."""
    dry_runs = (fact for fact in facts if isinstance(fact, Training))
    return any(each.trainable and not any(each.trainable.values()) for each in dry_runs)
