"""Making kernels from rows and a pilot, in a frame's coordinates.

A row joins a component N(m, S) of the pilot. Its kernel has a covariance C below S, and the centre
m + A (x - m), where A S A' + C = S. Rows drawn from the pilot then give back the pilot, however wide
the kernels are, so smoothing blurs only what the pilot missed.
"""

import math

import torch
from torch import Tensor

from torchdensity._engine.nearest import nearest
from torchdensity._model.local import DENSE_DIMENSIONS, DenseCovariances, LocalCovariances
from torchdensity._selection.auto.gaussians import Box, inverse_of, monomials, transform, truncate
from torchdensity._selection.auto.kernels import (
    ENOUGH_KERNELS,
    Kernels,
    draws_each,
    ghosts_of,
    weighed,
)
from torchdensity._selection.auto.pilot import Gaussians
from torchdensity._selection.auto.rows import Rows
from torchdensity._selection.auto.smoothing import Smoothing

_GOLDEN = (math.sqrt(5) - 1) / 2
_CHUNK_ELEMENTS = 2**17
# A row this many deviations beyond a component's usual radius is not of it, and stays near home.
_PULL_MARGIN = 3.0
_TAIL_WIDTHS, _TAIL_SHARES = (1.0, 4.0), (0.45, 0.05)
_METRIC_RIDGE = 0.3
_SCALE_LIMIT = 30.0


def _assign(points: Tensor, pilot: Gaussians, sizes: list[int], box: Box | None) -> Tensor:
    """(N, draws) ascending components, drawn by their share of each row. The rows are in order, so
    evenly spaced levels keep each component's total and moments better than random ones."""
    if len(pilot.weights) == 1:
        return points.new_zeros(len(points), 1, dtype=torch.long)
    draws, coefficients = draws_each(len(points)), pilot.coefficients(box)
    offsets = torch.arange(1, len(points) + 1, dtype=points.dtype).mul_(_GOLDEN).frac_()
    levels = ((offsets[:, None] + torch.arange(draws)) / draws).flatten()
    chosen, first, low = torch.full(levels.shape, len(pilot.weights) - 1), 0, 0.0
    # A product with this is a cumulative sum, several times as quick as torch's own.
    adding = torch.ones(max(sizes), max(sizes), dtype=torch.float32).tril()
    for size in sizes:
        share = float(pilot.weights[first : first + size].sum())
        own = ((levels >= low) & (levels < low + share)).nonzero()[:, 0]
        for part in own.split(_CHUNK_ELEMENTS // size):
            logs = coefficients[first : first + size] @ monomials(
                points.index_select(0, part // draws)
            )
            totals = adding[:size, :size] @ logs.sub_(logs.amax(0)).float().clamp_min_(-60).exp_()
            needed = ((levels[part] - low) / share).float() * totals[-1]
            chosen[part] = first + totals[:-1].lt_(needed).sum(0).long()
        first, low = first + size, low + share
    return chosen.view(-1, draws)


class Maker:
    """The kernels of these rows under any smoothing; it keeps what the smoothings share.

    Args:
        sizes: the pilot is a blend of mixtures with so many components each.
        units: (D,) each axis's unit, in which a scalar bandwidth is the same for all.
        box: walls that cut the kernels.
    """

    def __init__(
        self, rows: Rows, pilot: Gaussians, sizes: list[int], units: Tensor, box: Box | None
    ) -> None:
        self.rows, self.pilot, self.units, self.box = rows, pilot, units, box
        self.factors = torch.linalg.cholesky(pilot.covariances)
        self.inverses = inverse_of(self.factors)
        self.reach = torch.full_like(pilot.weights, math.sqrt(len(units)) + _PULL_MARGIN)
        self.precisions = self.visible = self.inverses.mT @ self.inverses
        if box is not None and len(units) <= DENSE_DIMENSIONS:
            _, means, covariances = truncate(pilot.means, pilot.covariances, box)
            self.reach += (self.inverses @ (means - pilot.means)[..., None]).norm(dim=(1, 2))
            self.visible = torch.linalg.inv(covariances)
        drawn = _assign(rows.values, pilot, sizes, box)
        self.middle = drawn[:, drawn.shape[1] // 2]
        if drawn.shape[1] == 1:
            self.sources, self.components = torch.arange(len(drawn)), drawn[:, 0]
            self.points, self.weights = rows.values, rows.weights
        else:
            count = len(pilot.weights)
            pairs = (drawn + count * torch.arange(len(drawn))[:, None]).flatten()
            pairs, times = pairs.unique_consecutive(return_counts=True)
            self.sources, self.components = pairs // count, pairs % count
            self.points = rows.values[self.sources]
            self.weights = rows.weights[self.sources] * times / drawn.shape[1]
        self.offsets = self._offsets(self.points, self.components)
        self._neighbours = torch.empty(0, 0, dtype=torch.long)
        self._scatters: dict[int, tuple[Tensor, Tensor | None]] = {}

    def _offsets(self, points: Tensor, components: Tensor) -> Tensor:
        offsets = points - self.pilot.means.index_select(0, components)
        radii = transform(self.inverses, components, offsets).norm(dim=1, keepdim=True)
        return offsets.mul_((self.reach[components, None] / radii).clamp_max_(1))

    def _shape(self, smoothing: Smoothing, precisions: Tensor) -> tuple[Tensor, Tensor]:
        """One shape for all, and each component's multiple of it; narrow directions set both."""
        weights, dim = self.pilot.weights, len(self.units)
        volumes = (-precisions.slogdet()[1] / dim).exp()
        precision = ((weights * volumes)[:, None, None] * precisions).sum(0)
        if smoothing.kind == "scalar":
            shape = (self.units / self.units.max()).square().reciprocal().diag()
        elif smoothing.kind == "diagonal":
            shape = precision.diagonal().reciprocal().diag()
        else:
            shape = torch.cholesky_inverse(torch.linalg.cholesky(precision))
        logs = -((precisions * shape).sum((1, 2)) / dim).log() / 2
        typical = weights @ logs
        scales = (logs - typical).exp().clamp(1 / _SCALE_LIMIT, _SCALE_LIMIT)
        return shape * (2 * typical).exp(), scales if smoothing.adaptive else torch.ones_like(
            scales
        )

    def _pulls(self, covariances: Tensor, pull: float) -> Tensor:
        """A - I for each component, whose kernels have these covariances."""
        values, vectors = torch.linalg.eigh(self.inverses @ covariances @ self.inverses.mT)
        moves = (1 - pull * values).clamp_min(0).sqrt() - 1
        return self.factors @ (vectors * moves[:, None]) @ vectors.mT @ self.inverses

    def from_pilot(self, smoothing: Smoothing) -> Kernels:
        width, components, precisions = smoothing.width, self.components, self.precisions
        walled = self.visible is not precisions
        if walled:
            # A narrow kernel is measured against the part of its component that the walls leave.
            precisions = self.visible.lerp(precisions, min(width**2, 1.0))
        shape, sizes = self._shape(smoothing, precisions)
        kernels = Kernels(self.points, self.weights, self.sources, shape * width**2)
        if smoothing.kind != "local":
            scales = sizes[components] if smoothing.adaptive and len(sizes) > 1 else None
            if self.rows.scales is not None:
                scales = self.rows.scales[self.sources]
            kernels = kernels._replace(scales=scales)
            pulls = self._pulls(kernels.shared * sizes[:, None, None].square(), smoothing.pull)
        elif walled:
            covariances = torch.linalg.inv(precisions) * width**2
            kernels = kernels._replace(local=LocalCovariances.of(covariances)[components])
            pulls = self._pulls(covariances, smoothing.pull)
        else:
            kernels = kernels._replace(local=DenseCovariances((self.factors * width)[components]))
            kept = math.sqrt(max(1 - smoothing.pull * width**2, 0.0))
            pulls = (kept - 1) * torch.eye(len(shape), dtype=shape.dtype)[None]
        kernels = kernels._replace(
            centres=transform(pulls, components, self.offsets).add_(self.points)
        )
        if self.box is None:
            return kernels
        ghosts, parents = ghosts_of(kernels, self.box)
        offsets = self._offsets(ghosts.centres, components[parents])
        centres = ghosts.centres + transform(pulls, components[parents], offsets)
        return kernels.joined(weighed(ghosts._replace(centres=centres), self.box))

    def _scatter(self, count: int) -> tuple[Tensor, Tensor | None]:
        """The mean of each row and its nearest others, and their covariance if it is to be dense."""
        points = self.rows.values
        if self._neighbours.shape[1] < count:
            # Whitening alone would let the noise in thin directions pick the neighbours.
            metric = self.pilot.pooled + _METRIC_RIDGE * self.pilot.pooled.diagonal().diag()
            whitened = (points @ inverse_of(torch.linalg.cholesky(metric)).T).float()
            self._neighbours = nearest(whitened[None], whitened[None], count, checked=True)[1][0]
        if count not in self._scatters:
            neighbours, scatters = self._neighbours[:, :count], None
            means = torch.nn.functional.embedding_bag(neighbours, points)
            if (dim := points.shape[1]) <= DENSE_DIMENSIONS:
                scatters, size = (
                    points.new_empty(len(points), dim, dim),
                    _CHUNK_ELEMENTS // (count * dim),
                )
                for rows, mean, out in zip(
                    *(v.split(size) for v in (neighbours, means, scatters)), strict=True
                ):
                    around = points[rows] - mean[:, None]
                    torch.bmm(around.mT, around / count, out=out)
            self._scatters = {count: (means, scatters)}
        return self._scatters[count]

    def from_neighbours(self, smoothing: Smoothing) -> Kernels:
        points, weights = self.rows.values, self.rows.weights
        count = min(smoothing.neighbours, len(points))
        means, scatters = self._scatter(count)
        base = self.pilot.pooled
        local: LocalCovariances
        if scatters is None:
            neighbours = self._neighbours[:, :count].contiguous()
            local = LocalCovariances.of_neighbours(
                points, neighbours, smoothing.spread, smoothing.floor, base
            )
        else:
            floors = (self.pilot.covariances * smoothing.floor)[self.middle]
            local = LocalCovariances.of(floors.add_(scatters, alpha=smoothing.spread))
        centres = points.lerp(means, smoothing.shrink)
        kernels = Kernels(centres, weights, torch.arange(len(points)), base, None, local)
        if self.box is None or scatters is None:
            return kernels
        return kernels.joined(weighed(ghosts_of(kernels, self.box)[0], self.box))

    def _tails(self, kernels: Kernels) -> Kernels:
        """Wide kernels with half the weight of one row: the chance that the next is like none so far.

        Without them a row slightly off a thin cluster would score thousands of nats too low.
        """
        points, weights = self.rows.values, self.rows.weights
        middle = points.square().sum(1).argmin().expand(len(_TAIL_WIDTHS))
        sample = points[:: 1 + len(points) // ENOUGH_KERNELS]
        deviations = (sample - points[middle[0]]).abs().mean(0).clamp_min(1.0)
        factors = points.new_tensor(_TAIL_WIDTHS)[:, None, None] * deviations.diag()
        shares = weights.mean() * points.new_tensor(_TAIL_SHARES)
        return Kernels(
            points[middle], shares, middle, kernels.shared, None, DenseCovariances(factors)
        )

    def kernels(self, smoothing: Smoothing) -> Kernels:
        if smoothing.share in (0, 1):
            made = (self.from_neighbours if smoothing.share else self.from_pilot)(smoothing)
        else:
            first, second = self.from_pilot(smoothing), self.from_neighbours(smoothing)
            first = first._replace(weights=first.weights * (1 - smoothing.share))
            made = first.joined(second._replace(weights=second.weights * smoothing.share))
        return made.joined(self._tails(made)) if isinstance(made.local, DenseCovariances) else made
