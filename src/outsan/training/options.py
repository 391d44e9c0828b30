"""What a trainer was patched with."""

from __future__ import annotations

import warnings
from dataclasses import dataclass, field
from pathlib import Path

from outsan.errors import OutsanWarning


@dataclass(frozen=True)
class Options:
    keep: str | tuple[str, ...] | None
    drop: tuple[str, ...]
    spill: Path | None
    _warned: set[object] = field(default_factory=set, repr=False, compare=False)

    def warn(self, subject: object, message: str) -> None:
        """Warn about each subject once, however many batches and evaluations there are."""
        if subject not in self._warned:
            warnings.warn(message, OutsanWarning, stacklevel=2)
            self._warned.add(subject)
