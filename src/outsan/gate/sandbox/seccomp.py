"""Linux's seccomp, which holds chosen system calls of a thread, and of all that it starts, for an answer."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import re
import select
import struct
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from outsan.gate.sandbox.landlock import give_up_privileges, system_call

# From the kernel's headers: linux/audit.h, asm/unistd.h, linux/filter.h and linux/seccomp.h.
_MACHINES = {"x86_64": 0xC000003E, "aarch64": 0xC00000B7}
_NUMBERS: dict[str, tuple[int, int | None]] = {
    "seccomp": (317, 277),
    "connect": (42, 203),
    "bind": (49, 200),
    "sendto": (44, 206),
    "sendmsg": (46, 211),
    "sendmmsg": (307, 269),
    "sendfile": (40, 71),
    "write": (1, 64),
    "writev": (20, 66),
    "open": (2, None),
    "creat": (85, None),
    "openat": (257, 56),
    "truncate": (76, 45),
    "mkdir": (83, None),
    "mkdirat": (258, 34),
    "mknod": (133, None),
    "mknodat": (259, 33),
    "rmdir": (84, None),
    "unlink": (87, None),
    "unlinkat": (263, 35),
    "rename": (82, None),
    "renameat": (264, 38),
    "renameat2": (316, 276),
    "link": (86, None),
    "linkat": (265, 37),
    "symlink": (88, None),
    "symlinkat": (266, 36),
    "chmod": (90, None),
    "fchmodat": (268, 53),
    "chown": (92, None),
    "lchown": (94, None),
    "fchownat": (260, 54),
    "utimensat": (280, 88),
}
_LOAD, _IF_EQUAL, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x45, 0x06
_NUMBER_AT, _MACHINE_AT, _ARGUMENTS_AT = 0, 4, 16
_HOLD, _ALLOW = 0x7FC00000, 0x7FFF0000
_SET_FILTER, _NEW_LISTENER, _KEEP_SPECULATION = 1, 8, 4
_RECEIVE, _SEND, _CONTINUE = 0xC0502100, 0xC0182101, 1
_REQUEST, _ANSWER = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_OLDEST = (5, 9)  # From there on a listener learns that its last thread has ended.


class Trap(NamedTuple):
    """Holds a system call: always, or if an `argument` has one of some `bits` set, or `equals` a value."""

    call: str
    argument: int | None = None
    bits: int = 0
    equals: int = 0


class SystemCall(NamedTuple):
    """A system call that is being held."""

    name: str
    thread: int
    arguments: list[int]

    def read(self, argument: int, size: int) -> bytes:
        """The memory that an argument points to, up to the end of what is mapped."""
        descriptor = os.open(f"/proc/{self.thread}/mem", os.O_RDONLY)
        try:
            return os.pread(descriptor, size, self.arguments[argument])
        finally:
            os.close(descriptor)


def _numbers() -> dict[str, int]:
    column = list(_MACHINES).index(os.uname().machine)
    return {name: number for name, both in _NUMBERS.items() if (number := both[column]) is not None}


def listen(traps: Iterable[Trap]) -> int | None:
    """Set the traps for this thread, for good. Return the descriptor to `answer`, or None if that fails."""
    system = os.uname()
    version = tuple(map(int, re.findall(r"\d+", system.release)[:2]))
    if system.sysname != "Linux" or system.machine not in _MACHINES or version < _OLDEST:
        return None
    numbers = _numbers()
    program = [
        (_LOAD, 0, 0, _MACHINE_AT),
        (_IF_EQUAL, 1, 0, _MACHINES[system.machine]),
        (_RETURN, 0, 0, _ALLOW),
    ]
    for trap in (each for each in traps if each.call in numbers):
        rest = [(_RETURN, 0, 0, _HOLD)]
        if trap.argument is not None:
            test = (_IF_ANY_BIT, 0, 1, trap.bits) if trap.bits else (_IF_EQUAL, 0, 1, trap.equals)
            rest = [(_LOAD, 0, 0, _ARGUMENTS_AT + 8 * trap.argument), test, *rest]
        program += [(_LOAD, 0, 0, _NUMBER_AT), (_IF_EQUAL, 0, len(rest), numbers[trap.call]), *rest]
    program.append((_RETURN, 0, 0, _ALLOW))
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    give_up_privileges()
    with suppress(OSError):  # There can be only one listener, and some containers have their own.
        header = struct.pack("HP", len(program), ctypes.addressof(code))
        return system_call(numbers["seccomp"], _SET_FILTER, _NEW_LISTENER | _KEEP_SPECULATION, header)
    return None


def answer(listener: int, permits: Callable[[SystemCall], bool]) -> None:
    """Let each call go on or fail with "Permission denied", until no thread is left that could make one."""
    names = {number: name for name, number in _numbers().items()}
    (poll := select.poll()).register(listener, select.POLLIN)
    try:
        while poll.poll()[0][1] & select.POLLIN:
            # The thread may be interrupted or killed at any moment.
            with suppress(FileNotFoundError, InterruptedError):
                fcntl.ioctl(listener, _RECEIVE, request := bytearray(_REQUEST.size))
                identity, thread, _, number, _, _, *arguments = _REQUEST.unpack(request)
                permitted = permits(SystemCall(names[number], thread, arguments))
                result = (0, _CONTINUE) if permitted else (-errno.EACCES, 0)
                fcntl.ioctl(listener, _SEND, _ANSWER.pack(identity, 0, *result))
    finally:
        os.close(listener)  # Any later call then fails.
