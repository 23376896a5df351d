"""Limited-memory BFGS ascent with short steps and bounds.

Short steps make it stop at the first maximum on its way, where a line search might jump past it.
"""

from collections import deque
from collections.abc import Callable

import numpy as np

Array = np.ndarray
Objective = Callable[[Array], tuple[float, Array]]

_LONGEST_STEP = 0.5
_MEMORY = 30


class Ascent:
    """Keeps its position and curvature between climbs, so that a larger batch starts warm."""

    def __init__(
        self, start: Array, lower: Array, noise: float, upper: Array | float = np.inf
    ) -> None:
        self.lower, self.upper, self.noise = lower, upper, noise
        self.position = start.clip(lower, upper)
        self._pairs: deque[tuple[Array, Array]] = deque(maxlen=_MEMORY)

    def _direction(self, gradient: Array, free: Array) -> Array:
        direction = gradient * free
        pairs = [(s * free, y * free) for s, y in self._pairs if (s * free) @ y > 0]
        if not pairs:
            return np.asarray(direction * (_LONGEST_STEP / max(np.abs(direction).max(), 1e-300)))
        shares = []
        for s, y in reversed(pairs):
            shares.append(s @ direction / (s @ y))
            direction = direction - shares[-1] * y
        s, y = pairs[-1]
        direction = direction * (s @ y / (y @ y))
        for (s, y), share in zip(pairs, reversed(shares), strict=True):
            direction = direction + (share - y @ direction / (s @ y)) * s
        return np.asarray(direction)

    def climb(
        self, objective: Objective, tolerance: float, limit: int, on_step: Callable[[float], None]
    ) -> bool:
        """Climb until the next step would be under ``tolerance``; False after ``limit`` evaluations."""
        value, gradient = objective(self.position)
        on_step(value)
        longest, settled = _LONGEST_STEP, False
        for _ in range(limit):
            free = np.where(gradient > 0, self.position < self.upper, self.position > self.lower)
            direction = self._direction(gradient, free)
            length = np.abs(direction).max()
            # One short step may only reflect stale curvature; two in a row do not.
            if longest < tolerance or length == 0 or (settled and length < tolerance):
                return True
            trial = (self.position + direction * min(1, longest / length)).clip(
                self.lower, self.upper
            )
            trial_value, trial_gradient = objective(trial)
            step, change = trial - self.position, gradient - trial_gradient
            if step @ change > 0:
                self._pairs.append((step, change))
            elif trial_value > value:
                self._pairs.clear()  # Still on the convex slope: go on at full stride.
            if not trial_value >= value - self.noise:
                longest = min(longest, length) / 2
                continue
            self.position, value, gradient = trial, trial_value, trial_gradient
            longest, settled = min(2 * longest, _LONGEST_STEP), length < 10 * tolerance
            on_step(value)
        return False
