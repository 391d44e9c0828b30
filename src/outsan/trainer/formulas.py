"""The losses that outsan can compute label by label, from a model's output and its inputs."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from outsan.plain.nodes import unfold
from outsan.trainer.options import IGNORED

# Logits are reduced in pieces of this many values, so that no second tensor of their size is needed. On a
# CPU, a piece that fits the cache takes half the time.
_CPU_PIECE, _PIECE = 1 << 18, 1 << 24
_EPSILON = torch.finfo(torch.float32).eps


class Losses(NamedTuple):
    """The loss at each label of a batch.

    Attributes:
        values: By row, on the CPU. They are 0 where no label counts.
        counted: Whether each counts.
        slack: How far torch's own float32 result may be off, besides its relative error.
        next_token: Each is at the position in front of its label.
    """

    values: Tensor
    counted: Tensor
    slack: float
    next_token: bool = False


# From scores and labels. It gives None if it does not fit these tensors.
Formula = Callable[[Tensor, Tensor], "Losses | None"]


def formulas(label_smoothing: float) -> dict[str, Formula]:
    """Every formula that a trainer with this `label_smoothing_factor` may use, by name."""
    found: dict[str, Formula] = {}
    for smoothing in dict.fromkeys([label_smoothing, 0.0]):
        name = "smoothed cross-entropy" if smoothing else "cross-entropy"
        found[f"shifted {name}"] = partial(_cross_entropy, smoothing, True, False)
        found[f"shifted {name} from a prefix"] = partial(_cross_entropy, smoothing, True, True)
        found[name] = partial(_cross_entropy, smoothing, False, False)
    found["mean squared error"] = partial(_elementwise, functional.mse_loss, 0.0)
    found["binary cross-entropy"] = partial(_elementwise, functional.binary_cross_entropy_with_logits, 3e-6)
    return found | {"the mean of log_probs": _given_log_probs}


def scores_and_labels(
    output: Any, inputs: Mapping[str, Any], names: Sequence[str]
) -> list[tuple[Tensor, Tensor]]:
    """Each tensor of labels with its scores: `logits`, or the first outputs, as in question answering."""
    names = ["shift_labels"] if "shift_labels" in inputs else names or ["labels"]
    if not isinstance(output, Mapping):
        fields = list(output) if isinstance(output, tuple | list) else [output]
    elif "logits" in output:
        fields, names = [output["logits"]], ["labels"] if "labels" in names else names
    elif "log_probs" in output and "label_mask" in output:  # TRL's fused head makes no logits.
        return [(output["log_probs"].detach(), output["label_mask"])]
    else:
        fields = list(output.values())
    tensors = (unfold(each) for each in fields if isinstance(each, Tensor) and each.ndim and each.numel())
    scores = (each.detach() for each in tensors if isinstance(each, Tensor) and each.is_floating_point())
    labels = [value for name in names if isinstance(value := inputs.get(name), Tensor) and value.ndim]
    return [(first, second.to(first.device)) for second, first in zip(labels, scores, strict=False)]


def lacks_scores(output: Any, inputs: Mapping[str, Any]) -> bool:
    """Whether a model was given labels, and has returned a loss without the logits that it is from."""
    if output is None or not any(isinstance(inputs.get(name), Tensor) for name in ("labels", "shift_labels")):
        return False
    if isinstance(output, Mapping) and hasattr(output, "logits"):  # A ModelOutput does not list a None.
        return output.logits is None and "log_probs" not in output
    return not scores_and_labels(output, inputs, ["labels"])


def _cross_entropy(
    smoothing: float, shifted: bool, from_prefix: bool, logits: Tensor, labels: Tensor
) -> Losses | None:
    """With `from_prefix`, the last position in front of the tokens predicts the first label, as in PEFT."""
    *positions, classes = logits.shape
    if labels.is_floating_point() or not positions or (shifted and labels.ndim < 2):
        return None
    # Prompt tuning and some multimodal models put positions of their own in front.
    prefix = max(positions[1] - labels.shape[1], 0) if len(positions) == labels.ndim == 2 else 0
    if from_prefix and not prefix:
        return None
    batch, labels = len(labels), labels.cpu().long()
    if shifted:
        labels = functional.pad(labels, (prefix - 1, 1), value=IGNORED)
        if prefix and not from_prefix:
            labels[..., prefix - 1] = IGNORED
    elif prefix:
        labels = functional.pad(labels, (prefix, 0), value=IGNORED)
    if labels.numel() != math.prod(positions):
        return None
    # A label out of range is never used as an index, since on a GPU that would end the process.
    inside = labels.clamp(0, classes - 1).reshape(batch, -1)
    counted = inside == labels.reshape(batch, -1)
    rows, indices = logits.reshape(-1, classes), inside.view(-1, 1).to(logits.device)
    size = max((_CPU_PIECE if rows.is_cpu else _PIECE) // classes, 1)
    if len(rows) <= size:
        values = _negative_log_probs(rows, indices, smoothing)
    else:
        values, wanted = indices.new_zeros(indices.shape, dtype=torch.float32), counted.view(-1).tolist()
        for piece in (slice(start, start + size) for start in range(0, len(rows), size)):
            if any(wanted[piece]):  # Padding and prompts are often most of a batch.
                values[piece] = _negative_log_probs(rows[piece], indices[piece], smoothing)
    # On a CPU, torch adds the probabilities up in a few sequences, and each addition may lose the smaller.
    slack = 3e-6 + (classes * _EPSILON / 8 if rows.is_cpu else 0)
    return Losses(values.cpu().view(batch, -1).where(counted, 0.0), counted, slack, shifted and not prefix)


def _negative_log_probs(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """Unlike `log_softmax`, `sum` adds in a tree, and so keeps the small probabilities of many classes."""
    below = logits.float() - logits.amax(-1, keepdim=True)
    target = below.gather(-1, labels)
    if smoothing:
        target = target.lerp(below.mean(-1, keepdim=True), smoothing)
    return below.exp_().sum(-1, keepdim=True).log_().sub_(target)


def _elementwise(loss: Callable[..., Tensor], slack: float, scores: Tensor, labels: Tensor) -> Losses | None:
    if labels.numel() != scores.numel():
        return None
    values = loss(scores.float().reshape(labels.shape), labels.float(), reduction="none")
    values = values.reshape(len(labels), -1).cpu()
    return Losses(values, torch.ones_like(values, dtype=torch.bool), slack)


def _given_log_probs(log_probs: Tensor, mask: Tensor) -> Losses | None:
    if mask.dtype is not torch.bool or mask.shape != log_probs.shape:
        return None
    values, counted = (each.reshape(len(mask), -1).cpu() for each in (-log_probs.float(), mask))
    return Losses(values.where(counted, 0.0), counted, 0.0, next_token=True)
