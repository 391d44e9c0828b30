"""The datasets that a trainer holds."""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class Source:
    """One of a trainer's datasets: the attribute that holds it, and its key if that holds a dict."""

    attribute: str
    key: Any = None

    @classmethod
    def all_of(cls, trainer: Any) -> Iterator[Source]:
        """Evaluation comes first. It is the smaller, and leaves its spare time to the rest."""
        for attribute in ("eval_dataset", "train_dataset"):
            if (held := getattr(trainer, attribute)) is not None:
                yield from (cls(attribute, key) for key in (held if isinstance(held, dict) else [None]))

    @property
    def trains(self) -> bool:
        return self.attribute == "train_dataset"

    def __str__(self) -> str:
        return self.attribute if self.key is None else f"{self.attribute}[{self.key!r}]"

    def get(self, trainer: Any) -> Any:
        held = getattr(trainer, self.attribute)
        return held if self.key is None else held[self.key]

    def set(self, trainer: Any, dataset: Any) -> None:
        held = getattr(trainer, self.attribute)
        if self.key is not None:
            held = copy.copy(held)
            held[self.key] = dataset
        setattr(trainer, self.attribute, dataset if self.key is None else held)
