"""The loss and the gradients of one training step, as numbers."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import nn

from outsan.checks.trial.leaves import tensors
from outsan.training.options import IGNORED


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


def observe(
    model: nn.Module, inputs: Any, label_names: Sequence[str], step: Callable[[], Any]
) -> tuple[Any, Outcome]:
    """Run `step`, a forward and backward on `inputs`. Return the loss that it returns, and its outcome."""
    norms: list[tuple[str, torch.Tensor]] = []

    # Hooks, since optimizers that step during backward leave no `grad` behind.
    def record(name: str, gradient: torch.Tensor | None) -> None:
        if gradient is not None:
            values = gradient.coalesce().values() if gradient.is_sparse else gradient
            wide = torch.promote_types(values.dtype, torch.float32)
            norms.append((name, torch.linalg.vector_norm(values, dtype=wide).detach()))

    named = [t for path, t in tensors(inputs).items() if path.partition(".")[0] in {"labels", *label_names}]
    labels = sum(int((tensor != IGNORED).sum()) for tensor in named) if named else None
    trainable = [(name, weight) for name, weight in model.named_parameters() if weight.requires_grad]
    hooks = [weight.register_hook(partial(record, name)) for name, weight in trainable]  # type: ignore[no-untyped-call]
    try:
        loss = step()
    finally:
        for hook in hooks:
            hook.remove()
    by_name: dict[str, float] = {}
    for name, norm in norms:
        by_name[name] = math.hypot(by_name.get(name, 0), float(norm))
    return loss, Outcome(float(torch.as_tensor(loss).detach().sum()), by_name, labels)
