"""Keeping a script that is rehearsed away from its real output folder, its trackers and the Hub."""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tempfile import gettempdir
from typing import Any
from unittest import mock

from outsan.checks.isolation import RefusedWrite, is_tracker, isolated
from outsan.scripts.hooks import wrapping

# For each audit event that changes a file: the positions of a path, and of the folder that it is relative to.
_EVENTS: dict[str, list[tuple[int, int | None]]] = {
    "open": [(0, None)],
    "os.mkdir": [(0, 2)],
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.link": [(1, 3)],
    "os.symlink": [(1, 2)],
    "shutil.rmtree": [(0, None)],
}
# These write from native code, which raises no audit event. The path is their second argument.
_NATIVE_WRITERS = (("torch", "save"), ("safetensors.torch", "serialize_file"))


class Confinement:
    """Redirects a script's trainers to `folder`.

    Attributes:
        notes: What was switched off.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._real: set[Path] = set()
        self._guarding = False
        self.notes: list[str] = []
        sys.addaudithook(self._audit)  # Python has no way to remove one.

    @contextmanager
    def of_trainers(self) -> Iterator[None]:
        """A trainer makes its folder, its Hub repository and its trackers as soon as it is built."""
        with (
            # For a script that calls `wandb.init` itself.
            mock.patch.dict(os.environ, WANDB_MODE="disabled"),
            wrapping("transformers.training_args", "TrainingArguments.__post_init__", self._make_arguments),
            wrapping("transformers.trainer", "Trainer.__init__", self._make_trainer),
        ):
            yield

    def _make_arguments(self, original: Callable[[Any], None], args: Any) -> None:
        # This early, what the script derives from `args.output_dir` is redirected too.
        original(args)
        self._redirect(args)

    def _make_trainer(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        call = inspect.signature(original).bind(*args, **kwargs)
        given = call.arguments
        given["args"] = given.get("args") or sys.modules["transformers"].TrainingArguments("tmp_trainer")
        self._redirect(given["args"])
        for tracker in filter(is_tracker, callbacks := given.get("callbacks") or []):
            self.notes.append(
                f"The tracker {getattr(tracker, '__name__', type(tracker).__name__)} was left out."
            )
        given["callbacks"] = [callback for callback in callbacks if not is_tracker(callback)]
        original(*call.args, **call.kwargs)

    def _redirect(self, args: Any) -> None:
        changes = isolated(args, self._folder, self.notes)
        if "output_dir" in changes and args.output_dir:
            self._real.add(Path(args.output_dir).resolve())
        vars(args).update(changes)

    @contextmanager
    def guarding_output(self, args: Any) -> Iterator[None]:
        """Within this context, code that knows the real output folder by name cannot write there."""
        self._redirect(args)
        with ExitStack() as stack:
            for module, name in _NATIVE_WRITERS:
                stack.enter_context(wrapping(module, name, self._write_natively))
            stack.callback(setattr, self, "_guarding", False)
            self._guarding = True
            yield

    def _write_natively(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._refuse(args[1] if len(args) > 1 else kwargs.get("f"))
        return original(*args, **kwargs)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if self._guarding and event in _EVENTS and (event != "open" or args[2] & (os.O_WRONLY | os.O_RDWR)):
            for path, folder in _EVENTS[event]:
                if folder is None or args[folder] in (None, -1):
                    self._refuse(args[path])

    def _refuse(self, target: object) -> None:
        if not isinstance(target, (str, bytes, os.PathLike)):
            return
        path, scratch = Path(os.fsdecode(target)).resolve(), Path(gettempdir()).resolve()
        for real in self._real:
            # An output folder such as "/tmp" or "/" holds everyone's temporary files too.
            if path.is_relative_to(real) and not (
                scratch.is_relative_to(real) and path.is_relative_to(scratch)
            ):
                raise RefusedWrite(f"outsan rehearse writes nothing to the real output folder: {path}")
