"""What the job will need of memory."""

from __future__ import annotations

from typing import NamedTuple


class Memory(NamedTuple):
    """The bytes that a whole set's predictions take once joined and at the peak, and the room for them.

    `free_on_disk` is None if they are spilled already. `hidden` is as in `Evaluation`.
    """

    examples: int
    total: int
    peak: int
    free: int
    where: str
    free_on_disk: int | None
    hidden: bool
