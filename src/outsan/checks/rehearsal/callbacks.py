"""`callback-step`, and the callbacks that a rehearsal leaves out."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from outsan.checks.isolation import is_tracker
from outsan.checks.rehearsal.attempt import Attempt
from outsan.checks.trial.failure import Failure

CODE = "callback-step"


def guard(attempt: Attempt) -> None:
    """Remove trackers and progress bars, and guard each event of the other callbacks."""
    import transformers

    handler, kept = attempt.trainer.callback_handler, []
    for callback in handler.callbacks:
        name = type(callback).__name__
        if is_tracker(callback):
            attempt.results.notes.append(f"The tracker {name} was left out.")
        elif not (name.endswith(("ProgressCallback", "PrinterCallback")) and _is_built_in(callback)):
            kept.append(callback)
    handler.callbacks = kept
    for callback in kept:
        for event in dir(transformers.TrainerCallback):
            if event.startswith("on_"):
                attempt.guard(callback, event, partial(_call, attempt, type(callback).__name__, event))


def _is_built_in(callback: object) -> bool:
    return type(callback).__module__.startswith("transformers.")


def _call(
    attempt: Attempt, name: str, event: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    try:
        return original(*args, **kwargs)
    except Exception as error:
        fix = (
            f"# Correct {event}. To train without the callback until then:\n"
            "for callback in list(trainer.callback_handler.callbacks):\n"
            f"    if type(callback).__name__ == {name!r}:\n"
            "        trainer.remove_callback(callback)"
        )
        lacks_metrics = (
            isinstance(error, KeyError)
            and "eval_" in str(error)
            and attempt.failed("metrics-step", "eval-step")
        )
        lacks_files = isinstance(error, FileNotFoundError) and attempt.failed("save-step")
        if lacks_metrics or lacks_files:
            attempt.results.skipped[CODE] = f"{name}.{event} needs the result of a stage that fails"
        else:
            attempt.fail(CODE, f"{name}.{event} raises", Failure.of(error), fix, f"{name}.{event}")
        return None
