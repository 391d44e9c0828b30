"""What is worth keeping of an exception. Its traceback would keep every activation alive."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from types import FrameType

from torch import nn

Place = tuple[str, int] | tuple[None, None]
NOWHERE = (None, None)

# By name too, as these are often installed from a checkout.
_LIBRARIES = {"outsan", "torch", "transformers", "accelerate", "peft", *sys.stdlib_module_names}


@dataclass(frozen=True)
class Failure:
    """An exception that a trial met.

    Attributes:
        kind: Its class.
        text: Its class and message, on one line.
        place: The innermost line of the user's own code.
        functions: The names of the functions that were running.
        module: The innermost module that was running.
        missing: The attribute that `module` lacks, if that is what went wrong.
    """

    kind: type[Exception]
    text: str
    place: Place
    functions: frozenset[str]
    module: nn.Module | None
    missing: str | None

    @classmethod
    def of(cls, error: Exception) -> Failure:
        frames = list(traceback.walk_tb(error.__traceback__))[::-1]
        owners = (frame.f_locals.get("self") for frame, _ in frames)
        innermost = frames[0][0]
        lookup = innermost.f_code is nn.Module.__getattr__.__code__
        return cls(
            kind=type(error),
            text=f"{type(error).__name__}: {' '.join(str(error).split())}",
            place=users_line(frames),
            functions=frozenset(frame.f_code.co_name for frame, _ in frames),
            module=next((owner for owner in owners if isinstance(owner, nn.Module)), None),
            missing=innermost.f_locals["name"] if lookup else None,
        )


def users_line(frames: Iterable[tuple[FrameType, int]]) -> Place:
    """The first of `frames` that is in no installed library. Remote model code counts as the user's."""
    for frame, line in frames:
        path = Path(frame.f_code.co_filename)
        installed = {"site-packages", "dist-packages"}.intersection(path.parts)
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if not installed and package not in _LIBRARIES and not path.name.startswith("<"):
            return str(path), line
    return NOWHERE
