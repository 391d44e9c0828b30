"""`outsan check`: a target in, a report and an exit status out."""

from __future__ import annotations

import argparse
import atexit
import dataclasses
import os
import sys
import traceback
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from pathlib import Path

from outsan.checks import formats
from outsan.checks.report import CODES, Finding, Report, printable
from outsan.cli import script, twin
from outsan.errors import OutsanError

CLEAN, FOUND, UNUSABLE = 0, 1, 2


def add_to(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    check = commands.add_parser(
        "check",
        usage="%(prog)s [options] TARGET [-- script arguments]",
        help="find in seconds what would crash a run",
        description="Run a script up to its first train, evaluate or predict and check that trainer, "
        "or check a tiny random twin of a model.",
        epilog="Exit status: 0 clean, 1 findings, 2 a wrong call or a target that could not be loaded.",
        allow_abbrev=False,
    )
    check.add_argument(
        "target", metavar="TARGET", help="a script, a model type, a model's folder or a Hub id"
    )
    check.add_argument("--strict", action="store_true", help="fail on warnings too")
    check.add_argument(
        "--ignore",
        action="append",
        default=[],
        choices=CODES,
        metavar="CODE",
        help=f"leave out a code; may be repeated: {', '.join(CODES)}",
    )
    check.add_argument(
        "--format", choices=("text", "json", "junit", "github"), default="text", help="default: %(default)s"
    )
    check.add_argument("--trust-remote-code", action="store_true", help="let a model's own code run")
    check.set_defaults(execute=_execute, refuse=check.error)


def _execute(options: argparse.Namespace, passed_on: list[str]) -> int:
    path = Path(options.target)
    is_script = path.is_file() or (path.suffix == ".py" and not path.is_dir())
    if is_script and not path.is_file():
        options.refuse(f"there is no script {options.target!r}")
    if passed_on and not is_script:
        options.refuse(f"arguments after -- are for a script, and {options.target!r} is not a file")
    try:
        with _stdout_to_stderr():
            if is_script:
                report = script.check(path, passed_on)
            else:
                report = twin.check(options.target, options.trust_remote_code)
    except Exception as error:  # Left to Python, it would exit with the status that means findings.
        if not isinstance(error, OutsanError):
            traceback.print_exc()
        print(f"outsan: cannot check {printable(f'{options.target}: {error}')}", file=sys.stderr)
        return UNUSABLE
    return _present(report, options)


def _present(report: Report, options: argparse.Namespace) -> int:
    def fails(finding: Finding) -> bool:
        return finding.severity == "error" or bool(options.strict)

    codes = [code for code in CODES if code not in options.ignore]
    report = dataclasses.replace(
        report,
        findings=tuple(_relative(finding) for finding in report.findings if finding.code in codes),
        skipped={code: reason for code, reason in report.skipped.items() if code in codes},
    )
    if options.format == "junit":
        print(formats.junit(report, codes, fails))
    elif options.format == "github":
        print(formats.github(report))
    else:
        print(report.to_json() if options.format == "json" else report)
    return FOUND if any(map(fails, report.findings)) else CLEAN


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
