"""Whether two runs gave an example the same values, up to rounding."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from outsan.plain.tree import leaves, map_leaves

Example = dict[str, Any]

# What float32 arithmetic loses over the layers of a model, with room to spare: its own epsilon is 1.2e-7.
FULL_PRECISION = 1e-5
_HALF, _BRAIN = torch.finfo(torch.float16).eps, torch.finfo(torch.bfloat16).eps  # TF32 rounds as float16.
_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def rounding(trainer: Any) -> float:
    """The relative error of the coarsest arithmetic in the trainer's step."""
    args, model, mixed = trainer.args, trainer.model, trainer.accelerator.mixed_precision
    errors = [FULL_PRECISION, *map(_rounding_of, {weight.dtype for weight in model.parameters()})]
    if args.bf16 or mixed in ("bf16", "fp8"):
        errors.append(_BRAIN)
    if args.fp16 or mixed == "fp16" or _may_use_tf32(model):
        errors.append(_HALF)
    return max(errors)


def _rounding_of(dtype: torch.dtype) -> float:
    """Quantized weights are computed with in 16 bits."""
    return min(torch.finfo(dtype).eps, _BRAIN) if dtype.is_floating_point else _BRAIN


def _may_use_tf32(model: nn.Module) -> bool:
    if not any(weight.is_cuda for weight in model.parameters()):
        return False
    matmul = torch.backends.cuda.matmul
    # From torch 2.9, reading `allow_tf32` raises once `fp32_precision` has been set.
    allowed = matmul.fp32_precision == "tf32" if hasattr(matmul, "fp32_precision") else matmul.allow_tf32
    return allowed or any(isinstance(module, _CONVOLUTIONS) for module in model.modules())  # cuDNN's default.


class Agreement:
    """Compares the values of examples.

    Attributes:
        coarse: The arithmetic is coarser than float32, so that rounding often changes a generated token.
    """

    def __init__(self, error: float, labels: Iterable[str]) -> None:
        self._error, self._labels = error, {*labels, "label_count"}
        self.coarse = error > FULL_PRECISION

    def predictions(self, example: Example) -> Example:
        """The values that the model has made, but for the loss."""
        return {name: value for name, value in example.items() if name not in (*self._labels, "loss")}

    def has_scores(self, example: Example) -> bool:
        """Whether any prediction is a float, and not a class or a token."""
        found = leaves(self.predictions(example))
        return any(isinstance(leaf, Tensor) and leaf.is_floating_point() for leaf in found)

    def differences(self, one: Example, other: Example) -> list[str]:
        """The names of the values that both have, and that differ by more than rounding."""
        # Rounding reorders the indices of near ties. Where scores come with them, those tell more.
        swapped = 1.0 if self.coarse and self.has_scores(one) else 0.05 + 10 * self._error
        return [
            name
            for name, value in one.items()
            if name in other and not self._same(value, other[name], 0 if name in self._labels else swapped)
        ]

    def _same(self, one: Any, other: Any, swapped: float) -> bool:
        if _form(one) != _form(other):
            return False
        pairs = zip(leaves(one), leaves(other), strict=True)
        return all(self._close(*pair, swapped) for pair in pairs if isinstance(pair[0], Tensor))

    def _close(self, one: Tensor, other: Tensor, swapped: float) -> bool:
        if not one.is_floating_point():
            return int((one != other).sum()) <= swapped * one.numel()
        error = max(self._error, _rounding_of(one.dtype))
        one, other = one.float(), other.float()
        if not (one.sum() + other.sum()).isfinite():
            # Masks are made of infinities, or of the largest numbers. Rounding moves those of top-k sampling.
            usual = (one.abs() < 1e30, other.abs() < 1e30)
            if not self._close(*usual, swapped):
                return False
            one, other = (each[usual[0] & usual[1]] for each in (one, other))
        if not one.numel():
            return True
        # Errors from the layers scale with the spread of the values, and the last rounding with their size.
        # The two are far apart in GPT-2's logits. A value near 0 is a difference of larger ones.
        spread, mean = (float(each) * one.numel() ** 0.5 for each in torch.std_mean(one, correction=0))
        return bool(torch.dist(one, other) <= error * (8 * max(spread, 1) + 2 * abs(mean)))


def _form(value: Any) -> Any:
    return map_leaves(lambda leaf: (leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf, value)


def distance(one: Example, other: Example) -> float:
    """How far apart the values are that both have: 0 if they are equal, and up to 1 for each tensor."""
    total = 0.0
    for name in sorted(one.keys() & other.keys()):
        if _form(one[name]) != _form(other[name]):
            total += 1
            continue
        for first, second in zip(leaves(one[name]), leaves(other[name]), strict=True):
            if isinstance(first, Tensor) and first.is_floating_point():
                a, b = (each.double().nan_to_num(0, 0, 0) for each in (first, second))
                total += float(((a - b).norm() / (a.norm() + b.norm())).nan_to_num(0))
            elif isinstance(first, Tensor) and first.numel():
                total += float((first != second).double().mean())
    return total
