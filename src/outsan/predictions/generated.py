"""Cuts what `generate` returns to the length that each example has alone.

That length depends on when the example ends, so it is read from the tokens and cannot be measured beforehand.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from outsan.paths import Keys
from outsan.predictions.padding import Span
from outsan.predictions.steps import Output

_SEQUENCES = ("predictions", "sequences")
# `generate` documents these as having one entry per new token.
PER_TOKEN = {("predictions", "scores"), ("predictions", "logits")}
# With other values than these, a setting counts or penalizes the tokens of the prompt, padding included.
_BLIND_TO_PADDING = {"min_length": 0, "repetition_penalty": 1, "no_repeat_ngram_size": 0}
_BLIND_TO_ENCODER_PADDING = {"encoder_repetition_penalty": 1, "encoder_no_repeat_ngram_size": 0}


def is_by_step(path: str) -> bool:
    """Whether a path of `generate`'s output depends on how many steps its whole batch has taken."""
    whole = ("sequences", "sequences_scores", "scores", "logits")
    return path not in whole and not path.startswith("encoder_")


def _penalty_skips_padding() -> bool:
    """Whether the repetition penalty takes the padding of each row, as in 5.27, and not one number."""
    from transformers import RepetitionPenaltyLogitsProcessor

    ignored = inspect.signature(RepetitionPenaltyLogitsProcessor).parameters.get("prompt_ignore_length")
    return ignored is not None and "Tensor" in str(ignored.annotation)


class Generation:
    """How a trainer generates.

    Attributes:
        drops_end: `generate` leaves the end token out, as Whisper's does. None until that has been measured.
    """

    def __init__(self, trainer: Any, options: Mapping[str, Any]) -> None:
        model = trainer.model
        # `generate` takes from the model's config what a config that is passed to it leaves unset.
        configs = (model.generation_config, options.get("generation_config"))
        layers = (*(vars(config) for config in configs if config is not None), options)
        self._settings = {name: value for each in layers for name, value in each.items() if value is not None}
        self.encoder_decoder = bool(model.config.is_encoder_decoder)
        self.preprocessed = trainer.preprocess_logits_for_metrics is not None
        self.beams = (self.setting("num_beams") or 1) > 1
        # A stopping criterion may judge a whole batch by its first row. From 4.50 to 4.53, beam search goes
        # on for a finished example until its whole batch has finished.
        self.depends_on_batch = bool(self.setting("stopping_criteria")) or (
            self.beams
            and hasattr(model, "_beam_search_has_unfinished_sequences")
            and not hasattr(model, "_check_early_stop_heuristic")
        )
        blind = _BLIND_TO_ENCODER_PADDING | ({} if self.encoder_decoder else _BLIND_TO_PADDING)
        if _penalty_skips_padding():
            blind.pop("repetition_penalty", None)
        self.sees_padding = any(self.setting(name) not in (None, value) for name, value in blind.items())
        may_drop_end = self.encoder_decoder and not self.setting("stop_strings")
        self.drops_end: bool | None = None if may_drop_end else False

    def setting(self, name: str) -> Any:
        return self._settings.get(name)

    def ends_in_stop_string(self, tokens: Tensor) -> bool:
        return bool(self._stop_strings(tokens[None], None))

    @cached_property
    def _stop_strings(self) -> Any:
        from transformers import StopStringCriteria

        return StopStringCriteria(self.setting("tokenizer"), self.setting("stop_strings"))

    def is_end(self, tokens: Tensor) -> Tensor:
        ends = self.setting("eos_token_id")
        ids = torch.as_tensor([] if ends is None else ends, dtype=tokens.dtype, device="cpu")
        return torch.isin(tokens, ids)

    def trailing_padding(self, tokens: Tensor) -> Tensor:
        """How many padding tokens each row ends in."""
        pad = self.setting("pad_token_id")
        # Without a padding token, `generate` pads with an end token.
        real = ~self.is_end(tokens) if pad is None else tokens != pad
        return (real.flip(1).cumsum(1) == 0).sum(1)

    def unclear_ending(self, tokens: Tensor, examples: int) -> int | None:
        """An example whose tokens are followed by padding, with no end token between that differs from it."""
        if self.drops_end is not None or examples == 1:
            return None
        padding = self.trailing_padding(tokens)
        before = torch.arange(tokens.shape[1], device="cpu") < (tokens.shape[1] - padding)[:, None]
        unclear = (padding > 0) & ~(self.is_end(tokens) & before)[:, 1:].any(1)
        return next(iter(unclear.view(examples, -1).all(1).nonzero().view(-1).tolist()), None)

    def ending_of(self, alone: Tensor, width: int) -> bool | None:
        """`drops_end`, from the tokens of such an example alone and the `width` that its batch had."""
        if self.is_end(alone[:, -1:]).any():
            return False
        return True if alone.shape[1] < width else None


class Generated:
    """The generated values of one batch."""

    def __init__(self, generation: Generation, output: Output, tokens: Tensor) -> None:
        self._generation, self._tokens, self._has_prompt = generation, tokens, output.prompt is not None
        # A decoder's start token may be its end token too, as BART's is.
        first_new = output.prompt or (1 if generation.encoder_decoder else 0)
        new = tokens[:, first_new:]
        ends = generation.is_end(new)
        unused = (ends.cumsum(1) - ends.long() > 0).sum(1)
        if generation.drops_end:
            unused = generation.trailing_padding(tokens)
        elif generation.setting("stop_strings"):  # The padding that follows one may look like an end token.
            for row, padding in enumerate(generation.trailing_padding(new).tolist()):
                if 0 < padding < new.shape[1] and generation.ends_in_stop_string(tokens[row, :-padding]):
                    unused[row] = padding
        # Alone, an example goes on until the last of its rows has ended.
        self._unused: list[int] = unused.view(output.examples, -1).amin(1).tolist()
        self._ended: list[bool] = (ends.any(1) | (unused > 0)).view(output.examples, -1).all(1).tolist()

    def decides(self, keys: Keys) -> bool:
        preprocessed = self._generation.preprocessed
        return keys[0] == "predictions" and (preprocessed or keys == _SEQUENCES or keys in PER_TOKEN)

    def cut(self, keys: Keys, rows: Tensor, slot: int, prompt: Span | None) -> tuple[bool, Tensor]:
        """Whether an example's `rows` can be cut to what it gives alone, and the result."""
        generation = self._generation
        width, each = self._tokens.shape[1], len(self._tokens) // len(self._unused)
        if keys in PER_TOKEN and not generation.preprocessed:
            # Beam search goes on scoring after the best sequence has ended.
            if generation.beams:
                return False, rows
            return True, rows[:, : rows.shape[1] - self._unused[slot]]
        own = self._tokens[slot * each : (slot + 1) * each]
        if generation.preprocessed or rows.ndim != 2 or not torch.equal(rows[:, :width], own):
            return False, rows
        rows = rows[:, : width - self._unused[slot]]  # The trainer's step has padded them further.
        if self._has_prompt and prompt is not None:
            unpadded = rows[:, prompt.left : prompt.length - prompt.right]
            rows = torch.cat([unpadded, rows[:, prompt.length :]], 1)
        return True, rows

    def is_as_alone(self, slot: int, prompt: Span | None) -> bool:
        """Whether the rest of the batch has had no say in what this example generated."""
        generation = self._generation
        if prompt is None or not (prompt.left or prompt.right):
            return not generation.depends_on_batch
        # `max_length` counts a prompt's padding, so the example would go on for longer alone.
        counts_prompt = self._has_prompt and generation.setting("max_new_tokens") is None
        cut_short = counts_prompt and not self._ended[slot]
        return not (generation.depends_on_batch or generation.sees_padding or cut_short)
