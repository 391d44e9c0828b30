"""What the stages record about tokens: plain values, like those of `facts`."""

from __future__ import annotations

from typing import NamedTuple

# A share of the gradient below this is what rounding leaves of terms that cancel.
_ROUNDING = 1e-6


class Influence(NamedTuple):
    """Some tokens were changed, and the outputs were watched at positions that should not depend on them.

    Attributes:
        changed: The number of tokens.
        watched: The number of positions.
        change: The most that a watched value moved.
        size: The root mean square of the watched values.
        gradient: The share of the watched values' gradient that reaches the changed tokens. Rounding can move
            an output, as when a mixture of experts regroups its tokens, but it gives no gradient.
    """

    changed: int
    watched: int
    change: float
    size: float
    gradient: float

    @property
    def found(self) -> bool:
        return self.change > 0 and self.gradient > _ROUNDING
