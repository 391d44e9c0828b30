"""Learning, inside a script's process, what ended it."""

from __future__ import annotations

import atexit
import gc
import sys
from collections.abc import Callable

from outsan.gate.sandbox import main_module


def on_ending(report: Callable[[BaseException | None, int], object]) -> None:
    """After the script's own exit handlers, `report` the exception that ended it, if any, and its status."""
    raised: list[BaseException] = []

    def end() -> None:
        # For `python -c`, the interpreter sets `last_value`.
        error: BaseException | None = raised.pop() if raised else getattr(sys, "last_value", None)
        status = int(error is not None)
        if isinstance(error, SystemExit):
            status = error.code if isinstance(error.code, int) else int(error.code is not None)
            # Hydra, Click and many a `main` catch an exception, print it and exit.
            handled = error.__cause__ if error.__suppress_context__ else error.__context__
            error = handled if status else None
        report(error, status)
        gc.freeze()  # Python would spend two seconds on collecting the modules of torch and transformers.

    main_module.observers.append(raised.append)
    atexit.register(end)
