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
    """The path of `keys`, quoted for a message."""
    return repr(dotted(keys)) if keys else "the top level"


def parse(paths: Paths, argument: str) -> tuple[str, ...]:
    """Validate the path or paths that were passed as `argument`."""
    given = (paths,) if isinstance(paths, (str, bytes)) or not isinstance(paths, Iterable) else tuple(paths)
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
                "Name a field, such as 'hidden_states', to mean everything in it."
            )
        checked.append(path)
    return tuple(checked)


def names(container: object, key: object) -> tuple[str, ...]:
    """The names by which a path can refer to `container[key]`."""
    if isinstance(container, (tuple, list)) and isinstance(key, int):
        return str(key), str(key - len(container))
    return (str(key),)


def splits(path: str) -> list[tuple[str, str | None]]:
    """Every way to split `path` into a first name and the rest, which is None for the whole path.

    There are several, because a key may itself contain dots.
    """
    found: list[tuple[str, str | None]] = [(path, None)]
    dot = -1
    while (dot := path.find(".", dot + 1)) != -1:
        found.append((path[:dot], path[dot + 1 :]))
    return found
