"""`generate-step`: `generate` fails."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from typing import Any

import torch

from outsan.checks.report import Finding, Skipped
from outsan.checks.trial import sandbox
from outsan.checks.trial.failure import Failure
from outsan.checks.trial.leaves import tensors
from outsan.checks.trial.training import Training
from outsan.checks.wording import paste

CODE = "generate-step"
_NO_CACHE = (
    "# Update the model's code for this version's cache. Until then, generate without one:\n"
    "model.generation_config.use_cache = False"
)
_BY_HAND = "# Correct the line that raises. `outsan rehearse --verbose` shows the traceback."
_TEXT = {"input_ids", "attention_mask", "token_type_ids"}
_PROMPT_LENGTH = 8


def applies(model: Any) -> bool:
    """Whether the model is one that people generate with."""
    # Up to transformers 4.4x, BERT's masked model claims to generate too.
    masked = any(type(module).__name__.endswith("MaskedLM") for module in model.modules())
    return hasattr(model, "generate") and getattr(model, "can_generate", bool)() and not masked


def find(training: Training, met: Failure | None) -> Iterator[Finding]:
    """`met` is the failure of `generate` in the run's own evaluation, if it had one."""
    if met is not None:
        cured = _try(training) is not None and _try(training, _NO_CACHE) is None
        yield met.finding(CODE, "generate fails in evaluation", _NO_CACHE if cured else _BY_HAND)
    elif failure := _try(training):
        fix = _BY_HAND if _try(training, _NO_CACHE) else _NO_CACHE
        what = "The run never generates, but the model that it trains cannot"
        yield failure.finding(CODE, what, fix, severity="warning")


def _try(training: Training, fix: str = "") -> Failure | None:
    """Generate three tokens from a training example."""
    trainer = training.trainer
    model = trainer.model
    inputs = training.batches[0].inputs if training.batches else None
    main = getattr(model, "main_input_name", "input_ids")
    # A preference trainer's batch has `prompt_input_ids` and the like.
    name = min((key for key in tensors(inputs) if key.endswith(main)), key=len, default=None)
    if name is None:
        raise Skipped(f"no training batch has {main} to generate from")
    known = inspect.signature(getattr(model, "get_base_model", lambda: model)().forward).parameters
    prompt = {
        key: value
        for key, value in (tensors(inputs) | {main: tensors(inputs)[name]}).items()
        if (key in known or key == main) and not key.startswith(("label", "decoder_", "position_"))
    }
    if prompt.keys() <= _TEXT:  # A whole example may leave no position free for a new token.
        prompt = {key: value[:1, :_PROMPT_LENGTH] for key, value in prompt.items()}
    try:
        with sandbox.of_trainer(trainer, None), torch.no_grad(), trainer.accelerator.autocast():
            paste(fix, trainer)
            model.eval().generate(**trainer._prepare_inputs(prompt), min_new_tokens=3, max_new_tokens=3)
    except Skipped:
        raise
    except Exception as error:
        return Failure.of(error)
    return None
