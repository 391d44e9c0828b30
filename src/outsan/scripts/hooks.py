"""Wrapping a library's functions while a script runs, without importing the library first.

A script may set `HF_HOME` or `CUDA_VISIBLE_DEVICES` before its imports, or need them in a certain order.
"""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


@contextmanager
def wrapping(module: str, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Within this context, calls of a function or method go to `wrapper(original, *args, **kwargs)`.

    `name` is its dotted name in `module`. It is wrapped once something has imported that module.
    """
    with ExitStack() as undo:

        def wrap(imported: ModuleType) -> None:
            *path, attribute = name.split(".")
            owner = functools.reduce(getattr, path, imported)
            member = inspect.getattr_static(owner, attribute)
            original = member.__func__ if isinstance(member, classmethod) else member

            @functools.wraps(original)
            def wrapped(*args: Any, **kwargs: Any) -> Any:
                return wrapper(original, *args, **kwargs)

            setattr(owner, attribute, classmethod(wrapped) if isinstance(member, classmethod) else wrapped)
            undo.callback(setattr, owner, attribute, member)

        if module in sys.modules:
            wrap(sys.modules[module])
        else:
            finder = _AfterImport(module, wrap)
            sys.meta_path.insert(0, finder)
            undo.callback(sys.meta_path.remove, finder)
        yield


class _AfterImport:
    """A finder that calls `action(module)` once the named module has run."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name, self._action = name, action

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                self._action(module)

            loader.exec_module = exec_module
        return spec
