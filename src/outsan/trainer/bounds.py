"""Index errors on a GPU, raised as on a CPU.

There, an index out of range trips a device-side assert, after which no kernel runs in that process.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from outsan.trainer.options import IGNORED
from outsan.undo import Overrides


class CheckedIndices(TorchFunctionMode):
    """Within this context, lookups, indexing and class losses check indices before their kernel runs."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if check := _CHECKS.get(func):
            check(*args, **kwargs)
        return func(*args, **kwargs)


@contextmanager
def checked_indices(model: nn.Module) -> Iterator[None]:
    """`CheckedIndices`, also in the threads that run `DataParallel`'s replicas, which inherit no mode."""
    mode, caller = CheckedIndices(), threading.get_ident()

    def enter(*_: object) -> None:
        if threading.get_ident() != caller:
            mode.__enter__()  # type: ignore[no-untyped-call]

    def leave(*_: object) -> None:
        if threading.get_ident() != caller:
            mode.__exit__(None, None, None)  # type: ignore[no-untyped-call]

    with mode, Overrides() as undo:
        if not isinstance(model, torch.jit.ScriptModule):
            undo.on_exit(model.register_forward_pre_hook(enter, prepend=True).remove)
            undo.on_exit(model.register_forward_hook(leave, always_call=True).remove)
        yield


def _has_values(tensor: Tensor) -> bool:
    """The values of a meta tensor, or of a sharded one, are not at hand."""
    return type(tensor) in (Tensor, nn.Parameter) and not tensor.is_meta


def _require(indices: Tensor, size: int, message: str, *, from_the_end: bool = False) -> None:
    if _has_values(indices):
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


def _fill(input: Tensor, dim: int, index: Tensor, *_: Any, **__: Any) -> None:
    _require(index, input.shape[dim] if input.ndim else 1, _OUT_OF_BOUNDS, from_the_end=True)


def _take(input: Tensor, index: Tensor, **_: Any) -> None:
    _require(index, input.numel(), _OUT_OF_BOUNDS, from_the_end=True)


def _put(input: Tensor, indices: Any, *_: Any, **__: Any) -> None:
    _subscript(input, tuple(indices))


def _masked_scatter(input: Tensor, mask: Tensor, source: Tensor) -> None:
    """Multimodal models put an image's features in place of its tokens with this."""
    places = mask & torch.ones_like(input, dtype=torch.bool)
    if _has_values(places) and (wanted := int(places.sum())) > source.numel():
        raise IndexError(f"masked_scatter has {source.numel()} values for {wanted} places")


def _binary_loss(input: Tensor, target: Tensor, *_: Any, **__: Any) -> None:
    """Its kernel asserts too, though not on an index. A NaN fails."""
    for name, values in (("input", input), ("target", target)):
        if _has_values(values) and not ((values >= 0) & (values <= 1)).all():
            raise RuntimeError(f"all elements of {name} should be between 0 and 1")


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
    return 0 if part is None or part is Ellipsis or isinstance(part, bool) else 1


_ALONG = ("gather", "index_add", "index_copy", "index_select", "scatter", "scatter_add", "scatter_reduce")
# Each of these is a function of torch and a method, and most are an in-place method too.
_BY_NAME: dict[str, Callable[..., None]] = {
    **dict.fromkeys(_ALONG, _along_a_dimension),
    "index_fill": _fill,
    "index_put": _put,
    "masked_scatter": _masked_scatter,
    "take": _take,
}
_CHECKS: dict[Any, Callable[..., None]] = {
    functional.embedding: _embedding,
    functional.embedding_bag: _embedding,
    functional.cross_entropy: _class_loss,
    functional.nll_loss: _class_loss,
    functional.binary_cross_entropy: _binary_loss,
    functional.one_hot: _one_hot,
    Tensor.__getitem__: _subscript,
    Tensor.__setitem__: _subscript,
    **{getattr(owner, name): check for owner in (torch, Tensor) for name, check in _BY_NAME.items()},
    **{getattr(Tensor, f"{name}_"): check for name, check in _BY_NAME.items() if hasattr(Tensor, f"{name}_")},
}
