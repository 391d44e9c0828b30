"""Counting the rows that TRL's trainers are given. They drop those that the length limit leaves no answer.

This module does not import torch, since a script that is tried has to be the first to do that.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Sized
from contextlib import ExitStack
from typing import Any
from weakref import WeakKeyDictionary

from outsan.checks.token_facts import Given
from outsan.scripts.hooks import wrapping

BY_TRAINER = WeakKeyDictionary[Any, Given]()


def counting() -> ExitStack:
    """The trainers that are built within this context get an entry in `BY_TRAINER`."""
    stack = ExitStack()
    for kind in ("SFT", "DPO"):
        stack.enter_context(
            wrapping(f"trl.trainer.{kind.lower()}_trainer", f"{kind}Trainer.__init__", _count)
        )
    return stack


def _count(original: Callable[..., None], trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    original(trainer, *args, **kwargs)
    arguments = dict(zip(inspect.signature(original).parameters, (trainer, *args), strict=False)) | kwargs
    given, kept = arguments.get("train_dataset"), trainer.train_dataset
    if isinstance(given, Sized) and isinstance(kept, Sized) and not getattr(trainer.args, "packing", False):
        BY_TRAINER[trainer] = Given(
            len(given), len(kept), "input_ids" not in getattr(given, "column_names", ())
        )
