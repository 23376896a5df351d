"""What is known of the points between calls: their weights, their bands of width, and a sample."""

import math
from dataclasses import dataclass
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.lattice.design import Array
from torchdensity._engine.problem import Cloud, Problem
from torchdensity._runtime.tensors import uploaded

_SAMPLE = 1024
# Points this many nats heavier than most would put every other sum out of depth.
_HEAVY = 14.0
# Widths are sorted by the rung of a ladder, and a band has this many rungs.
_RUNGS = 32


class Rung(NamedTuple):
    """A run of the sorted points, and their variances in the band's unit."""

    start: int
    stop: int
    least: float
    most: float


class Band(NamedTuple):
    """Kernels whose widths lie within a factor of two."""

    unit: float  # the least width, in bandwidths
    rungs: list[Rung]
    extent: Array  # (2, D)

    @property
    def rows(self) -> slice:
        return slice(self.rungs[0].start, self.rungs[-1].stop)

    @property
    def widest(self) -> float:
        return self.unit * math.sqrt(self.rungs[-1].most)

    def reached(self, widths: float) -> Array:
        """The extent, grown by so many of the widest kernel's widths."""
        return grown(self.extent, widths * self.widest)


def grown(box: Array, margin: float) -> Array:
    return box + np.array([[-margin], [margin]])


@dataclass(frozen=True, eq=False)
class Source:
    """Positions in the arrays are in bandwidths from ``origin``."""

    points: Cloud  # coordinates and stretches only, narrowest kernels first
    order: Tensor | None  # their rows; None if they are in the caller's order
    bands: list[Band]
    log_unit: float
    weights: Tensor | None  # in the caller's order and in that unit; zero for the heavy points
    heavy: Tensor | None  # which are left to the exact path
    origin: Array
    scale: Array
    sample: Array
    sample_bands: Array


def _sample_rows(cloud: Cloud) -> Array:
    return np.random.default_rng(0).integers(cloud.coords.shape[1], size=_SAMPLE)


def sample_of(cloud: Cloud, scale: Tensor) -> tuple[Array, Array]:
    """Some points, and the scale (D,), in one read from the device."""
    rows = uploaded(_sample_rows(cloud), scale.device)
    both = torch.cat([scale, cloud.coords[0, rows]]).cpu().double().numpy()
    return both[1:], both[0]


def _weigh(points: Cloud) -> tuple[float, Tensor | None, Tensor | None]:
    if points.log_weight is None:
        return 0.0, None, None
    log_weight, heavy = points.log_weight[0], None
    some = log_weight[:: max(1, len(log_weight) // _SAMPLE)]
    some = some[some > -math.inf]
    if len(some) and log_weight.max() > (limit := some.quantile(0.95) + _HEAVY):
        heavy = log_weight > limit
        log_weight = log_weight.masked_fill(heavy, -math.inf)
    log_unit = float(log_weight.max().nan_to_num(neginf=0.0))
    return log_unit, (log_weight - log_unit).exp_(), heavy


def _sort_by_width(stretch: Tensor) -> tuple[Tensor, list[tuple[float, list[Rung]]]]:
    """The order, and each band's unit and rungs."""
    narrowest = float(stretch.max())
    keys = (narrowest / stretch).log2_().mul_(_RUNGS / 2).clamp_(0, 2**14).short()
    if keys.is_cpu:
        order = torch.from_numpy(keys.numpy().argsort(kind="stable"))
    else:
        order = keys.argsort(stable=True)
    counts = torch.bincount(keys).cpu().numpy()
    stops, bands = counts.cumsum(), dict[int, list[Rung]]()
    for key in np.flatnonzero(counts).tolist():
        band, step = divmod(key, _RUNGS)
        variances = (4 ** ((step + end) / _RUNGS) for end in (0, 1))
        bands.setdefault(band, []).append(
            Rung(int(stops[key] - counts[key]), int(stops[key]), *variances)
        )
    return order, [(2.0**band / math.sqrt(narrowest), rungs) for band, rungs in bands.items()]


def describe(problem: Problem, loops: ModuleType) -> Source | None:
    """None if the widths are beyond what a lattice could hold."""
    given, total = problem.points, problem.shape[2]
    points, order, groups = (
        Cloud(given.coords, given.residual),
        None,
        [(1.0, [Rung(0, total, 1, 1)])],
    )
    if given.stretch is not None:
        least, most = map(float, given.stretch.aminmax())
        if not 1e-15 < least <= most < 1e15:
            return None
        order, groups = _sort_by_width(given.stretch[0])
        points.stretch = given.stretch
        points = points.map(lambda values: values[0].index_select(0, order)[None])
    sample, scale = sample_of(points, problem.scale)
    origin, bands = np.median(sample, 0), []
    for unit, rungs in groups:
        extent = loops.extent(points[:, rungs[0].start : rungs[-1].stop])
        bands.append(Band(unit, rungs, (extent - origin) * scale))
    places = np.searchsorted([band.rows.stop for band in bands], _sample_rows(points), "right")
    return Source(
        points, order, bands, *_weigh(given), origin, scale, (sample - origin) * scale, places
    )
