"""How fine a lattice must be for a tolerance, and where one is worth putting."""

import functools
import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

Array = np.ndarray

# A query is certified if its sum is at most this many nats below the total weight.
DEPTH = 30.0
MAX_NODES = 2**25
_END_VARIANCES = (0.01, 0.025, 0.05, 0.1, 0.16, 0.25)
_COVERED_SHARES = (1.0, 0.998, 0.99, 0.97, 0.9, 0.7, 0.4, 0.2, 0.08)
_MARGIN = 6.0


class Stencil(NamedTuple):
    """All lengths are in bandwidths."""

    variance: float  # of the spreading and gathering windows
    spacing: float
    width: int  # nodes in a window, along each axis
    reach: float  # points farther than this cannot matter to a certified query


@functools.cache
def stencils(dim: int, error: float, tail_error: float) -> list[Stencil]:
    """Choices from fine lattices with narrow windows to coarse ones with wide windows.

    Summing a Gaussian of deviation s on a lattice errs by 2 exp(-2 (pi s / spacing)^2), twice for
    each axis. For a pair u apart, the window's share sits a * u off centre, and its tail is cut.
    """
    aliasing, farthest = math.log(4 * dim / error), math.sqrt(2 * DEPTH)
    near, far = (
        -NormalDist().inv_cdf(share) for share in (error / (8 * dim), (error + tail_error) / 4)
    )
    reach = math.sqrt(2 * (DEPTH + math.log(4 * dim / error)))
    out = []
    for a in _END_VARIANCES:
        deviation = math.sqrt(a * (1 - a))
        # With both ends summed at once, the two lattices' errors can also cancel each other's phase.
        spacing = math.pi * math.sqrt(2 * min(a * (1 - a), 2 * a * (1 - 2 * a)) / aliasing)
        half = max(near * deviation + 2 * a, far * deviation + farthest * a)
        out.append(Stencil(a, spacing, math.ceil(2 * half / spacing), reach))
    return out


class Speeds(NamedTuple):
    """Seconds on one back end."""

    pair: float
    tap: float  # one node of one window
    point: float  # the rest of spreading or gathering one point
    node: float  # smoothing one node along one axis
    sort: float  # placing one point in tiles
    fixed: float


SPEEDS = {
    "numba": Speeds(pair=7e-11, tap=1.5e-10, point=8e-9, node=8e-9, sort=5e-8, fixed=1e-3),
    "torch": Speeds(pair=3e-9, tap=4e-9, point=1e-7, node=8e-9, sort=1e-6, fixed=1e-3),
    "cuda": Speeds(pair=5e-13, tap=3e-11, point=1e-9, node=5e-11, sort=5e-9, fixed=2e-3),
}


class Site(NamedTuple):
    """Boxes (2, D), in bandwidths from the caller's origin."""

    stencil: Stencil
    certified: Array  # queries in here see every point that matters to them
    covered: Array  # points in here are spread


def _pairs_within_reach(queries: Array, points: Array, reach: float) -> Array:
    """For each sampled query, the share of the points that the exact path would visit."""
    r2 = sum((q[:, None] - x) ** 2 for q, x in zip(queries.T, points.T, strict=True))
    return np.mean(r2 < reach**2, axis=1)


def choose_site(
    queries: Array,
    points: Array,
    extent: Array,
    counts: tuple[int, int],
    choices: list[Stencil],
    speeds: Speeds,
) -> Site | None:
    """The lattice that saves the most time, judged from samples; None if none saves any.

    Candidate boxes grow around a central query, so outliers and heavy tails are simply left out.
    """
    (count, total), dim = counts, queries.shape[1]
    visited = _pairs_within_reach(queries[:128], points[:256], choices[0].reach - 2).mean()
    exact_query = (total * visited + 500 * dim) * speeds.pair + speeds.sort
    middle = queries[np.abs(queries - np.median(queries, 0)).max(1).argmin()]
    ordered = queries[np.argsort(np.abs(queries - middle).max(1))]
    whole = extent + np.array([[-_MARGIN], [_MARGIN]])
    boxes = [whole]
    for share in _COVERED_SHARES:
        inner = ordered[: math.ceil(share * len(ordered))]
        boxes.append(np.clip([inner.min(0) - _MARGIN, inner.max(0) + _MARGIN], *whole))

    best, saving = None, 0.0
    for box in boxes:
        served = ((queries >= box[0]) & (queries <= box[1])).all(1).mean()
        # The exact path has to sort all the points as soon as it gets more than a few queries.
        gain = served * count * exact_query + total * speeds.sort * (box is whole and served > 0.99)
        covered = np.clip(box + np.array([[-1], [1]]) * choices[0].reach, *whole)
        for stencil in choices:
            nodes = math.prod(
                ((covered[1] - covered[0]) / stencil.spacing + stencil.width + 4).tolist()
            )
            each = stencil.width**dim * speeds.tap + speeds.point
            cost = speeds.fixed + nodes * dim * speeds.node + (total + count * served) * each
            if nodes <= MAX_NODES and gain - cost > saving:
                best, saving = Site(stencil, box, covered), gain - cost
    return best
