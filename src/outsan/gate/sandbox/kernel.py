"""The kernel's guard, which stops native code and programs too. It binds a thread, and all that it starts."""

from __future__ import annotations

import contextvars
import ctypes
import json
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from outsan.gate.sandbox import landlock
from outsan.gate.sandbox.allowed import Allowed
from outsan.gate.sandbox.ledger import real
from outsan.gate.sandbox.peers import Peer

Result = TypeVar("Result")
SOURCE = str(Path(__file__).parents[3])
_PR_SET_PTRACER = 0x59616D61


class Guard(NamedTuple):
    """The mechanisms that guard files and the network. Each is empty if there is none."""

    files: str = ""
    network: str = ""


class Rules(NamedTuple):
    """What the guard lets pass. `connections` has the peer of each socket that is open, by descriptor."""

    folder: Path
    allowed: Allowed
    writable: Sequence[str]
    connections: Mapping[int, Peer]


def is_supported() -> bool:
    return sys.platform == "linux"


def in_guarded_thread(rules: Rules, action: Callable[[Guard], Result], lasting: bool) -> Result:
    """Call `action` in a new thread under the guard, and wait for it. Other threads stay free.

    Landlock cannot be lifted, so it is used only if the guard is `lasting`: if `action` just starts a child.
    In the caller's own process, a library's pool of threads may outlive `action`, and has to be set free.
    """
    if not is_supported():
        return action(Guard())
    from outsan.gate.sandbox import seccomp, supervisor

    has_landlock = landlock.is_available()
    listeners, supervised = queue.SimpleQueue[int | None](), threading.Event()
    results: list[Result] = []
    errors: list[BaseException] = []
    finished = threading.Event()

    def work() -> None:
        try:
            by_landlock = lasting and has_landlock
            listeners.put(listener := seccomp.listen(supervisor.traps(not by_landlock, [*rules.connections])))
            supervised.wait()
            if by_landlock:
                landlock.restrict(rules.writable)
            network = "" if listener is None else "seccomp"
            results.append(action(Guard("Landlock" if by_landlock else network, network)))
        except BaseException as error:
            errors.append(error)
            listeners.put(None)
        finally:
            finished.set()

    thread = threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True)
    thread.start()
    if (listener := listeners.get()) is not None:
        settings = {
            "folder": str(rules.folder),
            "allowed": rules.allowed,
            "writable": rules.writable,
            "connections": {str(os.fstat(fd).st_ino): str(peer) for fd, peer in rules.connections.items()},
            "root": os.getpid(),
            "trusts_children": has_landlock,
        }
        if lasting:  # Only an ancestor may read a process's memory on some systems, such as Ubuntu.
            permits = supervisor.Supervisor(**settings).permits  # type: ignore[arg-type]
            threading.Thread(target=seccomp.answer, args=(listener, permits), daemon=True).start()
        else:
            _start_supervisor(listener, settings)
    supervised.set()
    _wait(thread, finished)
    if errors:
        raise errors.pop()
    return results.pop()


def _start_supervisor(listener: int, settings: dict[str, Any]) -> None:
    """In a process of its own, since a call that is held may keep the interpreter's lock."""
    code = f"import sys; sys.path.append({SOURCE!r}); from {__package__}.supervisor import main; main()"
    try:
        process = subprocess.Popen(
            [sys.executable, "-I", "-S", "-B", "-c", code, str(listener), json.dumps(settings)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            pass_fds=[listener],
            cwd="/",
            start_new_session=True,
        )
    finally:
        real.close(listener)
    landlock.prctl(_PR_SET_PTRACER, process.pid)
    threading.Thread(target=process.wait, daemon=True).start()


def _wait(thread: threading.Thread, finished: threading.Event) -> None:
    """Only the main thread hears Ctrl-C. The other has to unwind before the caller goes on."""
    try:
        finished.wait()
    except BaseException:
        interrupt = ctypes.py_object(KeyboardInterrupt)
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread.ident or 0), interrupt)
        finished.wait()
        raise
