"""Getting hold of each trainer that a script makes. This is the only place where outsan changes a class."""

from __future__ import annotations

import functools
import importlib.machinery
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import ModuleType
from typing import Any

_HOME = "transformers.trainer"


@contextmanager
def on_each_trainer(action: Callable[[Any], object]) -> Iterator[None]:
    """Within this context, `Trainer.__init__` ends by calling `action(trainer)`.

    The script is left to import transformers itself, since it may first set `HF_HOME` or
    `CUDA_VISIBLE_DEVICES`, or import a library that has to come earlier.
    """
    with ExitStack() as undo:

        def wrap(module: ModuleType) -> None:
            original = module.Trainer.__init__

            @functools.wraps(original)
            def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
                original(self, *args, **kwargs)
                action(self)

            module.Trainer.__init__ = __init__
            undo.callback(setattr, module.Trainer, "__init__", original)

        if _HOME in sys.modules:
            wrap(sys.modules[_HOME])
        else:
            finder = _AfterImport(wrap)
            sys.meta_path.insert(0, finder)
            undo.callback(sys.meta_path.remove, finder)
        yield


class _AfterImport:
    """A finder that calls `action(module)` once Trainer's module has run."""

    def __init__(self, action: Callable[[ModuleType], None]) -> None:
        self._action = action

    def find_spec(self, name: str, path: Any, target: Any = None) -> importlib.machinery.ModuleSpec | None:
        spec = importlib.machinery.PathFinder.find_spec(name, path) if name == _HOME else None
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                self._action(module)

            loader.exec_module = exec_module
        return spec
