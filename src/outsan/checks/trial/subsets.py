"""Parts of a dataset, in a form that a trainer treats as it treats the whole."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any

from torch.utils.data import IterableDataset, Subset


def is_arrow(dataset: object) -> bool:
    return isinstance(dataset, getattr(sys.modules.get("datasets"), "Dataset", ()))


def is_stream(dataset: object) -> bool:
    """Whether the dataset can only be read in order."""
    return isinstance(dataset, IterableDataset) or not isinstance(dataset, Sized)


def select(dataset: Any, rows: Sequence[int]) -> Any:
    """The given rows of a dataset that can be indexed."""
    if is_arrow(dataset):
        return dataset.select(rows, keep_in_memory=True)  # Trainer trims the columns of this class only.
    return _Rows(dataset, rows)


class _Rows(Subset[Any]):
    def __getattr__(self, name: str) -> Any:
        """A subclass's loader, or a metric, may read attributes of the user's own dataset class."""
        if name.startswith("_") or name == "dataset":
            raise AttributeError(name)
        return getattr(self.dataset, name)


class Stream(IterableDataset[Any]):
    """The examples that `read()` gives."""

    def __init__(self, read: Callable[[], Iterable[Any]]) -> None:
        self.read = read

    def __iter__(self) -> Iterator[Any]:
        return iter(self.read())
