"""What the guards round one call of a trainer share.

A guard catches the failure of one part, records it, and lets the run go on to the next.
"""

from __future__ import annotations

import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from outsan.gate.checks.raised import Raised
from outsan.gate.checks.remedies import Remedy
from outsan.gate.checks.saving.facts import ScratchFull
from outsan.gate.jobs import ranks
from outsan.gate.jobs.job import TrainingJob
from outsan.gate.journal import Journal
from outsan.undo import Overrides

_SAVES = ("checkpoint", "final save", "unasked save")
_TRIAL_BYTES = 1 << 20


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
class GuardedRun:
    """A job that is being used up.

    Attributes:
        folder: Outlasts the script's process, and is not among the files that the script sees.
        remedies: Those that were applied to get past failures. The resumed trainer needs them too.
        undo: Takes the guards off when the call ends.
        held: While this is a list, failures wait in it to be confirmed.
    """

    job: TrainingJob
    journal: Journal
    folder: Path
    whole_sets: WholeSets
    remedies: list[Remedy] = field(default_factory=list)
    undo: Overrides = field(default_factory=Overrides)
    held: list[Raised] | None = None

    @property
    def trainer(self) -> Any:
        """For the guards that only a `Trainer` has."""
        return self.job.owner

    @property
    def may_retry(self) -> bool:
        """One rank of several cannot repeat what has failed, since the others have gone on."""
        return ranks.count() == 1

    def record(self, raised: Raised) -> None:
        # A checkpoint is copied within `train`, outside the guard of the save.
        writes = raised.part in _SAVES or (raised.part == "train" and "OSError" in raised.failure.kinds)
        if writes and not _has_room(self.folder):
            self.journal.add(ScratchFull(raised.part, tempfile.gettempdir()))
        elif self.held is None:
            self.journal.add(raised)
        else:
            self.held.append(raised)


def _has_room(folder: Path) -> bool:
    """`torch.save` does not say why a write has failed, and the free space does not show a quota."""
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            file.write(os.urandom(_TRIAL_BYTES))  # A file system may compress zeros to nothing.
    except OSError:
        return False
    return True
