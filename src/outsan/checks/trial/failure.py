"""What is worth keeping of an exception. The exception itself would keep every activation alive."""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import nn

from outsan.checks.report import Finding, Severity

Place = tuple[str, int] | tuple[None, None]
NOWHERE = (None, None)

# By name too, as these are often installed from a checkout.
_LIBRARIES = {"outsan", "torch", "transformers", "accelerate", "peft", *sys.stdlib_module_names}
# The attributes in which an exception collects its whereabouts, on its way out.
_STAGES, _MODULE = "_outsan_stages", "_outsan_module"
_NO_ATTRIBUTE = re.compile(r"'(\w+)' object has no attribute '(\w+)'")


@dataclass(frozen=True)
class Failure:
    """An exception that a trial met.

    Attributes:
        kind: Its class.
        text: Its class and message, on one line.
        place: The innermost line of the user's own code.
        traceback: What Python would have printed.
        stages: The names of the functions, among those wrapped by `staged`, that it came out of.
        module: The innermost module that was running, within `locating`.
        missing: The attribute that `module` lacks, if that is what went wrong.
    """

    kind: type[Exception]
    text: str
    place: Place
    traceback: str
    stages: frozenset[str]
    module: nn.Module | None
    missing: str | None

    @classmethod
    def of(cls, error: Exception) -> Failure:
        module = vars(error).get(_MODULE)
        lookup = _NO_ATTRIBUTE.match(str(error)) if isinstance(error, AttributeError) else None
        return cls(
            kind=type(error),
            text=f"{type(error).__name__}: {' '.join(str(error).split())}",
            place=users_line(reversed(list(traceback.walk_tb(error.__traceback__)))),
            traceback="".join(traceback.format_exception(error)),
            stages=frozenset(vars(error).get(_STAGES, ())),
            module=module,
            missing=lookup[2] if lookup and lookup[1] == type(module).__name__ else None,
        )

    @property
    def gist(self) -> str:
        """The text without its numbers, which is the same when another batch meets the same fault."""
        return re.sub(r"\d+", "", self.text)

    def finding(
        self, code: str, what: str, fix: str, path: str = "", severity: Severity = "error"
    ) -> Finding:
        """A finding whose message is `what`, followed by the error."""
        file, line = self.place
        return Finding(code, severity, path, f"{what}: {self.text}", fix, file, line, self.traceback)


def staged(stage: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Call `function`. The `Failure` of what it raises has `stage` among its stages."""
    try:
        return function(*args, **kwargs)
    except Exception as error:
        vars(error).setdefault(_STAGES, set()).add(stage)
        raise


@contextmanager
def locating(model: nn.Module) -> Iterator[None]:
    """The `Failure` of what this context raises names the part of `model` that was running."""
    running: list[nn.Module] = []

    def leave(module: nn.Module, *_: object) -> None:
        while running and running.pop() is not module:
            pass

    modules = [module for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)]
    hooks = [m.register_forward_pre_hook(lambda module, _: running.append(module)) for m in modules]
    hooks += [module.register_forward_hook(leave) for module in modules]
    try:
        yield
    except Exception as error:
        vars(error).setdefault(_MODULE, running[-1] if running else None)
        raise
    finally:
        for hook in hooks:
            hook.remove()


def users_line(frames: Iterable[tuple[FrameType, int]]) -> Place:
    """The first of `frames` that is in no installed library. Remote model code counts as the user's."""
    for frame, line in frames:
        path = Path(frame.f_code.co_filename)
        installed = {"site-packages", "dist-packages"}.intersection(path.parts)
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        if not installed and package not in _LIBRARIES and not path.name.startswith("<"):
            return str(path), line
    return NOWHERE
