"""The loss that an evaluation reports: the exact one, or else the trainer's own."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from outsan.errors import OutsanValueError
from outsan.trainer.exact_loss import ExactLoss, Scored, Terms
from outsan.trainer.options import Options


def do_without_exact_loss(options: Options, reason: str) -> None:
    """Warn that the loss is the trainer's own, or raise if the user has asked for the exact one."""
    if options.loss == "exact":
        raise OutsanValueError(f"There is no exact loss, because {reason} Patch with loss='stock'.")
    options.warn("stock loss", reason=reason)


class ReportedLoss(ExactLoss):
    """Adds up the exact loss of all ranks, until there is a reason why that cannot be done.

    Attributes:
        failure: That reason.
    """

    def __init__(self, trainer: Any, options: Options) -> None:
        super().__init__(trainer, options)
        self.failure: str | None = None
        self._sum, self._count = 0.0, 0

    def confirm(self, loss: Tensor | None, scored: Scored, inputs: Mapping[str, Any]) -> Terms | None:
        try:
            return None if self.failure else super().confirm(loss, scored, inputs)
        except (OutsanValueError, torch.cuda.OutOfMemoryError) as error:
            self.failure = str(error)
            return None

    def confirm_again(
        self, step: Callable[[], tuple[Any, Scored]], inputs: Mapping[str, Any]
    ) -> Terms | None:
        try:
            return super().confirm_again(step, inputs)
        except torch.cuda.OutOfMemoryError:
            self.failure = "the logits of a batch do not fit in memory. Lower per_device_eval_batch_size."
            return None

    def add(self, total: float, count: int) -> None:
        self._sum, self._count = self._sum + total, self._count + count

    def as_array(self) -> Any:
        """The exact loss, as an array of losses whose mean the loop reports."""
        return (torch.tensor([self._sum], dtype=torch.float64, device="cpu") / self._count).numpy()


class FollowedLoss(Tensor):
    """The trainer's own losses, followed through its loop. `numpy()` may give the exact loss in their place.

    Only what Trainer's loop does with them keeps this class, so any other loop works with ordinary values.
    """

    exact: Callable[[], Any]

    @classmethod
    def of(cls, losses: Tensor, exact: Callable[[], Any]) -> FollowedLoss:
        followed = losses.as_subclass(cls)
        followed.exact = exact
        return followed

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
            if function in _FOLLOWED:
                source = args[0][-1] if function is torch.cat else args[0]
                return cls.of(result, source.exact) if type(source) is cls else result
        exact = args[0].exact() if function is Tensor.numpy else None
        return result if exact is None else exact


_FOLLOWED = {torch.cat, torch.atleast_1d, Tensor.repeat, Tensor.detach, Tensor.cpu, Tensor.to}
