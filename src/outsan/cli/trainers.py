"""Getting hold of each trainer that a script makes."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from outsan.scripts.hooks import wrapping


def on_each_trainer(action: Callable[[Any], object]) -> AbstractContextManager[None]:
    """Within this context, `Trainer.__init__` ends by calling `action(trainer)`."""

    def initialise(original: Callable[..., None], trainer: Any, /, *args: Any, **kwargs: Any) -> None:
        original(trainer, *args, **kwargs)
        action(trainer)

    return wrapping("transformers.trainer", "Trainer.__init__", initialise)
