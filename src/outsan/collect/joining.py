"""Carries out a plan: copies each batch's tensors to their rows of the result, and pads them."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from outsan.collect.dtypes import padding
from outsan.collect.outline import Outline, dissect
from outsan.collect.plan import Plan
from outsan.paths import Keys
from outsan.plain.tree import Plain, map_leaves


class Join:
    """Fills `targets`, the result's tensors, one source tensor at a time and in any order."""

    def __init__(self, plan: Plan, outlines: Sequence[Outline], targets: list[Tensor], pad: float) -> None:
        self._routes = plan.routes
        self._outlines = outlines
        self._targets = [target if target.ndim else target.view(1) for target in targets]
        self._pad = pad

    def window(self, batch: int, number: int) -> Tensor | None:
        """The memory that a tensor will fill, if it is one stretch that the tensor can be received into."""
        route, form = self._routes[batch][number], self._outlines[batch].forms[number]
        if route is None or len(route.moves) != 1:
            return None
        [(_, row, rows)] = route.moves
        window = self._targets[route.leaf][row : row + rows]
        return window if (window.shape, window.dtype) == form else None

    def put(self, batch: int, number: int, tensor: Tensor) -> None:
        """Copy a tensor's rows to their places."""
        route = self._routes[batch][number]
        if route is None:
            return
        target, shape = self._targets[route.leaf], tensor.shape
        ragged = shape[1:] != target.shape[1:]
        for start, row, rows in route.moves:
            region = target[row : row + rows]
            if ragged:
                # Through a tensor, as `fill_` is missing for some dtypes on old torch.
                region.copy_(torch.tensor(padding(self._pad, target.dtype), dtype=target.dtype, device="cpu"))
                region = _corner(region, shape)
            region.copy_(tensor[start : start + rows] if shape and rows != shape[0] else tensor)

    def parts(self, batch: int, number: int, tensor: Tensor) -> list[Tensor]:
        """A tensor that has been put, as pieces in row order that do not hold on to its memory."""
        route = self._routes[batch][number]
        if route is None or not tensor.ndim:
            return [tensor.clone()]
        parts, done = [], 0
        for start, row, rows in sorted(route.moves):
            if start > done:
                parts.append(tensor[done:start].clone())
            parts.append(_corner(self._targets[route.leaf][row : row + rows], tensor.shape))
            done = start + rows
        return parts if parts and done == len(tensor) else [*parts, tensor[done:].clone()]


def _corner(region: Tensor, shape: torch.Size) -> Tensor:
    return region if region.shape[1:] == shape[1:] else region[(slice(None), *map(slice, shape[1:]))]


def assemble(plan: Plan, tensors: list[Tensor]) -> Plain:
    """The result of a plan, given its tensors."""
    return map_leaves(tensors.__getitem__, plan.skeleton)


def allocate_beside(plan: Plan, batch: int, tensors: list[Tensor]) -> list[Tensor]:
    """The result's tensors, each on the device of the tensor that `batch` gives it, or else of its first."""
    devices = {route.leaf: t.device for route, t in zip(plan.routes[batch], tensors, strict=True) if route}
    usual = tensors[0].device if tensors else torch.device("cpu")
    return [
        torch.empty(shape, dtype=dtype, device=devices.get(leaf, usual))
        for leaf, (shape, dtype) in enumerate(plan.forms)
    ]


def join(batches: Sequence[Plain], names: Sequence[str], lists: Sequence[Keys], pad: float) -> Plain:
    """Join batches that are at hand, where they are."""
    outlines, tensors = zip(*(dissect(batch, lists) for batch in batches), strict=True)
    plan = Plan(outlines, names.__getitem__)
    targets = allocate_beside(plan, 0, tensors[0])
    joining = Join(plan, outlines, targets, pad)
    for batch, own in enumerate(tensors):
        for number, tensor in enumerate(own):
            joining.put(batch, number, tensor)
    return assemble(plan, targets)
