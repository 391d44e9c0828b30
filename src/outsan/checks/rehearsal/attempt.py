"""One call of `train()`, and what the guards round its stages share."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial, update_wrapper
from typing import Any

from outsan.checks.isolation import RefusedWrite
from outsan.checks.report import Finding, Severity
from outsan.checks.results import Results
from outsan.checks.trial.failure import Failure
from outsan.checks.wording import paste

BY_HAND = "# Correct the line that raises. `outsan rehearse --verbose` shows the traceback."


@dataclass
class Attempt:
    """A trainer that is being used up.

    A guard catches the failure of one stage, so that the run goes on to the next.

    Attributes:
        known: The gists of the failures that the report already explains.
        fixes: The fixes that were applied to get past failures. The resumed trainer needs them too.
        seconds: The time left for confirming a failure on a whole evaluation set.
        findings: What the guards have found, in order.
        undo: Puts back the arguments and the callbacks, which the next trainer may share.
    """

    trainer: Any
    results: Results
    known: set[str]
    fixes: list[str]
    seconds: float
    findings: list[Finding] = field(default_factory=list)
    undo: ExitStack = field(default_factory=ExitStack)

    def replace(self, owner: object, name: str, value: object) -> None:
        """Set an attribute of an instance until the attempt ends."""
        attributes = vars(owner)
        if name in attributes:
            self.undo.callback(attributes.__setitem__, name, attributes[name])
        else:
            self.undo.callback(attributes.pop, name, None)
        attributes[name] = value

    def guard(self, owner: object, name: str, guard: Callable[..., Any]) -> None:
        """Send calls of a method to `guard(original, *args, **kwargs)`, if the owner has that method."""
        if (original := getattr(owner, name, None)) is not None:
            self.replace(owner, name, update_wrapper(partial(guard, original), original, updated=()))

    def apply(self, fix: str) -> None:
        paste(fix, self.trainer)
        self.fixes.append(fix)

    def fail(
        self,
        code: str,
        what: str,
        failure: Failure,
        fix: str = BY_HAND,
        path: str = "",
        severity: Severity = "error",
    ) -> None:
        if failure.kind is RefusedWrite:
            place = ":".join(map(str, failure.place))
            self.results.skipped[code] = (
                f"{place} writes to the real output folder; use args.output_dir there"
            )
        elif failure.gist not in self.known and not any(
            f.code == code and f.path == path for f in self.findings
        ):
            self.findings.append(failure.finding(code, what, fix, path, severity))

    def failed(self, *codes: str) -> bool:
        """Whether a finding so far has one of these codes."""
        return any(finding.code in codes for finding in [*self.results.findings.values(), *self.findings])


def in_doubt(finding: Finding, reason: str) -> Finding:
    """The finding as a warning, with the reason why the real run may not have it."""
    return dataclasses.replace(
        finding, severity="warning", message=f"{finding.message.rstrip('.')}. {reason}"
    )
