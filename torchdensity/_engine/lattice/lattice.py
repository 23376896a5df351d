"""One smoothed lattice: building it from points, and reading sums off it."""

import math
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from torchdensity._engine.lattice.design import Array, Site
from torchdensity._engine.problem import Cloud
from torchdensity._runtime.tensors import large_empty

_BLOCK = 32
# Room for a back end to round the last axis's window up to whole vectors.
SPARE_NODES = 8


class Placement(NamedTuple):
    """A point sits (x - origin) * scale + shift nodes along; only those within ``box`` are used."""

    origin: Array
    scale: Array
    shift: Array
    box: Array  # (2, D), in nodes
    shape: tuple[int, ...]
    width: int
    decay: float  # a window is exp(-decay * nodes^2)
    slope: float  # turns an offset in nodes into the derivative of its logarithm, per bandwidth
    curvature: float  # 1 - 1 / variance: completes the second moment


def _smooth(values: Tensor, taps: Tensor) -> Tensor:
    """Convolve along every axis, as products with one banded block."""
    radius = len(taps) // 2
    offsets = (
        torch.arange(_BLOCK + 2 * radius, device=taps.device)
        - torch.arange(_BLOCK, device=taps.device)[:, None]
    )
    band = torch.where(
        (offsets >= 0) & (offsets < len(taps)), taps[offsets.clamp(0, len(taps) - 1)], 0.0
    )
    if values.ndim == 1:
        padded = torch.nn.functional.pad(values, (radius, radius + -len(values) % _BLOCK))
        return (padded.unfold(0, band.shape[1], _BLOCK) @ band.T).flatten()[: len(values)]
    spare = large_empty(values, *values.shape)
    for _ in range(values.ndim):
        # Each pass smooths the last axis and writes it first; BLAS is slow the other way round.
        size, source = values.shape[-1], values.flatten(0, -2)
        target = spare.view(size, -1)
        for start in range(0, size, _BLOCK):
            stop = min(start + _BLOCK, size)
            low, high = max(start - radius, 0), min(stop + radius, size)
            block = band[: stop - start, low - start + radius : high - start + radius]
            torch.mm(block, source[:, low:high].T, out=target[start:stop])
        values, spare = target.view(size, *values.shape[:-1]), values
    return values


class Lattice:
    """Sums of ``weights`` times the unit Gaussian, for queries in the site's certified box."""

    def __init__(
        self,
        loops: ModuleType,
        site: Site,
        origin: Array,
        scale: Array,
        points: Cloud,
        weights: Tensor | None,
    ) -> None:
        a, spacing, width, reach = site.stencil
        # Positions are measured from this site's own corner, however far the others are.
        origin, certified, covered = (
            origin + site.covered[0] / scale,
            *(box - site.covered[0] for box in site[1:]),
        )
        start = covered[0] / spacing - width / 2
        sizes = (covered[1] / spacing - start + width / 2 + 2).astype(int)
        sizes[-1] += SPARE_NODES
        placement = Placement(
            origin, scale / spacing, -start, covered / spacing - start, tuple(sizes.tolist()),
            width, spacing**2 / (2 * a), spacing / a, 1 - 1 / a,
        )  # fmt: skip
        spread: Tensor = loops.spread(placement, points, weights)
        middle = 1 - 2 * a
        radius = math.ceil(reach * math.sqrt(middle) / spacing)
        offsets = (
            torch.arange(-radius, radius + 1, dtype=spread.dtype, device=spread.device) * spacing
        )
        taps = (-offsets.square() / (2 * middle)).exp() * (
            spacing**2 / (2 * math.pi * a * math.sqrt(middle))
        )
        # Subnormal values would slow the gathering, and lie far below what is certified.
        self.values = (
            torch.threshold_(_smooth(spread, taps), 1e-30, 0.0).to(points.coords.dtype).contiguous()
        )
        self.loops, self.placement = loops, placement._replace(box=certified / spacing - start)

    def sums(self, queries: Cloud, moments: bool) -> Tensor:
        """(M, 1), or with moments (M, 1 + 2D): the sum, then those of u and u^2. Zero off the lattice."""
        return self.loops.gather(self.placement, self.values, queries, moments)

    def covers(self, queries: Cloud) -> Tensor:
        """Which queries lie safely inside the certified box."""
        origin, scale, shift, box = (
            torch.from_numpy(v).to(self.values.device) for v in self.placement[:4]
        )
        at = queries.coords[0] - origin
        at = (at if queries.residual is None else at + queries.residual[0]) * scale + shift
        return ((at > box[0] + 1e-6) & (at < box[1] - 1e-6)).all(1)
