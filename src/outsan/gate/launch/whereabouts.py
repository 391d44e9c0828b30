"""Asking a script's processes where they are. faulthandler answers even from within native code."""

from __future__ import annotations

import faulthandler
import os
import re
import signal
import time
from contextlib import suppress
from pathlib import Path

from outsan.gate.failure import NOWHERE, Place, is_users

_FRAME = re.compile(r'File "(.*)", line (\d+) in ')
_ANSWER_SECONDS = 0.3


def answer_in(folder: Path) -> None:
    """From now on this process writes its stacks to a file there when it is asked."""
    folder.mkdir(exist_ok=True)
    descriptor = os.open(folder / str(os.getpid()), os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    faulthandler.register(signal.SIGURG, descriptor)  # A process without a handler ignores this signal.


def ask(folder: Path) -> Place:
    """The user's line that a main thread is at. A launcher starts first, so later processes come first."""
    files = sorted(folder.glob("*"), key=lambda file: -int(file.name))
    for file in files:
        os.truncate(file, 0)
        with suppress(ProcessLookupError, PermissionError):
            os.kill(int(file.name), signal.SIGURG)
    time.sleep(_ANSWER_SECONDS)
    for file in files:
        main_thread = file.read_bytes().decode("unicode_escape").rpartition("\n\n")[2]
        for path, line in _FRAME.findall(main_thread):
            if is_users(path):
                return path, int(line)
    return NOWHERE
