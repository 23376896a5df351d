"""Sheather and Jones's plug-in rule, and least-squares cross-validation, for one axis."""

import math
from collections.abc import Callable

import numpy as np

Array = np.ndarray

_BINS_PER_WIDTH = 64
_REACH = 10.0
_MAX_BINS = 2**22
_HERMITE = {0: [1], 4: [1, -6, 3], 6: [1, -15, 45, -15]}  # in the squared distance


class PairSums:
    """Weighted sums of Gaussian derivatives over all pairs, from finely binned distances.

    The bins follow the width asked for, and empty stretches are cut out, so that outliers and
    distant clusters cost neither accuracy nor memory.
    """

    def __init__(self, x: Array, weights: Array | None, counts: Array | None = None) -> None:
        if weights is None and counts is None:
            self.x, self.weights = np.sort(x).astype(np.float64), np.full(len(x), 1 / len(x))
            self._each = self.weights
        else:
            order, each = np.argsort(x), np.ones(len(x)) if weights is None else weights
            masses = each if counts is None else each * counts
            self.x, self.weights = x[order].astype(np.float64), masses[order] / masses.sum()
            self._each = np.minimum(each[order] / masses.sum(), self.weights)
        self.size = 1 / float(self.weights @ self._each)
        variance = self.weights @ (self.x - self.weights @ self.x) ** 2
        self.deviation = math.sqrt(variance * self.size / max(self.size - 1, 1e-12))
        self._gaps = np.diff(self.x, prepend=self.x[0])
        self._histograms: dict[int, tuple[Array, Array]] = {}

    def robust_scale(self) -> float:
        """The smaller of the standard deviation and the one that the quartiles imply."""
        totals = np.cumsum(self.weights)
        # A row that was seen several times holds the ranks from its first sighting to its last.
        middles = np.c_[totals - self.weights + self._each / 2, totals - self._each / 2].ravel()
        ranks = (middles - middles[0]) / (middles[-1] - middles[0])
        low, high = np.interp([0.25, 0.75], ranks, self.x.repeat(2))
        return min(self.deviation, float(high - low) / 1.349 or math.inf)

    def _histogram(self, narrowest: float) -> tuple[Array, Array]:
        """For widths from ``narrowest`` to four times that."""
        reach = 4 * narrowest * _REACH
        positions = np.cumsum(np.minimum(self._gaps, reach))
        step = max(narrowest / _BINS_PER_WIDTH, positions[-1] / _MAX_BINS)
        positions /= step
        left = positions.astype(np.intp)
        right_share = (positions - left) * self.weights
        lags = int(reach / step) + 1
        size = 1 << int(left[-1] + lags + 1).bit_length()
        binned = np.bincount(left, self.weights - right_share, size) + np.bincount(
            left + 1, right_share, size
        )
        pairs = np.fft.irfft(np.abs(np.fft.rfft(binned)) ** 2)[:lags]
        pairs[1:] *= 2
        return np.arange(lags) * step, pairs

    def __call__(self, order: int, width: float) -> float:
        """Sum of w_i w_j phi^(order)((x_i - x_j) / width), with i = j included."""
        level = math.floor(math.log(width / self.deviation, 4))
        if level not in self._histograms:
            self._histograms[level] = self._histogram(self.deviation * 4.0**level)
        distances, pairs = self._histograms[level]
        u2 = (distances / width) ** 2
        return float(pairs @ (np.polyval(_HERMITE[order], u2) * np.exp(-u2 / 2))) / math.sqrt(
            2 * math.pi
        )


def _bisect(is_above: Callable[[float], bool], low: float, high: float) -> float:
    while high > low * (1 + 1e-6):
        middle = low * math.sqrt(high / low)
        low, high = (low, middle) if is_above(middle) else (middle, high)
    return high


def sheather_jones(x: Array, weights: Array | None, counts: Array | None = None) -> float:
    """The solve-the-equation rule, with the constants of R's ``bw.SJ``; the widest root."""
    sums = PairSums(x, weights, counts)
    n, scale = max(sums.size, 2.0), sums.robust_scale()

    def roughness(order: int, width: float) -> float:
        """In units of ``scale``, as all widths here are."""
        return abs(sums(order, width * scale)) * n / (n - 1) / width ** (order + 1)

    ratio = roughness(4, 1.24 * n ** (-1 / 7)) / roughness(6, 1.23 * n ** (-1 / 9))

    def too_wide(h: float) -> bool:
        pilot = 1.357 * ratio ** (1 / 7) * h ** (5 / 7)
        return bool(h**5 * 2 * math.sqrt(math.pi) * n * roughness(4, pilot) > 1)

    high = 1.144 * n**-0.2
    while not too_wide(high):
        high *= 1.2
    while too_wide(high / 1.2):
        high /= 1.2
    return _bisect(too_wide, high / 1.2, high) * scale


def least_squares(x: Array, weights: Array | None, counts: Array, floor: float) -> float:
    """The best local minimum of the cross-validated squared error; row i stands for ``counts[i]``."""
    sums = PairSums(x, weights)
    shares = np.full(len(x), 1 / len(x)) if weights is None else weights / weights.sum()
    own = float(shares @ (shares / counts))

    def error(h: float) -> float:
        others = (sums(0, h) - own / math.sqrt(2 * math.pi)) / max(1 - own, 1e-12)
        return (sums(0, h * math.sqrt(2)) / math.sqrt(2) - 2 * others) / h

    widths, ratio = [4 * sums.deviation * own**0.2], 2 ** (1 / 8)
    errors = [error(widths[0])]
    # Past a long rise there is nothing to find; ties alone make the error fall without end.
    while (
        widths[-1] / ratio > floor
        and len(widths) - int(np.argmin(errors)) < 24
        and len(widths) < 240
    ):
        widths.append(widths[-1] / ratio)
        errors.append(error(widths[-1]))
    dips = [i for i in range(1, len(errors) - 1) if errors[i - 1] > errors[i] <= errors[i + 1]]
    if not dips:
        return max(floor, widths[int(np.argmin(errors))] / ratio)
    best = min(dips, key=errors.__getitem__)
    return _bisect(
        lambda h: error(h * 1.001) > error(h / 1.001), widths[best + 1], widths[best - 1]
    )
