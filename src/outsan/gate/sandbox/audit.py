"""An audit hook, which refuses a write or a program that Python makes or starts without being redirected."""

from __future__ import annotations

import functools
import os
import stat
import sys
from collections.abc import Callable, Mapping
from typing import Any

from outsan.gate.sandbox.ledger import real
from outsan.gate.sandbox.overlay import WRITING, Overlay, mode_of, path_of
from outsan.undo import Overrides

Checks = Mapping[str, Callable[..., object]]
# For each audit event that changes a file: the positions of a path, and of the folder that it is relative to.
_EVENTS: dict[str, list[tuple[int, int | None]]] = {
    "os.mkdir": [(0, 2)],
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.link": [(0, 2), (1, 3)],
    "os.symlink": [(1, 2)],
    "os.chmod": [(0, 2)],
    "os.chown": [(0, 3)],
    "os.utime": [(0, 3)],
    **{f"os.{name}": [(0, None)] for name in ("truncate", "chflags", "setxattr", "removexattr")},
}


def watch(checks: Checks, undo: Overrides) -> None:
    """Until `undo` is done, each audit event's arguments go to its check."""
    _checks().update(checks)
    undo.on_exit(_checks().clear)


@functools.cache
def _checks() -> dict[str, Callable[..., object]]:
    checks: dict[str, Callable[..., object]] = {}
    sys.addaudithook(lambda event, args: event in checks and checks[event](*args))  # It cannot be removed.
    return checks


def file_checks(overlay: Overlay) -> Checks:
    """They catch `io.FileIO`, and a function of `os` that was stored where it could not be replaced."""

    def check(target: Any, dir_fd: int | None = None) -> None:
        path = path_of(target) if isinstance(target, int) else os.fsdecode(target)
        if isinstance(target, int) and not (path.startswith("/") and real.fstat(target).st_nlink):
            return  # Shared memory, or a file without a name.
        if not path.startswith("/"):
            path = f"{real.getcwd() if dir_fd in (None, -1) else path_of(dir_fd)}/{path}"
        path = os.path.normpath(path)
        is_shared = isinstance(target, int) and path.startswith("/dev/shm/")
        if not (overlay.is_direct(path) or is_shared or overlay.is_suspended()):
            raise overlay.journal.refuse_write(path)

    def check_event(places: list[tuple[int, int | None]], *args: Any) -> None:
        for path, folder in places:
            check(args[path], None if folder is None else args[folder])

    def check_open(path: Any, _: object, flags: int) -> None:
        if flags & WRITING and not isinstance(path, int):
            name = os.fsdecode(path)
            is_stream = stat.S_IFMT(mode_of(name)) in (stat.S_IFCHR, stat.S_IFIFO)
            if not (is_stream or name.startswith(("/proc/", "/dev/fd/"))):
                check(name)

    def check_program(program: Any, *_: Any) -> None:
        if not overlay.is_suspended():
            raise overlay.journal.refuse(f"run {os.fsdecode(program)}")

    return {
        **{event: functools.partial(check_event, places) for event, places in _EVENTS.items()},
        **dict.fromkeys(("os.system", "os.exec", "os.posix_spawn"), check_program),
        "open": check_open,
    }
