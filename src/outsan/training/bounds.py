"""Index errors on a GPU, raised as on a CPU.

There, an index out of range trips a device-side assert, after which no kernel runs in that process.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from outsan.training.options import IGNORED


class CheckedIndices(TorchFunctionMode):
    """Within this context, lookups, indexing and class losses check indices before their kernel runs."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if check := _CHECKS.get(func):
            check(*args, **kwargs)
        return func(*args, **kwargs)


def _require(indices: Tensor, size: int, message: str, *, from_the_end: bool = False) -> None:
    # The values of a meta tensor, or of a sharded one, are not at hand.
    if type(indices) in (Tensor, torch.nn.Parameter) and not indices.is_meta:
        outside = indices[(indices < (-size if from_the_end else 0)) | (indices >= size)]
        if len(outside):
            raise IndexError(message.format(index=int(outside[0]), size=size))


_OUT_OF_BOUNDS = "index {index} is out of bounds for a dimension with size {size}"

# Each check names its parameters as torch does, since a model may pass them by keyword.


def _embedding(input: Tensor, weight: Tensor, *_: Any, **__: Any) -> None:
    _require(input, len(weight), "index out of range in self")


def _class_loss(input: Tensor, target: Tensor, *_: Any, ignore_index: int = IGNORED, **__: Any) -> None:
    if not target.is_floating_point():
        classes = input.shape[min(input.ndim - 1, 1)]
        _require(target.where(target != ignore_index, 0), classes, "Target {index} is out of bounds.")


def _one_hot(input: Tensor, num_classes: int = -1) -> None:
    if num_classes >= 0:
        _require(input, num_classes, _OUT_OF_BOUNDS)


def _along_a_dimension(input: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> None:
    _require(index, input.shape[dim] if input.ndim else 1, _OUT_OF_BOUNDS)


def _subscript(tensor: Tensor, subscript: Any, *_: Any) -> None:
    parts = subscript if isinstance(subscript, tuple) else (subscript,)
    taken = [_dimensions(part) for part in parts]
    dim = 0
    for part, dimensions in zip(parts, taken, strict=True):
        if isinstance(part, list) and all(type(each) is int for each in part):
            part = torch.tensor(part, dtype=torch.long, device="cpu")
        if isinstance(part, Tensor) and part.dtype in (torch.int32, torch.int64) and dim < tensor.ndim:
            _require(part, tensor.shape[dim], _OUT_OF_BOUNDS, from_the_end=True)
        dim += tensor.ndim - sum(taken) if part is Ellipsis else dimensions


def _dimensions(part: Any) -> int:
    """How many dimensions a part of a subscript selects from."""
    if isinstance(part, Tensor) and part.dtype in (torch.bool, torch.uint8):
        return part.ndim
    return int(not (part is None or part is Ellipsis or isinstance(part, bool)))


_ALONG = ("gather", "index_add", "index_copy", "index_select", "scatter", "scatter_add", "scatter_reduce")
_CHECKS: dict[Any, Callable[..., None]] = {
    functional.embedding: _embedding,
    functional.embedding_bag: _embedding,
    functional.cross_entropy: _class_loss,
    functional.nll_loss: _class_loss,
    functional.one_hot: _one_hot,
    Tensor.__getitem__: _subscript,
    Tensor.__setitem__: _subscript,
    **{getattr(owner, name): _along_a_dimension for owner in (torch, Tensor) for name in _ALONG},
    **{getattr(Tensor, f"{name}_"): _along_a_dimension for name in _ALONG if hasattr(Tensor, f"{name}_")},
}
