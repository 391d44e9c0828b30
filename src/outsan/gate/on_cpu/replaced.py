"""What stands in for a part of the job, as a fact for the rules. People get a note with the details."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple


class Replaced(NamedTuple):
    """The CPU stands in for the `gpu`, eager `attention` for a kernel, a twin for a `model` or `adapter`."""

    part: Literal["gpu", "attention", "model", "adapter"]


AddFact = Callable[[Replaced], object]
