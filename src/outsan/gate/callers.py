"""Telling the user's own code from that of installed libraries."""

from __future__ import annotations

import csv
import functools
import sys
from collections.abc import Mapping
from pathlib import Path
from types import FrameType
from typing import Any

# These are often installed from a checkout. The last holds the code that comes with a model of the Hub.
_LIBRARIES = {"outsan", "torch", "transformers", "accelerate", "peft", "bitsandbytes", "transformers_modules"}
_STAND_INS = ("outsan.gate.callers", "outsan.gate.hooks", "outsan.gate.on_cpu")


def called_by_user() -> bool:
    """Whether the nearest caller outside the stand-ins is the user's own code."""
    frame: FrameType | None = sys._getframe(1)
    while frame and str(frame.f_globals.get("__name__")).startswith(_STAND_INS):
        frame = frame.f_back
    return frame is not None and is_users(frame.f_globals)


def is_users(module_globals: Mapping[str, Any]) -> bool:
    """Whether the module with these globals is in no installed library."""
    package = str(module_globals.get("__name__")).partition(".")[0]
    return package not in _LIBRARIES and not _is_installed(package, module_globals.get("__file__") or "")


@functools.cache
def _is_installed(package: str, file: str) -> bool:
    path = Path(file)
    if {"site-packages", "dist-packages"}.intersection(path.parts):
        return True
    # `pip install --target` takes any folder, the script's own included.
    tops = (each for each in (path, *path.parents) if each.name in (package, f"{package}.py"))
    return any(top.name in _installed_in(top.parent) for top in tops)


@functools.cache
def _installed_in(folder: Path) -> set[str]:
    """The files and folders that an installer has recorded as its own."""
    records = (file.read_text("utf-8", "replace") for file in folder.glob("*.dist-info/RECORD"))
    return {row[0].partition("/")[0] for text in records for row in csv.reader(text.splitlines()) if row}
