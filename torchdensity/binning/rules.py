"""NumPy's rules for the number of equal bins. They read one column, on the host."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from torchdensity.binning.axes import narrowest_width


class _Sample(NamedTuple):
    values: np.ndarray
    size: int
    least: float
    span: float

    def unit(self) -> np.ndarray:
        """Moved to [0, 1], where no power overflows."""
        return (self.values.astype(np.float64, copy=False) - self.least) / self.span


def _quartile_gap(sample: _Sample) -> float:
    ordered = np.sort(sample.values)  # With vector instructions, quicker than selecting.

    def quantile(share: float) -> float:
        rank, fraction = divmod(share * (sample.size - 1), 1)
        below, above = ordered[int(rank) : int(rank) + 2].tolist()
        return below + fraction * (above - below)

    return quantile(0.75) - quantile(0.25)


def _sqrt(sample: _Sample) -> float:
    return sample.span / math.sqrt(sample.size)


def _sturges(sample: _Sample) -> float:
    return sample.span / (math.log2(sample.size) + 1)


def _rice(sample: _Sample) -> float:
    return sample.span / (2 * sample.size ** (1 / 3))


def _scott(sample: _Sample) -> float:
    spread = sample.span * float(sample.unit().std())
    return (24 * math.sqrt(math.pi) / sample.size) ** (1 / 3) * spread


def _freedman_diaconis(sample: _Sample) -> float:
    return 2 * _quartile_gap(sample) * sample.size ** (-1 / 3)


def _doane(sample: _Sample) -> float:
    count, unit = sample.size, sample.unit()
    if count < 3:
        return 0.0
    standard = (unit - unit.mean()) / unit.std()
    skew = float((standard * standard) @ standard) / count
    skew_error = math.sqrt(6 * (count - 2) / ((count + 1) * (count + 3)))
    return sample.span / (1 + math.log2(count) + math.log2(1 + abs(skew) / skew_error))


def _auto(sample: _Sample) -> float:
    # The floor keeps one stray value from making millions of bins.
    return min(max(_freedman_diaconis(sample), _sqrt(sample) / 2), _sturges(sample))


def _stone(sample: _Sample, low: float, high: float) -> float:
    """The width with the least cross-validated squared error."""
    count, ordered = sample.size, np.sort(sample.values).astype(np.float64, copy=False)

    def risk(bins: int) -> float:
        below = ordered.searchsorted(np.arange(bins + 1) * ((high - low) / bins) + low)
        below[-1] = count
        shares = np.diff(below) / count
        return (2 - (count + 1) * float(shares @ shares)) * bins

    return sample.span / min(range(1, max(100, math.isqrt(count)) + 1), key=risk)


_WIDTHS: dict[str, Callable[[_Sample], float]] = {
    "auto": _auto,
    "fd": _freedman_diaconis,
    "doane": _doane,
    "scott": _scott,
    "rice": _rice,
    "sturges": _sturges,
    "sqrt": _sqrt,
}
RULES = (*_WIDTHS, "stone")


def bin_count(
    rule: str, values: np.ndarray, extremes: tuple[float, float], low: float, high: float
) -> int:
    """How many bins ``rule`` puts from ``low`` to ``high``, judging by the values between them."""
    least, greatest = extremes
    if least < low or greatest > high:
        values = values.astype(np.float64, copy=False)
        if len(values := values[(values >= low) & (values <= high)]) == 0:
            return 1
        least, greatest = float(values.min()), float(values.max())
    sample, narrowest = (
        _Sample(values, len(values), least, greatest - least),
        narrowest_width(low, high),
    )
    if sample.span < narrowest:
        return 1
    width = _stone(sample, low, high) if rule == "stone" else _WIDTHS[rule](sample)
    if width == 0:
        return 1
    if width < 1 and least.is_integer() and (values == np.rint(values)).all():
        width = 1.0
    return math.ceil((high - low) / max(width, 2 * narrowest))
