"""Learning, inside a script's process, what ended it."""

from __future__ import annotations

import atexit
import gc
import os
import sys
from collections.abc import Callable
from typing import Any, NoReturn


def on_ending(report: Callable[[BaseException | None], object], then_exit: bool = False) -> None:
    """At exit, after the script's own handlers, call `report` with the exception that ended it, if any."""
    handled, last_status = list[BaseException | None]([None]), [0]

    def exit(status: Any = None, /) -> NoReturn:
        # Hydra, Click and many a `main` catch an exception, print it and exit.
        handled[0] = sys.exc_info()[1] if status else None
        last_status[0] = status if isinstance(status, int) else int(status is not None)
        raise SystemExit(status)

    def end() -> None:
        # Python sets `last_value` before it calls `excepthook`, which the script may replace.
        report(error := getattr(sys, "last_value", None) or handled[0])
        if then_exit:
            sys.stdout.flush()
            os._exit(last_status[0] or int(error is not None))
        gc.freeze()  # Python would spend two seconds on collecting the modules of torch and transformers.

    sys.exit = exit
    atexit.register(end)
