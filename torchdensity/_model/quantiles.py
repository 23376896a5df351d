"""The distribution function of a one-dimensional kernel density, and its inverse."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchdensity._kernels.lookup import named_kernel
from torchdensity._model.mixture import Mixture
from torchdensity._model.probability import (
    box_probability,
    effective_reach,
    wide_parts,
)

_TABLE_FROM_PAIRS = 2**20
_TABLE_NODES = 14
# Tables are accurate in absolute terms, so smaller values are summed kernel by kernel.
_FAINTEST_IN_TABLE = 1e-7
_NODES = np.cos(np.pi * (np.arange(_TABLE_NODES) + 0.5) / _TABLE_NODES)
_VALUES_TO_POWERS = np.linalg.inv(np.vander(_NODES, increasing=True))


def _summed_cdf(mixture: Mixture, x: Tensor) -> Tensor:
    return box_probability(mixture, torch.full_like(x, -math.inf)[:, None], x[:, None])


def _tabulated_cdf(mixture: Mixture) -> Callable[[Tensor], Tensor]:
    """Integrate a smooth density itself, over panels about a bandwidth wide, in linear time."""
    (axis,), data = mixture.axes, mixture.centres[0, :, 0].detach().to(mixture.wide)
    width = mixture.bandwidth.factor.item()
    width = axis.length / math.ceil(axis.length / width) if axis.length < math.inf else width
    origin = next(v for v in (axis.low, axis.high, data[0].item()) if math.isfinite(v))
    reach = math.ceil(
        effective_reach(named_kernel(mixture.kernel)) * mixture.bandwidth.factor.item() / width
    )
    occupied = torch.from_numpy(np.unique(((data - origin) / width).floor_().numpy(force=True))).to(
        data
    )
    cells = (occupied[:, None] + torch.arange(-reach, reach + 1, device=data.device)).unique()
    middles = origin + (cells + 0.5) * width
    middles = middles[(middles > axis.low) & (middles < axis.high)]
    integrate = np.polynomial.polynomial.polyint(_VALUES_TO_POWERS, lbnd=-1)
    points = middles[:, None] + data.new_tensor(_NODES) * (width / 2)
    density = mixture.log_prob(points.reshape(1, -1, 1)).exp().reshape(points.shape)
    powers = data.new_tensor(integrate) @ density.T * (width / 2)
    masses = powers.sum(0)
    before = torch.nn.functional.pad(masses.cumsum(0), (1, -1))

    def cdf(x: Tensor) -> Tensor:
        at = (
            torch.searchsorted(middles - width / 2, x.detach().contiguous(), right=True) - 1
        ).clamp_min(0)
        t = ((x - middles[at]) * (2 / width)).clamp(-1, 1)
        value = powers[-1, at]
        for row in powers.flip(0)[1:]:
            value = torch.addcmul(row[at], value, t)
        return value + before[at]

    return cdf


def _piecewise_cdf(mixture: Mixture) -> Callable[[Tensor], Tensor]:
    """For a compact kernel, whose tail is a polynomial (or as good as one) on each side.

    Within a cell one reach wide, any run of sorted points then acts like weights on a few nodes,
    and running totals give those weights for every run at once.
    """
    (data, shares, _), (axis,), kernel = (
        wide_parts(mixture),
        mixture.axes,
        named_kernel(mixture.kernel),
    )
    ordered, order = data[:, 0].detach().sort()
    width, span = (
        mixture.bandwidth.factor.reshape(()),
        mixture.bandwidth.factor.item() * kernel.reach,
    )
    places = (ordered - ordered[0]) / span
    on_nodes = torch.linalg.vander(2 * places.frac() - 1, N=_TABLE_NODES) @ data.new_tensor(
        _VALUES_TO_POWERS
    )
    running = torch.nn.functional.pad((on_nodes * shares[order, None]).cumsum(0), (0, 0, 1, 0))
    nodes = data.new_tensor((_NODES + 1) / 2)

    def plain(x: Tensor) -> Tensor:
        assert kernel.tail is not None
        at = ((x - ordered[0]) / span).clamp(-2, float(places[-1]) + 2)[:, None]
        cell = at.detach().floor()
        edges = torch.cat([at - 1, cell, at, cell + 1, at + 1], 1).detach()
        totals = running[torch.searchsorted(places, edges)]
        offsets = (cell + x.new_tensor([-1, 0, 0, 1]) - at)[..., None] + nodes
        sides = x.new_tensor([-1, -1, 1, 1])[:, None]
        tails = kernel.tail(offsets * (sides * span / width))
        return totals[:, 2].sum(1) + (totals.diff(dim=1) * tails * sides).sum((1, 2))

    def cdf(x: Tensor) -> Tensor:
        ends = torch.cat([x.clamp(axis.low, axis.high), x.new_tensor([axis.low])])
        total = torch.zeros_like(x)
        for sign, shift in axis.maps(span):
            values = torch.cat([plain(part) for part in (sign * ends + shift).split(2**12)])
            total = total + sign * (values[:-1] - values[-1])
        return total

    return cdf


def distribution_function(mixture: Mixture, calls: int) -> Callable[[Tensor], Tensor]:
    """The cdf of a one-dimensional mixture of the widest float type, for about so many arguments."""
    smooth, compact = (
        mixture.kernel in ("gaussian", "logistic"),
        named_kernel(mixture.kernel).compact,
    )
    large = (
        calls * mixture.centres.shape[1] > _TABLE_FROM_PAIRS and mixture.bandwidth.scales is None
    )
    # Tables are placed by position, which must resolve the bandwidth finely.
    if not (
        large
        and (smooth or compact)
        and mixture.centres.abs().max() < 1e5 * mixture.bandwidth.factor.item()
    ):
        return lambda x: _summed_cdf(mixture, x)
    table = _tabulated_cdf(mixture) if smooth else _piecewise_cdf(mixture)
    first = (
        mixture.centres.min() - named_kernel(mixture.kernel).reach * mixture.bandwidth.factor.item()
    )

    def cdf(x: Tensor) -> Tensor:
        value = table(x).clamp_max(1).masked_fill(x < first, 0)
        faint = ((value < _FAINTEST_IN_TABLE) & (x >= first)).nonzero()[:, 0]
        return value.index_put((faint,), _summed_cdf(mixture, x[faint])) if len(faint) else value

    return cdf


def quantiles(mixture: Mixture, shares: Tensor) -> Tensor:
    """The least x with cdf(x) >= share, by Newton steps kept inside a shrinking bracket."""
    (data, weights, scales), (axis,), kernel = (
        wide_parts(mixture),
        mixture.axes,
        named_kernel(mixture.kernel),
    )
    cdf, width = distribution_function(mixture, 8 * len(shares)), mixture.bandwidth.factor.item()

    def density(x: Tensor) -> Tensor:
        return mixture.log_prob(x[None, :, None])[0].exp()

    with torch.no_grad():
        ordered, order = data[:, 0].sort()
        reach = scales * width * (kernel.reach if kernel.compact else 20 * effective_reach(kernel))
        ends = [
            max(float((data[:, 0] - reach)[weights > 0].min()), axis.low),
            min(float((data[:, 0] + reach)[weights > 0].max()), axis.high),
        ]
        x = ordered[
            torch.searchsorted(weights[order].cumsum(0), shares.contiguous()).clamp_max(
                len(data) - 1
            )
        ]
        low, high = (torch.full_like(x, end) for end in ends)
        active = ((shares > 0) & (shares < 1)).nonzero()[:, 0]
        for _ in range(300):
            if not len(active):
                break
            here, wanted = x[active], shares[active]
            value = cdf(here)
            low[active] = a = torch.where(value < wanted, here, low[active])
            high[active] = b = torch.where(value < wanted, high[active], here)
            # Newton on the logarithm, which stays quick far out in the lower tail.
            newton = here - (value / wanted).log() * value / density(here)
            x[active] = step = torch.where((newton >= a) & (newton <= b), newton, (a + b) / 2)
            # Just inside a bound, steps are short while the share is still far off.
            close = (value - wanted).abs() <= 1e-6 * wanted
            rounding = 2 * torch.finfo(x.dtype).eps * here.abs()
            settled = (step - here).abs() <= rounding + close * 1e-9 * width
            active = active[~settled]
    if torch.is_grad_enabled() and (shares.requires_grad or mixture.bandwidth.factor.requires_grad):
        miss = (cdf(x) - shares) / density(x).detach().clamp_min(1e-300)
        x = x - (miss - miss.detach())
    ends = ends if kernel.compact else [axis.low, axis.high]
    x = torch.where(shares == 0, ends[0], torch.where(shares == 1, ends[1], x))
    return torch.where(shares.isnan(), math.nan, x)
