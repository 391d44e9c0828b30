"""Replaces attributes of one object for a while, leaving its class alone."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any


@contextmanager
def replaced(namespace: MutableMapping[str, Any], values: Mapping[str, Any]) -> Iterator[None]:
    """Set `values` for the length of a block. An entry that the block sets or removes stays that way."""
    before = {name: namespace[name] for name in values if name in namespace}
    namespace.update(values)
    try:
        yield
    finally:
        for name, value in values.items():
            if name in namespace and namespace[name] is value:
                if name in before:
                    namespace[name] = before[name]
                else:
                    del namespace[name]


def overridden(instance: object, **values: Any) -> AbstractContextManager[None]:
    """Give `instance` these attributes for the length of a block."""
    # Not setattr, which a compiled module passes on to the module inside it.
    return replaced(vars(instance), values)
