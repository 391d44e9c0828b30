"""What the matrix found in each environment. This module does not import torch."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any, Literal

from outsan.errors import OutsanError

Verdict = Literal["same", "differs", "fails", "unknown"]
Kind = Literal["dtype", "weight", "data", "output", "gradient", "tokens", "update"]


class Incomparable(OutsanError):
    """The target works in this environment, but cannot be run there as the baseline was."""


@dataclass(frozen=True)
class Discrepancy:
    """Something that is not as in the baseline. Values in `message` are the baseline's first."""

    kind: Kind
    path: str
    message: str
    cause: str


@dataclass
class Result:
    """The run in one environment.

    Attributes:
        transformers: The version that was imported, or the one asked for if nothing ran.
        reason: Why the verdict is `fails` or `unknown`.
        findings: Those of `check`, as in its JSON report.
        compared: What was compared with the baseline. For the baseline, what was recorded.
        notes: What changed without being a difference, and what could not be compared.
        log: The end of what a crashed process printed.
    """

    transformers: str
    verdict: Verdict = "unknown"
    reason: str = ""
    accelerate: str = ""
    python: str = ""
    differences: list[Discrepancy] = field(default_factory=list)
    findings: list[dict[str, Any]] = field(default_factory=list)
    compared: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    log: str = ""

    def decide(self) -> None:
        """Set the verdict of a run that took place, from its reason and its differences."""
        self.verdict = "fails" if self.reason else "differs" if self.differences else "same"

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    @classmethod
    def from_dict(cls, fields: dict[str, Any]) -> Result:
        result = cls(**fields)
        result.differences = [Discrepancy(**each) for each in fields["differences"]]
        return result


@dataclass(frozen=True)
class Matrix:
    """The results of all environments, the baseline's first, and the pairs that bisection arrived at."""

    target: str
    results: list[Result]
    changes: list[tuple[Result, Result]]

    @property
    def status(self) -> int:
        """The command's exit status."""
        verdicts = {result.verdict for result in self.results}
        return 1 if verdicts & {"differs", "fails"} else 2 if "unknown" in verdicts else 0


def one_line(error: BaseException) -> str:
    """An exception's type and the start of its message."""
    text = " ".join(f"{type(error).__name__}: {error}".split())
    return text if len(text) <= 300 else text[:299] + "…"
