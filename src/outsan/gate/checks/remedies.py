"""Fixes that a stage tries, so that a report prints only what was seen to work.

The body of each function is the text that users paste before `trainer.train()`, so what runs and what is
printed cannot differ. For that reason a body imports what it needs, and holds no annotations.
"""
# mypy: allow-untyped-defs, allow-untyped-calls

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable
from typing import Any


class Remedy:
    """A function of this module, and the values of its arguments after `trainer` and `model`."""

    def __init__(self, function: Callable[..., None], **values: object) -> None:
        self._function, self._values = function, values

    def apply(self, trainer: Any) -> None:
        self._function(trainer, getattr(trainer, "model", None), **self._values)

    @property
    def text(self) -> str:
        body = textwrap.dedent(inspect.getsource(self._function).partition("\n")[2])
        assignments = [f"{name} = {value!r}" for name, value in self._values.items()]
        return "\n".join(filter(None, [*assignments, *body.splitlines()]))


def divide_in_trainer(trainer: Any, model: Any) -> None:
    trainer.model_accepts_loss_kwargs = False  # Trainer then divides the loss itself.


def divide_in_loss(trainer: Any, model: Any) -> None:
    def compute_loss(model, inputs, *args, original=trainer.compute_loss, **options):
        loss = original(model, inputs, *args, **options)
        return loss / trainer.args.gradient_accumulation_steps if model.training else loss

    trainer.compute_loss = compute_loss


def generate_without_cache(trainer: Any, model: Any) -> None:
    # Update the model's code for this version's cache. Until then, generate without one:
    model.generation_config.use_cache = False


def preprocess_first_logits(trainer: Any, model: Any) -> None:
    # The model returns more than its logits.
    def preprocess(logits, labels, original=trainer.preprocess_logits_for_metrics):
        return original(logits[0], labels)

    trainer.preprocess_logits_for_metrics = preprocess


def measure_first_logits(trainer: Any, model: Any) -> None:
    # The model returns more than its logits.
    def compute_metrics(evaluation, original=trainer.compute_metrics, **options):
        predictions = evaluation.predictions
        logits = predictions[0] if isinstance(predictions, tuple) else predictions
        return original(type(evaluation)(logits, evaluation.label_ids), **options)

    trainer.compute_metrics = compute_metrics


def measure_with_padding(trainer: Any, model: Any, pad_token_id: int) -> None:
    # A tokenizer cannot decode -100.
    import numpy

    def compute_metrics(evaluation, original=trainer.compute_metrics, **options):
        arrays = evaluation.predictions, evaluation.label_ids
        padded = [numpy.where(ids == -100, pad_token_id, ids) for ids in arrays]
        return original(type(evaluation)(*padded), **options)

    trainer.compute_metrics = compute_metrics


def log_plain_metrics(trainer: Any, model: Any) -> None:
    def compute_metrics(*args, original=trainer.compute_metrics, **options):
        metrics = original(*args, **options)
        return {k: v.tolist() if hasattr(v, "tolist") else v for k, v in metrics.items()}

    trainer.compute_metrics = compute_metrics


def sample(trainer: Any, model: Any) -> None:
    model.generation_config.do_sample = True  # Or unset temperature, top_p and top_k.


def generate_by_default(trainer: Any, model: Any) -> None:
    model.generation_config = type(model.generation_config).from_model_config(model.config)


def make_contiguous(trainer: Any, model: Any) -> None:
    for tensor in (*model.parameters(), *model.buffers()):
        tensor.data = tensor.data.contiguous()


def save_copies(trainer: Any, model: Any, tied_weights: list[str]) -> None:
    # safetensors refuses weights that share memory. This saves copies of them.
    def copy_tied_weights(module, state, prefix, metadata):
        for name in tied_weights:
            state[prefix + name] = state[prefix + name].clone()

    model._register_state_dict_hook(copy_tied_weights)


def return_outputs_by_name(trainer: Any, model: Any) -> None:
    # Have compute_loss return (loss, {"logits": logits}). Until then:
    def compute_loss(*args, original=trainer.compute_loss, **options):
        result = original(*args, **options)
        return (result[0], {"logits": result[1]}) if isinstance(result, tuple) else result

    trainer.compute_loss = compute_loss
