"""Stacks small batches of one shape, which cost more to keep and join one by one than to copy."""

from __future__ import annotations

import torch
from torch import Tensor

from outsan.collect.outline import Examples, Form, Outline
from outsan.plain.tree import leaves

_BYTES = 512 << 10
_FEWEST, _MOST = 8, 64


class Tray:
    """Room for some batches with exactly the outline of one."""

    def __init__(self, outline: Outline, capacity: int) -> None:
        self.outline, self._capacity = outline, capacity
        self.count = 0
        with torch.inference_mode(False):
            self._stacks = [
                torch.empty((capacity, *shape), dtype=dtype, device="cpu") for shape, dtype in outline.forms
            ]

    @classmethod
    def for_more_like(cls, outline: Outline) -> Tray | None:
        """A tray, if batches like this one are small, and mean the same when they are stacked."""
        capacity = min(_BYTES // max(sum(form.nbytes for form in outline.forms), 1), _MOST)
        by_example = outline.positions is not None or Examples in map(type, leaves(outline.skeleton))
        return None if by_example or capacity < _FEWEST else cls(outline, capacity)

    def take(self, outline: Outline, tensors: list[Tensor]) -> bool:
        """Copy a batch in, if it fits and there is room."""
        if self.count == self._capacity or outline != self.outline:
            return False
        for stack, tensor in zip(self._stacks, tensors, strict=True):
            stack[self.count].copy_(tensor)
        self.count += 1
        return True

    def contents(self) -> tuple[Outline, list[Tensor]]:
        """The batches taken, as one."""
        filled = [stack[: self.count] for stack in self._stacks]
        tensors = [stack.flatten(0, 1) if stack.ndim > 1 else stack for stack in filled]
        return self.outline._replace(forms=[Form(tuple(t.shape), t.dtype) for t in tensors]), tensors
