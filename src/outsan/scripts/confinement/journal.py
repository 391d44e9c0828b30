"""What the confined processes were kept from doing. They all append to one file."""

from __future__ import annotations

import errno
import json
import os
from pathlib import Path
from types import SimpleNamespace
from typing import Any

# The functions of `os` as they are before any is redirected.
real: Any = SimpleNamespace(**vars(os))
REFUSAL = "while outsan tries a script, the script may not"


class Refused(PermissionError):
    """A write or connection could be neither redirected nor allowed. The real run would not fail there."""


class Journal:
    def __init__(self, file: Path) -> None:
        self._file = file

    def note(self, kind: str, text: str) -> None:
        descriptor = real.open(self._file, os.O_WRONLY | os.O_APPEND | os.O_CREAT, 0o600)
        try:
            os.write(descriptor, f"{json.dumps([kind, text])}\n".encode())
        finally:
            os.close(descriptor)

    def refuse(self, action: str) -> Refused:
        """The error to raise. It is noted too, since the script may swallow it."""
        self.note("refused", action)
        return Refused(errno.EACCES, f"{REFUSAL} {action}")

    def read(self) -> dict[str, list[str]]:
        """The distinct texts of each kind, in order."""
        lines = self._file.read_text().split("\n")[:-1] if self._file.exists() else []
        texts: dict[str, list[str]] = {}
        for kind, text in map(json.loads, dict.fromkeys(lines)):
            texts.setdefault(kind, []).append(text)
        return texts
