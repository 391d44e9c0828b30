"""A script's token ids: some rows of each dataset, as they are and as the collator joins them."""

from __future__ import annotations

import contextlib
import copy
import random
from collections import defaultdict
from collections.abc import Mapping
from itertools import islice
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import IterableDataset

from outsan.plain.compare import compare
from outsan.versions.results import Discrepancy, Result

ROWS = 64

# For a field such as "train_dataset.input_ids", its value in each row or batch.
Fields = dict[str, dict[str, Tensor]]


def seed_all(seed: int) -> None:
    import numpy

    random.seed(seed)
    numpy.random.seed(seed)
    torch.manual_seed(seed)


def sample(trainer: Any, seed: int = 0) -> Fields:
    """The numeric fields of evenly spaced rows. Samplers are left out, since releases shuffle differently."""
    evaluated = trainer.eval_dataset if isinstance(trainer.eval_dataset, dict) else {"": trainer.eval_dataset}
    datasets = {"train_dataset": trainer.train_dataset}
    datasets |= {f"eval_dataset.{name}".rstrip("."): dataset for name, dataset in evaluated.items()}
    collator = trainer._get_collator_with_removed_columns(trainer.data_collator)
    size = trainer.args.per_device_train_batch_size
    fields: Fields = defaultdict(dict)

    def add(source: str, place: str, values: Any) -> None:
        for key, value in values.items() if isinstance(values, Mapping) else [("", values)]:
            with contextlib.suppress(TypeError, ValueError, RuntimeError):  # Text, images and ragged lists.
                fields[f"{source}.{key}".rstrip(".")][place] = torch.as_tensor(value).detach().cpu().clone()

    for name, dataset in datasets.items():
        if dataset is None:
            continue
        seed_all(seed)
        rows = _rows(dataset)
        for index, row in rows.items():
            add(name, f"row {index}", row)
        # A subclass may collate in its own way. If the collator is at fault, `check` reports that.
        with contextlib.suppress(Exception):
            for start in range(0, len(rows), size):
                indices = list(rows)[start : start + size]
                batch = collator([copy.deepcopy(rows[index]) for index in indices])
                add(f"collated {name}", f"the batch from row {indices[0]}", batch)
    return dict(fields)


def _rows(dataset: Any) -> dict[int, Any]:
    if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
        # A stream may be readable once, and has to leave enough for the training step.
        return dict(enumerate(islice(dataset, ROWS // 4)))
    last = len(dataset) - 1
    indices = dict.fromkeys(step * last // (ROWS - 1) for step in range(ROWS)) if last >= 0 else {}
    return {index: dataset[index] for index in indices}


def changed(expected: Fields, found: Fields) -> dict[str, str]:
    """For each field of both samples that differs, its first difference."""
    messages = {}
    for field in [field for field in expected if field in found]:
        if expected[field].keys() != found[field].keys():
            messages[field] = "the dataset has another number of rows"
            continue
        for place, value in expected[field].items():
            if differences := compare(value, found[field][place]).differences:
                messages[field] = f"in {place}, {differences[0].message}"
                break
    return messages


def contrast(expected: Fields, random_fields: list[str], found: Fields, result: Result) -> None:
    """Add to `result` how the data differs from the baseline's."""
    messages = {field: text for field, text in changed(expected, found).items() if field not in random_fields}
    for field in sorted(expected.keys() ^ found.keys()):
        what = "new" if field in found else "no longer there"
        values = torch.cat([value.flatten().double() for value in (found | expected)[field].values()])
        # Such as token types that are all 0, which is also the model's default.
        if (values == values[:1]).all():
            result.notes.append(f"{field}, which is constant, is {what}.")
        # Work may move between a dataset and its collator, and the model sees only the latter's result.
        elif not field.startswith("collated") and any(each.startswith("collated") for each in found):
            result.notes.append(f"{field} is {what}.")
        else:
            messages[field] = f"is {what}"
    for field, message in messages.items():
        from_rows = not field.startswith("collated") or any(not f.startswith("collated") for f in messages)
        cause = "the tokenizer, or other preparation of the data" if from_rows else "the collator"
        result.differences.append(Discrepancy("data", field, message, cause))
    result.compared.append("token ids")
