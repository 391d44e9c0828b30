"""`Collector` and `gather`."""

from __future__ import annotations

from numbers import Integral, Real
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from outsan import paths
from outsan.collect.joining import Join, allocate_beside, assemble
from outsan.collect.memory import Folder, parse_folder
from outsan.collect.outline import Outline, dissect, locate, parse_index
from outsan.collect.plan import Plan
from outsan.collect.store import Store, require_one_pad
from outsan.collect.transport import Ranks
from outsan.errors import OutsanTypeError, OutsanValueError
from outsan.paths import Paths
from outsan.plain.sanitize import sanitize
from outsan.plain.tensors import Device, parse_device
from outsan.plain.tree import Plain

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


class Collector:
    """Joins batches of outputs, in linear time and about the memory of the result.

    Leaves join along dimension 0 and are padded at the end of every other. A 0-d leaf gives one entry a
    batch. Differing dtypes are promoted to one that holds both exactly.

    Args:
        pad: The padding. It is 0 in a dtype that cannot hold this, such as bool.
        device: Where batches are kept and results are returned.
        per_example: The path or paths of lists that hold one entry an example, such as detection labels.
            They join as lists, unpadded.
        spill: A folder to keep the batches in. Results are then memory-mapped, and may exceed memory.
    """

    def __init__(
        self,
        *,
        pad: float = -100,
        device: Device = "cpu",
        per_example: Paths = (),
        spill: Folder | None = None,
    ) -> None:
        self._per_example = paths.parse(per_example, "per_example")
        pad, device = _parse_pad(pad), parse_device(device)
        if spill is not None and device.type != "cpu":
            raise OutsanValueError(f"spill keeps results on disk, not on {device}. Pass only one of the two.")
        folder = None if spill is None else parse_folder(spill)
        self._store = Store(pad=pad, device=device, folder=folder, stacking=device.type == "cpu")

    def add(self, output: Any, *, index: Any = None) -> None:
        """Keep a sanitized copy of one batch. If this raises, the collector is as it was.

        Args:
            output: Anything that `sanitize` takes.
            index: The dataset position of each example. The result is then in dataset order, with each
                position once. A leaf may have several rows an example, if they are adjacent.

        Raises:
            StructureMismatchError: The batch cannot be joined with the earlier ones.
        """
        self._store.add(*_dissect(output, self._per_example, None if index is None else parse_index(index)))

    def result(self) -> Plain:
        """This process's batches, joined; `()` if there are none. Changing it changes no later result."""
        return self._store.join()

    def gather(self, group: ProcessGroup | None = None) -> Plain:
        """Every rank's batches, joined in rank order, or in dataset order given an index.

        Every rank of `group` must call this, but each may hold any number of batches. If one rank raises,
        all do. Without a process group, this is `result()`.
        """
        return self._store.join(Ranks.of(group))


def gather(
    output: Any, *, pad: float = -100, per_example: Paths = (), group: ProcessGroup | None = None
) -> Plain:
    """Join one batch from every rank, in rank order, on the device that it is on.

    Every rank of `group` must call this. If one rank raises, all do. The other arguments are `Collector`'s.

    Raises:
        StructureMismatchError: The ranks' batches cannot be joined.
    """
    ranks = Ranks.of(group)
    tensors: list[Tensor] = []

    def write() -> tuple[float, Outline]:
        outline, tensors[:] = _dissect(output, paths.parse(per_example, "per_example"), None)
        return _parse_pad(pad), outline

    pads, outlines = zip(*ranks.agree(write), strict=True)
    require_one_pad(pads)
    plan = Plan(outlines, "rank {}".format)
    with torch.inference_mode(False):
        targets = allocate_beside(plan, ranks.rank, tensors)
        joining = Join(plan, outlines, targets, pads[0])
        forms = [outline.forms for outline in outlines]
        for rank, number, tensor in ranks.stream(forms, tensors.__getitem__, joining.window):
            if tensor is not None:
                joining.put(rank, number, tensor)
    return assemble(plan, targets)


def _dissect(
    output: Any, per_example: tuple[str, ...], index: list[int] | None
) -> tuple[Outline, list[Tensor]]:
    plain = sanitize(output, copy=False)
    return dissect(plain, locate(plain, per_example) if per_example else (), index)


def _parse_pad(pad: float) -> float:
    if not isinstance(pad, Real):
        raise OutsanTypeError(f"pad is {pad!r}. Pass a number.")
    return int(pad) if isinstance(pad, Integral) else float(pad)
