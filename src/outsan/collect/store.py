"""The batches that one process has collected."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack, closing
from pathlib import Path

import torch
from torch import Tensor

from outsan.collect.joining import Join, assemble
from outsan.collect.memory import Arena, Slab, Stored, to_host
from outsan.collect.outline import Examples, Form, Outline, mark
from outsan.collect.plan import Plan
from outsan.collect.transport import LARGE, Ranks
from outsan.collect.tray import Tray
from outsan.errors import OutsanValueError
from outsan.paths import Keys
from outsan.plain.tree import Plain, leaves

# Below this, a result is ordinary tensors, and the store keeps its own copy beside them.
_SLAB = 32 << 20


class Store:
    """Holds batches and joins them.

    Unless `strict`, rows that do not divide among examples stay in order. With `stacking`, small batches of
    one shape are kept as one, which rules out `mark_per_example`.
    """

    def __init__(
        self,
        *,
        pad: float,
        device: torch.device,
        folder: Path | None,
        strict: bool = True,
        stacking: bool = False,
    ) -> None:
        self._pad, self._device, self._folder, self._strict = pad, device, folder, strict
        self._stacking = stacking
        self._tray: Tray | None = None
        self._outlines: list[Outline] = []
        # The number that messages give each outline, and the next one. An outline may be several batches.
        self._numbers = [0]
        # Every batch's tensors, end to end. Outside an arena each is in parts: a join can scatter its rows.
        self._tensors: list[Stored | list[Tensor]] = []
        # The first batch of each kind. A new batch that joins with these joins with all.
        self._kinds: dict[object, int] = {}
        self._open_arenas()

    def _open_arenas(self) -> None:
        # Small and large tensors cross between ranks at different times, and neither must pin the other.
        self._arenas = Arena(self._folder), Arena(self._folder)

    def add(self, outline: Outline, tensors: list[Tensor]) -> None:
        """Keep a copy of a batch, if it can be joined with the others."""
        if self._device.type == "cpu":
            tensors = to_host(tensors)
        if self._tray is not None and self._tray.take(outline, tensors):
            return
        self._empty_tray()
        repeats = self._stacking and self._outlines[-1:] == [outline]
        self._keep(outline, tensors, batches=1)
        if repeats and not (self._tray and self._tray.outline == outline):
            self._tray = Tray.for_more_like(outline)

    def _empty_tray(self) -> None:
        if self._tray is not None and self._tray.count:
            self._keep(*self._tray.contents(), batches=self._tray.count)
            self._tray.count = 0

    def _keep(self, outline: Outline, tensors: list[Tensor], batches: int) -> None:
        last = self._outlines[-1] if self._outlines else None
        kinds = self._kinds
        if last is None or outline.skeleton != last.skeleton or not _same_kind(outline, last):
            kinds = self._check(outline)
        else:  # What is shared is stored once, and sent once.
            forms = last.forms if outline.forms == last.forms else outline.forms
            outline = Outline(last.skeleton, forms, outline.positions)
        if self._device.type == "cpu":
            pairs = zip(tensors, outline.forms, strict=True)
            self._tensors += [
                self._arenas[tensor.nbytes >= LARGE].store(tensor, form) for tensor, form in pairs
            ]
        else:
            self._tensors += [[tensor.to(self._device, copy=True)] for tensor in tensors]
        self._outlines.append(outline)
        self._numbers.append(self._numbers[-1] + batches)
        self._kinds = kinds

    def mark_per_example(self, keys: Keys) -> None:
        """Take the list at `keys`, in the batches so far, to hold one entry an example after all."""
        self._outlines = [each._replace(skeleton=mark(each.skeleton, keys)) for each in self._outlines]

    def _check(self, outline: Outline) -> dict[object, int]:
        numbers = [*self._kinds.values(), len(self._outlines)]
        sample = [*(self._outlines[number] for number in self._kinds.values()), outline]
        Plan(sample, lambda batch: f"batch {self._numbers[numbers[batch]]}", strict=self._strict)
        forms = [outline.forms[slot] for slot in leaves(outline.skeleton) if type(slot) is not Examples]
        kind = tuple((dtype, len(shape), shape[:1] == (0,)) for shape, dtype in forms)
        return self._kinds if kind in self._kinds else {**self._kinds, kind: numbers[-1]}

    def join(self, ranks: Ranks | None = None) -> Plain:
        """The batches joined: this process's, or those of all `ranks`."""
        ranks = ranks or Ranks()

        def write() -> tuple[float, list[Outline], list[int]]:
            self._empty_tray()  # Here, so that every rank hears if it fails.
            return self._pad, self._outlines, self._numbers[:-1]

        pads, outlines_by_rank, numbers = zip(*ranks.agree(write), strict=True)
        require_one_pad(pads)
        homes = [(rank, number) for rank, own in enumerate(numbers) for number in own]
        outlines = [outline for own in outlines_by_rank for outline in own]

        def name(batch: int) -> str:
            rank, number = homes[batch]
            return f"batch {number}" if ranks.size == 1 else f"batch {number} of rank {rank}"

        plan = Plan(outlines, name, strict=self._strict)
        # For each rank, the batch and number of each of its tensors.
        sources: list[list[tuple[int, int]]] = [[] for _ in range(ranks.size)]
        for batch, outline in enumerate(outlines):
            sources[homes[batch][0]] += [(batch, number) for number in range(len(outline.forms))]
        forms = [[outlines[batch].forms[number] for batch, number in own] for own in sources]

        with torch.inference_mode(False), ExitStack() as stack:
            slab, targets = ranks.together(lambda: self._allocate(plan.forms, stack))
            joining = Join(plan, outlines, targets, self._pad)
            load = self._loader(forms[ranks.rank])
            for rank, item, tensor in ranks.stream(forms, load, lambda r, i: joining.window(*sources[r][i])):
                if tensor is None:
                    continue
                if slab and rank == ranks.rank:
                    self._move(item, tensor, sources[rank][item], joining, slab)
                else:
                    joining.put(*sources[rank][item], tensor)
        return assemble(plan, slab.results if slab else targets)

    def _allocate(self, forms: list[Form], stack: ExitStack) -> tuple[Slab | None, list[Tensor]]:
        if self._device.type == "cpu" and sum(form.nbytes for form in forms) > (0 if self._folder else _SLAB):
            slab = stack.enter_context(closing(Slab(forms, self._folder)))
            self._open_arenas()  # Or the old ones would keep their last blocks.
            return slab, slab.targets
        return None, [torch.empty(shape, dtype=dtype, device=self._device) for shape, dtype in forms]

    def _move(self, item: int, tensor: Tensor, source: tuple[int, int], joining: Join, slab: Slab) -> None:
        """Put a tensor in the result, whose rows then stand for it: blocks are freed as the result grows."""
        stored, window = self._tensors[item], joining.window(*source)
        if window is not None and isinstance(stored, Stored) and window.numel():
            self._tensors[item] = slab.write(window, stored)
        else:
            joining.put(*source, tensor)
            self._tensors[item] = joining.parts(*source, tensor)

    def _loader(self, forms: list[Form]) -> Callable[[int], Tensor]:
        def load(item: int) -> Tensor:
            stored, form = self._tensors[item], forms[item]
            if isinstance(stored, Stored):
                return stored.view(form)
            # A part that lies in an earlier result may have been promoted there.
            parts = [(part if form.dtype.is_complex else part.real).to(form.dtype) for part in stored]
            return parts[0] if len(parts) == 1 else torch.cat(parts)

        return load


def _same_kind(outline: Outline, other: Outline) -> bool:
    """Whether two batches of one structure differ in nothing but positions and what padding evens out."""
    if outline.positions is None or other.positions is None:
        if outline.positions is not other.positions:
            return False
    elif len(outline.positions) != len(other.positions):
        return False
    return outline.forms == other.forms or all(
        (a.dtype, len(a.shape), a.shape[:1]) == (b.dtype, len(b.shape), b.shape[:1])
        for a, b in zip(outline.forms, other.forms, strict=True)
    )


def require_one_pad(pads: tuple[float, ...]) -> None:
    """Raise unless every rank pads alike."""
    for rank, pad in enumerate(pads):
        if pad != pads[0] and str(pad) != str(pads[0]):  # NaN equals nothing.
            raise OutsanValueError(
                f"pad is {pads[0]} on rank 0 but {pad} on rank {rank}. Pass the same on all."
            )
