"""`outsan run`: an unchanged script, run to its end with every trainer patched."""

from __future__ import annotations

import argparse
import runpy
import sys
from pathlib import Path
from typing import Any

import outsan
from outsan import paths
from outsan.errors import OutsanError
from outsan.gate.jobs.trainer_calls import on_each_trainer


def add_to(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    run = commands.add_parser(
        "run",
        usage="%(prog)s [options] SCRIPT [-- script arguments]",
        help="run a script with every trainer patched",
        description="Run an unchanged script as if it called outsan.patch on every trainer that it makes. "
        "Evaluation is then exact, and a resume or the best model restores every weight.",
        allow_abbrev=False,
    )
    run.add_argument("target", metavar="SCRIPT")
    run.add_argument(
        "--keep",
        action="append",
        metavar="PATH",
        help="predict this value of the model's output; if repeated, a dict of those by path",
    )
    run.add_argument(
        "--drop", action="append", default=[], metavar="PATH", help="leave a value out; may be repeated"
    )
    run.add_argument("--spill", metavar="FOLDER", help="keep predictions on disk, in this folder")
    run.add_argument(
        "--loss",
        choices=("auto", "exact", "stock"),
        default="auto",
        help="the mean over all counted labels, where the trainer's loss allows it (the default) or else an "
        "error; or Trainer's mean of batch means",
    )
    run.set_defaults(execute=_execute, refuse=run.error)


def _execute(options: argparse.Namespace, passed_on: list[str]) -> int:
    """Run the script. Its own calls of `patch` come later than ours, so their options win."""
    if not Path(options.target).is_file():
        options.refuse(f"there is no script {options.target!r}")
    try:
        keep, drop = paths.parse(options.keep or (), "--keep"), paths.parse(options.drop, "--drop")
        # Now, since the script may take minutes to make its trainer, and may change directory.
        spill = None if options.spill is None else Path(options.spill).expanduser().absolute()
        if spill is not None:
            spill.mkdir(parents=True, exist_ok=True)
    except (OutsanError, OSError) as error:
        options.refuse(str(error))
    chosen: dict[str, Any] = {
        "keep": keep[0] if len(keep) == 1 else keep or None,
        "drop": drop,
        "spill": spill,
    }
    # The lambda puts off importing torch until the script has set up its environment.
    with on_each_trainer(lambda trainer: outsan.patch(trainer, **chosen, loss=options.loss)):
        _run_as_main(Path(options.target), passed_on)
    return 0


def _run_as_main(script: Path, arguments: list[str]) -> None:
    """This is the real run, so it stays in the process that the launcher started, and is not confined."""
    argv, path = sys.argv, sys.path[:]
    sys.argv = [str(script), *arguments]
    sys.path.insert(0, str(script.resolve().parent))
    try:
        runpy.run_path(str(script.absolute()), run_name="__main__")
    finally:
        sys.argv, sys.path[:] = argv, path
