"""The `outsan` command. Nothing heavy is imported until the arguments have been understood."""

from outsan.cli.command import main

__all__ = ["main"]
