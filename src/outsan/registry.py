"""The converters that users have registered for their own types."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar, overload

import torch

from outsan.errors import OutsanTypeError, OutsanValueError

Convert = TypeVar("Convert", bound=Callable[[Any], Any])


class Registration(NamedTuple):
    convert: Callable[[Any], Any]
    cache: bool


_registered: dict[type, Registration] = {}

# Lookup tables keyed by class, which a new registration invalidates.
memos: list[dict[type, Any]] = []


def lookup(cls: type) -> Registration | None:
    """The registration of the nearest class in the method resolution order of `cls`."""
    for base in cls.__mro__:
        if base in _registered:
            return _registered[base]
    return None


@overload
def register(cls: type, convert: Convert, *, cache: bool = False) -> Convert: ...
@overload
def register(cls: type, convert: None = None, *, cache: bool = False) -> Callable[[Convert], Convert]: ...
def register(cls: type, convert: Callable[[Any], Any] | None = None, *, cache: bool = False) -> Any:
    """Register a converter for `cls` and its subclasses. The nearest registered base class is used.

    Args:
        cls: The class. Registering it again replaces the converter.
        convert: Takes an instance and returns anything that `sanitize` understands. Leave it out to use
            `register` as a decorator.
        cache: The class is a cache: `convert` returns its legacy tuple, `to_legacy` accepts it, and
            `sanitize` drops it unless `cache="legacy"`.

    Returns:
        `convert`, or the decorator.
    """
    if not isinstance(cls, type):
        raise OutsanTypeError(f"register takes a class, not a {type(cls).__name__}. Pass type(obj).")
    if cls in (torch.Tensor, dict, tuple, list, type(None), object):
        raise OutsanValueError(
            f"{cls.__name__} cannot be registered, as it would change the meaning of every output. "
            "Register a subclass of your own."
        )

    def add(function: Convert) -> Convert:
        if not callable(function):
            raise OutsanTypeError(
                f"The converter for {cls.__name__} is a {type(function).__name__}. "
                "Pass a function that takes an instance."
            )
        _registered[cls] = Registration(function, cache)
        for memo in memos:
            memo.clear()
        return function

    return add if convert is None else add(convert)
