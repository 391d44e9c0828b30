"""What `outsan check` and `outsan rehearse` share: their options, their output and their exit status."""

from __future__ import annotations

import argparse
import atexit
import dataclasses
import io
import json
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stdout
from pathlib import Path
from typing import NoReturn

from outsan.checks import formats
from outsan.checks.report import CODES, REHEARSAL_CODES, Finding, Report, printable
from outsan.errors import OutsanError
from outsan.scripts.twins import tiny_twins

CLEAN, FOUND, UNUSABLE = 0, 1, 2
EPILOG = "Exit status: 0 clean, 1 findings, 2 a wrong call or a target that could not be loaded."


def add_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--tiny", action="store_true", help="run on a CPU, with tiny random twins of the script's models")
    add("--strict", action="store_true", help="fail on warnings too")
    add(
        "--ignore",
        action="append",
        default=[],
        metavar="CODE",
        help=f"leave out a code; may be repeated: {', '.join(CODES)}",
    )
    add("--format", choices=("text", "json", "junit", "github"), default="text", help="default: %(default)s")
    add("--verbose", action="store_true", help="print the traceback of each failure to stderr")
    add(
        "--trust-remote-code", action="store_true", help="let a model's own code run; a script decides itself"
    )
    parser.set_defaults(parser=parser)


def refuse(options: argparse.Namespace, message: str) -> NoReturn:
    """End a wrong call."""
    _print_failure(options, message)
    parser: argparse.ArgumentParser = options.parser
    parser.error(message)


def run(options: argparse.Namespace, codes: Sequence[str], make: Callable[[], Report]) -> int:
    """Make a report, print it, and return the exit status. `codes` are those that it can have."""
    if unknown := [code for code in options.ignore if code not in CODES]:
        refuse(options, f"--ignore {unknown[0]!r} is no code; choose from {', '.join(CODES)}")
    try:
        with _stdout_to_stderr(), ExitStack() as stack:
            replaced = stack.enter_context(tiny_twins()) if options.tiny else []
            report = make()
    except Exception as error:  # Left to Python, it would exit with the status that means findings.
        if not isinstance(error, OutsanError):
            print(formats.inert(traceback.format_exc()), file=sys.stderr)
        message = f"cannot {options.command} {options.target}: {error}"
        print(formats.inert(f"outsan: {printable(message)}"), file=sys.stderr)
        _print_failure(options, message)
        return UNUSABLE

    def fails(finding: Finding) -> bool:
        return finding.severity == "error" or bool(options.strict)

    codes = [code for code in codes if code not in options.ignore]
    report = dataclasses.replace(
        report,
        findings=tuple(_relative(finding) for finding in report.findings if finding.code in codes),
        skipped={code: reason for code, reason in report.skipped.items() if code in codes},
        notes=(*(f"--tiny: {sentence}" for sentence in replaced), *report.notes),
    )
    for finding in report.findings:
        if options.verbose and finding._traceback:
            print(f"\n{finding.code}:\n{formats.inert(finding._traceback)}", file=sys.stderr)
    if options.format == "junit":
        untried = {c: f"{s} was not tried" for c, s in REHEARSAL_CODES.items() if s not in report.tried}
        write(
            formats.junit(dataclasses.replace(report, skipped=untried | dict(report.skipped)), codes, fails)
        )
    elif options.format == "github":
        write(formats.github(report))
    else:
        write(report.to_json() if options.format == "json" else str(report))
    return FOUND if any(map(fails, report.findings)) else CLEAN


def _print_failure(options: argparse.Namespace, message: str) -> None:
    if options.format == "json":
        write(json.dumps(json.loads(Report((), {}).to_json()) | {"ok": False, "error": message}, indent=2))


def write(text: str) -> None:
    """Print a report."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8")  # A pipe on Windows would get the locale's code page.
    print(text)


def _relative(finding: Finding) -> Finding:
    """GitHub attaches an annotation only to a path within the repository."""
    if finding.file is None or not Path(finding.file).is_relative_to(Path.cwd()):
        return finding
    return dataclasses.replace(finding, file=Path(finding.file).relative_to(Path.cwd()).as_posix())


@contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """Keep stdout for the report, from `print`, native code, child processes and exit handlers alike."""
    sys.stdout.flush()
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        with redirect_stdout(sys.stderr):
            yield
    finally:
        sys.stdout.flush()
        os.dup2(saved, 1)
        os.close(saved)
        # Handlers run last in, first out: the report is flushed, and then those of the script print.
        atexit.register(os.dup2, 2, 1)
        atexit.register(lambda: sys.stdout.flush())
