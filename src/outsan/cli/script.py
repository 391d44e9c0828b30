"""Running a user's unchanged script: as Python would, or up to a trainer's first real work."""

from __future__ import annotations

import contextlib
import functools
import inspect
import os
import runpy
import sys
import traceback
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from outsan.checks.formats import inert
from outsan.cli.trainers import on_each_trainer
from outsan.errors import OutsanValueError

Result = TypeVar("Result")


class Call(NamedTuple):
    """A script's call of a trainer's method, and the file and line that it is made from."""

    trainer: Any
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    place: Any


class NotReached(OutsanValueError):
    """The script ended before the call that was waited for."""


class _Stop(BaseException):
    """Ends the script. It is no `Exception`, so that the script's own handlers let it through."""


def execute(script: Path, arguments: list[str]) -> None:
    """Run the script as `python script arguments` would."""
    argv, path = sys.argv, sys.path[:]
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        runpy.run_path(str(script.absolute()), run_name="__main__")
    finally:
        sys.argv, sys.path[:] = argv, path


def until(
    script: Path, arguments: list[str], methods: Sequence[str], act: Callable[[Call], Result]
) -> Result:
    """Run the script up to its first call of one of a trainer's `methods`, and end it with `act` instead."""
    results: list[Result] = []
    errors: list[BaseException] = []
    acting = False

    def intercept(trainer: Any, name: str) -> Callable[..., Any]:
        original = getattr(trainer, name)

        # `act` runs inside the call, while the script's temporary folders and contexts are open.
        @functools.wraps(original)
        def stop(*args: Any, **kwargs: Any) -> Any:
            from outsan.checks.trial.failure import users_line

            nonlocal acting
            if acting:
                return original(*args, **kwargs)
            if not (results or errors):
                acting = True
                place = users_line(traceback.walk_stack(inspect.currentframe()))
                try:
                    results.append(act(Call(trainer, name, args, kwargs, place)))
                except (Exception, KeyboardInterrupt) as error:  # Many scripts catch an interrupt, and save.
                    errors.append(error)
                finally:
                    acting = False
            raise _Stop

        return stop

    def prepare(trainer: Any) -> None:
        # On the instance, since an override need not call the method that it overrides.
        for name in methods:
            setattr(trainer, name, intercept(trainer, name))

    ending, cause = "it ended", None
    with on_each_trainer(prepare), contextlib.ExitStack() as undo:
        undo.callback(os.chdir, Path.cwd())
        try:
            execute(script, arguments)
        except _Stop:
            pass
        except SystemExit as exit:
            ending = f"it exited with {exit.code!r}"
        except Exception as error:
            print(inert(traceback.format_exc()), file=sys.stderr)
            ending, cause = f"it raised {type(error).__name__}", error
    if errors:
        raise errors.pop()
    if not results:
        *others, last = methods
        listed = f"{', '.join(others)} or {last}" if others else last
        raise NotReached(f"{ending} before calling a Trainer's {listed}.") from cause
    return results[0]
