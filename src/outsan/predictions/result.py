"""`Predictions`."""

from __future__ import annotations

import operator
import os
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from outsan.collect.collector import Collector
from outsan.collect.dtypes import NUMPY_FLOATS
from outsan.errors import MissingExampleError, OutsanIndexError, OutsanKeyError, OutsanTypeError
from outsan.plain.tree import map_leaves
from outsan.predictions.folder import Folder
from outsan.predictions.shards import Shard, copied

# Neighbouring examples lie in the shards of several ranks, so a few shards stay open.
_OPEN_SHARDS = 4


class Predictions:
    """The predictions for a dataset: `p[i]` is a dict of the values of example `i`. `predict` makes one.

    A folder is read lazily. `len(p)` is the length of the dataset, and iterating gives the examples in order.
    """

    def __init__(self, examples: int, positions: Mapping[Any, Tensor], read: Callable[[Any], Shard]) -> None:
        self._names, self._read = list(positions), read
        self._open: dict[int, Shard] = {}
        # The shard and the row of each example, or -1.
        self._homes = torch.full((examples, 2), -1, dtype=torch.int32, device="cpu")
        for number, stored in enumerate(positions.values()):
            self._homes[stored, 0] = number
            self._homes[stored, 1] = torch.arange(len(stored), dtype=torch.int32, device="cpu")
        self._missing = int((self._homes[:, 0] < 0).sum())

    @classmethod
    def load(cls, folder: str | os.PathLike[str], *, partial: bool = False) -> Predictions:
        """Open a folder that `predict` has written.

        Args:
            folder: The folder.
            partial: Open it even if some examples are missing. Whatever needs one of those then raises.

        Raises:
            OutsanError: The folder is unfinished, or holds no predictions, or a shard in it is damaged.
        """
        source = Folder(folder)
        manifest = source.manifest()
        predictions = cls(manifest["examples"], source.shards(manifest), source.read)
        if not (partial or predictions.complete):
            raise MissingExampleError(
                f"{source.path} is unfinished: {predictions._missing} of its {len(predictions)} examples are "
                "missing. Call predict with this folder again to run them, or load it with partial=True."
            )
        return predictions

    @property
    def complete(self) -> bool:
        """Whether every example of the dataset is there."""
        return not self._missing

    def __len__(self) -> int:
        return len(self._homes)

    def __getitem__(self, position: int) -> dict[str, Any]:
        if not hasattr(position, "__index__"):
            raise OutsanTypeError(f"Got the index {position!r}. Pass a position, or call column with a name.")
        if not -len(self) <= (position := operator.index(position)) < len(self):
            raise OutsanIndexError(f"There is no example {position} among {len(self)}.")
        number, row = self._homes[position].tolist()
        if number < 0:
            raise self._lacks(position)
        shard = self._shard(number)
        example = {name: shard.value(structure, row) for name, structure in shard.structure(row).items()}
        # A view would keep its whole shard alive, and `torch.save` would write all of that.
        return dict(copied(example))

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self.__getitem__, range(len(self)))

    def column(self, name: str) -> list[Any]:
        """One value of every example, in order, with None for an example that does not have it."""
        if self._missing:
            raise self._lacks(missing_positions(self)[0])
        columns = self._columns(name)
        if name not in columns and len(self):
            known = ", ".join(self._columns(None, names_only=True))
            raise OutsanKeyError(f"No example has a value named {name!r}. The names are: {known}.")
        return columns.get(name, [])

    def padded(self, name: str, pad: float = -100) -> Tensor:
        """One value of every example as one tensor, padded at the end of every dimension.

        For a value that is a tuple, such as `hidden_states`, this is a tuple of such tensors.
        """
        collector = Collector(pad=pad)
        for position, value in enumerate(self.column(name)):
            try:
                tensors = value if isinstance(value, tuple | dict) else torch.as_tensor(value)
                collector.add(map_leaves(lambda tensor: tensor[None], tensors))
            except (TypeError, ValueError, RuntimeError) as error:
                raise OutsanTypeError(
                    f"Example {position} has no tensor at {name!r} that can be padded with the others "
                    f"({error}). Call column instead."
                ) from None
        result: Tensor = collector.result() if len(self) else torch.empty(0)
        return result

    def to_pandas(self) -> Any:
        """A `pandas.DataFrame` with one row per stored example, indexed by its position in the dataset.

        A 0-d tensor becomes a number. Others become NumPy arrays, unless NumPy lacks the dtype.
        """
        import pandas

        stored = (self._homes[:, 0] >= 0).nonzero().view(-1).tolist()
        index = pandas.Index(stored, name="position", dtype="int64")
        columns = {
            name: pandas.Series([map_leaves(_for_pandas, column[at]) for at in stored], index, dtype=object)
            for name, column in self._columns(None).items()
        }
        return pandas.DataFrame(columns, index).infer_objects()

    def __repr__(self) -> str:
        return f"<Predictions of {len(self)} examples{f', {self._missing} missing' if self._missing else ''}>"

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_open": {}}

    def _shard(self, number: int) -> Shard:
        shard = self._open.pop(number, None) or self._read(self._names[number])
        self._open = dict([*self._open.items(), (number, shard)][-_OPEN_SHARDS:])
        return shard

    def _columns(self, wanted: str | None, names_only: bool = False) -> dict[str, list[Any]]:
        """Read shard by shard. The tensors are mapped from the files, and take no memory until used."""
        columns: dict[str, list[Any]] = {}
        order = self._homes[:, 0].argsort(stable=True)[self._missing :]
        shard, current = None, -1
        for position, (number, row) in zip(order.tolist(), self._homes[order].tolist(), strict=True):
            if shard is None or number != current:
                shard, current = self._read(self._names[number]), number
            for name, structure in shard.structure(row).items():
                if wanted in (None, name):
                    column = columns.get(name) or columns.setdefault(name, [None] * len(self))
                    column[position] = None if names_only else shard.value(structure, row)
        return columns

    def _lacks(self, position: int) -> MissingExampleError:
        return MissingExampleError(
            f"Example {position} is not in this unfinished folder. Call predict with it again to finish it."
        )


def missing_positions(predictions: Predictions) -> list[int]:
    return (predictions._homes[:, 0] < 0).nonzero().view(-1).tolist()


def _for_pandas(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if not value.ndim:
        return value.item()
    return value if value.is_floating_point() and value.dtype not in NUMPY_FLOATS else value.numpy()
