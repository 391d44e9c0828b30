"""Programs that a script starts. Python is confined like the script, and most others are not run."""

from __future__ import annotations

import errno
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Collection, Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from outsan.scripts import commands
from outsan.scripts.confinement.overlay import Overlay, failure
from outsan.scripts.hooks import Table, Wrapper

# These libraries ask about the machine, compile into caches that are in the scratch place, or decode audio.
_LIBRARIES = {"ctypes", "platform", "uuid", "numpy", "joblib", "cpuinfo", "torch", "triton", "transformers"}
_LIBRARIES |= {"accelerate", "deepspeed", "bitsandbytes", "setuptools", "distutils"}
_TOOLS = re.compile(
    r"uname|ldconfig|lscpu|sysctl|file|which|objdump|ifconfig|ip|ffmpeg|torch_shm_manager|openssl|ninja"
    r"|(nvidia|rocm|amd|xpu)-smi|rocminfo|nvcc|hipcc|ptxas.*|cuobjdump|nvdisasm"
    r"|(.+-)?(cc|c\+\+|gcc|g\+\+|clang|clang\+\+|ld)(-[\d.]+)?"
)
_PLUMBING = {"outsan", "os", "subprocess", "asyncio", "contextlib"}
_NOTHING = ["/bin/sh", "-c", ":"]


def callers() -> Iterator[str]:
    """The module of each running function, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        yield str(frame.f_globals.get("__name__"))
        frame = frame.f_back


class Programs:
    def __init__(self, overlay: Overlay, allowed: Collection[str], variables: Wrapper) -> None:
        """`variables(environment)` gives the environment that confines a new Python process."""
        self._overlay, self._allowed, self._variables = overlay, {Path(p).name for p in allowed}, variables

    def table(self) -> Table:
        return {
            "_posixsubprocess": {"fork_exec": self._fork_exec},  # Under subprocess and multiprocessing.
            "posix": {
                "system": self._system,
                "execv": self._exec,
                "execve": self._exec,
                "posix_spawn": self._spawn,
                "posix_spawnp": self._spawn,
            },
        }

    def _fork_exec(self, original: Wrapper, /, words: Any, programs: Any, *args: Any) -> Any:
        close, keep, cwd, pairs, *rest = args
        given = None if pairs is None else dict(os.fsdecode(pair).split("=", 1) for pair in pairs)
        command, folder, variables = self._plan(programs, words, cwd, given)
        pairs = [os.fsencode(f"{name}={value}") for name, value in variables.items()]
        return original(command, [os.fsencode(command[0])], close, keep, folder, pairs, *rest)

    def _system(self, _: Wrapper, /, command: Any) -> int:
        status = subprocess.call(command, shell=True)
        return status << 8 if status >= 0 else -status

    def _exec(self, _: Wrapper, /, path: Any, argv: Any, env: Any = None) -> None:
        if not os.access(path, os.X_OK):  # `execvp` tries each folder on PATH.
            raise failure(errno.ENOENT, path)
        command, folder, variables = self._plan([path], argv, None, env)
        with self._overlay.suspended():
            os.chdir(folder)
            os.execve(command[0], command, variables)

    def _spawn(self, original: Wrapper, /, path: Any, argv: Any, env: Any, **options: Any) -> Any:
        command, folder, variables = self._plan([shutil.which(path) or path], argv, None, env)
        command = ["/bin/sh", "-c", 'cd "$0" && exec "$@"', folder, *command]
        with self._overlay.suspended():
            return original(command[0], command, variables, **options)

    def _plan(
        self, programs: Sequence[Any], argv: Sequence[Any], cwd: Any, env: Mapping[Any, Any] | None
    ) -> tuple[list[str], str, dict[str, str]]:
        """What to run in place of the command, in which folder on disk, and with which variables."""
        overlay, words = self._overlay, list(map(os.fsdecode, argv))
        given = {os.fsdecode(k): os.fsdecode(v) for k, v in (os.environ if env is None else env).items()}
        node = overlay.existing(cwd or ".")
        here, shown = Path(node.path or "/"), shlex.join(words)
        with overlay.changing():
            upper = overlay.own(overlay.find(here))
        folder = str(here) if node.base == node.path else upper
        shell = Path(words[0]).name
        if shell in ("sh", "bash") and shell not in self._allowed and len(words) == 3 and words[1] == "-c":
            shown, words = words[2], _plain_words(words[2]) or _NOTHING
            while len(words) > 1 and (setting := re.fullmatch(r"(\w+)=(.*)", words[0])):
                given[setting[1]], words = setting[2], words[1:]
            programs = [
                Path(path, words[0]) for path in ([""] if "/" in words[0] else os.get_exec_path(given))
            ]
        program = next(filter(None, (shutil.which(here / os.fsdecode(path)) for path in programs)), None)
        variables = self._variables(given)

        if program and (command := commands.as_python([str(program), *words[1:]])):
            end, is_script = commands.options_end(command := commands.with_site(command))
            if is_script and (script := here / command[end]).is_file():
                found = overlay.find(script)
                if found.source != found.path or folder == upper:  # Python opens its script natively.
                    command[end] = str(found.source)
            return command, folder, variables
        name = Path(program or words[0]).name
        library = next((top for c in callers() if (top := c.partition(".")[0]) not in _PLUMBING), None)
        is_tool = library in _LIBRARIES and _TOOLS.fullmatch(name)
        if name in self._allowed or is_tool or (library in _LIBRARIES and not program):
            # One that is not installed fails as it would have.
            path = overlay.find(program, follow=False).source if program else overlay.spare_path()
            return [str(path), *words[1:]], upper if is_tool else folder, variables
        overlay.journal.note("programs", shown)
        return _NOTHING, upper, variables


def _plain_words(line: str) -> list[str] | None:
    """The words of a shell's line, if it is one command that needs no shell."""
    if re.search(r"[|&;<>()$`*?~#\[\n]", re.sub(r"""'[^']*'|"[^"$`\\]*\"""", "", line)):
        return None
    try:
        return shlex.split(line)
    except ValueError:
        return None
