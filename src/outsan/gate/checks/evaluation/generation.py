"""The `generate` stage: a few tokens from a training example."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from outsan.gate.checks import remedies
from outsan.gate.checks.evaluation.facts import GenerationFailed
from outsan.gate.checks.remedies import Remedy
from outsan.gate.checks.step.dry_training import DryTraining
from outsan.gate.failure import Failure
from outsan.gate.jobs import dry_run
from outsan.gate.journal import Journal, Skipped
from outsan.trainer.leaves import tensors

_NO_CACHE = Remedy(remedies.generate_without_cache)
_TEXT = {"input_ids", "attention_mask", "token_type_ids"}
_PROMPT_LENGTH = 8


def applies(model: Any) -> bool:
    """Whether the model is one that people generate with."""
    # Up to transformers 4.4x, BERT's masked model claims to generate too.
    masked = any(type(module).__name__.endswith("MaskedLM") for module in model.modules())
    return hasattr(model, "generate") and getattr(model, "can_generate", bool)() and not masked


def generate(training: DryTraining, met: Failure | None, journal: Journal) -> None:
    """`met` is the failure of `generate` in the run's own evaluation, if it had one."""
    own = _failure(training)
    journal.tried("generate")
    if failure := met or own:
        cured = own is not None and _failure(training, _NO_CACHE) is None
        journal.add(GenerationFailed(failure, met is not None, _NO_CACHE.text if cured else ""))


def _failure(training: DryTraining, remedy: Remedy | None = None) -> Failure | None:
    trainer, model = training.trainer, training.model
    inputs = tensors(training.batches[0].inputs if training.batches else None)
    main = getattr(model, "main_input_name", "input_ids")
    # A preference trainer's batch has `prompt_input_ids` and the like.
    name = min((key for key in inputs if key.endswith(main)), key=len, default=None)
    if name is None:
        raise Skipped(f"no training batch has {main} to generate from")
    known = inspect.signature(getattr(model, "get_base_model", lambda: model)().forward).parameters
    prompt = {
        key: value
        for key, value in (inputs | {main: inputs[name]}).items()
        if (key in known or key == main) and not key.startswith(("label", "decoder_", "position_"))
    }
    if "attention_mask" in prompt and prompt["attention_mask"].ndim > 2:
        del prompt["attention_mask"]  # It is made for the length of a training example.
    if prompt.keys() <= _TEXT:  # A whole example may leave no position free for a new token.
        prompt = {key: value[:1, :_PROMPT_LENGTH] for key, value in prompt.items()}
    try:
        with dry_run.of_trainer(trainer, None), torch.no_grad(), trainer.accelerator.autocast():
            if remedy:
                remedy.apply(trainer)
            trainer.model.eval().generate(
                **trainer._prepare_inputs(prompt), min_new_tokens=3, max_new_tokens=3
            )
    except Skipped:
        raise
    except Exception as error:
        return Failure.of(error)
    return None
