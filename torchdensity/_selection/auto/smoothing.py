"""The few numbers that say how kernels are made."""

import math
from typing import NamedTuple

# Beyond this, a step in the width matters less than the step in the centres' spread that goes with it.
_FEW_DIMENSIONS = 8
_WIDEST_UNPULLED = 4.0


class Smoothing(NamedTuple):
    """How kernels are made."""

    kind: str  # "scalar", "diagonal", "full" or "local"
    adaptive: bool  # whether kernels of one shape follow their component's size
    width: float  # as a multiple of the component's
    pull: float = 1.0  # how much of the variance that kernels add is taken from the centres
    # A second kernel on each row has a covariance of spread * C + floor * S, where C is its
    # neighbours', and lies ``shrink`` of the way to their mean.
    share: float = 0.0
    neighbours: int = 0
    spread: float = 1.0
    floor: float = 0.05
    shrink: float = 0.5

    def widest(self, dim: int) -> float:
        """At 1 a component's kernels coincide, and its rows no longer show. What is left of their
        spread costs in every dimension, so more dimensions leave less."""
        return math.sqrt(1 - 1 / max(dim, 10)) if self.pull else _WIDEST_UNPULLED

    def times(self, factor: float, dim: int) -> "Smoothing":
        """With kernels wider by ``factor``; in many dimensions, beside the spread of their centres."""
        width = self.width * factor
        if self.pull and dim > _FEW_DIMENSIONS:
            width /= math.sqrt(1 - self.width**2 + width**2)
        return self._replace(width=min(width, self.widest(dim)))
