"""What Trainer's loop holds in place of the values that outsan has stored."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from outsan.errors import OutsanValueError

_EMPTY = torch.empty(0, device="cpu")


class Deferred(Tensor):
    """An empty tensor that stands for one field over some steps. `numpy()` gives the joined values.

    It allows what Trainer's loop does with a gathered value, from 4.37 to 5.27, and nothing else.
    """

    read: Callable[[range], Any]
    steps: range
    shape, dtype = _EMPTY.shape, _EMPTY.dtype

    @classmethod
    def of(cls, read: Callable[[range], Any], steps: range) -> Deferred:
        deferred = _EMPTY.as_subclass(cls)
        deferred.read, deferred.steps = read, steps
        return deferred

    def numpy(self, **_: Any) -> Any:
        return self.read(self.steps)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function in (torch.atleast_1d, Tensor.cpu, Tensor.detach):
            return args[0]
        if function is torch.cat and all(type(part) is cls for part in args[0]):
            return cls.of(args[0][0].read, range(args[0][0].steps.start, args[0][-1].steps.stop))
        raise OutsanValueError(
            f"This trainer's evaluation_loop calls {getattr(function, '__name__', function)} on a gathered "
            "value, which outsan keeps until the loop ends. Do that in preprocess_logits_for_metrics or "
            "compute_metrics, or gather with accelerator.gather_for_metrics."
        )

    def __repr__(self, **_: Any) -> str:  # type: ignore[override]
        return f"<values of steps {self.steps}, kept by outsan>"
