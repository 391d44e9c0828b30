"""The `generate` stage: a few tokens from a training example."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from outsan.gate.checks import remedies
from outsan.gate.checks.evaluation.facts import GenerationFailed
from outsan.gate.checks.remedies import Remedy
from outsan.gate.failure import Failure
from outsan.gate.jobs import faults
from outsan.gate.jobs.batches import Batch
from outsan.gate.jobs.job import TrainingJob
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


def generate(job: TrainingJob, batches: list[Batch], met: Failure | None, journal: Journal) -> None:
    """`met` is the failure of `generate` in the run's own evaluation, if it had one."""
    prompt = _prompt(job.model, tensors(batches[0].inputs if batches else None))

    def attempt(remedy: Remedy | None = None) -> None:
        with job.dry_run(), torch.no_grad(), job.autocast():
            if remedy:
                remedy.apply(job.owner)
            model: Any = job.model.eval()
            model.generate(**job.on_device(prompt), min_new_tokens=3, max_new_tokens=3)

    own = faults.of_the_job(attempt)
    journal.tried("generate")
    if failure := met or own:
        cured = own is not None and faults.of_the_job(lambda: attempt(_NO_CACHE)) is None
        journal.add(GenerationFailed(failure, met is not None, _NO_CACHE.text if cured else ""))


def _prompt(model: Any, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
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
    return prompt
