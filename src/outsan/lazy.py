"""Public names that are imported on first use. The command and the pytest plugin must not wait for torch."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from importlib import import_module
from typing import Any


def on_first_use(
    package: dict[str, Any], homes: Mapping[str, str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """`__getattr__` and `__dir__` for the package with these globals.

    `homes` gives the submodule that defines each name. A submodule that is public is its own home.
    """

    def get(name: str) -> Any:
        if name not in homes:
            raise AttributeError(f"module {package['__name__']!r} has no attribute {name!r}")
        home = import_module(f"{package['__name__']}.{homes[name]}")
        package[name] = home if homes[name] == name else getattr(home, name)
        return package[name]

    return get, lambda: sorted({*package, *package["__all__"]})
