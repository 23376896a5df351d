"""The pilot: Gaussian mixtures of growing size, which tell each kernel its shape and its pull."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchdensity._model.local import DENSE_DIMENSIONS
from torchdensity._selection.auto.gaussians import (
    LOG_TWO_PI,
    Box,
    coefficients,
    inverse_of,
    moments,
    monomials,
    truncate,
)

SIZES = (1, 2, 3, 4, 6, 9, 14, 22, 36, 60)
# Keeps exactly dependent columns invertible; coordinates are in units of their spread.
_LEAST_VARIANCE = 1e-10
# Imagined rows that hold a component's size, and for each axis its shape, to the pooled one.
_SIZE_PRIOR, _SHAPE_PRIOR = 0.05, 0.8
# Large mixtures gain nothing on fresh rows from settling, so they take the fewest steps.
_MOST_STEPS, _FEWEST_STEPS, _STEPS_TIMES_SIZE = 30, 7, 130
_SETTLED_NATS = 0.03
# Correlations within clusters can be strong where the whole has none.
_MOST_RIDGE = 0.03
_SPLIT_AXES, _SPLIT_ROWS = 3, 4000
# In deviations: how much wider than its visible part a component may be, and how far out its mean.
_WIDEST_BEYOND_WALLS, _FARTHEST_BEYOND_WALLS = 6.0, 6.0


class Gaussians(NamedTuple):
    """G weighted Gaussians; leading axes count separate fits."""

    weights: Tensor  # (..., G): each one's share of the mass inside the walls
    means: Tensor  # (..., G, D)
    covariances: Tensor  # (..., G, D, D)

    def at(self, index: int | slice) -> "Gaussians":
        return Gaussians(*(values[index] for values in self))

    @property
    def pooled(self) -> Tensor:
        """The covariance within components."""
        return (self.weights[..., None, None] * self.covariances).sum(-3)

    def coefficients(self, box: Box | None) -> Tensor:
        logs = self.weights.log()
        if box is not None:
            logs = logs - truncate(self.means, self.covariances, box)[0]
        return coefficients(logs, self.means, torch.linalg.cholesky(self.covariances))


def _ridged(covariances: Tensor, ridge: float) -> Tensor:
    variances = covariances.diagonal(dim1=-2, dim2=-1).abs()
    added = (ridge + _LEAST_VARIANCE) * variances + _LEAST_VARIANCE
    return (1 - ridge) * covariances + added.diag_embed()


def _untruncated(fitted: Gaussians, last: Gaussians, box: Box) -> Gaussians:
    """Move ``last`` by the affine map that takes its moments inside the box to the fitted ones."""
    _, inner_means, inner = truncate(last.means, last.covariances, box)
    stretch = torch.linalg.cholesky(fitted.covariances) @ inverse_of(torch.linalg.cholesky(inner))
    hidden = stretch @ (last.covariances - inner) @ stretch.mT
    move = (stretch @ (last.means - inner_means)[..., None])[..., 0]
    # Flat and falling densities are limits of ever wider Gaussians, ever farther out.
    seen, unseen = (c.diagonal(dim1=-2, dim2=-1) for c in (fitted.covariances, hidden))
    allowed = (
        ((_WIDEST_BEYOND_WALLS**2 - 1) * seen / unseen.clamp_min(1e-300)).amin(-1).clamp_max(1)
    )
    covariances = fitted.covariances + allowed[..., None, None] * hidden
    means = fitted.means + allowed[..., None].sqrt() * move
    # A mean far beyond a wall barely moves the mean inside, so it takes a Newton step as well.
    _, inner_means, inner = truncate(means, covariances, box)
    missing = torch.linalg.solve(inner, fitted.means - inner_means)
    steps = (missing * (fitted.means - inner_means)).sum(-1, keepdim=True).clamp_min(0.25).sqrt()
    means = means + (covariances * missing[..., None, :]).sum(-1) / (2 * steps)
    reach = _FARTHEST_BEYOND_WALLS * covariances.diagonal(dim1=-2, dim2=-1).sqrt()
    return Gaussians(fitted.weights, means.clamp(box.low - reach, box.high + reach), covariances)


class Ladder:
    """Fits the same (N, D) points under each row of ``weights`` (F, N), which count rows."""

    def __init__(self, points: Tensor, weights: Tensor, box: Box | None) -> None:
        self.points, self.weights, self.box = points, weights, box
        self.dim = points.shape[1]
        self.terms = monomials(points) if self.dim <= DENSE_DIMENSIONS else None
        shares = weights / weights.sum(1, keepdim=True)
        means = shares @ points
        scatter = [((points - m).T * s) @ (points - m) for m, s in zip(means, shares, strict=True)]
        self._whole = Gaussians(
            torch.ones_like(means[:, :1]), means[:, None], torch.stack(scatter)[:, None]
        )

    def single(self, ridge: float) -> Gaussians:
        """One Gaussian, whose correlations are shrunk by the share ``ridge``."""
        return self._whole._replace(covariances=_ridged(self._whole.covariances, ridge))

    def log_density_of_single(self, single: Gaussians, rows: list[Tensor]) -> Tensor:
        """Each fit's at its own ``rows``, joined; walls are ignored."""
        factors, scores = torch.linalg.cholesky(single.covariances[:, 0]), []
        for own, mean, factor in zip(rows, single.means, factors, strict=False):
            steps = torch.linalg.solve_triangular(factor, (self.points[own] - mean).T, upper=False)
            volume = factor.diagonal().log().sum() + self.dim * LOG_TWO_PI / 2
            scores.append(-steps.square().sum(0) / 2 - volume)
        return torch.cat(scores)

    def log_density(self, mixtures: Gaussians, rows: list[Tensor]) -> Tensor:
        if self.terms is None:
            return self.log_density_of_single(mixtures, rows)
        each = zip(mixtures.coefficients(self.box), rows, strict=False)
        return torch.cat([(fit @ self.terms[:, own]).logsumexp(0) for fit, own in each])

    def _maximise(self, sums: Tensor, last: Gaussians, ridge: float) -> Gaussians:
        counts, means, scatter = moments(sums, self.dim)
        shares = (counts + 1e-3) / (counts + 1e-3).sum(1, keepdim=True)
        pooled = _ridged((shares[..., None, None] * scatter).sum(1, keepdim=True), ridge)
        counts = counts[..., None, None]
        scatter = scatter.lerp(pooled, _SIZE_PRIOR / (counts + _SIZE_PRIOR))
        ratios = (scatter.diagonal(dim1=2, dim2=3) / pooled.diagonal(dim1=2, dim2=3)).abs().sqrt()
        target = pooled * ratios[..., None] * ratios[..., None, :]
        prior = _SHAPE_PRIOR * self.dim
        covariances = _ridged(scatter.lerp(target, prior / (counts + prior)), 0.0)
        # Fresh rows lie farther from an estimated mean than the rows that made it.
        covariances = covariances * (1 + 2 / (counts + 1))
        fitted = Gaussians(shares, means, covariances)
        return fitted if self.box is None else _untruncated(fitted, last, self.box)

    def _settle(self, mixtures: Gaussians, ridge: float) -> tuple[Gaussians, Tensor]:
        """Expectation-maximisation; also returns each component's share (F, G, N) of each row."""
        assert self.terms is not None
        before = -math.inf
        tolerance = _SETTLED_NATS * max(1.0, len(self.points) * self.dim / 2000)
        steps = min(_MOST_STEPS, max(_FEWEST_STEPS, _STEPS_TIMES_SIZE // mixtures.weights.shape[1]))
        for step in range(steps):
            logs = mixtures.coefficients(self.box) @ self.terms
            peak = logs.amax(1, keepdim=True)
            shares = logs.sub_(peak).clamp_min_(-60).exp_()
            totals = shares.sum(1, keepdim=True)
            shares *= self.weights[:, None] / totals
            mixtures = self._maximise(shares @ self.terms.T, mixtures, ridge)
            score = float(((totals.log_() + peak)[:, 0] * self.weights).sum()) / len(self.weights)
            if abs(score - before) < tolerance and step > 3:
                break
            before = score
        return mixtures, shares

    def _split(self, mixtures: Gaussians, shares: Tensor, count: int) -> Gaussians:
        """Halve the ``count`` components that are least normal along one of their main axes."""
        weights, means, covariances = mixtures
        if self.box is not None:
            _, means, covariances = truncate(means, covariances, self.box)
        values, vectors = torch.linalg.eigh(covariances)
        axes = min(self.dim, _SPLIT_AXES)
        values, vectors = values[..., -axes:], vectors[..., -axes:]
        directions = vectors.mT.contiguous()
        some = slice(None, None, 1 + len(self.points) // _SPLIT_ROWS)
        along = (directions @ self.points[some].T).sub_(directions @ means[..., None]).float()
        shares = shares[..., some]
        totals = shares.sum(2)[..., None].clamp_min(1e-9)
        shares = (shares / totals).float()[..., None]
        along -= along @ shares
        along /= (along.square() @ shares).sqrt().clamp_min(1e-20)
        squares = along.clamp_(-4, 4).square()
        skew, excess = ((squares * along) @ shares)[..., 0], (squares.square() @ shares)[..., 0] - 3
        # Two clusters can lower the kurtosis only by 2, so a low one counts for more.
        flaw = skew.square() / 6 + excess.square() / torch.where(excess < 0, 6, 48)
        # Among normal ones, the heaviest go first.
        flaw, axis = (totals * (flaw + 0.01)).max(2)
        chosen = flaw.topk(count).indices
        fits = torch.arange(len(weights))[:, None]
        at, axis = (fits, chosen), axis[fits, chosen]
        step = directions[fits, chosen, axis] * values[fits, chosen, axis].sqrt()[..., None]
        skew, excess = skew[fits, chosen, axis], excess[fits, chosen, axis]
        # Peaked ones part into a narrow and a wide half, the others side by side.
        peaked = (excess > 1.5 * skew.square()).double()[..., None]
        move = step * (0.8 - 0.6 * peaked) * torch.where(skew < 0, -1, 1)[..., None]
        rest = covariances[at] - move[..., None] * move[..., None, :]
        middle = means[at]
        weights, means, covariances = (values.clone() for values in mixtures)
        weights[at] /= 2
        added = weights[at], middle + move, rest * (1 + 0.6 * peaked[..., None])
        means[at] = middle - move
        covariances[at] = rest * (1 - 0.6 * peaked[..., None])
        kept = weights, means, covariances
        return Gaussians(*(torch.cat(both, 1) for both in zip(kept, added, strict=True)))

    def climb(self, ridge: float) -> Iterator[Gaussians]:
        """Mixtures of each of the SIZES in turn."""
        mixtures, shares = self.single(ridge), self.weights[:, None]
        if self.box is not None and self.terms is not None:
            seen = mixtures
            for _ in range(_MOST_STEPS):
                mixtures = _untruncated(seen, mixtures, self.box)
        yield mixtures
        for size in SIZES[1:] if self.terms is not None else ():
            start = self._split(mixtures, shares, size - shares.shape[1])
            mixtures, shares = self._settle(start, min(ridge, _MOST_RIDGE))
            yield mixtures


def joined(members: list[Gaussians], shares: list[float]) -> Gaussians:
    """One mixture of several."""
    weights = torch.cat([m.weights * share for m, share in zip(members, shares, strict=True)], -1)
    means = torch.cat([m.means for m in members], -2)
    return Gaussians(weights, means, torch.cat([m.covariances for m in members], -3))
