"""What the guards round one call of a trainer share.

A guard catches the failure of one part, records it, and lets the run go on to the next.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from outsan.checks.facts import Raised
from outsan.checks.journal import Journal
from outsan.checks.remedies import Remedy
from outsan.checks.stages import ranks
from outsan.training.overrides import Overrides


@dataclass
class WholeSets:
    """Evaluations of whole sets, which confirm a failure on a part.

    Attributes:
        seconds: The time that is left for them.
        results: What those that have run gave, so that none runs twice.
    """

    seconds: float
    results: dict[object, Any] = field(default_factory=dict)


@dataclass
class Run:
    """A trainer that is being used up.

    Attributes:
        folder: Outlasts the script's process, and is not among the files that the script sees.
        remedies: Those that were applied to get past failures. The resumed trainer needs them too.
        undo: Takes the guards off when the call ends.
        held: While this is a list, failures wait in it to be confirmed.
    """

    trainer: Any
    journal: Journal
    folder: Path
    whole_sets: WholeSets
    remedies: list[Remedy] = field(default_factory=list)
    undo: Overrides = field(default_factory=Overrides)
    held: list[Raised] | None = None

    @property
    def may_retry(self) -> bool:
        """One rank of several cannot repeat what has failed, since the others have gone on."""
        return ranks.count() == 1

    def record(self, raised: Raised) -> None:
        (self.journal.add if self.held is None else self.held.append)(raised)
