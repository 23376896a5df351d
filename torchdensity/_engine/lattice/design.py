"""How fine a lattice must be for a tolerance, and what its work costs."""

import functools
import math
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

Array = np.ndarray

# A query is certified if its sum is at most this many nats below the total weight.
DEPTH = 30.0
# Lower values lie far under what is certified, and their products would be slow subnormals.
FAINTEST_SINGLE, FAINTEST = 1e-22, 1e-30
WIDEST_WINDOW = 112
_END_VARIANCES = (0.01, 0.025, 0.05, 0.1, 0.16, 0.25)


class Stencil(NamedTuple):
    """Lengths are in widths of the narrowest kernel on the lattice."""

    variance: float  # of the gathering window, and the least of a spreading one
    spacing: float
    reach: float  # in its own widths, a kernel farther than this cannot matter to a certified query
    near: float  # deviations at which a window may be cut, for a close pair
    far: float  # and for the farthest

    def width(self, window: float, kernel: float) -> int:
        """Nodes along each axis of a window, given its variance and the kernel's.

        For a pair u apart, the window's share sits u * window / kernel off centre.
        """
        deviation, drift = math.sqrt(window * (1 - window / kernel)), window / math.sqrt(kernel)
        half = max(
            self.near * deviation + 2 * drift, self.far * deviation + math.sqrt(2 * DEPTH) * drift
        )
        return math.ceil(2 * half / self.spacing)


@functools.cache
def stencils(dim: int, error: float, tail_error: float, derivatives: bool) -> list[Stencil]:
    """Choices from fine lattices with narrow windows to coarse ones with wide windows.

    Summing a Gaussian of deviation s on a lattice errs by 2 exp(-2 (pi s / spacing)^2), twice for
    each axis. A window's second derivative magnifies its errors by one over its variance.
    """
    choices = []
    for a in _END_VARIANCES:
        own, tail = (share * 4 * a if derivatives else share for share in (error, tail_error))
        aliasing = math.log(4 * dim / own)
        # With both ends summed at once, the two lattices' errors can also cancel each other's phase.
        spacing = math.pi * math.sqrt(2 * min(a * (1 - a), 2 * a * (1 - 2 * a)) / aliasing)
        near, far = (-NormalDist().inv_cdf(share) for share in (own / (8 * dim), (own + tail) / 4))
        choices.append(Stencil(a, spacing, math.sqrt(2 * (DEPTH + aliasing)), near, far))
    return choices


class Speeds(NamedTuple):
    """Seconds on one back end."""

    pair: float
    tap: float  # one node of one window
    point: float  # the rest of spreading or gathering one point
    node: float  # smoothing one node along one axis
    sort: float  # placing one point in tiles
    fixed: float
    most_nodes: int = 2**25  # for float64; twice as many for float32 where the loops keep that type
    spare_taps: int = 0  # what whole vectors add to a window's last axis
    longest_side: float = math.inf  # in widths of the narrowest kernel


SPEEDS = {
    "numba": Speeds(1e-10, 4e-11, 8e-9, 1e-9, 5e-8, 1e-3, most_nodes=2**26, spare_taps=8),
    "torch": Speeds(pair=3e-9, tap=4e-9, point=1e-7, node=8e-9, sort=1e-6, fixed=1e-3),
    "cuda": Speeds(pair=5e-13, tap=3e-11, point=1e-9, node=5e-11, sort=5e-9, fixed=2e-3),
}
