"""What a check found, for people and for programs."""

from __future__ import annotations

import json
import re
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from outsan.errors import OutsanError

STAGES = (
    *("data", "forward", "backward", "optimizer", "evaluate"),
    *("metrics", "generate", "save", "reload", "best-model", "resume", "script", "ranks"),
)
Severity = Literal["error", "warning"]
JSON_FORMAT = 1
_OPEN, _CLOSE = "\N{MATHEMATICAL LEFT WHITE SQUARE BRACKET}", "\N{MATHEMATICAL RIGHT WHITE SQUARE BRACKET}"
LEGEND = f"{_OPEN}these tokens{_CLOSE} count in the loss"


@dataclass(frozen=True)
class Finding:
    """One thing that would go wrong.

    Attributes:
        code: The kind, such as `"ragged-output"`. docs/findings.md has an entry for each.
        severity: `"error"` where the run would fail, `"warning"` where it would mislead or might fail.
        path: The place in the output, the batch or the model, joined by dots. Empty for the whole.
        message: What happens there.
        fix: Python to paste, or a comment where the fix is an edit to the user's own code.
        file: The user's source file that is involved, if any. For an unset attribute, the one that reads it.
        line: The line in that file.
        ranks: The ranks that have it. Empty for one process.
        example: For a finding about tokens, part of an example that shows it, marked as in `Report.examples`.
    """

    code: str
    severity: Severity
    path: str
    message: str
    fix: str
    file: str | None = None
    line: int | None = None
    ranks: tuple[int, ...] = ()
    example: str = ""
    _traceback: str = field(default="", repr=False, compare=False)
    # For a failure, a text that is the same in another run that meets it.
    _cause: str = field(default="", repr=False, compare=False)


@dataclass(frozen=True)
class Report:
    """The result of `check` or `rehearse`. Print it to read it.

    Attributes:
        findings: Errors first.
        skipped: The reason, by code, for each check that could not run. These have not passed.
        tried: The stages that ran, from `data`, `forward`, `backward`, `optimizer`, `evaluate`, `metrics`,
            `generate`, `save`, `reload`, `best-model`, `resume`, `script` and `ranks`. The report says
            nothing about the others.
        notes: How many rows were read, and what was replaced or switched off and so was not tested.
        overwrites: The existing files and folders that the real run would overwrite or delete.
        examples: Those that `show` asked for, decoded. The tokens that count in the loss are between ⟦ and ⟧,
            and control characters are spelled out.
    """

    findings: tuple[Finding, ...]
    skipped: Mapping[str, str]
    _tree: str = field(default="", repr=False, compare=False)
    tried: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    overwrites: tuple[str, ...] = ()
    examples: tuple[str, ...] = ()

    @property
    def ok(self) -> bool:
        """Whether no finding is an error."""
        return all(finding.severity != "error" for finding in self.findings)

    def raise_if_failed(self) -> None:
        """Raise `OutsanError`, with this report as its message, unless `ok`."""
        if not self.ok:
            raise OutsanError(f"This run would fail.\n\n{self}")

    def to_json(self) -> str:
        """The report as a JSON document. Its `format` changes only if a key goes or changes its meaning."""
        document = {
            "format": JSON_FORMAT,
            "ok": self.ok,
            "findings": [{k: v for k, v in vars(f).items() if not k.startswith("_")} for f in self.findings],
            "skipped": dict(self.skipped),
            "tried": self.tried,
            "notes": self.notes,
            "overwrites": self.overwrites,
            "examples": self.examples,
        }
        return json.dumps(document, indent=2)

    def __str__(self) -> str:
        paragraphs = [
            *map(_paragraph, self.findings),
            "\n".join(map(printable, self._tree.splitlines())),
            *shown(self),
            *map("\n".join, left_out(self)),
            counts(self),
            not_tried(self),
        ]
        return "\n\n".join(filter(None, paragraphs))


def counts(report: Report) -> str:
    errors = sum(finding.severity == "error" for finding in report.findings)
    found = {"error": errors, "warning": len(report.findings) - errors, "skipped check": len(report.skipped)}
    return ", ".join(f"{count} {noun}{'s' * (count != 1)}" for noun, count in found.items())


def left_out(report: Report) -> tuple[list[str], list[str]]:
    """The lines for the skipped checks, and those for the notes."""
    codes: dict[str, list[str]] = {}
    for code, reason in report.skipped.items():
        codes.setdefault(reason, []).append(code)
    skipped = [f"skipped {', '.join(each)}: {printable(reason)}" for reason, each in codes.items()]
    return skipped, [f"note: {printable(note)}" for note in report.notes]


def not_tried(report: Report) -> str:
    """The sentence that a report ends with."""
    left = ", ".join(stage for stage in STAGES if stage not in report.tried)
    if not left:
        return "Every stage was tried."
    rehearsed = {"data", "optimizer", "save"}.intersection(report.tried)
    if not rehearsed:
        return f"Not tried: {left}. `outsan rehearse` tries every stage of the run."
    advice = "" if "ranks" in report.tried else " `outsan rehearse --ranks 2` tries several ranks."
    return f"Not tried: {left}.{advice}"


def on_ranks(finding: Finding) -> str:
    """Such as " on ranks 0, 1"."""
    ranks = finding.ranks
    return f" on rank{'s' * (len(ranks) > 1)} {', '.join(map(str, ranks))}" * bool(ranks)


def printable(text: str) -> str:
    """`text` on one line, with the characters that a terminal, a log or XML would act on spelled out."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def marked(runs: Iterable[tuple[str, bool]]) -> str:
    """Text on one line, in which the runs that count in the loss are in brackets. Its own are spelled out."""
    spelled = {ord(char): ascii(char)[1:-1] for char in (_OPEN, _CLOSE)}
    texts = ((printable(text).translate(spelled), counts) for text, counts in runs)
    return "".join(f"{_OPEN}{text}{_CLOSE}" if counts else text for text, counts in texts)


def coloured(text: str) -> str:
    """A report for a terminal, with the marked tokens in green."""
    return re.sub(f"{_OPEN}.*?{_CLOSE}", "\x1b[32m\\g<0>\x1b[0m", text)


def shown(report: Report) -> list[str]:
    """The lines for the examples that were asked for."""
    lines = [f"example {number}: {printable(text)}" for number, text in enumerate(report.examples, 1)]
    return [f"Training examples as the model gets them; {LEGEND}.", *lines] if lines else []


def _paragraph(finding: Finding) -> str:
    lines = [
        f"{finding.severity} {finding.code}" + f" at {finding.path}" * bool(finding.path) + on_ranks(finding)
    ]
    if finding.file:
        lines.append(f"  In {finding.file}:{finding.line}")
    example = [f"  Example ({LEGEND}):", f"    | {finding.example}"] * bool(finding.example)
    lines += [f"  {finding.message}", *example, "  Fix:", *textwrap.indent(finding.fix, "    ").split("\n")]
    return "\n".join(map(printable, lines))
