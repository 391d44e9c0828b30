"""Replaces attributes of one object for a while, leaving its class alone."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any


def replace(namespace: MutableMapping[str, Any], values: Mapping[str, Any]) -> Callable[[], None]:
    """Set `values`, and return the undo. It spares an entry that someone else has set or removed since."""
    before = {name: namespace[name] for name in values if name in namespace}
    namespace.update(values)

    def undo() -> None:
        for name, value in values.items():
            if name in namespace and namespace[name] is value:
                if name in before:
                    namespace[name] = before[name]
                else:
                    del namespace[name]

    return undo


@contextmanager
def replaced(namespace: MutableMapping[str, Any], values: Mapping[str, Any]) -> Iterator[None]:
    """`replace`, for the length of a block."""
    undo = replace(namespace, values)
    try:
        yield
    finally:
        undo()


def overridden(instance: object, **values: Any) -> AbstractContextManager[None]:
    """Give `instance` these attributes for the length of a block."""
    # Not setattr, which a compiled module passes on to the module inside it.
    return replaced(vars(instance), values)
