"""Default limits: the bulk of the data, without the strays that would squeeze it into a spike."""

from typing import Any

import numpy as np

from torchdensity._runtime.tensors import as_float_tensor
from torchdensity.plot.style import Array, as_float64

_CORE_TAIL = 0.05
_FENCE = 1.5  # in widths of the core; 6.6 standard deviations for a normal


def quantiles(values: Array, shares: Any, weights: Array | None = None) -> Array:
    """The least values at or below which those shares of the weight lie."""
    if weights is None:
        return np.quantile(values, shares, method="inverted_cdf")
    order = np.argsort(values)
    cumulative = weights[order].cumsum()
    return values[order[np.searchsorted(cumulative / cumulative[-1], shares)]]


def _range_in_fences(values: Array, weights: Array | None, tail: float) -> tuple[float, float]:
    low, high = quantiles(values, [tail, 1 - tail], weights)
    reach = _FENCE * (high - low)
    inner = values[(values >= low - reach) & (values <= high + reach)]
    # Leaving rows out is worth it only if the rest gain much room.
    shown = inner if reach > 0 and np.ptp(values) > 1.5 * np.ptp(inner) else values
    return shown.min(), shown.max()


def outside(points: Array, limits: Array) -> Array:
    return np.logical_or.reduce((points < limits[:, 0]) | (points > limits[:, 1]), 1)


def bulk(points: Array, weights: Array | None, least_share: float = 0.0) -> Array:
    """(D, 2): the range of all rows but the strays, holding at least that share of the weight."""
    # In a small sample one row outweighs the usual tail, and may still be a stray.
    tail = max(_CORE_TAIL, 1.01 / len(points)) if len(points) >= 10 else 0.0
    while True:
        limits = np.array([_range_in_fences(values, weights, tail) for values in points.T])
        if tail < 1e-9 or np.average(~outside(points, limits), weights=weights) >= least_share:
            return limits
        tail /= 2


def with_margin(limits: Array, share: float, least: Array | float = 0.0) -> Array:
    margin = np.maximum(least, share * (limits[:, 1] - limits[:, 0]))
    margin = np.where(margin > 0, margin, np.maximum(1, 0.05 * np.abs(limits[:, 0])))
    return limits + margin[:, None] * [-1, 1]


def read_limits(limits: Any, dim: int) -> Array:
    pairs = np.atleast_2d(as_float64(as_float_tensor(limits, "limits")))
    if pairs.shape != (dim, 2) or not (np.isfinite(pairs).all() and (np.diff(pairs) > 0).all()):
        raise ValueError(
            f"limits must be a finite (low, high) for each of {dim} axes, got {limits}"
        )
    return pairs
