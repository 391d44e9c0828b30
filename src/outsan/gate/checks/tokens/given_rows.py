"""Counting the rows that TRL's trainers are given. They drop those that the length limit leaves no answer.

This module does not import torch, since a script that is tried has to be the first to do that.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sized
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

from outsan.gate.checks.tokens.facts import Given
from outsan.gate.hooks import wrapping

BY_TRAINER = WeakKeyDictionary[Any, Given]()
_CHUNK = 2000


def counting() -> ExitStack:
    """The trainers that are built within this context get an entry in `BY_TRAINER`."""
    stack = ExitStack()
    for kind in ("SFT", "DPO"):
        module = f"trl.trainer.{kind.lower()}_trainer"
        stack.enter_context(wrapping(module, f"{kind}Trainer.__init__", _count))
    return stack


def _count(original: Callable[..., None], trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    arguments = dict(zip(inspect.signature(original).parameters, (trainer, *args), strict=False)) | kwargs
    given, longest = arguments.get("train_dataset"), [0]

    def measure(map_rows: Callable[..., Any], dataset: Any, /, *args: Any, **kwargs: Any) -> Any:
        """TRL tokenizes in one `map`, and cuts in a later one."""
        if isinstance(given, Sized) and len(dataset) == len(given):
            longest.append(_longest(dataset))
        return map_rows(dataset, *args, **kwargs)

    with wrapping("datasets.arrow_dataset", "Dataset.map", measure):
        original(trainer, *args, **kwargs)
    if not (isinstance(given, Sized) and isinstance(kept := trainer.train_dataset, Sized)):
        return
    if getattr(trainer.args, "packing", False):
        BY_TRAINER[trainer] = Given(len(given), len(given), False, max(longest))
    else:
        as_text = "input_ids" not in getattr(given, "column_names", ())
        BY_TRAINER[trainer] = Given(len(given), len(kept), as_text, max(longest))


def _longest(dataset: Any) -> int:
    """The most `input_ids` in a row of a `datasets.Dataset`."""
    schema = dataset.data.schema
    if "input_ids" not in schema.names or not hasattr(schema.field("input_ids").type, "value_type"):
        return 0
    tables = dataset.with_format("arrow", columns=["input_ids"]).iter(_CHUNK)
    lengths = (table["input_ids"].combine_chunks().value_lengths().fill_null(0) for table in tables)
    return max((max(each.to_pylist()) for each in lengths), default=0)
