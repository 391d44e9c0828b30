"""The assertion that a value is plain."""

from __future__ import annotations

import torch


def assert_plain(value: object) -> None:
    """Assert that `value` is a tensor, or an exact `dict`, `tuple` or `list` of plain values.

    Subclasses are not plain: neither a `Parameter`, nor a named tuple, nor a `ModelOutput`.

    Raises:
        AssertionError: Names the path of the first value that is not plain.
    """
    __tracebackhide__ = True
    # A stack, so that depth alone cannot fail. Each entry holds the ids of the containers above it.
    pending: list[tuple[object, tuple[str, ...], tuple[int, ...]]] = [(value, (), ())]
    while pending:
        item, path, above = pending.pop()
        if type(item) is torch.Tensor:
            continue
        place = f"`{'.'.join(path)}`" if path else "The value"
        if type(item) is dict:
            children = list(item.items())
        elif type(item) is tuple or type(item) is list:
            children = list(enumerate(item))
        else:
            found = "None" if item is None else f"of type {type(item).__name__}"
            raise AssertionError(
                f"{place} is {found}, not a tensor or an exact dict, tuple or list. "
                "Pass the value through outsan.sanitize."
            )
        if id(item) in above:
            raise AssertionError(f"{place} contains itself. Remove the cycle.")
        pending += [(child, (*path, str(key)), (*above, id(item))) for key, child in reversed(children)]
