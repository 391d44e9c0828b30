"""The trainer's step as `predict` runs it: a batch may lack a path, and the exact loss may not apply."""

from __future__ import annotations

import difflib
import re
from collections.abc import Mapping
from typing import Any, NamedTuple, cast

from torch import Tensor

from outsan.caches import CACHE_SPELLINGS
from outsan.collect.memory import to_host
from outsan.errors import OutsanValueError
from outsan.paths import Keys
from outsan.plain.nodes import unfold
from outsan.plain.select import Selection
from outsan.plain.tree import Plain, leaves, refill
from outsan.predictions import padding
from outsan.predictions.shards import copied
from outsan.trainer import cleaning
from outsan.trainer.batch_runner import BatchRunner
from outsan.trainer.exact_loss import ExactLoss, NoExactLoss, Scored, Terms
from outsan.trainer.options import Options
from outsan.trainer.prediction_step import PredictionStep, main_input


class OptionalLoss(ExactLoss):
    """Gives no terms, and warns with the reason, where `patch` would raise."""

    _confirmed = _given_up = False

    def confirm(self, loss: Tensor | None, scored: Scored, inputs: Mapping[str, Any]) -> Terms | None:
        if loss is None and inputs.get("labels") is not None:
            reason = "the trainer's step returns none. Pass label_names=['labels'] to TrainingArguments."
            self._options.warn("no exact loss", examples="any example", reason=reason)
        try:
            terms = None if self._given_up else super().confirm(loss, scored, inputs)
        except NoExactLoss as error:
            examples = "some examples" if self._confirmed else "any example"
            self._options.warn("no exact loss", examples=examples, reason=error)
            self._given_up = not self._confirmed
            return None
        self._confirmed |= terms is not None
        return terms


class KeepingStep(PredictionStep):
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
                if self.generated:
                    continue
                if switch := self._switched_off(path):
                    raise OutsanValueError(f"{error} Set model.config.{switch} = True.") from None
                if _may_come_later(path, output):
                    self.absent[path] = str(error)
        self.by_path = True
        return tuple(path for path in keep if path not in self.absent)

    def _switched_off(self, path: str) -> str | None:
        """The setting of the model's config that keeps this field out of every batch."""
        field = re.sub("^(encoder|decoder|cross)_", "", path.partition(".")[0])
        config = getattr(self._trainer.model, "config", None)
        return f"output_{field}" if getattr(config, f"output_{field}", None) is False else None


def _may_come_later(path: str, output: Any) -> bool:
    """A field may be there for some batches only. A misspelt name should not wait for the last."""
    fields, head = unfold(output), path.partition(".")[0]
    if type(fields) is not dict or fields.get(head) is not None or head in CACHE_SPELLINGS:
        return False
    declared = head in fields or hasattr(output, head)
    return declared or not difflib.get_close_matches(head, [str(name) for name in fields], cutoff=0.8)


class Output(NamedTuple):
    """What one step gave, on the host.

    Attributes:
        values: The predictions, and the labels as the collator made them: a step that generates pads its own.
        spans: The padding of each example along each axis that has a mask.
        unmasked: The shape of an example's main input, if no mask shows its padding.
        tokens: What `generate` returned, before the step padded it.
        prompt: The width of `input_ids`, if a decoder has generated from them.
    """

    examples: int
    values: dict[str, Plain]
    spans: dict[str, list[padding.Span]]
    unmasked: tuple[int, ...]
    terms: Terms | None
    tokens: Tensor | None
    prompt: int | None
    lists: dict[Keys, bool]
    stacked: set[Keys]
    by_path: bool
    absent: dict[str, str]

    def copy(self) -> Output:
        """The same with values that outlast the next step, for which a model may reuse its tensors."""
        return self._replace(values=copied(self.values))


class PredictingRunner(BatchRunner):
    """Runs the trainer's step for `predict`.

    Attributes:
        by_default: The user has not said what to keep.
        packs: The collator has put several examples into one row.
    """

    by_default = packs = False

    @property
    def encoder_decoder(self) -> bool:
        return bool(getattr(getattr(self.trainer.model, "config", None), "is_encoder_decoder", False))

    @property
    def preprocesses(self) -> bool:
        return self.trainer.preprocess_logits_for_metrics is not None

    def new_step(self) -> PredictionStep:
        return KeepingStep(self.trainer, self.options, self.by_default)

    def output(self, inputs: Any, examples: int) -> Output:
        """Run a step, and copy all that is needed of it off the device, with one wait."""
        batch = self.run(self.trainer._prepare_input(inputs))
        step, inputs, labels = cast(KeepingStep, batch.step), batch.inputs, {}
        for name in self.trainer.label_names or ["labels"]:
            if (label := cleaning.convertible(inputs.get(name), ("label_ids",), self.options)) is not None:
                labels[name] = label
        values = {"predictions": batch.values.get("predictions", {}), "labels": labels}
        masks = padding.masks(inputs, self.encoder_decoder)
        masks = {axis: mask for axis, mask in masks.items() if len(mask) == examples}
        main, tokens, prompt = inputs.get(main_input(self.trainer)), [], None
        self.packs |= isinstance(main, Tensor) and main.shape[:1] == (1,) and examples > 1
        if step.generated:
            tokens = [step.output["sequences"] if isinstance(step.output, Mapping) else step.output]
            if not self.encoder_decoder and "input_ids" in inputs:
                prompt = inputs["input_ids"].shape[1]
        on_device = (values, masks, tokens)
        values, masks, tokens = refill(on_device, to_host(leaves(on_device)))
        return Output(
            examples,
            values,
            {axis: padding.spans(mask) for axis, mask in masks.items()},
            tuple(main.shape[1:]) if isinstance(main, Tensor) and "input" not in masks else (),
            batch.terms,
            tokens[0] if tokens else None,
            prompt,
            batch.lists,
            batch.stacked,
            step.by_path,
            step.absent,
        )
