"""The trainer's step as `predict` runs it: a batch may lack a path, and the exact loss may not apply."""

from __future__ import annotations

import difflib
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from outsan.caches import CACHE_SPELLINGS
from outsan.errors import OutsanValueError
from outsan.plain.nodes import unfold
from outsan.plain.select import Selection
from outsan.training.exact_loss import ExactLoss, NoExactLoss, Terms
from outsan.training.options import Options
from outsan.training.runner import Runner
from outsan.training.step import Step


class OptionalLoss(ExactLoss):
    """Gives no terms where `patch` would raise."""

    _confirmed = _given_up = False

    def confirm(self, loss: Tensor | None, output: Any, inputs: Mapping[str, Any]) -> Terms | None:
        try:
            terms = None if self._given_up else super().confirm(loss, output, inputs)
        except NoExactLoss:
            if self._confirmed:
                self._options.warn("no exact loss")
            self._given_up = not self._confirmed
            return None
        self._confirmed |= terms is not None
        return terms


class KeepingStep(Step):
    """A step that keeps those paths that the batch has.

    Attributes:
        by_path: The predictions are a dict by path, and not what the trainer's step returned.
        absent: Why each path that this batch lacks could not be kept.
    """

    def __init__(self, trainer: Any, options: Options, by_default: bool) -> None:
        super().__init__(trainer, options, for_exact_loss=True)
        self._by_default, self.by_path = by_default, False
        self.absent: dict[str, str] = {}

    def paths_to_keep(self, output: Any) -> str | tuple[str, ...] | None:
        keep = self._options.keep
        if keep is None or self._trainer.preprocess_logits_for_metrics is not None:
            return keep
        for path in keep:
            try:
                Selection(output, legacy=False).require(path)
            except OutsanValueError as error:
                if self._by_default:  # Without `logits`, the predictions are those that Trainer would give.
                    return None
                if not self.generated and self._may_come_later(path, output):
                    self.absent[path] = str(error)
        self.by_path = True
        return tuple(path for path in keep if path not in self.absent)

    def _may_come_later(self, path: str, output: Any) -> bool:
        """A field may be there for some batches only. A slip of the pen should not wait for the last."""
        fields, head = unfold(output), path.partition(".")[0]
        if type(fields) is not dict or fields.get(head) is not None or head in CACHE_SPELLINGS:
            return False
        if getattr(getattr(self._trainer.model, "config", None), f"output_{head}", None) is False:
            return False
        declared = head in fields or hasattr(output, head)
        return declared or not difflib.get_close_matches(head, [str(name) for name in fields], cutoff=0.8)


class PredictingRunner(Runner):
    by_default = False

    def new_step(self) -> Step:
        return KeepingStep(self.trainer, self.options, self.by_default)
