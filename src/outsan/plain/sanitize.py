"""`sanitize`: any output as plain nested tensors."""

from __future__ import annotations

from typing import Any, Literal

from torch import Tensor

from outsan import paths
from outsan.errors import OutsanValueError, UnsupportedCacheError
from outsan.paths import Paths, dotted, place
from outsan.plain import limits
from outsan.plain.nodes import Cached, Unknown, unfold
from outsan.plain.select import Selection
from outsan.plain.tensors import Device, arange, parse_device, transfer
from outsan.plain.tree import Plain, leaves, refill

# The limits take a pass of their own, so it is made only for an output that is this deep or this large.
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
        keep: The path or paths to keep, such as `"hidden_states.-1"`. Each must be there.
        drop: The path or paths to leave out. It wins over `keep`.
        detach: Cut the tensors off from the autograd graph.
        copy: Give each tensor contiguous storage of its own. Without it, tensors may be views.
        device: Move the tensors there.
        unknown: `"drop"` treats a value with no form as a tensor as `None`.

    Returns:
        A plain value: a tensor, or a dict, tuple or list of plain values.

    Raises:
        UnsupportedValueError: A value has no form as a tensor.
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

    # Nothing is copied until the whole output is known to be good, and then all of it at once.
    as_found = not copy and device is None
    walk = _Walk(output, selected, cache == "legacy", unknown == "drop", detach and as_found)
    try:
        plain = walk.convert(selected, 0)
    except _Fault as fault:
        raise fault.located() from fault.__cause__
    if plain is None:
        return ()
    if as_found:
        return plain
    return refill(plain, transfer(leaves(plain), copy=copy, detach=detach, device=device))


class _Fault(Exception):
    """Carries a problem up through the walk, gathering its path, so that a good output pays for no path."""

    def __init__(self, problem: Unknown | UnsupportedCacheError) -> None:
        self.problem = problem
        self.keys: tuple[object, ...] = ()

    def located(self) -> Exception:
        if isinstance(self.problem, Unknown):
            cure = f"drop={dotted(self.keys)!r} or " if self.keys else ""
            return self.problem.error(self.keys, f"leave it out with sanitize's {cure}unknown='drop'")
        return UnsupportedCacheError(f"Cannot convert the cache at {place(self.keys)}. {self.problem}")


class _Walk:
    __slots__ = ("budget", "detach", "legacy", "lenient", "output", "selected", "within_limits")

    def __init__(self, output: Any, selected: Any, legacy: bool, lenient: bool, detach: bool) -> None:
        self.output = output
        self.selected = selected
        self.legacy = legacy
        self.lenient = lenient
        self.detach = detach
        self.budget = _USUAL_VALUES
        self.within_limits = False

    def convert(self, value: Any, depth: int) -> Plain:
        """The plain form of `value`, or None. The loops are written out, as this is the hot path."""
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
                raise _Fault(error) from error.__cause__
            return self.convert(legacy, depth)
        if isinstance(node, Tensor):
            return node.detach() if self.detach else node
        if isinstance(node, range):
            return arange(node, beside=self.output)
        if isinstance(node, Unknown) and not self.lenient:
            raise _Fault(node)
        return None
