"""Moves the padding of a batch to the side on which it changes no value.

Padding on the left shifts absolute positions, takes the place of a first token that a head reads, and makes
the first label count. Padding on the right does none of that, but a decoder cannot generate from it.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from outsan.predictions import padding


class Sides:
    """Arranges each batch that the collator makes.

    Attributes:
        moving: Unset for a model that reads its last position, and so needs padding where it is.
    """

    def __init__(self, collate: Callable[[list[int]], Any], encoder_decoder: bool, prompts: bool) -> None:
        """With `prompts`, the inputs are those of a decoder that generates."""
        self._collate, self._encoder_decoder, self._prompts = collate, encoder_decoder, prompts
        self._others: set[str] | None = None  # The inputs that do not have the length of the mask.
        self.moving = True

    def spans(self, inputs: Any, examples: int) -> list[padding.Span]:
        """The padding of each example's input, if a mask shows it."""
        mask = padding.masks(inputs, False).get("input") if isinstance(inputs, Mapping) else None
        return padding.spans(mask) if mask is not None and len(mask) == examples else []

    def arranged(self, inputs: Any, positions: Sequence[int]) -> Any:
        spans = self.spans(inputs, len(positions))
        if spans and not spans[0].length and not self._prompts:
            return self._with_one_position(inputs)
        shifts = [span.right if self._prompts else -span.left for span in spans]
        alone = len(spans) == 1 and sum(spans[0][:2]) < spans[0].length
        if not ((self.moving and any(shifts)) or (alone and spans[0].left)):
            return inputs
        if self._others is None:
            # An input may have the mask's length by chance. It does not follow it to a shorter batch.
            shortest = max(range(len(spans)), key=lambda slot: sum(spans[slot][:2]))
            self._others = self._not_padded(self._collate([positions[shortest]]))
        self._others |= self._not_padded(inputs)
        padded = {name: value for name, value in inputs.items() if name not in self._others}
        if len(padded) < 2:  # The mask is for an input with another layout, such as a spectrogram.
            return inputs
        if not alone:
            return {**inputs, **{name: _rolled(value, shifts) for name, value in padded.items()}}
        # This padding is in the dataset. Other integers, such as the start of an answer, may count it.
        others = (inputs[name] for name in inputs.keys() - {*padded, "labels", "decoder_input_ids"})
        if any(isinstance(each, Tensor) and not each.is_floating_point() for each in others):
            return inputs
        left, right, length = spans[0]
        end = length - right if self._prompts else length
        return {**inputs, **{name: value[:, left:end] for name, value in padded.items()}}

    def _with_one_position(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Models take an empty text among longer ones, but not alone. Tokenizers give it as floats."""
        empty = padding.along(inputs, "input", self._encoder_decoder)
        tokens = {name: value.long() for name, value in empty.items() if value.ndim == 2}
        return padding.Resize("input", 1, True).apply({**inputs, **tokens}, self._encoder_decoder, False)

    def _not_padded(self, inputs: Mapping[str, Any]) -> set[str]:
        return set(inputs) - set(padding.along(inputs, "input", self._encoder_decoder))


def _rolled(rows: Tensor, shifts: list[int]) -> Tensor:
    return torch.stack([row.roll(shift, 0) for row, shift in zip(rows, shifts, strict=True)])
