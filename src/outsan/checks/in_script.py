"""The gate inside a script's process: it answers the trainers' calls, and writes the facts to a file.

The script has to be the first to import torch, so the stages are imported at its first call.
"""

from __future__ import annotations

import ast
import json
import linecache
import os
import pickle
import sys
import traceback
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Literal, NoReturn

from outsan.checks.facts import Exited, Finished, Resumable, ScriptRaised
from outsan.checks.failure import Failure
from outsan.checks.formats import inert
from outsan.checks.journal import Journal, JournalFile
from outsan.checks.stages import configs, given_rows, origins, waiting
from outsan.scripts import confinement, launchers, no_gpu, sharding
from outsan.scripts.ending import on_ending
from outsan.scripts.trainers import Call, on_each_call
from outsan.scripts.twins import tiny_twins

# The hooks stay for the life of the process.
_hooks = ExitStack()


@dataclass(frozen=True)
class Task:
    """What a script's process is to do. `resume` runs it again, up to the call that saved a checkpoint."""

    mode: Literal["check", "rehearse", "resume"]
    folder: str
    tiny: bool
    seconds: float
    ranks: int | None
    show: int

    @property
    def journal(self) -> JournalFile:
        return JournalFile(Path(self.folder, f"{self.mode}.facts"))


def start(argument: str) -> None:
    """Set up the gate, before the script's first line."""
    task = Task(**json.loads(argument))
    launch = launchers.Launch.current()
    rank = int(os.environ["RANK"]) if launch else 0
    journal = Journal(partial(task.journal.write, rank))
    on_cpu, sharded = task.tiny or bool(launch and launch.on_cpu), bool(launch and launch.sharded)
    is_one_of_several = launch is not None and launch.ranks > 1 and launch.launcher == os.getppid()

    def replaced(text: str) -> None:
        journal.note(f"{'--tiny' if task.tiny else 'ranks'}: {text}")

    if on_cpu:
        _hooks.enter_context((tiny_twins if task.tiny else no_gpu.on_cpu)(replaced, journal.add))
    if launch and on_cpu:
        _hooks.enter_context(sharding.sharding_on_cpu(replaced, launch.asked))
    elif launch:
        _hooks.enter_context(sharding.on_fewer_ranks(replaced, launch.asked))
    if not sharded and (launch or on_cpu):
        _hooks.enter_context(sharding.without_sharding(replaced))
    if launch and launch.ranks == 1 and not sharded:
        _hooks.enter_context(sharding.without_ddp())
    if is_one_of_several:
        _hooks.enter_context(waiting.watching(journal))
    _hooks.enter_context(launchers.on_this_machine(task.ranks, task.tiny, journal.note, journal.add))
    _hooks.enter_context(configs.watching(journal))
    _hooks.enter_context(origins.recording())
    _hooks.enter_context(given_rows.counting())
    _hooks.enter_context(on_each_call(_Gate(task, journal, rank).answer))
    on_ending(partial(_end, journal, is_one_of_several))
    sys.excepthook = lambda *info: print(inert("".join(traceback.format_exception(*info))), file=sys.stderr)


def _end(journal: Journal, is_one_of_several: bool, error: BaseException | None, status: int) -> None:
    if error:
        journal.add(_script_raised(error))
    if is_one_of_several:
        if journal.stage == "script":  # Given a status, the launcher would end ranks that have stages left.
            if status and not error and not journal.of(Finished):
                journal.add(Exited(status))
            status = 0
        sys.stdout.flush()
        os._exit(status)  # gloo's threads can abort a process while Python takes it apart.


class _Gate:
    def __init__(self, task: Task, journal: Journal, rank: int) -> None:
        self._task, self._journal = task, journal
        self._handover = Path(task.folder, f"handover-{rank}")
        self._rehearsal: Any = None
        self._trainings = 0
        self._own_saves = ExitStack()

    def answer(self, call: Call) -> Any:
        from outsan.checks import checking
        from outsan.checks.rehearsal import Rehearsal

        task, journal = self._task, self._journal
        if journal.of(Finished):  # The script has caught the exit.
            raise SystemExit(0)
        if task.mode == "check":
            checking.check_call(call, journal)
            self._finish()
        checking.announce(call, journal)
        # On the way to the resume, the earlier calls are shortened again, and their facts are known.
        own = journal if task.mode == "rehearse" else Journal()
        self._rehearsal = self._rehearsal or Rehearsal(
            own, Path(task.folder, task.mode), task.seconds, task.show
        )
        self._own_saves.close()
        result = self._train(call) if call.name == "train" else self._rehearsal.evaluate(call)
        if task.mode == "rehearse" and self._rehearsal.reloading:
            self._own_saves.enter_context(self._rehearsal.reloading.of_script())
        if result is None and call.name == "predict":
            self._finish("predict fails")
        return result

    def _train(self, call: Call) -> Any:
        journal, rehearsal = self._journal, self._rehearsal
        self._trainings += 1
        confinement.training_has_begun()
        if self._task.tiny and call.keywords.get("resume_from_checkpoint"):
            journal.note("--tiny: The checkpoint that the script resumes from was not read.")
            call = call._replace(args=(), kwargs=call.keywords | {"resume_from_checkpoint": None})
        if self._task.mode == "resume":
            training, handover = pickle.loads(self._handover.read_bytes())
            if training == self._trainings:
                rehearsal.resume(call, handover, journal)
                self._finish()
        seen = len(journal)
        result = rehearsal.train(call)
        if rehearsal.handover and not self._handover.exists():
            self._handover.write_bytes(pickle.dumps((self._trainings, rehearsal.handover)))
            journal.add(Resumable())
        if result is None and any(getattr(fact, "part", "") == "train" for fact in journal[seen:]):
            self._finish("train() fails")
        journal.tried("script")
        journal.enter("script")
        return result

    def _finish(self, early: str = "") -> NoReturn:
        self._journal.add(Finished(early))
        raise SystemExit(0)


def _script_raised(error: BaseException) -> ScriptRaised:
    failure, statement, on_condition = Failure.of(error), "", False
    file, line = failure.place
    with suppress(SyntaxError):
        for parent in ast.walk(ast.parse("".join(linecache.getlines(file or "")))):
            for node in ast.iter_child_nodes(parent):
                if isinstance(node, ast.stmt) and node.lineno <= (line or 0) <= (node.end_lineno or 0):
                    tests = ast.walk(parent.test) if isinstance(parent, ast.If) else ()
                    compares = any(isinstance(each, (ast.Lt, ast.LtE, ast.Gt, ast.GtE)) for each in tests)
                    statement = ast.unparse(node)  # The walk reaches the innermost statement last.
                    on_condition = isinstance(node, ast.Assert) or (isinstance(node, ast.Raise) and compares)
    return ScriptRaised(failure, statement, on_condition)
