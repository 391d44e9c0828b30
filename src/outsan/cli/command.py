"""The parser of the `outsan` command. Each subcommand adds its own arguments, and runs itself."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Sequence

from outsan.cli import gate, matrix, run


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command on `arguments`, by default those of the process, and return its exit status."""
    parser = argparse.ArgumentParser(
        prog="outsan", description="Find and cure what breaks a transformers Trainer.", allow_abbrev=False
    )
    commands = parser.add_subparsers(dest="command", required=True)
    for subcommand in (gate, matrix, run):
        subcommand.add_to(commands)

    arguments = list(sys.argv[1:] if arguments is None else arguments)
    split = arguments.index("--") if "--" in arguments else len(arguments)
    options = parser.parse_args(arguments[:split])
    status: int = options.execute(options, arguments[split + 1 :])
    return status
