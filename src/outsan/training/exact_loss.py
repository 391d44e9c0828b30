"""The loss of each label, computed from logits and labels and confirmed against the trainer's own loss."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from outsan.errors import OutsanValueError
from outsan.training.options import IGNORED, Options

# Logits are reduced in pieces of this many values, so that no second tensor of their size is needed. On a
# CPU, a piece that fits the cache takes half the time.
_CPU_PIECE, _PIECE = 1 << 18, 1 << 24
_SQUARED = "mean squared error"


class Terms(NamedTuple):
    """For each row of a batch, the sum of the loss over its counted labels, and their number."""

    sums: Tensor
    counts: Tensor

    def total(self, real: int, examples: int) -> tuple[float, int] | None:
        """Both, added up over the first `real` of its `examples`. None if its rows are not examples."""
        if real != examples != len(self.sums):
            return None
        rows = None if real == examples else real
        return float(self.sums[:rows].sum()), int(self.counts[:rows].sum())

    def means(self, examples: int) -> Tensor:
        """The loss of each example. It is NaN where no label counts."""
        if len(self.sums) != examples:
            raise OutsanValueError(
                f"loss='exact' cannot give each example's loss, because a batch of {examples} examples has "
                f"{len(self.sums)} rows of labels. Take 'loss' out of include_for_metrics."
            )
        return (self.sums / self.counts).float()


class NoExactLoss(OutsanValueError):
    """No known formula gives the trainer's loss."""


# A formula gives the loss at each label as torch computes it, the correction for torch's rounding, and
# whether the label counts. It gives None if it does not fit these tensors.
Formula = Callable[[Tensor, Tensor], "tuple[Tensor, Tensor, Tensor] | None"]


def _cross_entropy(shifted: bool, smoothing: float, from_prefix: bool = False) -> Formula:
    """With `from_prefix`, the last position in front of the tokens predicts the first label, as in PEFT."""

    def formula(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
        *positions, classes = logits.shape
        if labels.is_floating_point() or not positions or (shifted and labels.ndim < 2):
            return None
        # Prompt tuning and some multimodal models put positions of their own in front.
        prefix = max(positions[1] - labels.shape[1], 0) if len(positions) == labels.ndim == 2 else 0
        if from_prefix and not prefix:
            return None
        if shifted:
            kept, prefix = (labels, prefix - 1) if from_prefix else (labels[..., 1:], prefix)
            labels = functional.pad(kept, (prefix, 1), value=IGNORED)
        elif prefix:
            labels = functional.pad(labels, (prefix, 0), value=IGNORED)
        if labels.numel() != math.prod(positions):
            return None
        labels = labels.reshape(-1).long()
        counted = (labels >= 0) & (labels < classes)
        rows, labels, wanted = logits.reshape(-1, classes), labels * counted, counted.tolist()
        terms, corrections = labels.new_zeros((2, len(labels)), dtype=torch.float32)
        size = max((_CPU_PIECE if rows.is_cpu else _PIECE) // classes, 1)
        for piece in (slice(start, start + size) for start in range(0, len(rows), size)):
            if any(wanted[piece]):  # Padding and prompts are often most of a batch.
                log_probs = rows[piece].float().log_softmax(-1)
                terms[piece] = functional.nll_loss(log_probs, labels[piece], reduction="none")
                if smoothing:
                    terms[piece] = (1 - smoothing) * terms[piece] - smoothing * log_probs.mean(-1)
                # On a CPU, log_softmax adds in sequence, and so loses the smallest probabilities of a large
                # vocabulary. `sum` adds in a tree, and finds them.
                corrections[piece] = log_probs.exp_().sum(-1).log()
        return terms, corrections, counted

    return formula


def _elementwise(loss: Callable[..., Tensor]) -> Formula:
    def formula(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor, Tensor] | None:
        if labels.numel() != logits.numel():
            return None
        terms = loss(logits.float(), labels.float().view_as(logits), reduction="none")
        return terms, torch.zeros_like(terms), torch.ones_like(terms, dtype=torch.bool)

    return formula


class ExactLoss:
    """Narrows the formulas down, batch by batch, to the one that the trainer uses."""

    def __init__(self, trainer: Any, options: Options) -> None:
        self._trainer, self._options = trainer, options
        self._formulas: dict[str, Formula] = {}
        for smoothing in dict.fromkeys([trainer.args.label_smoothing_factor, 0.0]):
            name = "smoothed cross-entropy" if smoothing else "cross-entropy"
            self._formulas[f"shifted {name}"] = _cross_entropy(True, smoothing)
            self._formulas[f"shifted {name} from a prefix"] = _cross_entropy(True, smoothing, True)
            self._formulas[name] = _cross_entropy(False, smoothing)
        self._formulas[_SQUARED] = _elementwise(functional.mse_loss)
        self._formulas["binary cross-entropy"] = _elementwise(functional.binary_cross_entropy_with_logits)

    def confirm(self, loss: Tensor | None, output: Any, inputs: Mapping[str, Any]) -> Terms | None:
        """The terms of a batch, given the `loss` of the trainer's step and the `output` that it came from."""
        if loss is None:
            return None
        pairs, reported = self._pairs(output, inputs), float(loss.detach().float().mean())
        found = {name: both for name, formula in self._formulas.items() if (both := _terms(formula, pairs))}
        errors = {
            # A logarithm near 0 is a difference of larger numbers, and has their rounding.
            (name, extra): _distance(mean, terms, reported - extra, 1e-30 if name == _SQUARED else 0.1)
            for name, (mean, terms) in found.items()
            for extra in self._aux(output)
        }
        # The model may have worked in the precision of its logits.
        tolerance = max(3e-5, *(2 * torch.finfo(t.dtype).eps for t in (loss, *(each for each, _ in pairs))))
        best = min(errors, key=errors.__getitem__, default=None)
        if best is None or errors[best] > tolerance:
            means = ", ".join(f"{name} gives {mean:.6g}" for name, (mean, _) in found.items())
            means = means or "its logits and labels fit no cross-entropy and no mean squared error"
            raise NoExactLoss(
                f"loss='exact' cannot reproduce this trainer's loss: its step gives {reported:.6g} for a "
                f"batch, but {means}. It may weight classes or add terms of its own. Patch with loss='stock'."
            )
        close = {name for (name, _), error in errors.items() if error <= tolerance}
        self._formulas = {name: formula for name, formula in self._formulas.items() if name in close}
        if best[1]:
            self._options.warn("aux_loss")
        return found[best[0]][1]

    def _pairs(self, output: Any, inputs: Mapping[str, Any]) -> list[tuple[Tensor, Tensor]]:
        """Each tensor of labels with its logits: `logits`, or the first outputs, as in question answering."""
        names = ["shift_labels"] if "shift_labels" in inputs else self._trainer.label_names or ["labels"]
        has_logits = isinstance(output, Mapping) and "logits" in output
        names = ["labels"] if has_logits and "labels" in names else names
        labels = [value for name in names if isinstance(value := inputs.get(name), Tensor) and value.ndim]
        fields = (
            output.values()
            if isinstance(output, Mapping)
            else output
            if isinstance(output, tuple | list)
            else [output]
        )
        if has_logits:
            fields = [output["logits"]]
        logits = [
            each.detach()
            for each in fields
            if isinstance(each, Tensor) and each.ndim and each.is_floating_point()
        ]
        return [(first, second.to(first.device)) for first, second in zip(logits, labels, strict=False)]

    def _aux(self, output: Any) -> Iterator[float]:
        """What a mixture of experts may have added to the loss. Its weight has a different name in each."""
        yield 0.0
        aux = output.get("aux_loss") if isinstance(output, Mapping) else None
        if isinstance(aux, Tensor) and aux.numel() == 1:
            config = getattr(self._trainer.model, "config", None)
            for owner in (self._trainer, config, *getattr(config, "__dict__", {}).values()):
                settings = getattr(owner, "__dict__", {}).items()
                yield from (
                    float(aux) * value for key, value in settings if "aux" in key and type(value) is float
                )
            yield float(aux)


def _terms(formula: Formula, pairs: list[tuple[Tensor, Tensor]]) -> tuple[float, Terms] | None:
    """The loss as a model computes it, which is a mean of each pair's mean, and the corrected terms."""
    by_pair = []
    for logits, labels in pairs:
        if (found := formula(logits, labels)) is None:
            return None
        *values, counted = (each.reshape(len(labels), -1).cpu() for each in found)
        by_pair.append([*(each.double().where(counted, 0.0).sum(1) for each in values), counted.sum(1)])
    if not by_pair:
        return None
    sums, corrections, counts = (torch.stack(each) for each in zip(*by_pair, strict=True))
    return float((sums.sum(1) / counts.sum(1)).mean()), Terms((sums + corrections).sum(0), counts.sum(0))


def _distance(mean: float, terms: Terms, loss: float, least_scale: float) -> float:
    if not terms.counts.any():  # The mean of nothing is NaN in torch, and 0 in TRL.
        return 0.0 if math.isnan(loss) or not loss else math.inf
    if not (math.isfinite(mean) and math.isfinite(loss)):
        return 0.0 if math.isfinite(mean) == math.isfinite(loss) else math.inf
    return abs(mean - loss) / max(abs(loss), least_scale)
