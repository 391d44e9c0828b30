"""Finds the formula that gives the trainer's own loss, and with it the loss of each row of a batch."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from functools import reduce
from typing import Any, NamedTuple

import torch
from torch import Tensor

from outsan.errors import OutsanValueError
from outsan.trainer.formulas import Losses, formulas, scores_and_labels
from outsan.trainer.loader import ranks_per_batch
from outsan.trainer.options import Options

# The relative error of a mean that is taken in float32.
_TOLERANCE = 3e-5


class NoExactLoss(OutsanValueError):
    """There is no exact loss. The message is the reason alone, to follow a "because"."""


class Terms(NamedTuple):
    """For each row of a batch, the sum of the loss over its counted labels, and their number."""

    sums: Tensor
    counts: Tensor

    def total(self, real: int, examples: int) -> tuple[float, int] | None:
        """Both, added up over the first `real` of its `examples`. None if its rows are not examples."""
        if real != examples and len(self.sums) != examples:
            return None
        rows = None if real == examples else real
        return sum(self.sums.tolist()[:rows]), sum(self.counts.tolist()[:rows])

    def means(self, examples: int) -> Tensor:
        """The loss of each example. It is NaN where no label counts."""
        if len(self.sums) != examples:
            raise NoExactLoss(
                f"a batch of {examples} examples has {len(self.sums)} rows of labels, so they have no loss "
                "of their own. Take 'loss' out of include_for_metrics."
            )
        return (self.sums / self.counts).float()


class Scored(NamedTuple):
    """What a step's loss was made from.

    Attributes:
        output: The model's output.
        items: The `num_items_in_batch` that `compute_loss` was given.
        averaged: `compute_loss` was to average over the labels of all ranks, for which it scales the loss.
    """

    output: Any = None
    items: Any = None
    averaged: bool = False


class _Fit(NamedTuple):
    """How well one reading of a formula explains the trainer's loss.

    Attributes:
        ratio: The trainer's loss over this reading's.
        aux: What is taken for the model's auxiliary loss.
    """

    error: float
    ratio: float
    aux: float


class _Candidate:
    """One formula's losses for a batch, with an entry for each tensor of labels."""

    def __init__(self, losses: list[Losses]) -> None:
        self.losses = losses
        self.rows = [Terms(each.values.sum(1, dtype=torch.float64), each.counted.sum(1)) for each in losses]

    def rounded(self, dtype: torch.dtype) -> _Candidate:
        return _Candidate([each._replace(values=each.values.to(dtype)) for each in self.losses])

    def means(self, items: float | None, replicas: int) -> Iterator[float]:
        """The ways to average it. First, the mean of each tensor's mean, as a model takes it."""
        rows = [(sums.tolist(), counts.tolist()) for sums, counts in self.rows]
        yield sum(_divide(sum(sums), sum(counts)) for sums, counts in rows) / len(rows)
        sums = rows[0][0]
        if items:
            yield from (sum(sums) / items / each for each in {1, replicas})
        if replicas > 1:  # DataParallel deals the rows out, and Trainer takes the mean of the means.
            size = -(-len(sums) // replicas)
            parts = [slice(start, start + size) for start in range(0, len(sums), size)]
            means = [_divide(sum(sums[part]), sum(counts[part])) for sums, counts in rows for part in parts]
            yield sum(means) / len(means)

    def terms(self, mask: Any) -> Terms:
        """The terms of each row, without a first token that is predicted from the padding on its left."""
        (values, counted, _, next_token), rows = self.losses[0], self.rows
        if next_token and (padding := _left_padding(mask, counted)) is not None:
            counted = counted & (torch.arange(counted.shape[1], device="cpu") != padding[:, None] - 1)
            rows = [Terms(values.where(counted, 0.0).sum(1, dtype=torch.float64), counted.sum(1)), *rows[1:]]
        return Terms(*(reduce(torch.add, each) for each in zip(*rows, strict=True)))


class ExactLoss:
    """Narrows the formulas down, batch by batch, to the one that the trainer uses."""

    def __init__(self, trainer: Any, options: Options) -> None:
        self._trainer, self._options = trainer, options
        self._formulas = formulas(trainer.args.label_smoothing_factor)

    def confirm(self, loss: Tensor | None, scored: Scored, inputs: Mapping[str, Any]) -> Terms | None:
        """The terms of a batch, given the `loss` of the trainer's step. None if there is no loss.

        Raises:
            NoExactLoss: No formula gives this loss and those of the earlier batches.
        """
        if not isinstance(loss, Tensor):
            return None
        pairs = scores_and_labels(scored.output, inputs, self._trainer.label_names)
        found = {}
        for name, formula in self._formulas.items() if pairs else ():
            losses = [each for pair in pairs if (each := formula(*pair)) is not None]
            if len(losses) == len(pairs):
                found[name] = _Candidate(losses)
        if not found:
            raise NoExactLoss(
                "the trainer's step gives no logits and labels that fit a cross-entropy or a squared error."
            )
        reported = float(loss if loss.numel() == 1 else loss.float().mean())
        fits = {name: self._fit(each, reported, scored) for name, each in found.items()}
        tolerance = exactly = max(_TOLERANCE, 2 * torch.finfo(loss.dtype).eps)
        if min(fits.values()).error > tolerance and (half := _half_precision(pairs[0][0])):
            # Under CUDA's autocast, cross_entropy rounds each log-probability to 16 bits, and then takes
            # their mean in float32. Other code rounds at other places, which only a wider tolerance covers.
            rounded = {name: self._fit(each.rounded(half), reported, scored) for name, each in found.items()}
            if min(rounded.values()).error <= tolerance:
                fits = rounded
            else:
                tolerance = 2 * torch.finfo(half).eps
        best = min(fits, key=fits.__getitem__)
        if fits[best].error > tolerance:
            means = ", ".join(f"{name} gives {next(each.means(None, 1)):.6g}" for name, each in found.items())
            raise NoExactLoss(
                f"the trainer's step gives {reported:.6g} for a batch, but {means}. It may weight classes or "
                "add terms of its own."
            )
        self._formulas = {name: self._formulas[name] for name, fit in fits.items() if fit.error <= tolerance}
        if fits[best].aux:
            self._options.warn("aux_loss")
        terms = found[best].terms(inputs.get("attention_mask"))
        # What may be rounding may also be a small term of the user's, so it stays in.
        return terms if fits[best].error <= exactly else terms._replace(sums=terms.sums * fits[best].ratio)

    def confirm_again(
        self, step: Callable[[], tuple[Any, Scored]], inputs: Mapping[str, Any]
    ) -> Terms | None:
        """The same for a `step` that is run only for this."""
        return self.confirm(*step(), inputs)

    def _fit(self, candidate: _Candidate, reported: float, scored: Scored) -> _Fit:
        items = scored.items.flatten()[0].item() if isinstance(scored.items, Tensor) else scored.items
        if not any(any(each.counts.tolist()) for each in candidate.rows):
            # The mean of nothing is NaN in torch, and 0 in TRL.
            return _Fit(0.0 if math.isnan(reported) or not reported or _aux(scored) else math.inf, 1.0, 0.0)
        slack = candidate.losses[0].slack
        return min(
            _Fit(_error(mean, reported / factor - aux, slack), _divide(reported / factor - aux, mean), aux)
            for mean in candidate.means(items, max(self._trainer.args.n_gpu, 1))
            for factor in self._factors(scored)
            for aux in self._weighted_aux(scored)
        )

    def _factors(self, scored: Scored) -> set[int]:
        """What Trainer may multiply the loss by, to make up for counting the labels of all ranks."""
        accelerator = self._trainer.accelerator
        if not scored.averaged:
            return {1}
        return {1, accelerator.num_processes, accelerator.num_processes // ranks_per_batch(accelerator)}

    def _weighted_aux(self, scored: Scored) -> Iterator[float]:
        """What a mixture of experts may have added to the loss. Its weight has a different name in each."""
        yield 0.0
        if aux := _aux(scored):
            config = getattr(self._trainer.model, "config", None)
            for owner in (self._trainer, config, *getattr(config, "__dict__", {}).values()):
                settings = getattr(owner, "__dict__", {}).items()
                yield from (aux * value for key, value in settings if "aux" in key and type(value) is float)
            yield aux


def _aux(scored: Scored) -> float:
    aux = scored.output.get("aux_loss") if isinstance(scored.output, Mapping) else None
    return float(aux.float().mean()) if isinstance(aux, Tensor) else 0.0


def _error(mean: float, loss: float, slack: float) -> float:
    """The relative error of `mean`, of which `slack` counts as no more than the tolerance."""
    if not (math.isfinite(mean) and math.isfinite(loss)):
        return 0.0 if math.isfinite(mean) == math.isfinite(loss) else math.inf
    return abs(mean - loss) / max(abs(loss) + slack / _TOLERANCE, 1e-30)


def _divide(total: float, count: float) -> float:
    return total / count if count else math.nan


def _half_precision(scores: Tensor) -> torch.dtype | None:
    """The 16-bit dtype that `scores` were computed in. accelerate has widened them by now."""
    sample = scores[(0,) * (scores.ndim - 2)][:64, ...].flatten()[:4096]
    halves = (torch.bfloat16, torch.float16)
    fitting = (half for half in halves if torch.equal(sample.to(half).to(sample.dtype), sample))
    return scores.dtype if scores.dtype in halves else next(fitting, None)


def _left_padding(mask: Any, counted: Tensor) -> Tensor | None:
    """The number of padding tokens in front of each row, if there are any."""
    if not (isinstance(mask, Tensor) and mask.ndim == 2 and len(mask) == len(counted)):
        return None
    if mask.shape[1] - counted.shape[1] not in (0, 1) or all(mask[:, 0].tolist()):
        return None
    return (mask.cpu().cumsum(1) == 0).sum(1)
