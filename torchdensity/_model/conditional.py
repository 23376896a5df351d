"""The density of y given x: a mixture of Gaussians on the rows' residuals, weighted by x."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from torchdensity._engine.mean_plain import plain_shares
from torchdensity._kernels.formulas import GAUSSIAN
from torchdensity._model.categories import Rows
from torchdensity._model.regression import Regression, Smoother
from torchdensity._runtime.noise import normal_like

# In squared bandwidths. The fit that centres the kernels need equal no formula, so it can be steadier.
CENTRING_RIDGE = 0.05
_ELEMENTS_AT_ONCE = 2**22
_VALUES_AT_ONCE = 2**25
# In a cell two bandwidths wide, weights on this many nodes act like any kernels, to 1e-8 of their mass.
_NODES = np.cos(np.pi * (np.arange(12) + 0.5) / 12)
_POWERS_TO_WEIGHTS = np.linalg.inv(np.vander(_NODES, increasing=True))
_LOG_ROOT_TWO_PI = math.log(2 * math.pi) / 2


class Hedge(NamedTuple):
    """One broad kernel that every x sees alike. It answers where rows are few or the trend is off."""

    log_weight: Tensor  # beside the rows' kernel sum
    centre: Tensor  # (Y,), as a residual
    widths: Tensor

    @staticmethod
    def of(given: Smoother, residuals: Tensor, targets: Tensor, least: Tensor) -> "Hedge":
        """As broad as the targets, with the share of one row at a typical x."""
        count = len(targets)
        rows = torch.arange(0, count, 1 + count // 256, device=targets.device)
        shares = torch.zeros_like(targets[:, 0]) if given.log_weights is None else given.log_weights
        shares = shares.to(targets).softmax(0)
        # A weighted mean with no row left out, so that a weight acts as a repeat does.
        rows = rows[shares[rows] > 0] if shares[rows].any() else shares.argmax()[None]
        sums = given(given.rows.take(rows), None)[0]
        typical = shares[rows] @ sums / shares[rows].sum()
        spread = (shares @ (targets - shares @ targets).square()).sqrt()
        return Hedge(typical - math.log(max(count, 100)), shares @ residuals, spread.maximum(least))

    def log_terms(self, residuals: Tensor, widths: Tensor) -> Tensor:
        """At the first columns (P, k), in the unit of kernels of those ``widths`` and of peak 1."""
        centre, own = self.centre[: len(widths)], self.widths[: len(widths)]
        return self.log_weight + (
            (widths / own).log() - ((residuals - centre) / own).square() / 2
        ).sum(1)


class _Broad(NamedTuple):
    """The hedge along one column."""

    share: Tensor  # (M, 1)
    centre: Tensor  # (1,)
    width: Tensor


class Conditional:
    """p(y | x) = sum_n share_n(x) N(y - trend(x) - residuals_n; widths), with no trend if plain."""

    def __init__(
        self,
        given: Smoother,
        residuals: Tensor,
        widths: Tensor,
        trend: Regression | None = None,
        hedge: Hedge | None = None,
    ) -> None:
        self.given, self.residuals, self.widths, self.trend = given, residuals, widths, trend
        self.hedge = hedge
        self.joint = given.with_columns(residuals, widths)
        self.averaging = given.carrying(residuals)

    def _centre(self, x: Rows) -> Tensor:
        if self.trend is None:
            return x.numbers.new_zeros(len(x.numbers), len(self.widths))
        return self.trend(x)

    def _broad(self, given: Smoother, x: Rows, column: int) -> _Broad | None:
        """``x`` ends with the columns before this one."""
        if (hedge := self.hedge) is None:
            return None
        before = x.numbers[:, x.numbers.shape[1] - column :]
        odds = hedge.log_terms(before, self.widths[:column]) - given(given.within_reach(x))[0]
        own = slice(column, column + 1)
        return _Broad(odds.sigmoid()[:, None], hedge.centre[own], hedge.widths[own])

    def log_prob(
        self, y: Tensor, x: Rows, which: Tensor | None = None, exclude: Tensor | None = None
    ) -> Tensor:
        """(P,) for y (P, Y), each given the row of x that ``which`` names, or its own."""
        centre, x = self._centre(x), self.given.within_reach(x)
        log_given = self.given(x, exclude)[0]
        if which is not None:
            centre, x, log_given = centre[which], x.take(which), log_given[which]
        log_joint = self.joint(x._replace(numbers=torch.cat([x.numbers, y - centre], 1)), exclude)[
            0
        ]
        if self.hedge is not None:
            broad = self.hedge.log_terms((y - centre).nan_to_num(0.0, 0.0, 0.0), self.widths)
            log_joint, log_given = (
                _added(log_joint, broad),
                _added(log_given, self.hedge.log_weight),
            )
        log_volume = (self.widths.log().sum() + len(self.widths) * _LOG_ROOT_TWO_PI).to(y.dtype)
        infinite = y.isinf().any(1) & ~y.isnan().any(1)
        return log_joint.masked_fill(infinite, -math.inf) - log_given - log_volume

    def mean(self, x: Rows) -> Tensor:
        log_sums, mean = self.averaging(self.given.within_reach(x))
        if self.hedge is not None:
            mean = mean.lerp(
                self.hedge.centre, (self.hedge.log_weight - log_sums).sigmoid()[:, None]
            )
        return self._centre(x) + mean

    def cdf(self, y: Tensor, x: Rows) -> Tensor:
        """(M, Q) for a single column of y, at (M, Q)."""
        offsets, parts = y - self._centre(x), []
        for rows, shares, nodes, widths in self._along(self.given, x, 0):
            pieces = offsets[rows].split(_columns_at_once(shares), 1)
            parts.append(torch.cat([_cdf(p, shares, nodes, widths)[0] for p in pieces], 1))
        return torch.cat(parts).clamp(0, 1)

    def _along(
        self, given: Smoother, x: Rows, column: int
    ) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
        """For runs of the queries, their Gaussians' weights (M, G), centres and widths (G,)."""
        broad, width = self._broad(given, x, column), self.widths[column]
        for rows, shares, nodes in _mixtures(given, x, self.residuals[:, column], width):
            widths = width.expand_as(nodes)
            if broad is not None:
                shares = torch.cat([shares * (1 - broad.share[rows]), broad.share[rows]], 1)
                nodes, widths = torch.cat([nodes, broad.centre]), torch.cat([widths, broad.width])
            yield rows, shares, nodes, widths

    def _quantiles(self, given: Smoother, x: Rows, column: int, levels: Tensor) -> Tensor:
        parts = []
        for rows, shares, nodes, widths in self._along(given, x, column):
            pieces = levels[rows].split(_columns_at_once(shares), 1)
            parts.append(torch.cat([_solve(piece, shares, nodes, widths) for piece in pieces], 1))
        return torch.cat(parts)

    def quantiles(self, levels: Tensor, x: Rows) -> Tensor:
        """(M, Q, Y) at levels (M, Q, Y): each column's quantile, given x and the columns before it."""
        count, draws, _ = levels.shape
        columns = [self._quantiles(self.given, x, 0, levels[..., 0])]
        for k in range(1, len(self.widths)):
            each = x.take(torch.arange(count, device=levels.device).repeat_interleave(draws))
            before = torch.stack(columns, 2).flatten(0, 1)
            each = each._replace(numbers=torch.cat([each.numbers, before], 1))
            given = self.given.with_columns(self.residuals[:, :k], self.widths[:k])
            own = levels[..., k].reshape(-1, 1)
            found = self._quantiles(given, each, k, own)
            columns.append(found.reshape(count, draws))
        return torch.stack(columns, 2) + self._centre(x)[:, None]

    def draw(self, x: Rows, count: int, generator: torch.Generator | None) -> Tensor:
        """(M, count, Y)."""
        parts, last = [], len(self.residuals) - 1
        for _, shares in _shares(self.given, self.given.within_reach(x)):
            chance = shares.new_empty(len(shares), count).uniform_(generator=generator)
            rows = torch.searchsorted(shares.cumsum(1), chance, right=True).clamp_max_(last)
            parts.append(self.residuals[rows] + 0 * shares[:, :1, None])
        centres, widths = torch.cat(parts), self.widths
        if self.hedge is not None and (broad := self._broad(self.given, x, 0)) is not None:
            hedged = (
                torch.empty_like(centres[..., :1]).uniform_(generator=generator)
                < broad.share[..., None]
            )
            centres = torch.where(hedged, self.hedge.centre, centres)
            widths = torch.where(hedged, self.hedge.widths, widths)
        noise = normal_like(centres, generator)
        return centres + self._centre(x)[:, None] + noise * widths


def _added(log_sums: Tensor, more: Tensor) -> Tensor:
    """A NaN row stays NaN, and out of the gradients that the rows share."""
    return torch.where(log_sums.isnan(), log_sums, log_sums.nan_to_num(0.0).logaddexp(more))


def _shares(given: Smoother, x: Rows) -> Iterator[tuple[slice, Tensor]]:
    step = max(1, _ELEMENTS_AT_ONCE // given.rows.numbers.numel())
    for start in range(0, max(len(x.numbers), 1), step):
        rows = slice(start, start + step)
        yield rows, plain_shares(given.terms(x.take(rows)), GAUSSIAN)[0]


def _mixtures(
    given: Smoother, x: Rows, centres: Tensor, width: Tensor
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """For runs of the queries, the weights (M, G) of their Gaussians, and those Gaussians' centres.

    For a large job, the rows in each cell hand their weight to its nodes, in the fused pass.
    """
    x, count = given.within_reach(x), len(x.numbers)
    places = (centres - centres.detach().median()) / (2 * width.detach())
    cells, which = places.detach().round().unique(return_inverse=True)
    size = len(_NODES)
    if count * len(centres) <= _ELEMENTS_AT_ONCE // 16 or len(cells) * size > len(centres):
        yield from ((rows, shares, centres) for rows, shares in _shares(given, x))
        return
    nodes = (2 * cells[:, None] + cells.new_tensor(_NODES)).flatten() * width.detach()
    nodes = nodes + centres.detach().median()
    powers = torch.linalg.vander(2 * (places - cells[which]), N=size)
    on_nodes = powers @ cells.new_tensor(_POWERS_TO_WEIGHTS)
    runs = torch.arange(len(cells), device=cells.device)
    step = max(1, _VALUES_AT_ONCE // len(nodes))
    for start in range(0, count, step):
        part, shares = x.take(slice(start, start + step)), []
        for run in runs.split(max(1, _VALUES_AT_ONCE // on_nodes.numel())):
            values = ((which[:, None] == run)[..., None] * on_nodes[:, None]).flatten(1)
            shares.append(given.carrying(values, reused=False)(part)[1])
        for piece in torch.cat(shares, 1).split(max(1, _ELEMENTS_AT_ONCE // 16 // len(nodes))):
            yield slice(start, start + len(piece)), piece, nodes
            start += len(piece)


def _columns_at_once(shares: Tensor) -> int:
    return max(1, _ELEMENTS_AT_ONCE // max(shares.numel(), 1))


def _cdf(y: Tensor, shares: Tensor, nodes: Tensor, width: Tensor) -> tuple[Tensor, Tensor]:
    """The distribution function and the density, at y (M, Q)."""
    z = (y[..., None] - nodes) / width
    bells = z.detach().square().clamp_max_(160).mul_(-0.5).sub_(_LOG_ROOT_TWO_PI).exp_()
    density = bells @ (shares / width).detach()[..., None]
    return (ndtr(z) @ shares[..., None])[..., 0], density[..., 0]


def _solve(levels: Tensor, shares: Tensor, nodes: Tensor, width: Tensor) -> Tensor:
    """Newton's steps inside a shrinking bracket; the gradient is that of the equation solved."""
    ends = (levels == 0) | (levels == 1)
    wanted = levels.masked_fill(ends, 0.5)
    with torch.no_grad():
        z = ndtri(wanted)
        narrow, wide = width.min() * z, width.max() * z
        low, high = nodes.min() + narrow.minimum(wide), nodes.max() + narrow.maximum(wide)
        mean = shares @ nodes[:, None]
        variance = (shares * ((nodes - mean).square() + width.square())).sum(1, keepdim=True)
        y = (mean + z * variance.clamp_min(0).sqrt()).clamp(low, high)
        close = math.sqrt(torch.finfo(y.dtype).eps) * width.min()
        active = torch.arange(len(y), device=y.device)
        for _ in range(200):
            here, goal = y[active], wanted[active]
            value, density = _cdf(here, shares[active], nodes, width)
            low[active] = a = torch.where(value < goal, here, low[active])
            high[active] = b = torch.where(value < goal, high[active], here)
            # On the normal scale a single kernel is a straight line, even far into its tails.
            score = ndtri(value)
            bell = (-score * score / 2 - _LOG_ROOT_TWO_PI).exp()
            newton = here - (score - z[active]) * bell / density
            y[active] = step = torch.where((newton >= a) & (newton <= b), newton, (a + b) / 2)
            active = active[((step - here).abs() > close).any(1)]
            if not len(active):
                break
        y += 0 * mean
    if torch.is_grad_enabled() and any(t.requires_grad for t in (levels, shares, nodes, width)):
        value, density = _cdf(y, shares, nodes, width)
        miss = (value - wanted) / density.clamp_min(torch.finfo(y.dtype).tiny)
        y = y - (miss - miss.detach())
    return torch.where(ends, (levels.detach() - 0.5) * math.inf, y)
