"""Bins for rounded values, such as counts. Unless each bin takes equally many of the possible values,
a flat distribution shows false peaks."""

import math

import numpy as np

# With more possible values than this in a bin, one more or fewer does not show.
_FINEST = 100
_PEEK = 1024
_SLACK = 0.01  # of a step
# Fewer values than this, with no repeats, may be evenly spaced by chance.
_ENOUGH_DISTINCT = 8
# What halving or doubling the rule's width is worth, as a share of an end bin left empty.
_PRICE_OF_WIDTH = 0.15


def _gaps(ordered: np.ndarray, width: float) -> np.ndarray | None:
    """Between distinct values; None if some are too close for the rounding to matter."""
    gaps = ordered[1:] - ordered[:-1]
    gaps = gaps[gaps > width / (10 * _FINEST)]  # 0.1 + 0.2 counts as 0.3.
    return None if (gaps < width / _FINEST).any() else gaps


def _rounding_step(values: np.ndarray, width: float) -> float | None:
    """The step that the values are rounded to, if it matters in bins of about that width."""
    if _gaps(np.sort(values[:_PEEK]), width) is None:
        return None
    distinct = np.unique(values).astype(np.float64)
    if (gaps := _gaps(distinct, width)) is None or len(gaps) == 0:
        return None
    by_chance = len(gaps) + 1 == len(values) < _ENOUGH_DISTINCT
    if by_chance or (len(gaps) == 1 and gaps[0] != 1):
        return None
    for parts in (1, 2, 3, 4, 5):  # The least gap may be several steps.
        step = (distinct[-1] - distinct[0]) / np.rint(gaps * (parts / gaps.min())).sum()
        steps = (distinct - distinct[0]) / step
        if np.abs(steps - np.rint(steps)).max() < _SLACK:
            return float(step)
    return None


def _steps_in_a_bin(possible: int, wanted: float) -> int:
    def cost(steps: int) -> float:
        return -possible % steps / steps + _PRICE_OF_WIDTH * abs(math.log2(steps / wanted))

    return min(range(math.ceil(wanted / 3), math.floor(1.5 * wanted) + 1), key=cost)


def whole_bins(
    values: np.ndarray, count: int, low: float, high: float, fixed: bool
) -> tuple[int, float, float]:
    """About ``count`` bins from ``low`` to ``high``, each a whole number of the values' steps.

    Ends that are not ``fixed`` are the values' extremes, and move out to lie between two steps.
    """
    width = float(high - low) / count
    if (step := _rounding_step(values, width)) is None:
        return count, low, high
    span, wanted = float(high - low) / step, max(width / step, 1)
    possible = round(span) + (not fixed)
    steps = _steps_in_a_bin(possible, wanted)
    if not fixed:
        count = -(-possible // steps)
        # The spare room goes above, since counts have a floor more often than a ceiling.
        return count, low - step / 2, low + (count * steps - 0.5) * step
    # Values on the edges fall evenly only if the edges are exact, and the last, closed one has none.
    on_edges = abs(math.remainder((float(values[0]) - low) / step, 1)) < _SLACK
    even = not on_edges or (step.is_integer() and high not in values)
    divides = possible and abs(span - possible) < _SLACK and possible % steps == 0
    return possible // steps if even and divides else count, low, high
