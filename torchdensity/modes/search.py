"""From seeds to merged modes, and from points to the mode each climbs to."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchdensity._model.mixture import Mixture
from torchdensity._runtime.progress import progress_bar
from torchdensity.modes.cells import group_by_cell, whitened
from torchdensity.modes.climbing import Climb, climb, polish
from torchdensity.modes.merging import (
    closest,
    in_bandwidths,
    join_ridges,
    strongest_first,
    suppress,
)

# In bandwidths: end points this near share one polish, and polished ones this near are one mode.
_SAME_CANDIDATE, _SAME_MODE = 0.05, 0.5
_CELLS_FROM_POINTS = 30_000
_FIRST_CELL, _FINEST_CELL = 0.5, 0.01
_FEWEST_IN_A_CELL = 4


class Modes(NamedTuple):
    centres: Tensor  # (K, D), strongest first
    anchors: Tensor  # (A, D): the centres, and any further points along a level ridge
    anchor_labels: Tensor  # (A,)


class Reached(NamedTuple):
    """Where many points end, with each shared end listed once."""

    stops: Climb
    stop_of: Tensor  # for each point

    @property
    def unsettled(self) -> int:
        return int((~self.stops.settled)[self.stop_of].sum())


def _joined(parts: list[Climb]) -> Climb:
    ends, strength, settled = (torch.cat([part[i] for part in parts]) for i in range(3))  # type: ignore[misc]
    return Climb(ends, strength, settled, max(part.iterations for part in parts))


class Landscape:
    """A fixed kernel density to climb. ``build(dtype, rtol)`` makes its mixture."""

    def __init__(
        self, build: Callable[..., Mixture], dtype: torch.dtype, limit: int, progress: bool = False
    ) -> None:
        self.mixture, self.limit, self.progress = build(dtype, 1e-4), limit, progress
        self.flat = self.mixture.kernel == "epanechnikov"
        if self.flat:
            self.mixture = build(dtype, None)
        self.precise = self.mixture if self.flat else build(self.mixture.wide, None)

    def scaled(self, points: Tensor) -> Tensor:
        return in_bandwidths(self.mixture, points)

    def climb(self, seeds: Tensor) -> Reached:
        """Every seed climbs; for a smooth kernel, on to a true maximum."""
        with progress_bar(self.progress, "mean shift", "seeds", len(seeds)) as bar:
            stops = climb(self.mixture, seeds, self.limit, lambda _, done: bar.update(done))
        dtype, stop_of = self.precise.centres.dtype, torch.arange(len(seeds), device=seeds.device)
        ends, strength, usable = stops.ends.to(dtype), stops.strength.to(dtype), stops.usable
        if self.flat or not usable.any():
            return Reached(stops._replace(ends=ends, strength=strength), stop_of)
        scaled = self.scaled(ends[usable])
        if scaled.shape[1] <= 3:
            members, shared, _ = group_by_cell((scaled / _SAME_CANDIDATE).round())
        else:
            members = suppress(scaled, _SAME_CANDIDATE)
            shared = closest(scaled, scaled[members])[1]
        polished = polish(self.precise, ends[usable][members])._replace(iterations=0)
        others = Climb(ends[~usable], strength[~usable], stops.settled[~usable], stops.iterations)
        stop_of[usable] = shared
        stop_of[~usable] = len(members) + torch.arange(len(others.ends), device=seeds.device)
        return Reached(_joined([polished, others]), stop_of)

    def land(self, points: Tensor) -> Reached:
        """Like ``climb``. In a crowd, a cell whose corners all reach one mode speaks for its points."""
        dim = points.shape[1]
        if self.flat or dim > 3 or len(points) < _CELLS_FROM_POINTS:
            return self.climb(points)
        origin = points[0].to(self.mixture.wide)
        scaled = whitened(self.mixture, points - origin)
        corners = torch.cartesian_prod(*[scaled.new_tensor([0, 1])] * dim).reshape(-1, dim)
        rows = torch.arange(len(points), device=points.device)
        stop_of, parts, listed, size = torch.empty_like(rows), [], 0, _FIRST_CELL
        while size > _FINEST_CELL and len(rows):
            cells = (scaled[rows] / size).floor()
            members, cell_of, counts = group_by_cell(cells)
            if not len(crowded := (counts >= _FEWEST_IN_A_CELL).nonzero()[:, 0]):
                break
            nodes = (cells[members[crowded], None] + corners).flatten(0, 1)
            distinct, node_of, _ = group_by_cell(nodes)
            seeds = origin + self.mixture.bandwidth.unwhiten(nodes[None, distinct] * size)[0]
            stops, node_stop = self.climb(self.mixture.fold(seeds.to(points.dtype)))
            at_corners = node_stop[node_of].reshape(len(crowded), -1)
            ends = self.scaled(stops.ends)[at_corners]
            agreed = (
                ((ends - ends[:, :1]).norm(dim=2) < _SAME_CANDIDATE) & stops.usable[at_corners]
            ).all(1)
            speaker = torch.full_like(counts, -1).index_put_(
                (crowded[agreed],), at_corners[agreed, 0]
            )[cell_of]
            stop_of[rows] = listed + speaker
            parts.append(stops)
            rows, listed, size = rows[speaker < 0], listed + len(stops.ends), size / 3
        stops, own = self.climb(points[rows])
        stop_of[rows] = listed + own
        return Reached(_joined([*parts, stops]), stop_of)

    def merge(self, reached: Reached) -> Modes:
        """Only stops that some seed settled at, within reach of the data, can be modes."""
        stops = reached.stops
        usable = stops.usable & torch.zeros_like(stops.settled).index_fill_(
            0, reached.stop_of, True
        )
        ends, strength = stops.ends[usable], stops.strength[usable]
        if self.flat:
            # Counts come back through a logarithm, so equal ones need rounding to compare equal.
            counted = self.mixture.weights is None
            strength = (strength.exp() / 2).round() if counted else strength.round(decimals=5)
        order = strongest_first(strength, ends, float(self.mixture.bandwidth.factor.abs().max()))
        scaled = self.scaled(ends[order])
        kept = suppress(scaled, 1.0 if self.flat else _SAME_MODE)
        anchors, groups = ends[order[kept]], torch.arange(len(kept), device=kept.device)
        if not self.flat:
            groups = join_ridges(scaled[kept], strength[order[kept]])
        leaders, labels = groups.unique(return_inverse=True)
        return Modes(anchors[leaders], anchors, labels)

    def label(
        self, modes: Modes, points: Tensor, reached: Reached | None, cluster_all: bool
    ) -> Tensor:
        """By the mode nearest to each point's end if ``reached`` is given, else to the point itself."""
        if not len(modes.anchors):
            return torch.full((len(points),), -1, device=points.device)
        anchors = self.scaled(modes.anchors)
        distances, rows = closest(
            self.scaled(points if reached is None else reached.stops.ends), anchors
        )
        labels = modes.anchor_labels[rows]
        if not cluster_all:
            labels[distances > 1] = -1
        if reached is None:
            return labels
        if cluster_all:
            return labels[reached.stop_of]
        labels = labels.masked_fill(~reached.stops.settled, -1)[reached.stop_of]
        return labels.masked_fill(closest(self.scaled(points), anchors)[0] > 1, -1)
