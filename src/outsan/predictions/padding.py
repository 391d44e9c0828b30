"""Measures which dimensions of a value follow the length of the input, and cuts the padding from them."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outsan.paths import Keys
from outsan.training.options import IGNORED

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


def spans(mask: Tensor) -> list[Span]:
    real, length = mask.cpu() != 0, mask.shape[1]
    left, right = ((side.cumsum(1) == 0).sum(1).tolist() for side in (real, real.flip(1)))
    return [
        Span(before, min(after, length - before), length) for before, after in zip(left, right, strict=True)
    ]


class Rule(NamedTuple):
    """The shape of a value for one example: as it was alone, but for the dimensions that follow an axis.

    Attributes:
        follows: By dimension, the axis and how much longer than that the dimension is.
        irregular: Some dimension changes with the padding in another way, as after a strided convolution.
    """

    shape: tuple[int, ...]
    follows: dict[int, tuple[str, int]]
    irregular: bool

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
                tensor = tensor[
                    (*[slice(None)] * dim, slice(left, max(tensor.shape[dim] - own[axis].right, 0)))
                ]
        return tensor


def measure(
    collate: Callable[[], Any],
    probe: Callable[[Callable[[], Any]], tuple[dict[str, int], Shapes]],
    encoder_decoder: bool,
    on_the_left: bool,
    warn: Callable[..., None],
) -> dict[Keys, Rule]:
    """Run one example as it is, and then with each axis made longer or shorter.

    Args:
        collate: Gives the batch of that example alone.
        probe: Runs the batch that a function gives, and returns the lengths of its axes and its shapes.
        on_the_left: Pad the input there, as a decoder needs in order to generate.
    """
    lengths, shapes = probe(collate)
    rules = {keys: Rule(shape, {}, False) for keys, shape in shapes.items()}
    for axis, length in lengths.items():
        step, failure = length // 4 + 1, ""
        # Longer may exceed the model's positions, and shorter may lose an end token. Labels may have this
        # length by chance.
        for change, with_labels in ((step, True), (-step, True), (step, False)):
            resize = partial(_resized, collate, axis, change, with_labels, encoder_decoder, on_the_left)
            try:
                new_lengths, new_shapes = probe(resize)
                break
            except Exception as error:
                failure = failure or f"{type(error).__name__}: {error}"
        else:
            warn("unmeasured padding", error=failure)
            continue
        for keys, rule in rules.items():
            changes = [new - old for new, old in zip(new_shapes.get(keys, ()), rule.shape, strict=False)]
            following = [dim for dim, grown in enumerate(changes) if grown == new_lengths[axis] - length != 0]
            follows = rule.follows | {dim: (axis, rule.shape[dim] - length) for dim in following}
            rules[keys] = Rule(
                rule.shape, follows, rule.irregular or len(following) < sum(map(bool, changes))
            )
    return rules


def _resized(
    collate: Callable[[], Any],
    axis: str,
    change: int,
    with_labels: bool,
    encoder_decoder: bool,
    on_the_left: bool,
) -> dict[str, Any]:
    inputs = dict(collate())
    length = masks(inputs, encoder_decoder)[axis].shape[1]
    for name, value in inputs.items():
        is_label = "label" in name
        is_target = encoder_decoder and (is_label or name.startswith("decoder_"))
        fits = isinstance(value, Tensor) and value.shape[1:2] == (length,) and value.ndim <= 3
        if fits and is_target == (axis == "target") and (with_labels or not is_label):
            more = value.new_full((len(value), max(change, 0), *value.shape[2:]), IGNORED if is_label else 0)
            value = value[:, : length + change]
            inputs[name] = torch.cat([more, value] if on_the_left and axis == "input" else [value, more], 1)
    return inputs
