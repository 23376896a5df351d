"""Making kernels from rows and a pilot, in a frame's coordinates.

A row joins a component N(m, S) of the pilot. Its kernel has a covariance C below S, and the centre
m + A (x - m), where A S A' + C = S. Rows drawn from the pilot then give back the pilot, however wide
the kernels are, so smoothing blurs only what the pilot missed.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchdensity._engine.nearest import nearest
from torchdensity._model.local import DENSE_DIMENSIONS, DenseCovariances, LocalCovariances
from torchdensity._selection.auto.gaussians import Box, inverse_of, monomials, transform, truncate
from torchdensity._selection.auto.pilot import Gaussians
from torchdensity._selection.auto.rows import Rows

_GOLDEN = (math.sqrt(5) - 1) / 2
# Few rows each get several kernels and ghosts, lest chance decide their components.
_ENOUGH_KERNELS, _MOST_DRAWS = 2048, 8
_CHUNK_ELEMENTS = 2**17
# A row this many deviations beyond a component's usual radius is not of it, and stays near home.
_PULL_MARGIN = 3.0
_METRIC_RIDGE = 0.3
_SCALE_LIMIT = 30.0
_MOST_JOINT_WALLS = 12


class Smoothing(NamedTuple):
    """How kernels are made."""

    kind: str  # "scalar", "diagonal", "full" or "local"
    adaptive: bool  # whether kernels of one shape follow their component's size
    width: float  # as a multiple of the component's
    pull: float = 1.0  # how much of the variance that kernels add is taken from the centres
    # A second kernel on each row has a covariance of spread * C + floor * S, where C is its
    # neighbours', and lies ``shrink`` of the way to their mean.
    share: float = 0.0
    neighbours: int = 0
    spread: float = 1.0
    floor: float = 0.05
    shrink: float = 0.5


class Kernels(NamedTuple):
    centres: Tensor  # (K, D)
    weights: Tensor  # (K,)
    rows: Tensor  # (K,): the row that made each
    shared: Tensor  # (D, D): their covariance, or the typical one
    scales: Tensor | None = None
    local: LocalCovariances | None = None

    def at(self, index: Tensor) -> "Kernels":
        return Kernels(
            self.centres[index],
            self.weights[index],
            self.rows[index],
            self.shared,
            None if self.scales is None else self.scales[index],
            None if self.local is None else self.local[index],
        )

    def joined(self, other: "Kernels") -> "Kernels":
        def both(first: Tensor, second: Tensor | None) -> Tensor:
            assert second is not None
            return torch.cat([first, second])

        local = None
        if isinstance(self.local, DenseCovariances) and isinstance(other.local, DenseCovariances):
            local = DenseCovariances(both(self.local.factors, other.local.factors))
        scales = None if self.scales is None else both(self.scales, other.scales)
        return Kernels(*map(both, self[:3], other[:3]), self.shared, scales, local)  # type: ignore[call-arg]

    def deviations(self) -> Tensor:
        """(K, D) or (D,)."""
        if self.local is not None:
            return self.local.variances().sqrt()
        widths = self.shared.diagonal().sqrt()
        return widths if self.scales is None else widths * self.scales[:, None]

    def near(self, box: Box) -> Tensor:
        """Those that the walls take something from."""
        gaps = torch.minimum(self.centres - box.low, box.high - self.centres)
        return (gaps < 4.5 * self.deviations()).any(1).nonzero()[:, 0]

    def inside(self, box: Box) -> Tensor:
        """(K,): about how much of each lies in the box."""
        index, axes = self.near(box), box.walled
        near, masses = self.at(index), torch.ones_like(self.weights)
        centres, low, high = near.centres[:, axes], box.low[axes], box.high[axes]
        if not 1 < len(axes) <= _MOST_JOINT_WALLS or not isinstance(
            near.local, DenseCovariances | None
        ):
            deviations = near.deviations()[..., axes]
            above, below = ((centres - end) / deviations for end in (low, high))
            each = torch.special.ndtr(above.minimum(-below)) - torch.special.ndtr(
                below.minimum(-above)
            )
            return masses.index_put_((index,), each.prod(1))
        if near.local is None:
            sizes = masses[index] if near.scales is None else near.scales.square()
            covariances = self.shared[axes][:, axes] * sizes[:, None, None]
        else:
            covariances = near.local.factors[:, axes] @ near.local.factors[:, axes].mT
        return masses.index_put_((index,), truncate(centres, covariances, Box(low, high))[0].exp())


def _draws(count: int) -> int:
    return max(1, min(_MOST_DRAWS, _ENOUGH_KERNELS // count))


def _assign(points: Tensor, pilot: Gaussians, sizes: list[int], box: Box | None) -> Tensor:
    """(N, draws) ascending components, drawn by their share of each row. The rows are in order, so
    evenly spaced levels keep each component's total and moments better than random ones."""
    if len(pilot.weights) == 1:
        return points.new_zeros(len(points), 1, dtype=torch.long)
    draws, coefficients = _draws(len(points)), pilot.coefficients(box)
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
        if box is not None and len(units) <= DENSE_DIMENSIONS:
            seen = truncate(pilot.means, pilot.covariances, box)[1] - pilot.means
            self.reach += (self.inverses @ seen[..., None]).norm(dim=(1, 2))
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

    def _shape(self, smoothing: Smoothing) -> tuple[Tensor, Tensor]:
        """One shape for all, and each component's multiple of it; narrow directions set both."""
        weights, dim = self.pilot.weights, len(self.units)
        precisions = self.inverses.mT @ self.inverses
        volumes = (self.factors.diagonal(dim1=1, dim2=2).log().mean(1) * 2).exp()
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

    def from_pilot(self, smoothing: Smoothing) -> Kernels:
        width, components, dim = smoothing.width, self.components, len(self.units)
        shape, sizes = self._shape(smoothing)
        kernels = Kernels(self.points, self.weights, self.sources, shape * width**2)
        if smoothing.kind == "local":
            kernels = kernels._replace(local=DenseCovariances((self.factors * width)[components]))
            kept = math.sqrt(max(1 - smoothing.pull * width**2, 0.0))
            pulls = (kept - 1) * torch.eye(dim, dtype=shape.dtype)[None]
        else:
            scales = sizes[components] if smoothing.adaptive and len(sizes) > 1 else None
            if self.rows.scales is not None:
                scales = self.rows.scales[self.sources]
            kernels = kernels._replace(scales=scales)
            within = self.inverses @ kernels.shared @ self.inverses.mT
            values, vectors = torch.linalg.eigh(within * sizes[:, None, None].square())
            moves = (1 - smoothing.pull * values).clamp_min(0).sqrt() - 1
            pulls = self.factors @ (vectors * moves[:, None]) @ vectors.mT @ self.inverses
        kernels = kernels._replace(
            centres=transform(pulls, components, self.offsets).add_(self.points)
        )
        if self.box is None:
            return kernels
        ghosts, parents = _ghosts(kernels, self.box)
        offsets = self._offsets(ghosts.centres, components[parents])
        centres = ghosts.centres + transform(pulls, components[parents], offsets)
        return kernels.joined(_weighed(ghosts._replace(centres=centres), self.box))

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
        return kernels.joined(_weighed(_ghosts(kernels, self.box)[0], self.box))

    def kernels(self, smoothing: Smoothing) -> Kernels:
        if smoothing.share in (0, 1):
            return (self.from_neighbours if smoothing.share else self.from_pilot)(smoothing)
        first, second = self.from_pilot(smoothing), self.from_neighbours(smoothing)
        first = first._replace(weights=first.weights * (1 - smoothing.share))
        return first.joined(second._replace(weights=second.weights * smoothing.share))


def _ghosts(kernels: Kernels, box: Box) -> tuple[Kernels, Tensor]:
    """Stand-ins for the rows that the walls hide: the kernels' own draws that fall outside.

    Returns them, with their parents' shapes and weights, and their parents.
    """
    near, dim = kernels.near(box), kernels.centres.shape[1]
    draws = _draws(max(len(near), 1) // 2 + 1)
    parents = near.repeat_interleave(draws)
    ghosts = kernels.at(parents)
    levels = torch.quasirandom.SobolEngine(dim).draw(len(parents) + 1, dtype=torch.float64)[1:]
    noise = torch.special.ndtri(levels)
    if isinstance(ghosts.local, DenseCovariances):
        steps = (ghosts.local.factors * noise[:, None]).sum(2)
    else:
        steps = noise @ torch.linalg.cholesky(ghosts.shared).T
        steps = steps if ghosts.scales is None else steps * ghosts.scales[:, None]
    ghosts = ghosts._replace(centres=ghosts.centres + steps, weights=ghosts.weights / draws)
    beyond = box.outside(ghosts.centres).nonzero()[:, 0]
    return ghosts.at(beyond), parents[beyond]


def _weighed(ghosts: Kernels, box: Box) -> Kernels:
    """Each ghost brings back inside the mass that its parent lost to it."""
    return ghosts._replace(weights=ghosts.weights / ghosts.inside(box).clamp_min(1e-25))
