"""Checking or rehearsing a command: it runs in a confined child, and its facts are judged here."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from tempfile import TemporaryDirectory

from outsan.checks import merging
from outsan.checks.facts import Called, Exited, Resumable, Resumed, ScriptRaised
from outsan.checks.in_script import Task
from outsan.checks.journal import Journal, Missing, Tried
from outsan.checks.judging import judge
from outsan.checks.process import Process
from outsan.checks.report import Report
from outsan.errors import OutsanValueError
from outsan.scripts import launchers

_ONE_NET = "Only Python guarded the files. On Linux, `pip install landlock` lets the kernel guard them too."


@dataclasses.dataclass(frozen=True)
class Options:
    """How to try a command. `on_stage` is told each stage that the child enters, and "" at its end."""

    rehearse: bool
    tiny: bool = False
    seconds: float = 120
    allowed_programs: Sequence[str] = ()
    on_stage: Callable[[str], object] = lambda stage: None
    ranks: int | None = None
    show: int = 0


def try_command(command: list[str], options: Options) -> Report:
    """Raises `OutsanValueError` if the command ends by itself before it calls a trainer."""
    if (options.ranks or 1) > 1:
        command = launchers.launched(command)

    def in_one_process() -> Journal:
        return _run(command, dataclasses.replace(options, ranks=1)).journals[0]

    run = _run(command, options)
    if len(run.journals) == 1:
        report = judge(run.journals[0])
    else:
        report = merging.judge_ranks(run.journals, run.stuck, in_one_process)
    methods = {call.method for journal in run.journals for call in journal.of(Called)}
    if report.ok and not ("train" in methods if options.rehearse else methods):
        awaited = "train" if options.rehearse else "train, evaluate or predict"
        advice = " To try evaluation alone, use outsan check." if methods else ""
        raise OutsanValueError(f"{run.ending()} before calling a Trainer's {awaited}.{advice}")
    return report


def _run(command: list[str], options: Options) -> Process:
    """The first run of the command. Its journals gain the facts of a second one, which resumes."""
    with TemporaryDirectory(prefix="outsan-") as folder:
        task = Task(
            "rehearse" if options.rehearse else "check",
            folder,
            options.tiny,
            options.seconds,
            options.ranks,
            options.show,
        )
        first = Process(command, task, options.allowed_programs, options.on_stage)
        record = first.sandbox.record()
        for journal in first.journals:
            journal.add(record)
            journal.note(f"{record.second_net} guarded the files too." if record.second_net else _ONE_NET)
        if first.stuck or not all(journal.of(Resumable) for journal in first.journals):
            return first
        task = dataclasses.replace(task, mode="resume")
        second = Process(command, task, options.allowed_programs, options.on_stage)
    if not all(Tried("resume") in journal.of(Tried) for journal in second.journals):
        reason = f"the script cannot be run a second time: {second.ending()} before train"
        first.journals[0].add(Missing(Resumed, reason))
        return first
    for journal, more in zip(first.journals, second.journals, strict=True):
        journal += [fact for fact in more if not isinstance(fact, ScriptRaised | Exited)]
    first.stuck = second.stuck
    return first
