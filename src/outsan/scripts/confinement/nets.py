"""Two nets under the overlay, which refuse a write that was not redirected: Python's and the kernel's."""

from __future__ import annotations

import functools
import os
import stat
import sys
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from outsan.scripts.confinement.journal import real
from outsan.scripts.confinement.overlay import WRITING, Overlay, is_within, mode_of, path_of
from outsan.training.overrides import Overrides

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


def audit(checks: Checks, undo: Overrides) -> None:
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
        if not (is_within(path, overlay.scratch) or is_shared or overlay.is_suspended()):
            raise overlay.journal.refuse(f"change {path}")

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


def landlock_folder() -> str | None:
    """The folder that holds the package `landlock`, if it is installed and the kernel lets it work."""
    try:
        import landlock

        # Version 1 forbids every move between folders, and version 2 lets a file be truncated.
        return str(Path(landlock.__file__).parents[1]) if landlock.landlock_abi_version() >= 3 else None
    except (ImportError, OSError):
        return None


def restrict(writable: Iterable[str]) -> None:
    """From now on the kernel lets this thread, and all that it starts, write only in these folders."""
    from landlock import FSAccess, Ruleset

    reading = FSAccess.EXECUTE | FSAccess.READ_FILE | FSAccess.READ_DIR | FSAccess.IOCTL_DEV
    rules = Ruleset(FSAccess.all() & ~reading)
    rules.allow(*filter(mode_of, [*writable, "/dev/shm"]))
    rules.allow("/dev", "/proc", rules=FSAccess.WRITE_FILE | FSAccess.TRUNCATE)
    for stream in ("/dev/stdout", "/dev/stderr"):
        if Path(stream).is_file():
            rules.allow(stream, rules=FSAccess.WRITE_FILE | FSAccess.TRUNCATE)
    rules.apply()
