"""`outsan run`: an unchanged script, run to its end with every trainer patched."""

from __future__ import annotations

import argparse
from pathlib import Path

import outsan
from outsan.cli import script
from outsan.cli.trainers import on_each_trainer


def add_to(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    run = commands.add_parser(
        "run",
        usage="%(prog)s SCRIPT [-- script arguments]",
        help="run a script with every trainer patched",
        description="Run an unchanged script as if it called outsan.patch on every trainer that it makes.",
        allow_abbrev=False,
    )
    run.add_argument("target", metavar="SCRIPT")
    run.set_defaults(execute=_execute, refuse=run.error)


def _execute(options: argparse.Namespace, passed_on: list[str]) -> int:
    """Run the script. Its own calls of `patch` come later than ours, so their options win."""
    if not Path(options.target).is_file():
        options.refuse(f"there is no script {options.target!r}")
    # The lambda puts off importing torch until the script has set up its environment.
    with on_each_trainer(lambda trainer: outsan.patch(trainer)):
        script.execute(Path(options.target), passed_on)
    return 0
