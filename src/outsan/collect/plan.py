"""Works out from outlines alone what a join's result looks like, and where each row goes.

Every rank makes the same plan from the same outlines, so every rank finds the same faults.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from outsan.collect.dtypes import promote
from outsan.collect.outline import Examples, Form, Outline, align, slots
from outsan.errors import OutsanValueError, StructureMismatchError
from outsan.paths import Keys, place
from outsan.plain.tree import leaves, map_leaves, refill


class Run(NamedTuple):
    """Examples that are adjacent both in a batch and in the result."""

    batch: int
    first: int
    length: int


class Route(NamedTuple):
    """Where a batch's tensor goes: a leaf of the result, and (row here, row there, rows) for each stretch."""

    leaf: int
    moves: list[tuple[int, int, int]]


class Plan:
    """The plan of one join.

    Attributes:
        skeleton: The result, with each tensor replaced by its number.
        forms: The result's tensors, by that number.
        routes: For each batch, for each of its tensors, the route, or None if no row of it is wanted.
    """

    def __init__(
        self, outlines: Sequence[Outline], name: Callable[[int], str], *, strict: bool = True
    ) -> None:
        """`name` words a batch for messages. Unless `strict`, rows that do not divide are left in order."""
        self.forms: list[Form] = []
        self.routes: list[list[Route | None]] = [[None] * len(outline.forms) for outline in outlines]
        self.skeleton: Any = ()
        if not outlines:
            return
        self._outlines, self._name, self._strict = outlines, name, strict
        self._whole = [Run(batch, 0, 1) for batch in range(len(outlines))]
        self._runs = self._order()

        reference = outlines[0].skeleton
        first = leaves(reference)
        aligned = [
            first
            if outline.skeleton == reference
            else align(reference, outline.skeleton, (name(0), name(batch)))
            for batch, outline in enumerate(outlines)
        ]
        joined = [
            self._join_lists(slot, column)
            if type(column[0]) is Examples
            else self._join_tensors(slot, column)
            for slot, column in enumerate(zip(*aligned, strict=True))
        ]
        self.skeleton = refill(reference, joined)

    def _order(self) -> list[Run] | None:
        """Each position's first appearance, in dataset order. None without an index."""
        indexed = [outline.positions is not None for outline in self._outlines]
        if not any(indexed):
            return None
        if not all(indexed):
            raise StructureMismatchError(
                f"There is an index for {self._name(indexed.index(True))} but none for "
                f"{self._name(indexed.index(False))}. Pass index with every batch, or with none."
            )
        homes: dict[int, tuple[int, int]] = {}
        for batch, outline in enumerate(self._outlines):
            for example, position in enumerate(outline.positions or ()):
                homes.setdefault(position, (batch, example))
        runs: list[Run] = []
        for position in sorted(homes):
            batch, example = homes[position]
            if runs and runs[-1].batch == batch and runs[-1].first + runs[-1].length == example:
                runs[-1] = Run(batch, runs[-1].first, runs[-1].length + 1)
            else:
                runs.append(Run(batch, example, 1))
        return runs

    def _stretches(self, slot: int, rows: list[int]) -> tuple[list[Run], list[int]]:
        """The runs that make up a leaf with `rows` in each batch, and each batch's rows an example."""
        if self._runs is None:
            return self._whole, rows
        each = []
        for batch, (count, outline) in enumerate(zip(rows, self._outlines, strict=True)):
            examples = len(outline.positions or ())
            each.append(count // examples if examples else 0)
            if each[-1] * examples != count:
                if not self._strict:
                    return self._whole, rows
                raise OutsanValueError(
                    f"At {place(self._keys(slot))}, {self._name(batch)} has {count} rows, which do not "
                    f"divide among the {examples} examples of its index. Collect this value without an index."
                )
        return self._runs, each

    def _join_tensors(self, slot: int, numbers: Sequence[int]) -> int:
        forms = [outline.forms[number] for outline, number in zip(self._outlines, numbers, strict=True)]
        trailing, dtype = self._common_form(slot, forms)
        if all(form.shape for form in forms):
            runs, each = self._stretches(slot, [form.shape[0] for form in forms])
        else:
            runs, each = self._whole, [form.shape[0] if form.shape else 1 for form in forms]

        leaf, row = len(self.forms), 0
        for batch, first, length in runs:
            if rows := length * each[batch]:
                routes, number = self.routes[batch], numbers[batch]
                route = routes[number] = routes[number] or Route(leaf, [])
                route.moves.append((first * each[batch], row, rows))
                row += rows
        self.forms.append(Form((row, *trailing), dtype))
        return leaf

    def _common_form(self, slot: int, forms: list[Form]) -> Form:
        """The padded shape beyond the rows, and the dtype."""
        distinct = dict.fromkeys(forms)
        if len(distinct) == 1:
            return Form(forms[0].shape[1:], forms[0].dtype)
        # A batch of no rows, often just `torch.empty(0)`, has no say.
        voting = [form for form in distinct if form.shape[:1] != (0,)] or forms[:1]
        for form in voting:
            if len(form.shape[1:]) != len(voting[0].shape[1:]):
                raise self._clash(slot, forms, voting[0], form, "Give it the same number of dimensions")
        dtypes = dict.fromkeys(form.dtype for form in voting)
        dtype = promote(dtypes)
        if dtype is None:
            pairs = ((a, b) for a in voting for b in voting if promote((a.dtype, b.dtype)) is None)
            cure = "No dtype holds both exactly, so cast them to one"
            raise self._clash(slot, forms, *next(pairs), cure)
        sizes = zip(*(form.shape[1:] for form in voting), strict=True)
        return Form(tuple(max(size) for size in sizes), dtype)

    def _join_lists(self, slot: int, lists: Sequence[Examples]) -> list[Any]:
        runs, each = self._stretches(slot, [len(examples.entries) for examples in lists])
        return [
            self._carry(batch, entry)
            for batch, first, length in runs
            for entry in lists[batch].entries[first * each[batch] : (first + length) * each[batch]]
        ]

    def _carry(self, batch: int, entry: Any) -> Any:
        """Send each tensor of an example's entry, as it is, to a leaf of its own."""

        def route(number: int) -> int:
            form = self._outlines[batch].forms[number]
            self.routes[batch][number] = Route(len(self.forms), [(0, 0, form.shape[0] if form.shape else 1)])
            self.forms.append(form)
            return len(self.forms) - 1

        return map_leaves(route, entry)

    def _keys(self, slot: int) -> Keys:
        return list(slots(self._outlines[0].skeleton))[slot][0]

    def _clash(self, slot: int, forms: list[Form], a: Form, b: Form, cure: str) -> StructureMismatchError:
        first, second = (
            f"{self._name(forms.index(f))} has {f.dtype} of shape {list(f.shape)}" for f in (a, b)
        )
        return StructureMismatchError(f"At {place(self._keys(slot))}, {first} but {second}. {cure}.")
