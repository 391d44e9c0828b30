"""Checking or rehearsing a command: it runs in a confined child, and its facts are judged here."""

from __future__ import annotations

import dataclasses
import json
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from outsan.checks.facts import Called, Died, Exited, Finished, Resumable, Resumed, ScriptRaised
from outsan.checks.in_script import Task
from outsan.checks.journal import Entered, Journal, Missing, Tried
from outsan.checks.judging import judge
from outsan.checks.report import Report
from outsan.errors import OutsanValueError
from outsan.scripts import child
from outsan.scripts.confinement import Record, Sandbox

# After the gate has finished, the time for the script's `finally` blocks and exit handlers.
_GRACE_SECONDS = 10


@dataclasses.dataclass(frozen=True)
class Options:
    """How to try a command. `on_stage` is told each stage that the child enters, and "" at its end."""

    rehearse: bool
    tiny: bool = False
    seconds: float = 120
    allowed_programs: Sequence[str] = ()
    on_stage: Callable[[str], object] = lambda stage: None


def try_command(command: list[str], options: Options) -> Report:
    """Raises `OutsanValueError` if the command ends by itself before it calls a trainer."""
    with TemporaryDirectory(prefix="outsan-") as folder:
        task = Task("rehearse" if options.rehearse else "check", folder, options.tiny, options.seconds)
        first = _Process(command, task, options)
        journal = first.journal
        journal.add(first.record)
        if journal.of(Resumable):
            second = _Process(command, dataclasses.replace(task, mode="resume"), options)
            if Tried("resume") in second.journal.of(Tried):
                journal += [fact for fact in second.journal if not isinstance(fact, ScriptRaised | Exited)]
            else:
                journal.add(
                    Missing(
                        Resumed, f"the script cannot be run a second time: {second.ending()} before train"
                    )
                )
    report, methods = judge(journal), {call.method for call in journal.of(Called)}
    if report.ok and not ("train" in methods if options.rehearse else methods):
        awaited = "train" if options.rehearse else "train, evaluate or predict"
        advice = " To try evaluation alone, use outsan check." if methods else ""
        raise OutsanValueError(f"{first.ending()} before calling a Trainer's {awaited}.{advice}")
    return report


class _Process:
    """One run of the command, to its end.

    Attributes:
        journal: The facts that it wrote, and how it ended.
        record: What the confinement saw.
    """

    def __init__(self, command: list[str], task: Task, options: Options) -> None:
        self._task, self._options, self._file = task, options, task.journal
        self._deadline, self._stage, self.journal = float("inf"), "start", Journal()
        sandbox = Sandbox(Path(mkdtemp(dir=task.folder)), options.allowed_programs)
        argument = json.dumps(dataclasses.asdict(task))
        self._ending = ending = child.run(
            command,
            sandbox,
            setup="outsan.checks.in_script:start",
            argument=argument,
            output=sys.__stderr__,
            watch=self._watch,
        )
        self._watch()
        options.on_stage("")
        self.record: Record = sandbox.record()
        if self.journal.of(Finished):  # What the script does on its way out is not part of the run.
            self.journal[:] = [fact for fact in self.journal if not isinstance(fact, ScriptRaised)]
        elif ending.stopped:
            reason = f"the script had not ended {task.seconds:g} seconds after training; allow more seconds"
            self.journal.add(Missing(ScriptRaised, reason))
        elif ending.status < 0 or (
            self._stage not in ("start", "script") and not self.journal.of(ScriptRaised)
        ):
            self.journal.add(Died(ending.describe(), self._stage))
        elif ending.status and not self.journal.of(ScriptRaised):
            self.journal.add(Exited(ending.status))

    def _watch(self) -> bool:
        for _, fact in self._file.read():
            self.journal.add(fact)
            if isinstance(fact, Entered):
                self._stage = fact.stage
                self._options.on_stage(fact.stage)
            if isinstance(fact, Finished) or (self._stage == "script" and self._task.mode == "rehearse"):
                seconds = _GRACE_SECONDS if isinstance(fact, Finished) else self._task.seconds
                self._deadline = min(self._deadline, time.monotonic() + seconds)
        return time.monotonic() > self._deadline

    def ending(self) -> str:
        """How it ended, as the start of a sentence."""
        if raised := self.journal.of(ScriptRaised):
            return f"it raised {raised[0].failure.text[:200]},"
        return f"it {self._ending.describe()}" if self._ending.status else "it ended"
