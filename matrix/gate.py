"""`nox -s gate -- TARGET`: on which versions does a model or a script pass `outsan check`?

Unlike `outsan matrix`, it compares no numbers, and it also varies Python, torch and accelerate.
"""

import argparse
import json
from pathlib import Path

import nox

from matrix.cells import install
from matrix.sessions import CELLS, in_each_cell
from outsan.versions import environments

# What each cell found. The sessions share nox's process.
_outcomes = {}


@nox.session
@in_each_cell
def gate(session, cell):
    """Run `outsan check` in one cell: -- [--with PACKAGE]... [check's options] TARGET [-- arguments]."""
    split = session.posargs.index("--") if "--" in session.posargs else len(session.posargs)
    parser = argparse.ArgumentParser(prog="nox -s gate --", add_help=False, allow_abbrev=False)
    parser.add_argument("--with", action="append", default=[], dest="packages")
    options, arguments = parser.parse_known_args(session.posargs[:split])
    if not arguments:
        parser.error("name a script or a model, as in: nox -s gate -- llama")

    session.notify("gate_table")
    _outcomes[cell.name] = ("unknown", "the cell could not be installed")
    requirements = [*cell.pins, *cell.also]
    install(session, cell.torch, *requirements)
    if options.packages:
        try:
            environment = Path(session.virtualenv.location)
            environments.install(
                environment, requirements, options.packages, cell.transformers, shared=["torch"]
            )
        except environments.BuildError as error:
            session.error(str(error))
    _outcomes[cell.name] = ("unknown", "the target could not be checked; see the log above")
    report = Path(session.create_tmp(), "report.json").resolve()
    command = ["outsan", "check", *arguments, "--format=json", *session.posargs[split:]]
    with report.open("w") as stdout, session.chdir(session.invoked_from):
        try:
            session.run(*command, stdout=stdout, stderr=None)
        except nox.command.CommandFailed:
            if report.stat().st_size:
                _outcomes[cell.name] = ("FAILS", _summary(report))
            raise
    _outcomes[cell.name] = ("works", _summary(report))


@nox.session(python=False)
def gate_table(session):
    """Print what the gate sessions of this run found. They queue it themselves."""
    rows = [("cell", "transformers", "accelerate", "torch", "result", "findings")]
    for name, outcome in _outcomes.items():
        cell = CELLS[name]
        rows.append((name, cell.transformers, cell.accelerate, cell.torch, *outcome))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print("  ".join(text.ljust(width) for text, width in zip(row, widths, strict=True)).rstrip())


def _summary(path):
    report = json.loads(path.read_text())
    found = dict.fromkeys(f"{finding['code']} ({finding['severity']})" for finding in report["findings"])
    skipped = f"skipped: {', '.join(report['skipped'])}" if report["skipped"] else ""
    return "; ".join(filter(None, [", ".join(found) or "none", skipped]))
