"""Runs generation in the trainer's mixed precision."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import chain
from typing import Any

from torch import Tensor, nn


@contextmanager
def generation_autocast(trainer: Any, model: nn.Module, inputs: Iterable[Any]) -> Iterator[None]:
    """The trainer's autocast, if `model` needs one to generate from `inputs`.

    accelerate puts only the outermost `forward` under autocast, and `generate` goes round that for an encoder
    and for PEFT. Where all dtypes agree this does no harm, and autocast would only change the tokens.
    """
    tensors = chain(model.parameters(), (value for value in inputs if isinstance(value, Tensor)))
    if len({tensor.dtype for tensor in tensors if tensor.is_floating_point()}) < 2:
        yield
        return
    autocast = trainer.accelerator.autocast()
    autocast.__enter__()
    try:
        with trainer.autocast_smart_context_manager():  # In 4.x the trainer has its own, for the CPU.
            yield
    finally:
        # Shown an exception, accelerate 0.26 would never leave autocast.
        autocast.__exit__(None, None, None)
