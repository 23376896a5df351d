"""From seeds to merged modes, and from points to the mode each climbs to."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdensity.functional.density import Mixture
from torchdensity.functional.mean_shift import in_data_units
from torchdensity.modes.climbing import Climb, climb, polish
from torchdensity.modes.merging import (
    closest,
    in_bandwidths,
    join_ridges,
    strongest_first,
    suppress,
)
from torchdensity.progress import progress_bar

# In bandwidths: end points this near share one polish, and polished ones this near are one mode.
_SAME_CANDIDATE, _SAME_MODE = 0.05, 0.5
_CELLS_FROM_POINTS = 30_000
_FIRST_CELL, _FINEST_CELL = 0.5, 0.01


class Modes(NamedTuple):
    centres: Tensor  # (K, D), strongest first
    anchors: Tensor  # (A, D): the centres, and any further points along a level ridge
    anchor_labels: Tensor  # (A,)


def occupied_cells(cells: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The distinct rows of whole numbers, which one each row is, and how many there are of each."""
    low = cells.amin(0)
    sizes = (cells.amax(0) - low + 1).tolist()
    if math.prod(sizes) > 2**52:
        return cells.unique(dim=0, return_inverse=True, return_counts=True)
    keys = (
        (cells - low).long()
        * torch.tensor(
            [math.prod(map(int, sizes[d + 1 :])) for d in range(len(sizes))], device=cells.device
        )
    ).sum(1)
    _, inverse, counts = keys.unique(return_inverse=True, return_counts=True)
    return (
        cells.new_empty(len(counts), cells.shape[1]).index_copy_(0, inverse, cells),
        inverse,
        counts,
    )


class Landscape:
    """A fixed kernel density to climb. ``build(dtype, rtol)`` makes its mixture."""

    def __init__(
        self, build: Callable[..., Mixture], dtype: torch.dtype, limit: int, progress: bool = False
    ) -> None:
        self.mixture, self.limit, self.progress = build(dtype, 1e-4), limit, progress
        self.flat = self.mixture.kernel == "epanechnikov"
        self.precise = build(self.mixture.factor.dtype, None)
        if self.flat:
            self.mixture = build(dtype, None)
        self.iterations = self.unsettled = 0

    def scaled(self, points: Tensor) -> Tensor:
        return in_bandwidths(self.mixture, points)

    def climb(self, seeds: Tensor) -> Climb:
        """Where each seed stops: for a smooth kernel, at a true maximum."""
        with progress_bar(self.progress, "mean shift", "seeds", len(seeds)) as bar:
            ends, strength, settled, iterations = climb(
                self.mixture, seeds, self.limit, lambda _, done: bar.update(done) and None
            )
        self.iterations = max(self.iterations, iterations)
        ends, strength = ends.to(self.precise.data.dtype), strength.to(self.precise.data.dtype)
        if not self.flat and len(rows := (settled & (strength > -math.inf)).nonzero()[:, 0]):
            scaled = self.scaled(ends[rows])
            distinct, cell, _ = (
                occupied_cells((scaled / _SAME_CANDIDATE).round())
                if scaled.shape[1] <= 3
                else (scaled, None, None)
            )
            members = (
                rows.new_empty(len(distinct)).scatter_(
                    0, cell, torch.arange(len(rows), device=rows.device)
                )
                if cell is not None
                else suppress(scaled, _SAME_CANDIDATE)
            )
            cell = closest(scaled, scaled[members])[1] if cell is None else cell
            polished = polish(self.precise, ends[rows[members]])
            ends[rows], strength[rows], settled[rows] = (part[cell] for part in polished[:3])
        self.unsettled += int((~settled).sum())
        return Climb(ends, strength, settled, iterations)

    def land(self, points: Tensor) -> Climb:
        """Like ``climb``. In a crowd, a small cell whose corners all reach one mode speaks for its points."""
        dim = points.shape[1]
        if self.flat or dim > 3 or len(points) < _CELLS_FROM_POINTS:
            return self.climb(points)
        metric, factor = self.mixture.metric[0], self.mixture.factor
        offsets = points.to(metric.dtype) - points[0]
        scaled = offsets @ metric.T if metric.ndim == 2 else offsets / metric
        corners = torch.cartesian_prod(*[scaled.new_tensor([0, 1])] * dim).reshape(-1, dim)
        out = [
            scaled.new_empty(points.shape),
            scaled.new_empty(len(points)),
            points.new_ones(len(points), dtype=torch.bool),
        ]
        rows, size = torch.arange(len(points), device=points.device), _FIRST_CELL
        while size > _FINEST_CELL and len(rows):
            cells, cell, counts = occupied_cells((scaled[rows] / size).floor())
            crowded = (counts > 3).nonzero()[:, 0]
            if not len(crowded):
                break
            nodes, node, _ = occupied_cells((cells[crowded, None] + corners).flatten(0, 1))
            unsettled = self.unsettled
            reached = self.climb(
                self.mixture.fold(
                    (points[0] + in_data_units(nodes[None] * size, factor)[0]).to(points.dtype)
                )
            )
            self.unsettled, node = unsettled, node.reshape(len(crowded), -1)
            ends = self.scaled(reached.ends)[node]
            agreed = ((ends - ends[:, :1]).norm(dim=2) < _SAME_CANDIDATE).all(1)
            agreed &= (reached.settled & (reached.strength > -math.inf))[node].all(1)
            speaker = torch.full_like(counts, -1).index_put_((crowded[agreed],), node[agreed, 0])[
                cell
            ]
            spoken = speaker >= 0
            for whole, part in zip(out[:2], reached, strict=False):
                whole[rows[spoken]] = part[speaker[spoken]]
            rows, size = rows[~spoken], size / 3
        for whole, part in zip(out, self.climb(points[rows]), strict=False):
            whole[rows] = part
        return Climb(out[0], out[1], out[2], self.iterations)

    def merge(self, reached: Climb) -> Modes:
        """Only seeds that settled within reach of the data can be modes."""
        usable = reached.settled & (reached.strength > -math.inf)
        ends, strength = reached.ends[usable], reached.strength[usable]
        if self.flat:
            # Counts come back through a logarithm, so equal ones need rounding to compare equal.
            strength = (
                (strength.exp() / 2).round()
                if self.mixture.weights is None
                else strength.round(decimals=5)
            )
        elif len(ends):
            # Seeds that shared a polish are identical; one of each is enough to sort.
            _, copy_of = (
                torch.stack([strength, ends.sum(1) + ends[:, 0] / math.pi], 1)
                .contiguous()
                .view(torch.int64 if ends.dtype == torch.float64 else torch.int32)
                .sum(1)
                .unique(return_inverse=True)
            )
            one_each = copy_of.new_empty(int(copy_of.max()) + 1).scatter_(
                0, copy_of, torch.arange(len(ends), device=ends.device)
            )
            ends, strength = ends[one_each], strength[one_each]
        order = strongest_first(strength, ends, float(self.mixture.factor.abs().max()))
        scaled = self.scaled(ends[order])
        kept = suppress(scaled, 1.0 if self.flat else _SAME_MODE)
        anchors, groups = ends[order[kept]], torch.arange(len(kept), device=kept.device)
        if not self.flat:
            groups = join_ridges(scaled[kept], strength[order[kept]])
        leaders, labels = groups.unique(return_inverse=True)
        return Modes(anchors[leaders], anchors, labels)

    def label(self, modes: Modes, points: Tensor, reached: Any, cluster_all: bool) -> Tensor:
        """By the mode nearest to each point's end if ``reached`` is given, else to the point itself."""
        if not len(modes.anchors):
            return torch.full((len(points),), -1, device=points.device)
        anchors = self.scaled(modes.anchors)
        distances, rows = closest(self.scaled(points if reached is None else reached.ends), anchors)
        labels = modes.anchor_labels[rows]
        if cluster_all:
            return labels
        if reached is not None:
            distances = closest(self.scaled(points), anchors)[0].masked_fill(
                ~reached.settled | (distances > 1), math.inf
            )
        return labels.masked_fill(distances > 1, -1)


def bin_seeds(mixture: Mixture, least: int) -> Tensor:
    """The nodes of a lattice one bandwidth apart that at least ``least`` rows are nearest to."""
    data, metric = mixture.data[0], mixture.metric[0]
    data = data if mixture.weights is None else data[mixture.weights[0] > 0]
    scaled = data.to(metric.dtype) @ metric.T if metric.ndim == 2 else data / metric
    cells, cell, counts = occupied_cells(scaled.round())
    if len(cells) == len(data) and least == 1:
        return data
    seeds = in_data_units(cells[None], mixture.factor)[0]
    if data.shape[1] > 3:
        # From four dimensions up, a node can lie outside the window of every row in its bin.
        member = data[
            cell.new_empty(len(cells)).scatter_(
                0, cell, torch.arange(len(data), device=cell.device)
            )
        ]
        stranded = closest(cells, scaled)[0] >= 1
        seeds = torch.where(stranded[:, None], member.to(seeds.dtype), seeds)
    return mixture.fold(seeds[counts >= least].to(data.dtype))
