"""Valid inputs and labels for a model."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from outsan.errors import OutsanTypeError, OutsanValueError
from outsan.testing.audio import audio
from outsan.testing.configs import parts, special_tokens
from outsan.testing.images import pixels, with_images
from outsan.testing.tasks import task_of, transformers_model


def example_batch(model: torch.nn.Module, *, rows: int = 2, length: int = 5) -> dict[str, Any]:
    """Make random inputs and labels, the same on every call, for which `model(**batch)` gives a loss.

    Args:
        model: A transformers model that does one of the tasks of `tiny_model`, tiny or not, or a module that
            wraps one, as PEFT does.
        rows: The number of examples.
        length: The number of text tokens in each, none of them padding. An image's placeholder tokens come
            on top. For detection it is the number of objects.

    Returns:
        Keyword arguments for the model, on its device.
    """
    return draw_batch(model, rows, length, seed=0)


def draw_batch(model: torch.nn.Module, rows: int, length: int, seed: int) -> dict[str, Any]:
    """One of many batches like `example_batch`, chosen by `seed`."""
    for name, value in (("rows", rows), ("length", length)):
        if type(value) is not int or value < 1:
            raise OutsanValueError(f"{name} is {value!r}. Pass a positive int.")
    inner = transformers_model(model) if isinstance(model, torch.nn.Module) else None
    if inner is None:
        raise OutsanTypeError(
            f"A {type(model).__name__} neither is nor holds a transformers model, so its inputs are unknown. "
            "Pass such a model, or write the batch yourself."
        )
    task = task_of(inner)
    generator = torch.Generator().manual_seed(seed)
    inputs = _inputs(inner, task, rows, length, generator)
    labels = _labels(inner.config, task, inputs, rows, length, generator)
    return {key: _place(value, inner) for key, value in (inputs | labels).items()}


def _inputs(model: Any, task: str, rows: int, length: int, generator: torch.Generator) -> dict[str, Any]:
    config = model.config
    accepted = inspect.signature(model.forward).parameters
    if task in ("image-classification", "detection"):
        return {"pixel_values": pixels(getattr(config, "vision_config", config), rows, generator)}
    if task == "speech" and ("input_ids" not in accepted or config.is_encoder_decoder):
        return audio(model, rows, length, generator)

    ids = _text(config, rows, length, generator)
    if task == "sequence-classification" and config.is_encoder_decoder:
        ids[:, -1] = config.eos_token_id  # BART and T5 classify the state at this token.
    # GIT counts as causal, but its loss skips as many positions as an image has.
    has_images = task == "image-text" or config.model_type == "git"
    batch = with_images(model, ids, generator) if has_images else {"input_ids": ids}
    if "input_ids" in batch and "attention_mask" in accepted:
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])
    if "bbox" in accepted:
        batch["bbox"] = torch.zeros(rows, length, 4, dtype=torch.long)
    return batch


def _labels(
    config: Any, task: str, inputs: dict[str, Any], rows: int, length: int, generator: torch.Generator
) -> dict[str, Any]:
    def below(limit: int, *shape: int) -> torch.Tensor:
        return torch.randint(limit, shape, generator=generator)

    if task == "question-answering":
        start, end = below(length, 2, rows).sort(dim=0).values
        return {"start_positions": start, "end_positions": end}
    if task == "token-classification":
        return {"labels": below(config.num_labels, rows, length)}
    if task == "detection":
        # A box is its centre and its size, as fractions of the image. These lie inside it.
        boxes = 0.25 + 0.25 * torch.rand(rows, length, 4, generator=generator)
        return {"labels": [{"class_labels": below(config.num_labels, length), "boxes": row} for row in boxes]}
    if task in ("sequence-classification", "image-classification"):
        if config.problem_type == "multi_label_classification":
            return {"labels": below(2, rows, config.num_labels).float()}
        if config.problem_type == "regression" or config.num_labels == 1:
            return {"labels": torch.rand(rows, config.num_labels, generator=generator).squeeze(1)}
        return {"labels": below(config.num_labels, rows)}
    if config.is_encoder_decoder or "input_ids" not in inputs:
        return {"labels": _text(config, rows, length, generator)}
    ids = inputs["input_ids"]
    return {"labels": ids.masked_fill(~torch.isin(ids, _ordinary_tokens(config)), -100)}


def _text(config: Any, rows: int, length: int, generator: torch.Generator) -> torch.Tensor:
    ordinary = _ordinary_tokens(config)
    return ordinary[torch.randint(len(ordinary), (rows, length), generator=generator)]


def _ordinary_tokens(config: Any) -> torch.Tensor:
    """Ids that every text vocabulary of the model holds, and that mean nothing special to it."""
    sizes = [size for part in parts(config) if (size := getattr(part, "vocab_size", None))]
    special = special_tokens(config)
    return torch.tensor([token for token in range(min([*sizes, 100])) if token not in special])


def _place(value: Any, model: Any) -> Any:
    if isinstance(value, list):
        return [{key: item.to(model.device) for key, item in entry.items()} for entry in value]
    return value.to(model.device, model.dtype if value.is_floating_point() else None)
