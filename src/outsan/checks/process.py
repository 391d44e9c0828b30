"""One run of a command in a confined child, followed through the facts that its ranks write."""

from __future__ import annotations

import dataclasses
import json
import os
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import mkdtemp

from outsan.checks.facts import Died, Exited, Finished, Joined, ScriptRaised, Stuck, Waiting, Working
from outsan.checks.in_script import Task
from outsan.checks.journal import Entered, Journal, Missing
from outsan.scripts import child
from outsan.scripts.confinement import Sandbox
from outsan.scripts.launchers import Launch, RankFailed

# After the gate has finished, the time for the script's `finally` blocks and exit handlers.
_GRACE_SECONDS = 10
# A rank takes a second to say that it has stopped waiting.
_STUCK_SECONDS = 2


class Process:
    """Runs the command to its end. `on_stage` is told each stage that rank 0 enters, and "" at the end.

    Attributes:
        journals: For each rank, the facts that it wrote, and how it ended.
        sandbox: What confined it.
        stuck: What the ranks waited in, if they had to be ended for that.
    """

    def __init__(
        self, command: list[str], task: Task, allowed: Sequence[str], on_stage: Callable[[str], object]
    ) -> None:
        self._task, self._file, self._on_stage = task, task.journal, on_stage
        self._journals = defaultdict[int, Journal](Journal)
        self._waits: dict[int, Waiting | None] = {}
        self._deadline = self._stuck_since = float("inf")
        self.stuck: Stuck | None = None
        self.sandbox = Sandbox(Path(mkdtemp(dir=task.folder)), allowed)
        self._ending = child.run(
            command,
            self.sandbox,
            setup="outsan.checks.in_script:start",
            argument=json.dumps(dataclasses.asdict(task)),
            output=sys.__stderr__,
            watch=lambda: self._read() or self._is_stuck(),
        )
        self._read()
        on_stage("")
        self.journals = [self._journals[rank] for rank in range(self._ranks)]
        failed = self._journals[0].of(RankFailed)
        for rank, journal in enumerate(self.journals):
            if not failed:
                self._conclude(journal, self._ending)
            elif rank == failed[0].rank:
                self._conclude(journal, child.Ending(failed[0].status))

    @property
    def _ranks(self) -> int:
        return max((launch.ranks for launch in self._journals[0].of(Launch)), default=1)

    def _read(self) -> bool:
        """Take in the new facts, and return whether time is up."""
        for rank, fact in self._file.read():
            if isinstance(fact, Waiting | Working):
                if not getattr(self._waits.get(rank), "for_good", False):
                    self._waits[rank] = fact if isinstance(fact, Waiting) else None
                continue
            self._journals[rank].add(fact)
            if isinstance(fact, Entered) and rank == 0:
                self._on_stage(fact.stage)
            if isinstance(fact, Finished):
                self._deadline = min(self._deadline, time.monotonic() + _GRACE_SECONDS)
            elif isinstance(fact, Entered) and fact.stage == "script" and self._task.mode == "rehearse":
                self._deadline = min(self._deadline, time.monotonic() + self._task.seconds)
        return time.monotonic() > self._deadline

    def _is_stuck(self) -> bool:
        """Whether some ranks wait, and every other one has ended."""
        waits = [self._waits.get(rank) for rank in range(self._ranks if self._waits else 0)]
        if not any(waits) or not all(each or self._has_ended(rank) for rank, each in enumerate(waits)):
            self._stuck_since = float("inf")
            return False
        self._stuck_since = min(self._stuck_since, time.monotonic())
        if time.monotonic() > self._stuck_since + _STUCK_SECONDS:
            self.stuck = Stuck(waits)
        return self.stuck is not None

    def _has_ended(self, rank: int) -> bool:
        try:
            for joined in self._journals[rank].of(Joined)[-1:]:
                os.kill(joined.process, 0)
        except ProcessLookupError:
            return True
        return False

    def _conclude(self, journal: Journal, ending: child.Ending) -> None:
        stage = ["start", *(fact.stage for fact in journal.of(Entered))][-1]
        if journal.of(Finished):  # What the script does on its way out is not part of the run.
            journal[:] = [fact for fact in journal if not isinstance(fact, ScriptRaised)]
        elif ending.stopped:
            late = (
                f"the script had not ended {self._task.seconds:g} seconds after training; allow more seconds"
            )
            stopped = self.stuck or any(each.of(Finished) for each in self.journals)
            journal.add(Missing(ScriptRaised, "the ranks were stopped" if stopped else late))
        elif ending.status < 0 or (stage not in ("start", "script") and not journal.of(ScriptRaised)):
            journal.add(Died(ending.describe(), stage))
        elif ending.status and not journal.of(ScriptRaised):
            journal.add(Exited(ending.status))

    def ending(self) -> str:
        """How it ended, as the start of a sentence."""
        if raised := [fact for journal in self.journals for fact in journal.of(ScriptRaised)]:
            return f"it raised {raised[0].failure.text[:200]},"
        return f"it {self._ending.describe()}" if self._ending.status else "it ended"
