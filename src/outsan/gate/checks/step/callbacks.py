"""The user's callbacks, with each event guarded."""

from __future__ import annotations

import copy
import math
import time
from collections.abc import Callable
from functools import partial
from itertools import cycle, islice
from typing import Any

from outsan.gate.checks.guarded_run import GuardedRun
from outsan.gate.checks.raised import Part, Raised
from outsan.gate.failure import Failure, failure_of

_REPLAY_SECONDS = 3
# The events that a short run brings forward, and the field of the state that says when they really come.
_DUE = {"on_log": "logging_steps", "on_evaluate": "eval_steps", "on_save": "save_steps"}
_AT_AN_END = ("on_epoch_end", "on_train_end")


def guard(run: GuardedRun, part: Part = "callback") -> None:
    """Leave out progress bars, and record the failures of the other callbacks as `part`."""
    import transformers

    handler = run.trainer.callback_handler
    run.undo.set(handler, callbacks=[each for each in handler.callbacks if not _shows_progress(each)])
    for callback in handler.callbacks:
        guarded = _Guarded(run, part, type(callback).__name__)
        for event in dir(transformers.TrainerCallback):
            if event.startswith("on_"):
                run.undo.wrap(callback, event, partial(guarded.call, event))


def _shows_progress(callback: object) -> bool:
    is_stock = type(callback).__module__.startswith("transformers.")
    return is_stock and type(callback).__name__.endswith(("ProgressCallback", "PrinterCallback"))


class _Guarded:
    """One callback, and the calls of it that have succeeded."""

    def __init__(self, run: GuardedRun, part: Part, name: str) -> None:
        self._run, self._part, self._name = run, part, name
        self._history: list[Callable[..., Any]] = []
        self._failed: set[str] = set()

    def call(self, event: str, original: Callable[..., Any], /, *given: Any, **kwargs: Any) -> Any:
        if len(given) != 3:  # The callback calls itself. Trainer passes three arguments by position.
            return original(*given, **kwargs)
        args, state, control = given
        call = partial(original, args, **kwargs)
        try:
            result = call(state, control)
        except Exception as error:
            failure, path = Failure.of(error), f"{self._name}.{event}"
            step = _real_step(event, args, state)
            again = path in self._failed or self._fails_later(call, step, state, control)
            if again is False:
                note = f"{path} needs more steps, and passed once the short run's were repeated."
                self._run.journal.note(note)
            else:
                self._failed.add(path)
                self._run.record(Raised(self._part, failure, path, confirmed=bool(again)))
            return None
        if event not in ("on_train_begin", "on_epoch_begin"):  # These are where a history starts empty.
            self._history.append(call)
        return result

    def _fails_later(self, call: Callable[..., Any], step: int, state: Any, control: Any) -> bool | None:
        """Whether the call fails after as long a history as it would really have. None if time runs out."""
        if step <= state.global_step or not state.global_step:
            return True
        repeats, end = math.ceil(step / state.global_step), time.monotonic() + _REPLAY_SECONDS
        later, control = copy.copy(state), copy.copy(control)
        later.global_step, later.log_history = step, state.log_history * min(repeats, 10_000)
        # Most callbacks need only a few more steps, so the history is doubled until the call passes.
        calls, done = cycle(self._history), 1
        while True:
            more = min(done, repeats - done)
            for earlier in islice(calls, more * len(self._history)):
                failure_of(partial(earlier, later, control))
                if time.monotonic() > end:
                    return None
            if failure_of(partial(call, later, control)) is None:
                return False
            if (done := done + more) >= min(repeats, 4096):
                return True


def _real_step(event: str, args: Any, state: Any) -> int:
    """The step at which the real run first has this event, or 0 if the short run has it no earlier."""
    if event not in (*_DUE, *_AT_AN_END):
        return 0
    kind = _DUE.get(event, "").removesuffix("_steps")
    strategy = getattr(args, f"{kind}_strategy", None) or (kind == "eval" and args.evaluation_strategy)
    if strategy == "steps":
        return int(min(getattr(state, _DUE[event]), state.max_steps))
    epochs: int = max(state.num_train_epochs, 1) if strategy == "epoch" or event == "on_epoch_end" else 1
    return math.ceil(int(state.max_steps) / epochs)
