"""Valid inputs and labels for a model."""

from __future__ import annotations

import inspect
from typing import Any

import torch

from outsan.errors import OutsanTypeError, OutsanValueError
from outsan.testing import media
from outsan.testing.configs import parts, special_tokens
from outsan.testing.tasks import task_of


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
    for name, value in (("rows", rows), ("length", length)):
        if type(value) is not int or value < 1:
            raise OutsanValueError(f"{name} is {value!r}. Pass a positive int.")
    inner = _unwrap(model)
    generator = torch.Generator().manual_seed(seed)
    task = task_of(inner)
    accepted = inspect.signature(inner.forward).parameters

    def classes(count: int, *shape: int) -> torch.Tensor:
        return torch.randint(count, shape, generator=generator)

    def text() -> torch.Tensor:
        ordinary = _ordinary_tokens(inner.config)
        return ordinary[classes(len(ordinary), rows, length)]

    batch: dict[str, Any]
    if task == "speech":
        batch = media.audio(inner, rows, length, generator) | {"labels": text()}
    elif task in ("image-classification", "detection"):
        batch = {"pixel_values": media.pixels(inner.config, rows, generator)}
    else:
        batch = {"input_ids": text()}
        if task == "image-text":
            batch = media.with_images(inner, batch["input_ids"], generator)
        if "input_ids" in batch and "attention_mask" in accepted:
            batch["attention_mask"] = torch.ones_like(batch["input_ids"])

    config = inner.config
    if task in ("seq2seq", "image-text") and (config.is_encoder_decoder or "input_ids" not in batch):
        batch["labels"] = text()
    elif task in ("causal", "masked", "seq2seq", "image-text"):
        ids = batch["input_ids"]
        batch["labels"] = ids.masked_fill(~torch.isin(ids, _ordinary_tokens(config)), -100)
    elif task == "token-classification":
        batch["labels"] = classes(config.num_labels, rows, length)
    elif task == "question-answering":
        batch["start_positions"], batch["end_positions"] = classes(length, 2, rows).sort(dim=0).values
    elif task == "detection":
        # Boxes are (centre x, centre y, width, height) as fractions of the image; these lie inside it.
        boxes = 0.25 + 0.25 * torch.rand(rows, length, 4, generator=generator)
        batch["labels"] = [
            {"class_labels": classes(config.num_labels, length), "boxes": row} for row in boxes
        ]
    elif config.problem_type == "multi_label_classification" if task != "speech" else False:
        batch["labels"] = classes(2, rows, config.num_labels).float()
    elif task != "speech" and (config.problem_type == "regression" or config.num_labels == 1):
        batch["labels"] = torch.rand(rows, config.num_labels, generator=generator).squeeze(1)
    elif task != "speech":
        batch["labels"] = classes(config.num_labels, rows)
    if task == "sequence-classification" and config.is_encoder_decoder:
        batch["input_ids"][:, -1] = config.eos_token_id  # BART and T5 classify the state at this token.
    if task in ("question-answering",) and config.is_encoder_decoder:
        pass
    return {key: _place(value, inner) for key, value in batch.items()}


def _unwrap(model: object) -> Any:
    import transformers

    modules = model.modules() if isinstance(model, torch.nn.Module) else ()
    for module in modules:
        if isinstance(module, transformers.PreTrainedModel):
            return module
    raise OutsanTypeError(
        f"A {type(model).__name__} neither is nor holds a transformers model, so its inputs are unknown. "
        "Pass such a model, or write the batch yourself."
    )


def _ordinary_tokens(config: Any) -> torch.Tensor:
    """Ids that every text vocabulary of the model holds, and that mean nothing special to it."""
    sizes = [size for part in parts(config) if (size := getattr(part, "vocab_size", None))]
    special = special_tokens(config)
    return torch.tensor([token for token in range(min([*sizes, 100])) if token not in special])


def _place(value: Any, model: Any) -> Any:
    if isinstance(value, list):
        return [{key: item.to(model.device) for key, item in entry.items()} for entry in value]
    return value.to(model.device, model.dtype if value.is_floating_point() else None)
