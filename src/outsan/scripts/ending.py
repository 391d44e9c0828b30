"""Learning, inside a script's process, what ended it."""

from __future__ import annotations

import atexit
import sys
from collections.abc import Callable
from typing import Any, NoReturn


def on_ending(report: Callable[[BaseException | None], object]) -> None:
    """At exit, after the script's own handlers, call `report` with the exception that ended it, if any."""
    handled: list[BaseException | None] = [None]

    def exit(status: Any = None, /) -> NoReturn:
        # Hydra, Click and many a `main` catch an exception, print it and exit.
        handled[0] = sys.exc_info()[1] if status else None
        raise SystemExit(status)

    sys.exit = exit
    # Python sets `last_value` before it calls `excepthook`, which the script may replace.
    atexit.register(lambda: report(getattr(sys, "last_value", None) or handled[0]))
