"""Sums of compact kernels in one and two dimensions, where the kernel is a polynomial inside its edge.

Points are sorted along horizontal strips. Those of a strip that lie inside the edge for a whole
group of queries are neighbours in that order, so running totals of their powers give their sum at
once. Only the points near the edge are measured pair by pair. Nothing is approximated.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch
from numpy.polynomial import Chebyshev, Polynomial
from torch import Tensor

from torchdensity._engine.columns import TOTAL
from torchdensity._engine.lattice.design import Array
from torchdensity._engine.lattice.exclusion import Exact, are_row_numbers
from torchdensity._engine.lattice.source import sample_of
from torchdensity._engine.problem import Problem
from torchdensity._kernels.formulas import Kernel

QUERIES_IN_BLOCK = 32
_HIGHEST_DEGREE = {1: 18, 2: 6}
_FIT_ERROR = 1e-14
# Lighter weights would underflow, which the exact path avoids by working in logarithms.
_LIGHTEST = -50.0


@functools.cache
def _profile(kernel: Kernel) -> Array | None:
    """Coefficients of the powers of distance / reach, if a polynomial gives the kernel to rounding."""

    def shape(power: Array, step: int) -> Array:
        """At these values of (distance / reach)^step."""
        r2 = torch.from_numpy(power ** (2 / step) * kernel.reach**2)
        return kernel.log_profile(r2).exp().numpy()

    r = np.linspace(0, 0.999, 97)
    for step, degree in itertools.product((2, 1), range(10)):
        fit = Chebyshev.interpolate(shape, degree, [0, 1], (step,))
        found = np.zeros(step * degree + 1)
        found[::step] = fit.convert(kind=Polynomial).coef
        for choice in (found.round(), found):
            if np.abs(Polynomial(choice)(r) - shape(r, 1)).max() < _FIT_ERROR:
                return choice
    return None


def is_polynomial(kernel: Kernel, dim: int) -> bool:
    """In the coordinates, and of a degree that the loops take."""
    if (profile := _profile(kernel)) is None:
        return False
    return len(profile) <= _HIGHEST_DEGREE[dim] + 1 and (dim == 1 or not profile[1::2].any())


@functools.cache
def is_dome(kernel: Kernel, dim: int) -> bool:
    """Whether it is a positive power of 1 - r2, in the plane."""
    if dim != 2 or (profile := _profile(kernel)) is None or len(profile) < 3:
        return False
    return np.array_equal(profile, (Polynomial([1, 0, -1]) ** (len(profile) // 2)).coef)


def suits(problem: Problem) -> bool:
    kernel, dim = problem.kernel, problem.shape[3]
    if not (kernel.compact and kernel.built_in and problem.scale.is_cpu) or dim > 2:
        return False
    return not (problem.moments or problem.stretched) and is_polynomial(kernel, dim)


class Expansion(NamedTuple):
    """The kernel as a polynomial in the query's and the point's positions within a tile."""

    powers: Array  # (n, 2): of x and y in each monomial, in ascending order of y and then x
    terms: Array  # (m, 2): the query's monomial and the point's
    factors: Array  # (2, m): for points before the query, and for those after it
    two_sided: bool  # whether those differ


@functools.cache
def expansion(kernel: Kernel, dim: int) -> Expansion:
    profile = _profile(kernel)
    assert profile is not None
    degree, found = len(profile) - 1, dict[tuple[int, int], Array]()
    powers = [(a, b) for b in range(degree + 1 if dim == 2 else 1) for a in range(degree + 1 - b)]
    for (a, b), k in ((pair, sum(pair)) for pair in powers):
        if profile[k] == 0 or b % 2 or (dim == 2 and a % 2):
            continue
        # The term u^a v^b of the profile, with u and v the query's position less the point's.
        factor = profile[k] * math.comb(k // 2, b // 2) * np.array([1, (-1) ** k])
        for i, j in itertools.product(range(a + 1), range(b + 1)):
            term = powers.index((a - i, b - j)), powers.index((i, j))
            found[term] = factor * (-1) ** (i + j) * math.comb(a, i) * math.comb(b, j)
    factors = np.array([*found.values()]).T.copy()
    return Expansion(np.array(powers), np.array([*found]), factors, bool(profile[1::2].any()))


class Ruling(NamedTuple):
    """Strips, cells along them, and tiles of both. Lengths are in kernel reaches from ``origin``."""

    x: float  # the origin, in the data's units
    y: float
    x_scale: float
    y_scale: float
    cell: float
    strip: float
    cell_bits: int
    strip_bits: int
    cells_in_tile: int
    strips_in_tile: int
    neighbours: float  # the points in a unit square, where most of them lie
    rounding: float  # a sum from powers may be off by this, times the weight that they total


def _ruling(problem: Problem, blocks: int) -> Ruling | None:
    """None if the points lie too far apart for a sort key to tell near ones from far."""
    (_, _, total, dim), profile = problem.shape, _profile(problem.kernel)
    assert profile is not None
    sample, scale = sample_of(problem.points, problem.scale / problem.kernel.reach)
    sample, scale = np.pad(sample, ((0, 0), (0, 2 - dim))), np.pad(scale, (0, 2 - dim))
    middle = np.median(sample, 0)
    sample = (sample - middle) * scale
    gaps = (np.abs(axis[:128, None] - axis[128:640]) for axis in sample.T)
    neighbours = max(float((np.maximum(*gaps) < 0.5).mean()) * total, 1.0)
    # A key also holds a row number. Beyond its range all points count as lying at the edge.
    span, bits = 4 * np.sort(np.abs(sample), 0)[-2] + 4, 63 - max(total.bit_length(), 24)
    # Larger groups of queries are content with higher strips.
    strips = round(math.sqrt(neighbours) / (4 * blocks ** (1 / 3)))
    strip = 1 / min(max(strips, 2), 64) if dim == 2 else 1.0
    strip_bits = math.ceil(math.log2(span[1] / strip)) + 1 if dim == 2 and span[1] < 1e9 else 0
    cell_bits = bits - strip_bits
    cell = max(span[0] / 2.0 ** (cell_bits - 1), 2.0**-18)
    if not cell < 1 / 32 or span[1] >= 1e9:
        return None
    # Few strips cross a large tile's border, but powers about its centre cancel more.
    for tile in (8.0, 4.0, 2.0, 1.0) if dim == 2 else (0.5,):
        growth = Polynomial(np.abs(profile))(1 + tile * math.sqrt(dim))
        if growth * tile**2 * 1e-13 < problem.tolerance:
            break
    origin = middle - np.array(
        [cell * 2 ** (cell_bits - 1), strip * 2 ** (strip_bits - 1)]
    ) / np.where(scale, scale, math.inf)
    # An origin too coarsely stored would move the points' keys by more than their margin.
    if (np.spacing(np.abs(origin)) * scale > cell / 8).any():
        return None
    return Ruling(
        origin[0], origin[1], scale[0], scale[1], cell, strip, cell_bits, strip_bits,
        int(tile / cell), round(tile / strip) or 1, neighbours, _FIT_ERROR + growth * 1e-15,
    )  # fmt: skip


def _prepare(problem: Problem, blocks: int) -> tuple[Ruling, float, Tensor | None] | None:
    ruling, log_weight = _ruling(problem, blocks), problem.points.log_weight
    if ruling is None or log_weight is None:
        return ruling and (ruling, 0.0, None)
    unit = float(log_weight.max().nan_to_num(neginf=0.0))
    relative = log_weight[0] - unit
    if ((relative < _LIGHTEST) & (relative > -math.inf)).any():
        return None
    return ruling, unit, relative.exp_()


def _own_terms(problem: Problem, weights: Tensor | None) -> Tensor:
    """Of each query with the row that its id names."""
    queries, points, kernel = problem.queries, problem.points, problem.kernel
    assert queries.ids is not None
    rows = queries.ids[0].long().clamp(0, problem.shape[2] - 1)
    u = queries.coords[0] - points.coords[0, rows]
    if points.residual is not None and queries.residual is not None:
        u += queries.residual[0] - points.residual[0, rows]
    squares = u.mul_(problem.scale).square_()
    r2, edge = squares.amax(1) if kernel.max_norm else squares.sum(1), kernel.edge(problem.dtype)
    terms = kernel.shape(r2.clamp_max(edge)) * ((r2 <= edge) & (rows == queries.ids[0]))
    return terms if weights is None else terms * weights[rows]


def strip_sum(
    problem: Problem, loops: ModuleType, exact: Exact, report: Callable[[int], None]
) -> Tensor:
    points, excluding = problem.points, problem.queries.ids is not None
    if (key := ("strips", problem.kernel.name, problem.tolerance)) not in points.summaries:
        points.summaries[key] = (
            _prepare(problem, loops.blocks_in_group(problem.kernel, problem.shape[3])),
            {},
        )
    prepared, kept = points.summaries[key]
    if prepared is None or (excluding and not are_row_numbers(points)):
        return exact(problem)
    ruling, unit, weights = prepared
    out: Tensor = loops.sums(problem, ruling, weights, unit, kept)
    if not excluding:
        report(problem.shape[1])
        return out[None]
    own = _own_terms(problem, weights)
    out[:, TOTAL] -= own
    # Taking out most of a sum would magnify its error.
    rows = (out[:, TOTAL] < own).nonzero()[:, 0]
    report(len(out) - len(rows))
    if len(rows):
        out[rows] = exact(dataclasses.replace(problem, queries=problem.queries[:, rows]))[0]
    return out[None]
