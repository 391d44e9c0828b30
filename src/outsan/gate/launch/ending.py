"""Learning, inside a script's process, what ended it."""

from __future__ import annotations

import atexit
import builtins
import gc
import sys
import threading
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn


class _Exit(SystemExit):
    """Stands for `SystemExit`. Python calls no hook for an uncaught one, but it does read its code."""

    last: ClassVar[tuple[int, BaseException | None]] = 0, None

    def __getattribute__(self, name: str) -> Any:
        value = super().__getattribute__(name)
        if name == "code" and sys._getframe().f_back is None:  # It is the interpreter that asks.
            status = value if isinstance(value, int) else int(value is not None)
            # Hydra, Click and many a `main` catch an exception, print it and exit.
            handled = self.__cause__ if self.__suppress_context__ else self.__context__
            _Exit.last = status, handled if status else None
        return value


def _exit(status: Any = None, /) -> NoReturn:
    raise _Exit(status)


def on_ending(report: Callable[[BaseException | None, int], object]) -> None:
    """After the script's own exit handlers, `report` the exception that ended it, if any, and its status."""

    def end() -> None:
        status, handled = _Exit.last
        # Python sets `last_value` before it calls `excepthook`, which the script may replace.
        error = getattr(sys, "last_value", None) or handled
        report(error, status or int(error is not None))
        gc.freeze()  # Python would spend two seconds on collecting the modules of torch and transformers.

    _Exit.__module__, _Exit.__name__, _Exit.__qualname__ = "builtins", "SystemExit", "SystemExit"
    vars(builtins)["SystemExit"], sys.exit = _Exit, _exit
    in_thread = threading.excepthook  # It is silent for the real class alone.
    threading.excepthook = lambda raised: raised.exc_type is _Exit or in_thread(raised)
    atexit.register(end)
