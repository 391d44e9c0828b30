"""Which tokens an output depends on, found by changing tokens and watching it."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from outsan.gate.checks.tokens.facts import Influence
from outsan.gate.jobs import faults
from outsan.gate.jobs.snapshot import same_random_state
from outsan.gate.journal import Skipped
from outsan.testing.configs import special_tokens
from outsan.trainer.leaves import tensors
from outsan.trainer.options import IGNORED
from outsan.undo import Overrides

# Of the values at each position. All the logits would take gigabytes, and say no more.
_WIDTH = 512
_RUN = 4  # Equal tokens in a row.
_HELD_STILL = (nn.modules.dropout._DropoutNd, nn.modules.batchnorm._BatchNorm)


def token_key(inputs: Mapping[str, Any]) -> str:
    """The argument that holds the tokens which the model's outputs stand for."""
    for key in ("decoder_input_ids", "input_ids"):
        if is_tokens(inputs.get(key)):
            return key
    raise Skipped("the model is not called with rows of token ids")


def is_tokens(value: object) -> bool:
    return isinstance(value, Tensor) and value.ndim == 2 and value.dtype in (torch.int64, torch.int32)


def beside(inputs: Mapping[str, Any], name: str) -> Tensor | None:
    """The tensor of this name, if it has one value per token."""
    key = token_key(inputs)
    value = inputs.get(name if name == "labels" else key.replace("input_ids", name))
    return value.cpu() if isinstance(value, Tensor) and value.shape == inputs[key].shape else None


def example_numbers(inputs: Mapping[str, Any]) -> Tensor:
    """For each token, the number of its example within its row: from 1, and 0 for padding."""
    mask, positions = beside(inputs, "attention_mask"), beside(inputs, "position_ids")
    mask = torch.ones(inputs[token_key(inputs)].shape) if mask is None else mask
    if positions is None or mask.max() > 1:  # Some collators number the examples in the mask.
        return mask.long().clamp(min=0)
    restarts = (positions[:, 1:] == 0) & (positions[:, :-1] > 0) & (mask[:, :-1] > 0)
    return (nn.functional.pad(restarts, (1, 0)).cumsum(1) + 1).where(mask > 0, 0)


def per_token(output: object, ids: Tensor) -> Tensor | None:
    """The first tensor of a module's output with a vector per token, after any virtual tokens in front."""
    rows, length = ids.shape
    for each in tensors(output).values():
        vectors = each.ndim == 3 and each.is_floating_point() and len(each) == rows
        if vectors and (each.shape[1] == length or rows < length < each.shape[1]):
            return each
    return None


class Influences:
    """Measures a model on one batch of keyword arguments, in the mode that it is in.

    Each method raises `Skipped` where it cannot measure. One that finds a change also runs a backward pass,
    so use this within `dry_run.of_model`, or on a model whose gradients do not matter.

    Attributes:
        packed: Whether a row of the batch holds several examples.
    """

    def __init__(self, model: nn.Module, inputs: Mapping[str, Any]) -> None:
        self._model, self._inputs, self._key = model, inputs, token_key(inputs)
        self._ids, self._numbers = inputs[self._key].cpu(), example_numbers(inputs)
        self.packed = bool(self._numbers.max() > 1)

        # Special tokens have a role, and a run of one token may hold the place of an image or a sound.
        config = getattr(model, "config", None)
        special = special_tokens(config) if hasattr(config, "__dict__") else set()
        ids = self._ids
        runs = ids[:0, 0]
        if ids.shape[1] >= _RUN:
            windows = ids.unfold(1, _RUN, 1)
            runs = windows[(windows == windows[..., :1]).all(2)][:, 0]
        kept = torch.cat([runs, ids.new_tensor(sorted(special))])
        self._ordinary = (self._numbers > 0) & ~torch.isin(ids, kept) & (ids >= 0)

    def of_other_examples(self) -> Influence:
        """Change the first example of each packed row, or else the first row, and watch the others."""
        if self.packed:
            return self._measure(self._numbers == 1, self._numbers > 1)
        if len(self._ids) == self._ids.shape[1]:
            raise Skipped("the batch has as many rows as tokens, so its dimensions cannot be told apart")
        first = (torch.arange(len(self._ids)) == 0)[:, None]
        # Mixing rows in training alone, as mixup does, is on purpose.
        return self._measure(first, ~first & (self._numbers > 0), confirm_in_evaluation=True)

    def of_later_tokens(self, trained: Tensor | None = None) -> Influence:
        """Change the second half of one example's targets, and watch the positions that predict the first.

        `trained` marks the positions that predict the next token. By default they are read from `labels`.
        """
        if trained is None:
            labels = beside(self._inputs, "labels")
            counted = self._numbers > 0 if labels is None else labels != IGNORED
            trained = nn.functional.pad(counted[:, 1:], (0, 1))
        rows, positions = torch.arange(len(trained))[:, None], torch.arange(trained.shape[1])
        examples = self._numbers + rows * (self._numbers.max() + 1)
        targets = nn.functional.pad(trained[:, :-1], (1, 0)) & self._ordinary
        if not targets.any():
            raise Skipped("no ordinary token of the batch counts in the loss")
        longest = examples == examples[targets].mode().values
        later = positions >= (targets & longest).nonzero()[:, 1].median()
        return self._measure(targets & longest & later, trained & longest & ~later)

    def _measure(self, changed: Tensor, watched: Tensor, confirm_in_evaluation: bool = False) -> Influence:
        # Only tokens that the batch holds are put in, so that no index is out of range.
        changed, known = changed & self._ordinary, self._ids[self._ordinary].unique()
        if len(known) < 2 or not (changed.any() and watched.any()):
            raise Skipped("the batch has too few ordinary tokens to change some and watch others")
        others = known[(torch.searchsorted(known, self._ids.contiguous()) + 1) % len(known)]
        with torch.no_grad():
            before, after = self._baseline[watched], self._run(others.where(changed, self._ids))[watched]
        finite = before.isfinite() & after.isfinite()
        if not finite.any():
            raise Skipped("the model's outputs are not finite")
        change = float((before - after)[finite].abs().max())
        size = float(before[finite].square().mean().sqrt())
        gradient = self._gradient(changed, watched, confirm_in_evaluation) if change else 0.0
        return Influence(int(changed.sum()), int(watched.sum()), change, size, gradient)

    @cached_property
    def _baseline(self) -> Tensor:
        return self._run(self._ids)

    def _run(self, ids: Tensor, evaluating: bool = False) -> Tensor:
        """The last vectors per token that the model computes: its logits, unless it fuses the loss."""
        last: list[Tensor] = []

        @faults.own()
        def keep(module: nn.Module, arguments: object, output: object) -> None:
            if (found := per_token(output, ids)) is not None:
                last[:] = [found]

        inputs = {k: v.clone() if isinstance(v, Tensor) else v for k, v in self._inputs.items()}
        inputs[self._key].copy_(ids)
        with same_random_state() as undo:
            for module in self._model.modules():
                if not isinstance(module, torch.jit.ScriptModule):
                    undo.on_exit(module.register_forward_hook(keep).remove)
                if evaluating or isinstance(module, _HELD_STILL):
                    undo.set(module, training=False)
            with faults.probe("the model does not take the changed batch"):
                self._model(**inputs)
        if not last:
            raise Skipped("the model computes no output per token")
        return last[0][:, -ids.shape[1] :, :_WIDTH].to("cpu", torch.float32, copy=True)

    def _gradient(self, changed: Tensor, watched: Tensor, evaluating: bool) -> float:
        offsets: list[Tensor] = []

        @faults.own()
        def add_offset(module: nn.Module, arguments: tuple[Any, ...], output: Any) -> Any:
            ids: Any = next(iter(arguments), None)
            # A model with images may look up another token in their places.
            if is_tokens(ids) and ids.shape == changed.shape and (ids.cpu() == self._ids)[changed].all():
                offsets.append(torch.zeros_like(output, requires_grad=True))
                return output + offsets[-1]
            return None

        with Overrides() as undo, torch.enable_grad():
            for module in self._model.modules():
                if isinstance(module, nn.Embedding):
                    undo.on_exit(module.register_forward_hook(add_offset).remove)
            values = self._run(self._ids, evaluating)[watched]
            # Normalised values have a constant sum, so they are weighted.
            weights = torch.randn(values.shape, generator=torch.Generator().manual_seed(0))
            if offsets and values.requires_grad:
                with faults.probe("the outputs cannot be differentiated by themselves"):
                    values.backward(weights.where(values.isfinite(), 0))  # type: ignore[no-untyped-call]
        norms = [each.grad.float().square().sum(2).cpu() for each in offsets if each.grad is not None]
        if not norms or not (squares := torch.stack(norms).sum(0)).sum() > 0:
            raise Skipped("an output moved, but no gradient reaches an embedding to tell that from rounding")
        return float((squares[changed].sum() / squares.sum()).sqrt())
