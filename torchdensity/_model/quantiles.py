"""The distribution function of a one-dimensional kernel density, and its inverse."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchdensity._kernels.lookup import named_kernel
from torchdensity._model.cdf_tables import PanelTable, piecewise_cdf
from torchdensity._model.mixture import Mixture
from torchdensity._model.probability import box_probability, effective_reach, wide_parts
from torchdensity._runtime.tensors import ascending

_TABLE_FROM_PAIRS = 2**19
# Tables are accurate in absolute terms, so smaller values are summed kernel by kernel.
_FAINTEST_IN_TABLE = 1e-7
_KNOTS = 4096

Limits = tuple[float, float] | None  # the walls, if they cut the mixture


class DistributionFunction(NamedTuple):
    cdf: Callable[[Tensor], Tensor]
    table: PanelTable | None = None


def distribution_function(mixture: Mixture, calls: int, limits: Limits) -> DistributionFunction:
    """Of a mixture of the widest float type, for about so many arguments."""
    kernel, parts = named_kernel(mixture.kernel), wide_parts(mixture)
    centres, shares, widths = parts
    low, high = limits or mixture.axes[0][:2]
    inside = 1.0 if mixture.inside is None else mixture.inside[0] @ shares

    def summed(x: Tensor) -> Tensor:
        ends = torch.full_like(x, low)[:, None], x.clamp(low, high)[:, None]
        return (box_probability(mixture, *ends) / inside).clamp_max(1)

    smooth = mixture.kernel in ("gaussian", "logistic")
    tabulable = smooth or (kernel.compact and mixture.bandwidth.scales is None)
    large = calls * len(centres) > _TABLE_FROM_PAIRS
    # Tables are placed by position, which must resolve the bandwidth finely.
    if not (large and tabulable and (centres.abs() < 1e5 * widths).all()):
        return DistributionFunction(summed)
    table = PanelTable(mixture, parts, low, high) if smooth else None
    read = piecewise_cdf(mixture, parts) if table is None else table.cdf
    first = (centres - kernel.reach * widths).detach().min().clamp_min(low)

    def cdf(x: Tensor) -> Tensor:
        value = read(x).clamp_max(1).masked_fill(x <= first, 0)
        faint = ((value < _FAINTEST_IN_TABLE) & (x > first)).nonzero()[:, 0]
        return value.index_put((faint,), summed(x[faint])) if len(faint) else value

    return DistributionFunction(cdf, table)


def _density(mixture: Mixture, x: Tensor) -> Tensor:
    return mixture.log_prob(x[None, :, None])[0].exp()


def _guesses(mixture: Mixture, cdf: Callable[[Tensor], Tensor], shares: Tensor) -> Tensor:
    """The centres' own quantiles; for many shares, interpolated between the cdf at some of those."""
    centres, weights, widths = wide_parts(mixture)
    order, many = ascending(centres[:, 0]), len(shares) > _KNOTS
    wanted = torch.linspace(0, 1, _KNOTS // 2, device=shares.device).to(shares) if many else shares
    rows = torch.searchsorted(weights[order].cumsum(0), wanted.contiguous())
    x = centres[order[rows.clamp_max(len(order) - 1)], 0]
    if not many:
        return x
    reach = min(named_kernel(mixture.kernel).reach, 6) * widths.max()
    beyond = torch.linspace(0, 1, _KNOTS // 8, device=x.device).to(x) * reach
    values = cdf(x := torch.cat([x[0] - beyond.flip(0), x, x[-1] + beyond]))
    at = torch.searchsorted(values[1:-1], shares.contiguous())
    along = ((shares - values[at]) / values.diff()[at]).nan_to_num_(0.0).clamp_(0, 1)
    return x[at].lerp(x[at + 1], along)


def _search(
    mixture: Mixture, cdf: Callable[[Tensor], Tensor], shares: Tensor, ends: list[float]
) -> Tensor:
    """Newton steps, kept inside a shrinking bracket."""
    x, width = (
        _guesses(mixture, cdf, shares).clamp(*ends),
        float(mixture.bandwidth.deviations(1).min()),
    )
    low, high = (torch.full_like(x, end) for end in ends)
    active = torch.arange(len(x), device=x.device)
    for _ in range(300):
        if not len(active):
            break
        here, wanted = x[active], shares[active]
        value = cdf(here)
        low[active] = a = torch.where(value < wanted, here, low[active])
        high[active] = b = torch.where(value < wanted, high[active], here)
        # Newton on the logarithm, which stays quick far out in the lower tail.
        newton = here - (value / wanted).log() * value / _density(mixture, here)
        x[active] = step = torch.where((newton >= a) & (newton <= b), newton, (a + b) / 2)
        # Just inside a bound, steps are short while the share is still far off.
        close = (value - wanted).abs() <= 1e-6 * wanted
        rounding = 2 * torch.finfo(x.dtype).eps * here.abs()
        active = active[~((step - here).abs() <= rounding + close * 1e-9 * width)]
    return x


def quantiles(mixture: Mixture, shares: Tensor, limits: Limits) -> Tensor:
    """The least x with cdf(x) >= share."""
    kernel, (centres, weights, widths) = named_kernel(mixture.kernel), wide_parts(mixture)
    cdf, table = distribution_function(mixture, 8 * len(shares), limits)
    walls = list(limits or mixture.axes[0][:2])
    with torch.no_grad():
        reach = widths * (kernel.reach if kernel.compact else 20 * effective_reach(kernel))
        ends = [
            max(float((centres - reach)[weights > 0].min()), walls[0]),
            min(float((centres + reach)[weights > 0].max()), walls[1]),
        ]
        x, left = torch.full_like(shares, float(centres[0, 0])), (shares > 0) & (shares < 1)
        if table is not None:
            x, settled = table.solve(shares.nan_to_num(0.5))
            left &= ~settled | (shares < _FAINTEST_IN_TABLE)
        if left.any():
            x[left] = _search(mixture, cdf, shares[left], ends)
    if torch.is_grad_enabled() and (shares.requires_grad or mixture.bandwidth.factor.requires_grad):
        miss = (cdf(x) - shares) / _density(mixture, x).detach().clamp_min(1e-300)
        x = x - (miss - miss.detach())
    ends = ends if kernel.compact else walls
    x = torch.where(shares == 0, ends[0], torch.where(shares == 1, ends[1], x))
    return torch.where(shares.isnan(), math.nan, x)
