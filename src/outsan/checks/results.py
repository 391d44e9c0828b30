"""Gathering what the rules find into a report."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from contextlib import ExitStack

from outsan.checks.report import CODES, STAGES, Finding, Report, Skipped
from outsan.checks.trial.failure import NOWHERE, Place


class Results:
    """A report in the making."""

    def __init__(self) -> None:
        self.findings: dict[tuple[str, str], Finding] = {}
        self.skipped: dict[str, str] = {}
        self.tried: set[str] = set()
        self.notes: list[str] = []
        self.tree = ""

    def skipping(self, *codes: str) -> ExitStack:
        """If this context raises `Skipped`, its reason is recorded for each of `codes`."""

        # From Python 3.12, a generator that swallows an exception leaves a cycle, which holds the tensors.
        def record(_kind: object, error: BaseException | None, _traceback: object) -> bool:
            if skipped := isinstance(error, Skipped):
                self.skipped.update(dict.fromkeys(codes, str(error)))
            return skipped

        stack = ExitStack()
        stack.push(record)
        return stack

    def add(self, code: str, findings: Iterable[Finding]) -> bool:
        """Keep the gravest finding at each path, and return whether any is an error."""
        failed = False
        with self.skipping(code):
            for finding in findings:
                failed |= finding.severity == "error"
                if finding.severity == "error" or (code, finding.path) not in self.findings:
                    self.findings[code, finding.path] = finding
        return failed

    def report(self, place: Place = NOWHERE) -> Report:
        """The report. Findings that have no line of their own are put at `place`."""
        file, line = place
        findings = [
            f if f.file else dataclasses.replace(f, file=file, line=line) for f in self.findings.values()
        ]
        findings.sort(key=lambda finding: (finding.severity != "error", CODES.index(finding.code)))
        # A check that was cut short after it found something has run far enough.
        unfinished = self.skipped.keys() - {finding.code for finding in findings}
        return Report(
            tuple(findings),
            {code: self.skipped[code] for code in CODES if code in unfinished},
            self.tree,
            tried=tuple(stage for stage in STAGES if stage in self.tried),
            notes=tuple(dict.fromkeys(self.notes)),
        )
