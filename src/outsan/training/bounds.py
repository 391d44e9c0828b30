"""Index errors on a GPU, raised as on a CPU.

There, an index out of range trips a device-side assert, after which no kernel runs in that process.
"""

from __future__ import annotations

from typing import Any

from torch import Tensor
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from outsan.training.options import IGNORED


class CheckedIndices(TorchFunctionMode):
    """Within this context, embeddings and class losses check their indices before their kernel runs."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is functional.embedding and len(_outside(args[0], len(args[1]))):
            raise IndexError("index out of range in self")
        if func in (functional.cross_entropy, functional.nll_loss) and not args[1].is_floating_point():
            scores, targets = args[:2]
            counted = targets[targets != kwargs.get("ignore_index", IGNORED)]
            if len(wrong := _outside(counted, scores.shape[min(scores.ndim - 1, 1)])):
                raise IndexError(f"Target {int(wrong[0])} is out of bounds.")
        return func(*args, **kwargs)


def _outside(indices: Tensor, size: int) -> Tensor:
    return indices[(indices < 0) | (indices >= size)]
