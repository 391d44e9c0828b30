"""Samples of weights, which stand in for a second copy of the model. Weights may be sharded over ranks."""

from __future__ import annotations

import math
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import nn

_SAMPLED = 1024
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\.")


class Sample(NamedTuple):
    """About a thousand values from all over a tensor, in float32, and that tensor's shape and dtype."""

    values: torch.Tensor
    shape: tuple[int, ...]
    dtype: torch.dtype

    @classmethod
    def of(cls, tensor: torch.Tensor) -> Sample:
        values = spread(tensor.detach()).to("cpu", torch.float32, copy=True)
        return cls(values, tuple(tensor.shape), tensor.dtype)

    def distance(self, other: Sample | None) -> float:
        """Relative to the larger of the two, or infinite if the shapes differ."""
        if other is None or other.shape != self.shape:
            return math.inf
        one, two = (each.values.nan_to_num(0, 0, 0).double() for each in (self, other))
        return float((one - two).norm() / max(one.norm(), two.norm(), 1e-30))

    def equals(self, other: Sample | None) -> bool:
        """Whether they differ by no more than the coarser dtype rounds."""
        dtypes = [each.dtype for each in (self, other) if each and each.dtype.is_floating_point]
        return self.distance(other) <= max((torch.finfo(each).eps for each in dtypes), default=0)


def spread(tensor: torch.Tensor) -> torch.Tensor:
    """The values that are sampled: a view, if the tensor is contiguous."""
    return tensor.flatten()[:: tensor.numel() // _SAMPLED | 1]  # An odd stride does not keep to one column.


def plain_name(name: str) -> str:
    """A weight's name without the parts that compiling, checkpointing and FSDP add."""
    return _WRAPPERS.sub("", name)


def weights_of(model: nn.Module, buffers: bool = False) -> dict[str, torch.Tensor]:
    """The weights that can be sampled, by plain name. With `buffers`, tied weights have all their names."""
    named = model.named_parameters(remove_duplicate=not buffers)
    # Other subclasses are quantised, and their values are no numbers.
    kinds = ("Tensor", "Parameter", "DTensor")
    return {
        plain_name(name): tensor
        for name, tensor in chain(named, model.named_buffers() if buffers else ())
        if type(tensor).__name__ in kinds and not (tensor.is_meta or tensor.is_sparse or tensor.is_complex())
    }


def innermost(optimizer: Any) -> Any:
    """DeepSpeed wraps an optimizer, and accelerate does so in each call of `train`."""
    return innermost(optimizer.optimizer) if hasattr(optimizer, "optimizer") else optimizer


def held_by(optimizer: Any) -> dict[int, dict[str, Any]]:
    """For the id of each weight that an optimizer holds, that weight's group."""
    return {
        id(weight): group for group in getattr(optimizer, "param_groups", ()) for weight in group["params"]
    }


def size_of(weight: torch.Tensor) -> int:
    """The number of values in the whole weight, of which ZeRO-3 leaves none in the tensor."""
    return getattr(weight, "ds_numel", weight.numel())


def is_sharded(model: nn.Module) -> bool:
    return any(hasattr(each, "full_tensor") or hasattr(each, "ds_tensor") for each in model.parameters())


def local(tensor: Any) -> Any:
    """The part of a tensor that this rank holds."""
    return tensor.to_local() if hasattr(tensor, "to_local") else getattr(tensor, "ds_tensor", tensor)


def local_samples(tensors: Mapping[str, torch.Tensor]) -> dict[str, Sample]:
    return {name: Sample.of(local(tensor)) for name, tensor in tensors.items()}


def whole_sample(tensor: Any) -> Sample:
    """Every rank has to call this for a sharded tensor."""
    if hasattr(tensor, "ds_tensor"):
        with sys.modules["deepspeed"].zero.GatheredParameters(tensor):
            return Sample.of(tensor)
    return Sample.of(tensor.detach().full_tensor() if hasattr(tensor, "full_tensor") else tensor)


@contextmanager
def editing(weight: Any) -> Iterator[torch.Tensor]:
    """Gives the whole of a weight, to change in place. Every rank has to make the same change."""
    with torch.no_grad():
        if hasattr(weight, "full_tensor"):
            yield (whole := weight.full_tensor())
            distribute = sys.modules["torch.distributed.tensor"].distribute_tensor
            weight.copy_(distribute(whole, weight.device_mesh, weight.placements))
        elif hasattr(weight, "_hp_mapping") or hasattr(weight, "_z3_optimizer"):
            # Each of DeepSpeed's steps overwrites the weight with its own copy in float32.
            utils = sys.modules["deepspeed.utils"]
            yield (whole := utils.safe_get_full_fp32_param(weight))
            utils.safe_set_full_fp32_param(weight, whole)
        else:
            yield (whole := weight.data.contiguous())
            weight.copy_(whole)
