"""One band's smoothed lattice: building it from points, and reading sums off it."""

import math
from types import ModuleType
from typing import NamedTuple

import numpy as np
from torch import Tensor

from torchdensity._engine.lattice.design import Array
from torchdensity._engine.lattice.siting import Plot
from torchdensity._engine.lattice.source import Source, grown
from torchdensity._engine.problem import Cloud

# Room for a back end to round the last axis's window up to whole vectors.
SPARE_NODES = 16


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
    curvature: float  # added to that derivative's square, gives the window's second derivative


class Lattice:
    """Sums of ``weights``, in the source's order, times the band's Gaussians of peak 1."""

    def __init__(
        self, loops: ModuleType, source: Source, plot: Plot, weights: Tensor | None
    ) -> None:
        (band, recipe, seen, covered), dim = plot, len(source.scale)
        a, spacing, reach = recipe.stencil[:3]
        step, width = spacing * band.unit, max(recipe.width, *(x.width for x in recipe.levels))
        # Positions are measured from this lattice's own corner, however far the others are.
        corner, far_corner = np.minimum(seen[0], covered[0]), np.maximum(seen[1], covered[1])
        origin, shift = source.origin + corner / source.scale, np.full(dim, width / 2 + 1)
        sizes = ((far_corner - corner) / step + width + 4).astype(int)
        sizes[-1] += SPARE_NODES + -sizes[-1] % 8
        place = Placement(
            origin, source.scale / step, shift, grown((covered - corner) / step + shift, 0.5),
            tuple(sizes.tolist()), recipe.width, spacing**2 / (2 * a),
            spacing / (a * band.unit), -1 / (a * band.unit**2),
        )  # fmt: skip
        total = None
        for rows, least, own_width in recipe.levels:
            points, each = source.points[:, rows], None if weights is None else weights[rows]
            middle, decays = least - 2 * a, None
            if points.stretch is not None:
                variances = (points.stretch[0].double() * band.unit**2).reciprocal_()
                windows = (variances - (middle + a)).reciprocal_()
                heights = variances.mul_(windows).mul_(a).pow_(dim / 2).to(points.stretch.dtype)
                each = heights if each is None else heights.mul_(each)
                decays = windows.mul_(spacing**2 / 2).to(heights.dtype)
            radius = math.ceil(reach * math.sqrt(middle) / spacing)
            taps = np.exp(-np.square(np.arange(-radius, radius + 1) * spacing) / (2 * middle))
            taps *= spacing**2 / (2 * math.pi * a * math.sqrt(middle))
            values = loops.smooth(
                loops.spread(place._replace(width=own_width), points, each, decays), taps
            )
            total = values if total is None else total.add_(values)
        assert total is not None
        self.loops, self.values = loops, total.to(source.points.coords.dtype)
        self.placement = place._replace(box=(seen - corner) / step + shift)

    def sums(self, queries: Cloud, moments: bool, onto: Tensor | None) -> Tensor:
        """(M, 1), or with moments (M, 1 + 2D): the sum, then its first and second derivatives.

        They are added ``onto`` earlier sums. The first lattice gives NaN for queries outside it.
        """
        return self.loops.gather(self.placement, self.values, queries, moments, onto)
