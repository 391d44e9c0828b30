"""Linux's Landlock, which limits where a thread and all that it starts may write."""

from __future__ import annotations

import ctypes
import os
import stat
import struct
import sys
from collections.abc import Iterable
from contextlib import suppress

from outsan.gate.sandbox.ledger import real

# From linux/landlock.h. The numbers of these system calls are the same on every architecture.
_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_ASK_VERSION = _PATH_BENEATH = 1
_WRITE_FILE = 1 << 1 | 1 << 14  # To write and to truncate.
_CHANGE_FOLDER = sum(1 << bit for bit in range(4, 14))  # To remove, make and move entries.
_PR_SET_NO_NEW_PRIVS = 38


def system_call(number: int, *arguments: int | bytes) -> int:
    values = [ctypes.c_long(each) if isinstance(each, int) else each for each in (number, *arguments)]
    if (result := int(ctypes.CDLL(None, use_errno=True).syscall(*values))) < 0:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result


def prctl(option: int, value: int) -> None:
    ctypes.CDLL(None).prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0)))


def give_up_privileges() -> None:
    """The kernel lets only a thread that has done this restrict itself."""
    prctl(_PR_SET_NO_NEW_PRIVS, 1)


def is_available() -> bool:
    """Version 1 forbids every move between folders, and version 2 lets a file be truncated."""
    with suppress(OSError):
        return sys.platform == "linux" and system_call(_CREATE_RULESET, 0, 0, _ASK_VERSION) >= 3
    return False


def restrict(writable: Iterable[str]) -> None:
    """From now on this thread, and all that it starts, can write only at these paths and to devices."""
    everything = _WRITE_FILE | _CHANGE_FOLDER
    ruleset = system_call(_CREATE_RULESET, struct.pack("Q", everything), 8, 0)
    rights = dict.fromkeys(("/dev", "/proc"), _WRITE_FILE) | dict.fromkeys(
        [*writable, "/dev/shm"], everything
    )
    try:
        for path, granted in rights.items():
            with suppress(FileNotFoundError):
                descriptor = real.open(path, os.O_PATH)
                is_folder = stat.S_ISDIR(os.fstat(descriptor).st_mode)
                rule = struct.pack("=Qi", granted if is_folder else _WRITE_FILE, descriptor)
                system_call(_ADD_RULE, ruleset, _PATH_BENEATH, rule, 0)
                os.close(descriptor)
        give_up_privileges()
        system_call(_RESTRICT_SELF, ruleset, 0)
    finally:
        os.close(ruleset)
