"""Runs one native program in a mirror of the script's files. This is a confined Python process of its own."""

from __future__ import annotations

import errno
import os
import re
import shlex
import signal
import subprocess
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import IO

from outsan.gate.sandbox import known_programs, sandbox
from outsan.gate.sandbox.ledger import Entry, Refused, without_secrets
from outsan.gate.sandbox.mirror import Mirror
from outsan.gate.sandbox.overlay import Overlay

# A path, by itself or as the value of an option.
_PATH = re.compile(r"(--?[\w-]+=|-[A-Za-z](?=/))?(.+)", re.DOTALL)
# The arguments of these are patterns and programs, which may start with a slash too.
_TAKE_PATTERNS = ("awk", "gawk", "mawk", "sed", "grep", "egrep", "fgrep", "cut", "sort", "paste", "jq")
_COPIED = 2**26
_UNPACK_HERE = ("tar", "unzip", "find")


def main() -> None:
    effect, program, *arguments = sys.argv[1:]
    overlay = sandbox.current_overlay()
    try:
        status = _run(overlay, effect, program, arguments)
    except Refused as error:
        print(error, file=sys.stderr)
        _note_refusal(overlay, program, arguments)
        status = 1
    if status < 0:
        with suppress(OSError):  # SIGKILL has no handler.
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status)


def _run(overlay: Overlay, effect: str, program: str, arguments: list[str]) -> int:
    mirror, here, name = Mirror(overlay), Path.cwd(), Path(program).name
    changes, edits = effect != "reads", effect in ("edits", "allowed")
    folder = mirror.show(str(here), whole=changes and (effect == "allowed" or name in _UNPACK_HERE))

    def translate(argument: str) -> str:
        option, path = found.groups("") if (found := _PATH.fullmatch(argument)) else ("", ".")
        is_file = os.path.exists(path) and path != "/"  # noqa: PTH110
        if path.startswith("-") or (name in _TAKE_PATTERNS and not is_file):
            return argument
        absolute = path if path[0] == "/" else f"{here}/{path}"
        # An allowed program may only read a file that is too large to copy.
        copy = edits and not (effect == "allowed" and is_file and Path(path).stat().st_size > _COPIED)
        place = mirror.show(absolute, whole=changes, copy=copy)
        return option + place if path[0] == "/" else argument

    words = known_programs.for_a_mirror(name, list(map(translate, arguments)))
    # A program that writes only to its output may name files there. Any may do so in its errors.
    piped = subprocess.PIPE if effect == "reads" or name in ("find", "mktemp", "grep") else None
    earlier, errors = len(overlay.journal.read()), list[bytes]()
    with overlay.suspended():
        process = subprocess.Popen(
            [name, *words], executable=program, cwd=folder, stdout=piped, stderr=subprocess.PIPE
        )
    signal.signal(signal.SIGTERM, lambda *_: process.terminate())
    passing = threading.Thread(target=_pass_on, args=(process.stderr, 2, mirror, errors), daemon=True)
    passing.start()
    if process.stdout:
        _pass_on(process.stdout, 1, mirror)
    status = process.wait()
    passing.join(1)  # A process that it has left running may keep the pipe open.
    if changes:
        mirror.adopt()
    else:
        mirror.discard()
    is_denied = changes and os.strerror(errno.EACCES).encode() in b"".join(errors)
    options = [each.option for each in overlay.journal.read()[earlier:] if each.kind == "refused"]
    if status and (is_denied or options):
        _note_refusal(overlay, program, arguments, next(filter(None, options), ""))
    return status


def _pass_on(source: IO[bytes], target: int, mirror: Mirror, kept: list[bytes] | None = None) -> None:
    """Copy a program's output, with the script's names for its files."""
    with suppress(BrokenPipeError), source, os.fdopen(target, "wb", closefd=False) as output:
        for line in source:
            output.write(line.replace(os.fsencode(mirror.root), b""))
            output.flush()
            if kept is not None:
                kept.append(line)


def _note_refusal(overlay: Overlay, program: str, arguments: list[str], option: str = "") -> None:
    """Only the program has met the refusal. The script sees its status, and misses what it should give."""
    journal, command = overlay.journal, without_secrets(shlex.join([Path(program).name, *arguments]))
    option = option or journal.allowed.option("write", "PATH")
    journal.add(Entry("refused", f"finish `{command}`", option, journal.calls(), arguments))
