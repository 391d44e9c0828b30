"""A few real batches of different shapes, at a cost that does not grow with the dataset."""

from __future__ import annotations

import contextlib
import copy
import inspect
import queue
import sys
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset, Subset

from outsan.checks.report import Skipped
from outsan.checks.trial.failure import Place, users_line
from outsan.checks.trial.leaves import tensors
from outsan.checks.trial.writes import BeforeWrite

_DRAWN = 16


@dataclass(frozen=True)
class Batch:
    """The inputs of one step, and the number of examples in them, if that can be told."""

    inputs: Any
    rows: int | None

    @classmethod
    def of(cls, inputs: object) -> Batch:
        return cls(inputs, next((len(tensor) for tensor in tensors(inputs).values() if tensor.ndim), None))


def sample(dataset: Any, size: int, make_loader: Callable[[Any], Iterable[Any]]) -> list[Batch]:
    """The smallest, the largest and the last of some batches from all over `dataset`."""
    if isinstance(dataset, IterableDataset) and _holds_stream(dataset):
        raise Skipped("the dataset holds an iterator or a queue, which reading would use up")
    drawn = _spread(dataset, size, make_loader) or list(map(Batch.of, islice(make_loader(dataset), _DRAWN)))
    if not drawn:
        raise Skipped("the dataset gives no batch")
    order = sorted(range(len(drawn)), key=lambda index: _extent(drawn[index]))
    return [drawn[index] for index in sorted({order[0], order[-1], len(drawn) - 1})]


def _spread(dataset: Any, size: int, make_loader: Callable[[Any], Iterable[Any]]) -> list[Batch]:
    """Run the loader on evenly spaced whole batches. Samplers take time in the length of what they get."""
    if isinstance(dataset, (IterableDataset, Mapping)) or not hasattr(dataset, "__len__"):
        return []
    starts: Sequence[int] = range(0, len(dataset), size)
    if len(starts) > _DRAWN:
        starts = [starts[step * (len(starts) - 1) // (_DRAWN - 1)] for step in range(_DRAWN)]
    windows = [range(start, min(start + size, len(dataset))) for start in starts]
    positions = [position for window in windows for position in window]
    arrow: Any = getattr(sys.modules.get("datasets"), "Dataset", ())
    try:
        if len(positions) == len(dataset):
            part = dataset
        elif isinstance(dataset, arrow):
            part = dataset.select(positions, keep_in_memory=True)  # Trainer trims columns of this class only.
        else:
            part = Subset(dataset, positions)
        loader = make_loader(part)
    except Exception:  # A subclass's loader may want attributes of the user's own dataset class.
        return []
    drawn = list(islice(loader, _DRAWN + 1))
    if len(drawn) != len(windows):
        return list(map(Batch.of, drawn))
    # Counted from the dataset, since a preference trainer's tensors hold two rows an example.
    return [Batch(inputs, len(window)) for inputs, window in zip(drawn, windows, strict=True)]


def _extent(batch: Batch) -> tuple[int, list[torch.Size]]:
    shapes = [tensor.shape[1:] for tensor in tensors(batch.inputs).values()]
    return sum(shape.numel() for shape in shapes), shapes


def _holds_stream(value: Any, depth: int = 4) -> bool:
    """Whether reading a dataset may advance something that cannot be rewound: a generator, file or queue."""
    if isinstance(value, (Iterator, queue.Queue, queue.SimpleQueue)) or hasattr(type(value), "get_nowait"):
        return True
    held: Iterable[object] = ()
    if inspect.isfunction(value):
        with contextlib.suppress(ValueError):  # A cell of its closure is still empty.
            names = inspect.getclosurevars(value)
            held = [*names.nonlocals.values(), *names.globals.values()]
    elif isinstance(value, (list, tuple, dict)):
        held = islice(value.values() if isinstance(value, dict) else value, 100)
    elif hasattr(value, "__dict__") and (isinstance(value, Dataset) or hasattr(type(value), "__iter__")):
        held = [*vars(value).values(), getattr(type(value), "__iter__", None)]
    return depth > 0 and any(_holds_stream(item, depth - 1) for item in held)


@contextlib.contextmanager
def lent(batch: Batch, changed: dict[str, Place]) -> Iterator[Any]:
    """A copy of the batch's inputs. On leaving, `changed` has the tensors that were edited, and where."""
    originals = tensors(batch.inputs)
    # deepcopy itself refuses a tensor that is part of a graph.
    clones = {id(t): t.detach().clone().requires_grad_(t.requires_grad) for t in originals.values()}
    places: dict[int, Place] = {}

    def note(clone: torch.Tensor) -> None:
        stack = traceback.walk_stack(inspect.currentframe())
        # The frames beyond the trial are those of whoever called `check`.
        inside = takewhile(lambda entry: entry[0].f_globals.get("__name__") != "outsan.checks.run", stack)
        places[id(clone)] = users_line(inside)

    try:
        with BeforeWrite(clones.values(), note):
            yield copy.deepcopy(batch.inputs, dict(clones))
    finally:
        for path, original in originals.items():
            clone = clones[id(original)]
            if id(clone) in places and not _same(original, clone):
                changed.setdefault(path, places[id(clone)])


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and bool(((one == other) | (one.isnan() & other.isnan())).all())
