"""A few real batches of different shapes, at a cost that does not grow with the dataset."""

from __future__ import annotations

import contextlib
import copy
import inspect
import queue
import traceback
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import Any

import torch
from torch.utils.data import Dataset, IterableDataset

from outsan.checks.report import Skipped
from outsan.checks.trial.failure import Place, users_line
from outsan.checks.trial.leaves import tensors
from outsan.checks.trial.subsets import is_stream, select
from outsan.checks.trial.writes import BeforeWrite
from outsan.training.options import IGNORED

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
    if isinstance(dataset, IterableDataset) and is_one_shot(dataset):
        raise Skipped("the dataset holds an iterator or a queue, which reading would use up")
    drawn = _spread(dataset, size, make_loader) or list(map(Batch.of, islice(make_loader(dataset), _DRAWN)))
    if not drawn:
        raise Skipped("the dataset gives no batch")
    order = sorted(range(len(drawn)), key=lambda index: _extent(drawn[index]))
    chosen = {order[0], order[-1], len(drawn) - 1}
    # Where few examples have labels, these three would make it seem that none has.
    if labelled := [index for index in order if _has_labels(drawn[index])]:
        chosen |= set() if chosen.intersection(labelled) else {labelled[0]}
    return [drawn[index] for index in sorted(chosen)]


def _has_labels(batch: Batch) -> bool:
    labels = tensors(batch.inputs).get("labels")
    return labels is not None and bool((labels != IGNORED).any())


def _spread(dataset: Any, size: int, make_loader: Callable[[Any], Iterable[Any]]) -> list[Batch]:
    """Run the loader on evenly spaced whole batches. Samplers take time in the length of what they get."""
    if is_stream(dataset) or isinstance(dataset, Mapping):
        return []
    starts: Sequence[int] = range(0, len(dataset), size)
    if len(starts) > _DRAWN:
        starts = [starts[step * (len(starts) - 1) // (_DRAWN - 1)] for step in range(_DRAWN)]
    windows = [range(start, min(start + size, len(dataset))) for start in starts]
    positions = [position for window in windows for position in window]
    try:
        loader = make_loader(dataset if len(positions) == len(dataset) else select(dataset, positions))
        drawn = list(islice(loader, _DRAWN + 1))
    except Exception:
        # A subclass's loader or sampler may need the whole dataset. Any other fault is met again there.
        return []
    if len(drawn) != len(windows):
        return list(map(Batch.of, drawn))
    # Counted from the dataset, since a preference trainer's tensors hold two rows per example.
    return [Batch(inputs, len(window)) for inputs, window in zip(drawn, windows, strict=True)]


def _extent(batch: Batch) -> tuple[int, list[torch.Size]]:
    shapes = [tensor.shape[1:] for tensor in tensors(batch.inputs).values()]
    return sum(shape.numel() for shape in shapes), shapes


def is_one_shot(value: Any, depth: int = 4) -> bool:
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
    return depth > 0 and any(is_one_shot(item, depth - 1) for item in held)


@contextlib.contextmanager
def copied(batch: Batch, changed: dict[str, Place]) -> Iterator[Any]:
    """A copy of the batch's inputs. On leaving, `changed` has the tensors that were edited, and where."""
    originals = tensors(batch.inputs)
    # deepcopy itself refuses a tensor that is part of a graph.
    clones = {id(t): t.detach().clone().requires_grad_(t.requires_grad) for t in originals.values()}
    places: dict[int, Place] = {}
    callers = {frame for frame, _ in traceback.walk_stack(inspect.currentframe())}

    def note(clone: torch.Tensor) -> None:
        stack = traceback.walk_stack(inspect.currentframe())
        places[id(clone)] = users_line(entry for entry in stack if entry[0] not in callers)

    try:
        with BeforeWrite(clones.values(), note):
            yield copy.deepcopy(batch.inputs, dict(clones))
    finally:
        callers.clear()  # It includes this frame, and that cycle would keep every caller's tensors alive.
        for path, original in originals.items():
            clone = clones[id(original)]
            if id(clone) in places and not _same(original, clone):
                changed.setdefault(path, places[id(clone)])


def same_tensors(one: Mapping[str, torch.Tensor], other: Mapping[str, torch.Tensor]) -> bool:
    return one.keys() == other.keys() and all(_same(one[path], other[path]) for path in one)


def _same(one: torch.Tensor, other: torch.Tensor) -> bool:
    return one.shape == other.shape and bool(((one == other) | (one.isnan() & other.isnan())).all())
