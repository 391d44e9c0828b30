"""Cuts what `generate` returns to the length that each example has alone.

That length depends on when the example ends, so it is read from the tokens and cannot be measured beforehand.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from outsan.paths import Keys
from outsan.predictions.padding import Span
from outsan.training.runner import Batch

_SEQUENCES = ("predictions", "sequences")
# `generate` documents these as having one entry per new token.
PER_TOKEN = {("predictions", "scores"), ("predictions", "logits")}


class Generated:
    """The generated values of one batch."""

    def __init__(self, trainer: Any, options: Mapping[str, Any] | None, batch: Batch, examples: int) -> None:
        def setting(name: str) -> Any:
            config = (options or {}).get("generation_config") or trainer.model.generation_config
            return (options or {}).get(name, getattr(config, name, None))

        output = batch.step.output
        self._tokens: Tensor = output["sequences"] if isinstance(output, Mapping) else output
        self._preprocessed = trainer.preprocess_logits_for_metrics is not None
        self._beams = (setting("num_beams") or 1) > 1
        # From 4.50 to 4.53, beam search goes on for a finished example until its whole batch has finished.
        self._depends_on_batch = (
            self._beams
            and hasattr(trainer.model, "_beam_search_has_unfinished_sequences")
            and not hasattr(trainer.model, "_check_early_stop_heuristic")
        )
        self._has_prompt = not trainer.model.config.is_encoder_decoder and "input_ids" in batch.inputs
        # A decoder's start token may be its end token too, as BART's is.
        start = (
            batch.inputs["input_ids"].shape[1]
            if self._has_prompt
            else int(trainer.model.config.is_encoder_decoder)
        )
        new, ends = self._tokens[:, start:].cpu(), setting("eos_token_id")
        ended = torch.isin(new, torch.as_tensor([] if ends is None else ends, dtype=new.dtype, device="cpu"))
        unused = (ended.cumsum(1) - ended.long() > 0).sum(1)
        if (setting("stop_strings") or setting("stopping_criteria")) and setting("pad_token_id") is not None:
            padding = ((new != setting("pad_token_id")).flip(1).cumsum(1) == 0).sum(1)
            unused = unused.where(ended.any(1), padding)
        # Alone, an example goes on until the last of its rows has ended.
        self._unused: list[int] = unused.view(examples, -1).amin(1).tolist()

    def decides(self, keys: Keys) -> bool:
        return keys[0] == "predictions" and (self._preprocessed or keys == _SEQUENCES or keys in PER_TOKEN)

    def cut(self, keys: Keys, rows: Tensor, slot: int, prompt: Span | None) -> tuple[bool, Tensor]:
        """Whether an example's `rows` can be cut to what it gives alone, and the result."""
        width, each = self._tokens.shape[1], len(self._tokens) // len(self._unused)
        if keys in PER_TOKEN and not self._preprocessed:
            # Beam search goes on scoring after the best sequence has ended.
            return not self._beams, rows if self._beams else rows[:, : rows.shape[1] - self._unused[slot]]
        own = self._tokens[slot * each : (slot + 1) * each]
        if self._preprocessed or rows.ndim != 2 or not torch.equal(rows[:, :width], own):
            return False, rows
        rows = rows[:, : width - self._unused[slot]]  # The trainer's step has padded them further.
        if self._has_prompt and prompt is not None:
            rows = torch.cat(
                [rows[:, prompt.left : prompt.length - prompt.right], rows[:, prompt.length :]], 1
            )
        return not self._depends_on_batch, rows
