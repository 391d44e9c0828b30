"""Paths: keys and positions joined by dots, as in `hidden_states.-1`."""

from __future__ import annotations

from collections.abc import Iterable

from outsan.errors import OutsanTypeError, OutsanValueError

Keys = tuple[object, ...]
Paths = str | Iterable[str]


def dotted(keys: Iterable[object]) -> str:
    """The path of `keys`."""
    return ".".join([str(key) for key in keys])


def place(keys: Keys) -> str:
    """The path of `keys` for a message."""
    return repr(dotted(keys)) if keys else "the top level"


def parse(paths: Paths, argument: str) -> tuple[str, ...]:
    """Validate the path or paths that were passed as `argument`."""
    given = tuple(paths) if isinstance(paths, Iterable) and not isinstance(paths, str | bytes) else (paths,)
    checked = []
    for path in given:
        if not isinstance(path, str):
            raise OutsanTypeError(
                f"{argument} takes a path or several, and got {path!r}. "
                "Pass strings such as 'logits', '0' or 'hidden_states.-1'."
            )
        if not path or "*" in path:
            raise OutsanValueError(
                f"{argument} got the path {path!r}, but a path cannot be empty and '*' is reserved. "
                "Name a field, such as 'hidden_states', to mean all that is in it."
            )
        checked.append(path)
    return tuple(checked)


def names(container: object, key: object) -> tuple[str, ...]:
    """What a path may call `container[key]`."""
    if isinstance(container, tuple | list) and isinstance(key, int):
        return str(key), str(key - len(container))
    return (str(key),)


def remainders(path: str, spellings: Iterable[str]) -> list[str | None]:
    """What is left of `path` below a child with these names: None where it ends there.

    A path is not split up front, because a key may itself hold dots.
    """
    return [
        None if path == name else path[len(name) + 1 :]
        for name in spellings
        if path == name or path.startswith(name + ".")
    ]
