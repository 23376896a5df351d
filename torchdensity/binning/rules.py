"""NumPy's rules for the number of equal bins, on any device."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchdensity._runtime.tensors import widest_float
from torchdensity.binning.axes import narrowest_width


def _span(values: Tensor) -> float:
    low, high = values.aminmax()
    return float(high - low)


def _quartile_gap(values: Tensor) -> float:
    # torch.quantile stops at 2^24 values, and kthvalue takes quadratic time on falling ones.
    ordered = torch.from_numpy(np.sort(values.numpy())) if values.is_cpu else values.sort().values

    def quantile(share: float) -> float:
        rank, fraction = divmod(share * (len(values) - 1), 1)
        return float(ordered[int(rank)].lerp(ordered[int(rank) + 1], fraction))

    return quantile(0.75) - quantile(0.25)


def _sqrt(values: Tensor) -> float:
    return _span(values) / math.sqrt(len(values))


def _sturges(values: Tensor) -> float:
    return _span(values) / (math.log2(len(values)) + 1)


def _rice(values: Tensor) -> float:
    return _span(values) / (2 * len(values) ** (1 / 3))


def _unit(values: Tensor) -> Tensor:
    """Moved to [0, 1], where no power overflows."""
    return (values - values.min()) / _span(values)


def _scott(values: Tensor) -> float:
    spread = _span(values) * float(_unit(values).std(correction=0))
    return (24 * math.sqrt(math.pi) / len(values)) ** (1 / 3) * spread


def _freedman_diaconis(values: Tensor) -> float:
    return 2 * _quartile_gap(values) * len(values) ** (-1 / 3)


def _doane(values: Tensor) -> float:
    count, unit = len(values), _unit(values)
    if count < 3:
        return 0.0
    skew = float(((unit - unit.mean()) / unit.std(correction=0)).pow(3).mean())
    skew_error = math.sqrt(6 * (count - 2) / ((count + 1) * (count + 3)))
    return _span(values) / (1 + math.log2(count) + math.log2(1 + abs(skew) / skew_error))


def _auto(values: Tensor) -> float:
    # The floor keeps one stray value from making millions of bins.
    return min(max(_freedman_diaconis(values), _sqrt(values) / 2), _sturges(values))


def _stone(values: Tensor, low: float, high: float) -> float:
    """The width with the least cross-validated squared error."""
    count, ordered = len(values), values.sort().values

    def risk(bins: int) -> Tensor:
        edges = torch.arange(bins + 1, dtype=values.dtype, device=values.device)
        below = torch.searchsorted(ordered, edges * ((high - low) / bins) + low)
        below[-1] = count
        shares = below.diff().to(values.dtype) / count
        return (2 - (count + 1) * shares.square().sum()) * bins

    risks = torch.stack([risk(bins) for bins in range(1, max(100, math.isqrt(count)) + 1)])
    return _span(values) / (int(risks.argmin()) + 1)


_WIDTHS: dict[str, Callable[[Tensor], float]] = {
    "auto": _auto,
    "fd": _freedman_diaconis,
    "doane": _doane,
    "scott": _scott,
    "rice": _rice,
    "sturges": _sturges,
    "sqrt": _sqrt,
}
RULES = (*_WIDTHS, "stone")


def bin_count(rule: str, values: Tensor, low: float, high: float, integers: bool) -> int:
    """How many bins ``rule`` puts from ``low`` to ``high``, judging by the values between them."""
    values = values.to(widest_float(values.device)).contiguous()
    inside = (values >= low) & (values <= high)
    values = values if inside.all() else values[inside]
    if len(values) == 0 or _span(values) < narrowest_width(low, high):
        return 1
    width = _stone(values, low, high) if rule == "stone" else _WIDTHS[rule](values)
    if width == 0:
        return 1
    width = max(width, 2 * narrowest_width(low, high), 1.0 if integers else 0.0)
    return math.ceil((high - low) / width)
