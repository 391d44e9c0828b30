"""The loss and the gradients of one training step, as numbers. This module does not import torch."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Outcome:
    """What one forward and backward gave.

    Attributes:
        loss: The loss.
        norms: The norm of the gradient, for each weight that got one.
        labels: The number of labels in the batch other than -100, or None for a batch without labels.
    """

    loss: float
    norms: Mapping[str, float]
    labels: int | None

    @property
    def norm(self) -> float:
        return math.hypot(*self.norms.values())

    def non_finite(self, scaled: bool) -> str | None:
        """Say what is NaN or infinite. Gradients that are `scaled` for fp16 overflow by design."""
        # A mean over no labels is NaN too, but its gradient is 0, so training goes on unharmed.
        if not math.isfinite(self.loss) and self.norm != 0:
            return f"the loss is {self.loss}"
        broken = (f"the gradient of {name} is {n}" for name, n in self.norms.items() if not math.isfinite(n))
        return None if scaled else next(broken, None)
