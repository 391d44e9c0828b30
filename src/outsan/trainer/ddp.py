"""Keeps DistributedDataParallel from rewriting a model's constants.

DDP broadcasts every buffer in place before each forward. Autograd counts that as a change, so a second
forward spoils whatever the first saved for backward, such as BERT's `position_ids`. torch 2.2 and 2.5 raise;
2.13 hides the write from autograd.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import TypeVar

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from outsan.errors import OutsanTypeError

Model = TypeVar("Model", bound=nn.Module)

# DDP reads the first from the module that it wraps, once, and the second from itself, before each forward.
_ON_MODULE = "_ddp_params_and_buffers_to_ignore"
_ON_WRAPPER = "parameters_to_ignore"


def ddp_safe(model: Model) -> Model:
    """Let `model` run several forwards before one backward under DistributedDataParallel.

    DDP stops broadcasting the model's constants: non-persistent buffers, which torch defines as no part of
    a module's state, and tables of positions. State such as BatchNorm's statistics is still synchronised,
    and checkpoints do not change.

    Args:
        model: The module that DDP wraps or will wrap, so call this after adding PEFT adapters or compiling.
            The DDP wrapper itself is accepted too.

    Returns:
        `model`.
    """
    protect(model)
    return model


def protect(model: nn.Module) -> Callable[[], None]:
    """Do what `ddp_safe` does, and return the function that undoes it."""
    if not isinstance(model, nn.Module):
        raise OutsanTypeError(
            f"ddp_safe takes a torch.nn.Module, not a {type(model).__name__}. "
            "For a trainer, pass trainer.model or call outsan.patch(trainer)."
        )
    wrapped = isinstance(model, DistributedDataParallel)
    attribute = _ON_WRAPPER if wrapped else _ON_MODULE
    ignored = list(getattr(model, attribute, ()))
    added = [
        name for name in constants(model.get_submodule("module" if wrapped else "")) if name not in ignored
    ]
    if not added:
        return _nothing

    before = {attribute: vars(model)[attribute]} if attribute in vars(model) else {}
    _set(model, attribute, {attribute: {*ignored, *added} if wrapped else [*ignored, *added]})
    return partial(_set, model, attribute, before)  # Unlike a closure, this is pickled with a trainer.


def _nothing() -> None:
    pass


def _set(model: nn.Module, attribute: str, values: dict[str, object]) -> None:
    # Not setattr: a compiled module passes that on to the module inside, whose buffers have other names.
    vars(model).pop(attribute, None)
    vars(model).update(values)
    # The wrapper refreshes its list of buffers only once it has decided to broadcast, and fails on none.
    if isinstance(model, DistributedDataParallel):
        model._assign_modules_buffers()  # type: ignore[no-untyped-call]


def broadcast_buffers(model: nn.Module) -> dict[str, torch.Tensor]:
    """The buffers that DDP would rewrite before each forward of `model`."""
    ignored = set(getattr(model, _ON_MODULE, ()))
    return {name: buffer for name, buffer in model.named_buffers() if name not in ignored}


def constants(model: nn.Module) -> list[str]:
    """The names of the buffers that every rank computes for itself."""
    names = []
    for name, buffer in model.named_buffers():
        owner, _, local_name = name.rpartition(".")
        if local_name in model.get_submodule(owner)._non_persistent_buffers_set or _counts_up(buffer):
            names.append(name)
    return names


def _counts_up(buffer: torch.Tensor) -> bool:
    # Remote code that was forked before transformers 4.31 still keeps `position_ids` in its checkpoints. A
    # single integer is no such table, but a counter like BatchNorm's `num_batches_tracked`.
    if buffer.dtype not in (torch.int32, torch.int64) or buffer.is_meta or buffer.numel() < 2:
        return False
    return torch.equal(
        buffer.flatten(), torch.arange(buffer.numel(), dtype=buffer.dtype, device=buffer.device)
    )
