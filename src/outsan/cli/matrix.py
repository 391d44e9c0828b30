"""`outsan matrix`: on which versions of transformers does a target work, and do its numbers change?"""

from __future__ import annotations

import argparse
import importlib.metadata
import shutil
import signal
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from outsan.cli import gate
from outsan.errors import OutsanError
from outsan.gate.report.formats import fenced, inert
from outsan.versions.environments import find_uv
from outsan.versions.formats import FORMATS
from outsan.versions.releases import RELEASES, pinned, pins
from outsan.versions.runner import Choice, MatrixRunner, MatrixTask

DEFAULT_VERSIONS = ("4.47", "4.52", "4.57", RELEASES[-1].transformers)


def add_to(commands: argparse._SubParsersAction[argparse.ArgumentParser]) -> None:
    matrix = commands.add_parser(
        "matrix",
        usage="%(prog)s [options] TARGET [-- script arguments]",
        help="find the versions of transformers on which a model or script works, with the same numbers",
        description="Run a script or a model in several environments, on the same weights and batches. "
        "The first one named is the baseline. By default, the installed version is compared with "
        f"{', '.join(DEFAULT_VERSIONS)}.",
        epilog="Exit status: 0 all are the same, 1 any differs or fails, 2 any is unknown, or a wrong call.",
        allow_abbrev=False,
    )
    add = matrix.add_argument
    add("target", metavar="TARGET", help="a script, a model type, a model's folder or a Hub id")
    add(
        "--transformers",
        action="append",
        dest="choices",
        type=_version,
        metavar="VERSION",
        help="a release, such as 4.47, to build a cached environment for; may be repeated",
    )
    add(
        "--python",
        action="append",
        dest="choices",
        type=_interpreter,
        metavar="PATH",
        help="the interpreter of an environment that you have, where nothing is installed; may be repeated",
    )
    add(
        "--with",
        action="append",
        default=[],
        dest="packages",
        metavar="PACKAGE",
        help="a package to install in the built environments; may be repeated",
    )
    add("--bisect", action="store_true", help="find the adjacent releases between which the verdict changes")
    add("--tiny", action="store_true", help="use tiny random twins of pretrained models, and read no weights")
    add("--trust-remote-code", action="store_true", help="let a model's own code run")
    add(
        "--timeout", type=float, default=1800, metavar="SECONDS", help="per environment; default: %(default)s"
    )
    gate.add_allowances(add)
    add("--verbose", action="store_true", help="show what each environment printed, tracebacks included")
    add("--format", choices=FORMATS, default="text", help="default: %(default)s")
    matrix.set_defaults(execute=_execute, refuse=matrix.error)


def _version(text: str) -> str:
    try:
        pins(text)
    except OutsanError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return text


def _interpreter(text: str) -> Path:
    """The path is not resolved: a virtual environment's interpreter is a link that leads out of it."""
    found = shutil.which(text) or shutil.which(
        "python", path=Path(text, "Scripts" if sys.platform == "win32" else "bin")
    )
    if found is None:
        raise argparse.ArgumentTypeError(f"{text!r} is neither an interpreter nor a virtual environment")
    return Path(found).absolute()


def _choices(options: argparse.Namespace) -> list[Choice]:
    choices: list[Choice] = options.choices or []
    if len(choices) < 2:
        try:
            version = importlib.metadata.version("transformers")
        except importlib.metadata.PackageNotFoundError:
            options.refuse("transformers is not installed here, so name two versions with --transformers")
        installed = Path(sys.executable)
        others = [each for each in DEFAULT_VERSIONS if pinned(each) != version]
        choices = [*choices, installed] if choices else [installed, *others]
    if any(isinstance(choice, str) for choice in choices):
        try:
            find_uv()
        except OutsanError as error:
            options.refuse(str(error))
    elif options.packages and not options.bisect:
        options.refuse(
            "--with installs nothing in a --python environment. Install the package there yourself"
        )
    return choices


def _execute(options: argparse.Namespace, passed_on: list[str]) -> int:
    path = Path(options.target)
    if path.suffix == ".py" and not path.exists():
        options.refuse(f"there is no script {options.target!r}")
    if passed_on and not path.is_file():
        options.refuse(f"arguments after -- are for a script, and {options.target!r} is not a file")
    if not 0 < options.timeout < float("inf"):
        options.refuse("--timeout takes a positive number of seconds")
    choices = _choices(options)
    try:
        allowed = gate.allowed_by(options)
    except OutsanError as error:
        options.refuse(str(error))

    # A cancelled job has to unwind in order to remove its folder, also while an environment is being built.
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with TemporaryDirectory(prefix="outsan-matrix-") as folder:
            runner = MatrixRunner(
                MatrixTask(
                    options.target, folder, path.is_file(), passed_on, options.tiny, options.trust_remote_code
                ),
                "outsan.cli.matrix_worker",
                packages=options.packages,
                seconds=options.timeout,
                say=lambda line: print(inert(line), file=sys.stderr, flush=True),
                verbose=options.verbose,
                allowed=allowed,
            )
            matrix = runner.run(choices, bisect=options.bisect)
    except KeyboardInterrupt:
        return gate.INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, handler)
    gate.write(FORMATS[options.format](matrix))
    if options.format == "github":
        gate.summarize(f"## outsan matrix\n\n{fenced(FORMATS['text'](matrix))}")
    return matrix.status
