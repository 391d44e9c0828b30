"""Wrapping a library's functions while a script runs, without importing the library first.

A script may set `HF_HOME` or `CUDA_VISIBLE_DEVICES` before its imports, or need them in a certain order.
A name that the installed version lacks is passed over here. `upstream` lists them all, and reports that.
"""

from __future__ import annotations

import inspect
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import partial, reduce, update_wrapper
from importlib.machinery import ModuleSpec
from types import FunctionType, ModuleType
from typing import Any

from outsan.undo import Overrides

Wrapper = Callable[..., Any]
# Tells the user, in a sentence, what a wrapper has replaced.
AddNote = Callable[[str], None]
# Dotted names and their wrappers, by module.
Table = Mapping[str, Mapping[str, Wrapper]]


@contextmanager
def wrapping(module: str, name: str, wrapper: Wrapper) -> Iterator[None]:
    """Within this context, calls of a function or method go to `wrapper(original, *args, **kwargs)`.

    `name` is its dotted name in `module`. It is wrapped once something has imported that module.
    """

    def wrap(_: str, imported: ModuleType) -> None:
        with suppress(AttributeError):
            _wrap(imported, name, wrapper, undo)

    with Overrides() as undo:
        after_import({module}, wrap, undo)
        yield


def wrap_everywhere(table: Table, undo: Overrides) -> None:
    """Like `wrapping` for many names, until `undo` is done, also where `from ... import` has copied them."""
    swaps: list[tuple[object, object]] = []
    started = False

    def wrap(key: str, module: ModuleType) -> None:
        for name, wrapper in table[key].items():
            with suppress(AttributeError):
                swap = _wrap(module, name, wrapper, undo)
                if "." not in name:
                    swaps.append(swap)
        if started:  # Only its own package can have copied a name while the module was being imported.
            _rebind(swaps, key.partition(".")[0])

    undo.on_exit(lambda: _rebind([(new, old) for old, new in swaps]))
    after_import(set(table), wrap, undo)
    _rebind(swaps)
    started = True


def after_import(modules: set[str], action: Callable[[str, ModuleType], object], undo: Overrides) -> None:
    """Call `action(name, module)` for each of the modules: now, or once something has imported it."""
    for name in sorted(modules):
        if sys.modules.get(name) is not None:
            action(name, sys.modules[name])
    if waiting := modules - sys.modules.keys():
        finder = _AfterImport(waiting, action)
        sys.meta_path.insert(0, finder)
        undo.on_exit(partial(sys.meta_path.remove, finder))


def variables(**values: str) -> Overrides:
    """A context in which these environment variables are set."""
    undo = Overrides()
    for name in values:
        if name in os.environ:
            undo.on_exit(partial(os.environ.update, {name: os.environ[name]}))
        undo.on_exit(partial(os.environ.pop, name, None))
    os.environ.update(values)
    return undo


def set_until(undo: Overrides, owner: object, name: str, value: object) -> None:
    """Like `undo.set`, for an attribute that only `setattr` can change, such as a class's."""
    if isinstance(owner, type) and name not in vars(owner):
        undo.on_exit(partial(delattr, owner, name))
    else:
        undo.on_exit(partial(setattr, owner, name, vars(owner).get(name, getattr(owner, name))))
    setattr(owner, name, value)


def _wrap(module: ModuleType, name: str, wrapper: Wrapper, undo: Overrides) -> tuple[object, object]:
    *path, attribute = name.split(".")
    owner = reduce(getattr, path, module)
    member = inspect.getattr_static(owner, attribute)
    decorated = isinstance(member, (classmethod, staticmethod))
    original = member.__func__ if decorated else member

    is_live = [True]  # Something may store the replacement, and call it after it has been taken away.
    undo.on_exit(is_live.clear)

    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs) if is_live else original(*args, **kwargs)

    if path or isinstance(original, FunctionType):
        update_wrapper(wrapped, original)
        replacement: object = type(member)(wrapped) if decorated else wrapped
    else:
        replacement = _StandIn(original, wrapped)
    set_until(undo, owner, attribute, replacement)
    return member, replacement


def _rebind(swaps: list[tuple[object, object]], package: str = "") -> None:
    identity = object.__hash__  # `id` raises an audit event, and this looks at 200,000 values.
    replacements = {identity(old): new for old, new in swaps}
    for name, module in list(sys.modules.items()):
        if name.startswith(package) and issubclass(type(module), ModuleType):
            namespace = object.__getattribute__(module, "__dict__")  # `vars` would load a lazy module.
            if str(namespace.get("__file__")).endswith(".so"):  # Cython checks the types that it imports.
                continue
            if not replacements.keys().isdisjoint(map(identity, namespace.values())):
                found = zip(list(namespace), map(identity, list(namespace.values())), strict=False)
                namespace.update({key: replacements[old] for key, old in found if old in replacements})


class _StandIn:
    """Replaces a native function or class. A Python function would become a method inside a class."""

    def __init__(self, original: Any, wrapped: Wrapper) -> None:
        self.__wrapped__, self._wrapped = original, wrapped
        self.__module__, self.__doc__ = original.__module__, original.__doc__

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapped(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__wrapped__, name)

    def __eq__(self, other: object) -> bool:  # For `os.stat in os.supports_dir_fd`.
        return other is self or other is self.__wrapped__

    def __hash__(self) -> int:
        return hash(self.__wrapped__)

    def __reduce__(self) -> str:
        return str(self.__wrapped__.__name__)

    def __instancecheck__(self, instance: object) -> bool:
        return isinstance(instance, self.__wrapped__)

    def __mro_entries__(self, bases: object) -> tuple[type]:
        return (self.__wrapped__,)

    def __or__(self, other: object) -> Any:
        return self.__wrapped__ | other

    __ror__ = __or__


class _AfterImport:
    """A finder that calls `action(name, module)` once one of the named modules has run."""

    def __init__(self, names: set[str], action: Callable[[str, ModuleType], object]) -> None:
        self._names, self._action = names, action

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name not in self._names:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def exec_module(module: ModuleType) -> None:
                execute(module)
                # Some loaders serve many modules, and outlive this finder.
                if module.__name__ == name and self in sys.meta_path:
                    self._action(name, module)

            loader.exec_module = exec_module
        return spec
