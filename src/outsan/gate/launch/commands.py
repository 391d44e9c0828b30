"""From the words of a command to the Python interpreter that runs it."""

from __future__ import annotations

import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from outsan.errors import OutsanValueError
from outsan.gate.sandbox.interpreters import as_python, head_of, options_end

_NOT_PYTHON = {
    ".ipynb": "a notebook. Make a script of it: jupyter nbconvert --to script",
    **dict.fromkeys((".sh", ".sbatch", ".slurm"), "a shell script. Give the Python command that it runs"),
}


def resolve(words: Sequence[str]) -> list[str]:
    """The command as `[interpreter, ...]`. It may start with a script, Python or a console script."""
    if not words:
        raise OutsanValueError("no script or command was given")
    name = words[0]
    if name.endswith(".py") and (Path(name).is_file() or not shutil.which(name)):
        command = [sys.executable, *words]
    elif program := shutil.which(name) or shutil.which(name, path=Path(sys.executable).parent):
        command = as_python([program, *words[1:]]) or []
    elif Path(name).is_file():
        command = as_python(words) or ([] if head_of(name).startswith("#!") else [sys.executable, *words])
    else:
        raise OutsanValueError(f"there is no file or command {name!r}")
    if not command:
        raise OutsanValueError(
            f"{name!r} is not a Python program. Give the command that it runs, such as `python train.py`"
        )
    end, script = options_end(command)
    if script and (advice := _NOT_PYTHON.get(Path(command[end]).suffix)):
        raise OutsanValueError(f"{command[end]!r} is {advice}")
    if script and not Path(command[end]).exists():
        raise OutsanValueError(f"there is no file {command[end]!r}")
    return command
