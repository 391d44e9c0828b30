"""`resume-differs`: the first step after a resume is compared with that step of the uninterrupted run."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from outsan.checks.report import Finding, Skipped
from outsan.checks.trial.batches import same_tensors
from outsan.checks.trial.failure import Failure
from outsan.checks.trial.leaves import leaves, tensors

CODE = "resume-differs"
_SAMPLED = 1024
_WHOLE_STATE = "# Make its state_dict and load_state_dict cover all of its state."
_NUMPY_GLOBALS = (
    "# This transformers saves NumPy's random state in a form that torch 2.6 and later refuse to load.\n"
    "import numpy, torch\n"
    "torch.serialization.add_safe_globals(\n"
    '    [numpy.ndarray, numpy.dtype, type(numpy.dtype("uint32")), numpy.empty(0).__reduce__()[0]]\n'
    ")"
)


@dataclass
class Snapshot:
    """The state in which a step begins, and the loss that it gives. Large tensors are sampled."""

    weights: dict[str, torch.Tensor]
    optimizer: dict[str, torch.Tensor]
    rates: list[float]
    batch: dict[str, torch.Tensor]
    loss: float = math.nan

    @classmethod
    def of(cls, trainer: Any, inputs: object) -> Snapshot:
        weights = dict(trainer.model.named_parameters())
        states = {name: trainer.optimizer.state.get(weight, {}) for name, weight in weights.items()}
        moments = {path: leaf for path, leaf in leaves(states) if isinstance(leaf, torch.Tensor)}
        rates = [float(group.get("lr") or 0) for group in trainer.optimizer.param_groups]
        batch = {path: tensor.detach().to("cpu", copy=True) for path, tensor in tensors(inputs).items()}
        return cls(_sampled(weights), _sampled(moments), rates, batch)


def _sampled(named: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    dense = {name: t.detach().flatten() for name, t in named.items() if not (t.is_meta or t.is_sparse)}
    # An odd stride does not keep to one column.
    return {
        name: t[:: len(t) // _SAMPLED | 1].to("cpu", torch.float32, copy=True) for name, t in dense.items()
    }


def find(before: Snapshot, after: Snapshot, same_data: bool) -> Iterator[Finding]:
    """`same_data` says whether the two steps ought to have the same batch."""

    def finding(path: str, what: str, fix: str) -> Finding:
        return Finding(
            CODE, "warning", path, f"After a resume, {what} differs from the uninterrupted run's.", fix
        )

    if name := _first_difference(before.weights, after.weights):
        fix = "# The checkpoint lacks this weight. Add it to modules_to_save, or seed before it is made."
        yield finding(name, "this weight", fix)
    elif name := _first_difference(before.optimizer, after.optimizer):
        yield finding("optimizer", f"the optimizer's state at {name}", _WHOLE_STATE)
    elif not math.isclose(sum(before.rates), sum(after.rates), rel_tol=1e-4):
        rates = f"{after.rates[0]:g} in place of {before.rates[0]:g}"
        yield finding("lr_scheduler", f"the learning rate ({rates})", _WHOLE_STATE)
    elif not same_tensors(before.batch, after.batch):
        if not same_data:
            raise Skipped("the weights and optimizer agree; the batches vary, so the loss was not compared")
        yield finding("train_dataset", "the next batch", "# Give each shuffle and split of the data a seed.")
    elif abs(after.loss - before.loss) > 1e-4 * abs(before.loss):
        fix = "# Keep whatever the loss depends on, such as a counter, in a buffer, so that it is saved."
        losses = f"{after.loss:.6g} in place of {before.loss:.6g}"
        yield finding("", f"the loss of the same weights and batch ({losses})", fix)


def _first_difference(before: Mapping[str, torch.Tensor], after: Mapping[str, torch.Tensor]) -> str | None:
    def agree(one: torch.Tensor, other: torch.Tensor | None) -> bool:
        return other is not None and one.shape == other.shape and one.allclose(other, atol=0, equal_nan=True)

    return next((name for name, tensor in before.items() if not agree(tensor, after.get(name))), None)


def fix_for(failure: Failure) -> str | None:
    """The fix for a resume that fails, where one is known."""
    return _NUMPY_GLOBALS if failure.kind.__name__ == "UnpicklingError" and "numpy" in failure.text else None
