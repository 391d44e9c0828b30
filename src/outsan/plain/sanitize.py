"""`sanitize`: any output as plain nested tensors."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor

from outsan import paths
from outsan.errors import OutsanValueError, UnsupportedCacheError
from outsan.paths import Keys, Paths, dotted, place
from outsan.plain import failures, limits
from outsan.plain.nodes import Array, Cached, Unknown, unfold
from outsan.plain.select import Selection
from outsan.plain.tensors import Device, arange, first_device, parse_device, transfer
from outsan.plain.tree import Plain, leaves, refill

# Checking the limits takes an extra pass, so only an output that is this deep or this large is checked.
_USUAL_DEPTH = 16
_USUAL_VALUES = 250_000


def sanitize(
    output: Any,
    *,
    cache: Literal["drop", "legacy"] = "drop",
    keep: Paths | None = None,
    drop: Paths = (),
    detach: bool = True,
    copy: bool = True,
    device: Device | None = None,
    unknown: Literal["raise", "drop"] = "raise",
) -> Plain:
    """Turn a model's output into tensors inside exact dicts, tuples and lists. The output is not changed.

    Mappings, dataclasses and named tuples become dicts; numbers, arrays and ranges become tensors. `None` is
    left out of a dict, and becomes `()` elsewhere so that positions never shift.

    Args:
        output: Whatever the model returned.
        cache: `"drop"` treats a cache as `None`; `"legacy"` converts it as `to_legacy` does.
        keep: The path or paths to keep, such as `"hidden_states.-1"`. Each must exist.
        drop: The path or paths to leave out. It takes precedence over `keep`.
        detach: Detach the tensors from the autograd graph.
        copy: Give each tensor its own contiguous storage. If false, tensors may be views.
        device: The device to move the tensors to. MPS has no float64, so Python floats stay on the CPU.
        unknown: `"drop"` treats a value that cannot be converted to a tensor as `None`.

    Returns:
        A plain value: a tensor, or a dict, tuple or list of plain values.

    Raises:
        UnsupportedValueError: A value cannot be converted to a tensor.
        UnsupportedCacheError: A cache cannot be converted faithfully.
        OutsanError: An option or path is wrong, or the output has a cycle or is too deep or too large.
    """
    if cache != "drop" and cache != "legacy":
        raise OutsanValueError(f"cache is {cache!r}. Pass 'drop' or 'legacy'.")
    if unknown != "raise" and unknown != "drop":
        raise OutsanValueError(f"unknown is {unknown!r}. Pass 'raise' or 'drop'.")
    if type(detach) is not bool or type(copy) is not bool:
        raise OutsanValueError(f"detach is {detach!r} and copy is {copy!r}. Pass True or False for each.")
    if device is not None:
        device = parse_device(device)

    selected = output
    if keep is not None or drop != ():
        selection = Selection(output, legacy=cache == "legacy", drop=paths.parse(drop, "drop"))
        selected = selection.prune(None if keep is None else paths.parse(keep, "keep"))

    # Nothing is copied until the whole output is known to be convertible. Then all of it is copied at once.
    no_transfer = not copy and device is None
    walk = _Walk(output, selected, cache == "legacy", unknown == "drop", detach and no_transfer)
    try:
        plain = walk.convert(selected, 0)
    except _Fault as fault:
        raise fault.error_at(fault.keys) from fault.__cause__
    if plain is None:
        return ()
    if no_transfer:
        return plain
    try:
        return refill(plain, transfer(leaves(plain), copy=copy, detach=detach, device=device))
    except (RuntimeError, TypeError) as error:
        failures.raise_if_explained(error, plain, device)
        raise


class _Fault(Exception):
    """Carries a problem up through the walk and collects its path, so that a valid output builds no paths."""

    def __init__(self, error_at: Callable[[Keys], Exception]) -> None:
        self.error_at = error_at
        self.keys: Keys = ()


def _unknown_error(node: Unknown, keys: Keys) -> Exception:
    cure = f"drop={dotted(keys)!r} or " if keys else ""
    return node.error(keys, f"leave it out with sanitize's {cure}unknown='drop'")


def _cache_error(cause: str, keys: Keys) -> Exception:
    return UnsupportedCacheError(f"Cannot convert the cache at {place(keys)}. {cause}")


class _Walk:
    __slots__ = (
        "budget",
        "detach",
        "legacy",
        "lenient",
        "output",
        "range_device",
        "selected",
        "within_limits",
    )

    def __init__(self, output: Any, selected: Any, legacy: bool, lenient: bool, detach: bool) -> None:
        self.output = output
        self.selected = selected
        self.legacy = legacy
        self.lenient = lenient
        self.detach = detach
        self.budget = _USUAL_VALUES
        self.within_limits = False
        self.range_device: torch.device | None = None

    def convert(self, value: Any, depth: int) -> Plain:
        """The plain form of `value`, or None. The loops are written out, since this is the hot path."""
        node: Any = value if type(value) is tuple else unfold(value)
        cls = type(node)
        if cls is not dict and cls is not tuple and cls is not list:
            return self.convert_leaf(node, depth)

        self.budget -= len(node)
        if (self.budget < 0 or depth > _USUAL_DEPTH) and not self.within_limits:
            limits.enforce(self.selected, into_caches=self.legacy)
            self.within_limits = True

        detach = self.detach
        if cls is dict:
            fields = {}
            try:
                for key, child in node.items():
                    if type(child) is Tensor:
                        fields[key] = child.detach() if detach else child
                    elif (plain := self.convert(child, depth + 1)) is not None:
                        fields[key] = plain
            except _Fault as fault:
                fault.keys = (key, *fault.keys)
                raise
            return fields

        items: list[Plain] = []
        try:
            for child in node:
                if type(child) is Tensor:
                    items.append(child.detach() if detach else child)
                else:
                    plain = self.convert(child, depth + 1)
                    items.append(() if plain is None else plain)
        except _Fault as fault:
            fault.keys = (len(items), *fault.keys)
            raise
        return items if cls is list else tuple(items)

    def convert_leaf(self, node: Any, depth: int) -> Plain:
        if isinstance(node, Cached):
            if not self.legacy:
                return None
            try:
                legacy = node.legacy()
            except UnsupportedCacheError as error:
                raise _Fault(partial(_cache_error, str(error))) from error.__cause__
            return self.convert(legacy, depth)
        if isinstance(node, Tensor):
            return node.detach() if self.detach else node
        if isinstance(node, (range, Array)):
            try:
                return self.convert_range(node) if isinstance(node, range) else node.tensor()
            except (RuntimeError, MemoryError, OverflowError) as error:
                if not failures.is_allocation_failure(error):
                    raise
                raise _Fault(partial(failures.too_large, node, str(error))) from None
        if isinstance(node, Unknown) and not self.lenient:
            raise _Fault(partial(_unknown_error, node))
        return None

    def convert_range(self, numbers: range) -> Tensor:
        if self.range_device is None:
            self.range_device = first_device(self.output)
        return arange(numbers, self.range_device)
