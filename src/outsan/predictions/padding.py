"""Measures which dimensions of a value follow the length of the input, and cuts the padding from them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outsan.paths import Keys
from outsan.trainer.options import IGNORED

Shapes = dict[Keys, tuple[int, ...]]


class Span(NamedTuple):
    """One example along a padded axis of its batch: the padding before and after it, and the whole length."""

    left: int
    right: int
    length: int


def masks(inputs: Mapping[str, Any], encoder_decoder: bool) -> dict[str, Tensor]:
    """For each padded axis of a batch, where its real positions are."""
    found = {"input": inputs.get("attention_mask")}
    if encoder_decoder:
        labels = inputs.get("labels")
        by_label = labels.ne(IGNORED).flip(-1).cummax(-1)[0].flip(-1) if isinstance(labels, Tensor) else None
        found["target"] = inputs.get("decoder_attention_mask", by_label)
    return {axis: mask for axis, mask in found.items() if isinstance(mask, Tensor) and mask.ndim == 2}


def along(inputs: Mapping[str, Any], axis: str, encoder_decoder: bool) -> dict[str, Tensor]:
    """The inputs that are as long as the mask of `axis`."""
    mask = masks(inputs, encoder_decoder).get(axis)
    return {
        name: value
        for name, value in inputs.items()
        if mask is not None
        and isinstance(value, Tensor)
        and value.shape[:2] == mask.shape
        and value.ndim <= 3
        if (encoder_decoder and ("label" in name or name.startswith("decoder_"))) == (axis == "target")
    }


def spans(mask: Tensor) -> list[Span]:
    real, length = mask.cpu() != 0, mask.shape[1]
    left, right = ((side.cumsum(1) == 0).sum(1).tolist() for side in (real, real.flip(1)))
    return [
        Span(min(before, length - after), after, length) for before, after in zip(left, right, strict=True)
    ]


def may_hold(tensor: Tensor, span: Span) -> bool:
    """Whether an example's `tensor` is large enough to have an entry for each position, padding included."""
    sizes = [size for size in tensor.shape if size > 1]
    if not (sizes and (span.left or span.right)):
        return False
    # One longer vector holds classes or features. In a matrix, the model may have added positions of its own.
    return sizes[0] in (span.length - 1, span.length) if len(sizes) == 1 else max(sizes) >= span.length - 1


class PaddingRule(NamedTuple):
    """The shape of a value for one example: as it was alone, but for the dimensions that follow an axis.

    Attributes:
        follows: By dimension, the axis and how much longer than that the dimension is.
        irregular: Some dimension changes with the padding in another way, as after a strided convolution.
    """

    shape: tuple[int, ...]
    follows: dict[int, tuple[str, int]]
    irregular: bool

    def having_seen(self, shape: tuple[int, ...], axis: str, length: int, new_length: int) -> PaddingRule:
        """The rule, given that the value had `shape` when `axis` went from `length` to `new_length`."""
        changes = [new - old for new, old in zip(shape, self.shape, strict=False)]
        following = [dim for dim, grown in enumerate(changes) if grown and grown == new_length - length]
        follows = self.follows | {dim: (axis, self.shape[dim] - length) for dim in following}
        unexplained = any(grown and dim not in following for dim, grown in enumerate(changes))
        return PaddingRule(self.shape, follows, self.irregular or unexplained)

    def explains(self, tensor: Tensor, own: Mapping[str, Span]) -> bool:
        """Whether it is known where the padding of this tensor is."""
        if tensor.ndim != len(self.shape) or (
            self.irregular and any(s.left or s.right for s in own.values())
        ):
            return False
        for dim, size in enumerate(tensor.shape):
            if dim not in self.follows:
                known = size == self.shape[dim]
            else:
                axis, extra = self.follows[dim]
                # Positions of the model's own could come before the padding or after it.
                known = (
                    axis in own and size == own[axis].length + extra and not (own[axis].left and extra > 0)
                )
            if not known:
                return False
        return True

    def cut(self, tensor: Tensor, own: Mapping[str, Span]) -> Tensor:
        for dim, (axis, extra) in self.follows.items():
            if axis in own and tensor.shape[dim : dim + 1] == (own[axis].length + extra,):
                left = own[axis].left if extra <= 0 else 0
                unpadded = slice(left, max(tensor.shape[dim] - own[axis].right, 0))
                tensor = tensor[(*[slice(None)] * dim, unpadded)]
        return tensor


def measure(
    alone: tuple[dict[str, int], Shapes],
    probe: Callable[[Resize], tuple[dict[str, int], Shapes]],
    widths: Mapping[str, int],
) -> tuple[dict[Keys, PaddingRule], dict[str, str]]:
    """The rules of one example's values, from running it with each axis made longer or shorter.

    Args:
        alone: The lengths of the example's axes, and its shapes.
        probe: Gives the same for the example resized.
        widths: Lengths of the axes that the model is known to take.

    Returns:
        The rules, and the error for each axis that could not be resized.
    """
    lengths, shapes = alone
    rules = {keys: PaddingRule(shape, {}, False) for keys, shape in shapes.items()}
    failures: dict[str, str] = {}
    for axis, length in lengths.items():
        step = length // 4 + 1
        # Longer may exceed the model's positions, and shorter may lose an end token. Labels may have this
        # length by chance.
        changes = (step, -step) if length + step <= widths.get(axis, 0) else (-step, step)
        resizes = (Resize(axis, change, labels) for labels in (True, False) for change in changes)
        for resize in (each for each in resizes if length + each.change > 0):
            try:
                new_lengths, new_shapes = probe(resize)
            except Exception as error:
                failures.setdefault(axis, f"{type(error).__name__}: {error}")
                continue
            failures.pop(axis, None)
            for keys, rule in rules.items():
                rules[keys] = rule.having_seen(new_shapes.get(keys, ()), axis, length, new_lengths[axis])
            break
    return rules, failures


class Resize(NamedTuple):
    """A change to the length of one axis of a batch."""

    axis: str
    change: int
    with_labels: bool

    def apply(self, inputs: Mapping[str, Any], encoder_decoder: bool, on_the_left: bool) -> dict[str, Any]:
        """With `on_the_left`, the input is padded there, as a decoder needs in order to generate."""
        resized = dict(inputs)
        for name, value in along(inputs, self.axis, encoder_decoder).items():
            if self.with_labels or "label" not in name:
                rows, length, *rest = value.shape
                more = value.new_full((rows, max(self.change, 0), *rest), IGNORED if "label" in name else 0)
                parts = [value[:, : length + self.change], more]
                resized[name] = torch.cat(parts[::-1] if on_the_left else parts, 1)
        return resized
