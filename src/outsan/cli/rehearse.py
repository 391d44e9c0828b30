"""`outsan rehearse`: a script is run up to `train()` twice, to train and then to resume."""

from __future__ import annotations

import argparse
import inspect
import random
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

from outsan.checks.report import CODES, Report
from outsan.cli import gate, script
from outsan.cli.confinement import Confinement
from outsan.errors import OutsanError

if TYPE_CHECKING:
    from outsan.checks.rehearsal.run import Rehearsal


def add_to(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    rehearse = commands.add_parser(
        "rehearse",
        usage="%(prog)s [options] SCRIPT [-- script arguments]",
        help="run the whole of training in miniature, in a temporary folder",
        description="Scan a script's data, and run its train() for three steps, with an evaluation, "
        "a checkpoint, the final save and a resume. The script is stopped after that.",
        epilog=gate.EPILOG,
        allow_abbrev=False,
    )
    rehearse.add_argument("target", metavar="SCRIPT")
    rehearse.add_argument(
        "--seconds",
        type=float,
        default=120,
        metavar="N",
        help="the most time for reading data and confirming failures; default: %(default)s",
    )
    gate.add_options(rehearse)
    rehearse.set_defaults(execute=_execute)


def _execute(options: argparse.Namespace, passed_on: list[str]) -> int:
    if not Path(options.target).is_file():
        gate.refuse(options, f"there is no script {options.target!r}")
    if not options.seconds >= 0:
        gate.refuse(options, "--seconds must be 0 or more")
    return gate.run(options, CODES, partial(_rehearse, Path(options.target), passed_on, options.seconds))


def _rehearse(path: Path, arguments: list[str], seconds: float) -> Report:
    def train(call: script.Call) -> tuple[Rehearsal, Any]:
        from outsan.checks.rehearsal.run import Rehearsal

        rehearsal = Rehearsal(Path(folder), seconds)
        perform(rehearsal.train, call)
        return rehearsal, call.place

    def perform(stage: Callable[[Any, Any], None], call: script.Call) -> None:
        keywords = _keywords(call)
        if keywords.pop("resume_from_checkpoint", None):
            confinement.notes.append("The checkpoint that the script resumes from was not read.")
        with confinement.guarding_output(call.trainer.args):
            stage(call.trainer, keywords)

    with _ending_on_sigterm(), TemporaryDirectory(prefix="outsan-") as folder:
        confinement, imported = Confinement(Path(folder)), set(sys.modules)
        with confinement.of_trainers():
            rehearsal, place = script.until(path, arguments, ["train"], train)
            if rehearsal.checkpoint:
                _start_afresh(path, imported)
                rehearsal.release()
                try:
                    script.until(path, arguments, ["train"], partial(perform, rehearsal.resume))
                except OutsanError as error:
                    rehearsal.results.skipped["resume-step"] = (
                        f"the script cannot be run a second time: {error}"
                    )
    rehearsal.results.notes[:0] = confinement.notes
    return rehearsal.results.report(place)


def _keywords(call: script.Call) -> dict[str, Any]:
    """The arguments of the script's call of `train`, all by name."""
    parameters = inspect.signature(call.trainer.train).parameters.values()
    names = [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]
    # An override that takes `*args` passes them on to Trainer.
    names += [
        name for name in ("resume_from_checkpoint", "trial", "ignore_keys_for_eval") if name not in names
    ]
    return dict(zip(names, call.args, strict=False)) | call.kwargs


def _start_afresh(path: Path, imported: set[str]) -> None:
    """As in a new process, the script's own modules will run again, and nothing is seeded."""
    import numpy as np
    import torch

    home = path.resolve().parent
    for name in sys.modules.keys() - imported:
        package = name.partition(".")[0]
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__") or ""
        if file.endswith(".py") and (
            Path(file).is_relative_to(home / package) or Path(file) == home / f"{package}.py"
        ):
            del sys.modules[name]
    random.seed()
    np.random.seed()
    torch.seed()


@contextmanager
def _ending_on_sigterm() -> Iterator[None]:
    """A cancelled job is sent this signal, which by default leaves the temporary folder behind."""
    previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
