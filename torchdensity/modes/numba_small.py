"""Whole climbs over little data, in float64, where a call for each step would cost more than it."""

import math
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.numba.lanes import (
    Traced,
    choose,
    exp,
    lane_sum,
    lanewise,
    largest,
    load_some,
    maximum,
    pointer,
    store,
    xp,
)
from torchdensity._kernels.formulas import GAUSSIAN
from torchdensity._model.bandwidth import Bandwidth
from torchdensity._runtime.compiling import Jit, entry, inner, specialise
from torchdensity._runtime.tensors import as_array
from torchdensity._runtime.threads import run_in_chunks
from torchdensity.modes.landscape import STEP_TOLERANCE, Climb, Landscape
from torchdensity.modes.polishing import (
    LEVEL_SLOPE,
    LONGEST_POLISH_STEP,
    POLISH_STEPS,
    POLISH_TOLERANCE,
    stride,
    verdict,
)

VARIANTS = [()]
_LANES = 32
_ENDLESS = -1
_SCALARS = ModuleType("scalars")
vars(_SCALARS).update(minimum=min, maximum=max, where=choose)
_stride, _verdict = (inner(specialise(rule, xp=_SCALARS)) for rule in (stride, verdict))


class _Ground(NamedTuple):
    columns: np.ndarray  # (D + 1, N): the data, then its weights (flat) or their logs
    scale: np.ndarray  # (D,): inverse bandwidths
    edge: float  # of the flat window; 0 for the Gaussian
    spherical: bool


@lanewise
def _inside(r2: Traced, edge: Traced, weight: Traced) -> Traced:
    return xp.where(r2 > edge, 0.0, weight)


@inner
def _shift(ground: Jit, point: Jit, step: Jit, terms: Jit) -> float:
    """Fills in the step, in bandwidths, and returns the strength."""
    dim, count, scale = len(ground.scale), ground.columns.shape[1], ground.scale
    x, weights = pointer(ground.columns, 0), pointer(ground.columns, dim * count)
    total = zero = load_some(x, 0, _LANES) * 0.0
    peaks = zero - 1e300
    for at in range(0, count, _LANES):
        r2 = zero
        for d in range(dim):
            u = (load_some(x, d * count + at, _LANES) - point[d]) * scale[d]
            r2 += u * u
        if ground.edge:
            term = _inside(r2, ground.edge, load_some(weights, at, _LANES))
            total += term
        else:
            term = load_some(weights, at, _LANES) - r2 * 0.5
            peaks = maximum(term, peaks)
        store(terms, at, term)
    log_unit = math.log(2)
    if not ground.edge:
        log_unit = largest(peaks)
        for at in range(0, count, _LANES):
            term = exp(load_some(terms, at, _LANES) - log_unit)
            store(terms, at, term)
            total += term
    mass, length = lane_sum(total), 0.0
    for d in range(dim):
        pull = zero
        for at in range(0, count, _LANES):
            offsets = load_some(x, d * count + at, _LANES) - point[d]
            pull += load_some(terms, at, _LANES) * offsets
        step[d] = lane_sum(pull) / mass if mass > 0 else 0.0
        length += (point[d] + step[d]) ** 2
    for d in range(dim):
        if ground.spherical:
            step[d] = (point[d] + step[d]) / math.sqrt(length) - point[d] if length > 0 else 0.0
        step[d] *= scale[d]
    return math.log(mass) + log_unit if mass > 0 else -math.inf


@inner
def _move(ground: Jit, point: Jit, step: Jit, factor: float, to: Jit) -> bool:
    """Whether the step was long enough for the float type to take."""
    moved, length = False, 0.0
    for d in range(len(ground.scale)):
        there = point[d] + factor * step[d] / ground.scale[d]
        moved, length, to[d] = moved | (there != point[d]), length + there * there, there
    if ground.spherical:
        for d in range(len(ground.scale)):
            to[d] /= math.sqrt(length)
    return moved


@inner
def _dot(one: Jit, other: Jit, dim: int) -> float:
    total = 0.0
    for d in range(dim):
        total += one[d] * other[d]
    return total


@inner
def _polish(ground: Jit, point: Jit, scratch: Jit) -> tuple[float, bool]:
    dim = len(ground.scale)
    gradient, after, trial = scratch, pointer(scratch, dim), pointer(scratch, 2 * dim)
    terms, gain, longest = pointer(scratch, 3 * dim), 1.0, LONGEST_POLISH_STEP
    height = _shift(ground, point, gradient, terms)
    slope = math.sqrt(_dot(gradient, gradient, dim))
    for _ in range(POLISH_STEPS):
        factor = _stride(gain, longest, slope)
        if not _move(ground, point, gradient, factor, trial):
            return height, True
        reached = _shift(ground, trial, after, terms)
        product, rise = _dot(gradient, after, dim), reached - height
        kept, gain, longest, level = _verdict(factor, slope, product, rise, gain, longest)
        if kept:
            for d in range(dim):
                point[d], gradient[d] = trial[d], after[d]
            height, slope = reached, math.sqrt(_dot(after, after, dim))
        if slope <= (LEVEL_SLOPE if level else POLISH_TOLERANCE):
            return height, True
    return height, False


@entry
def _climb_each(
    ground: Jit, points: Jit, limit: int, scratch: Jit, strength: Jit, settled: Jit
) -> int:
    """Moves the points in place, and returns the most steps taken. With no limit, it polishes."""
    dim, most, step = points.shape[1], 0, pointer(scratch, 0)
    for i in range(len(points)):
        point, taken, stopped = pointer(points, i * dim), 0, False
        if limit == _ENDLESS:
            strength[i], stopped = _polish(ground, point, step)
        while taken < limit and not stopped:
            strength[i], taken = _shift(ground, point, step, pointer(step, 3 * dim)), taken + 1
            moved = _move(ground, point, step, 1.0, point)
            stopped = not moved or _dot(step, step, dim) <= STEP_TOLERANCE**2
        settled[i], most = stopped, max(most, taken)
    return most


def _ground(landscape: Landscape) -> _Ground:
    count, dim = landscape.data.shape
    if (columns := landscape.packed.get("columns")) is None:
        columns = landscape.packed["columns"] = np.empty((dim + 1, -(-count // _LANES) * _LANES))
        columns[:dim, :count] = as_array(landscape.data).T
        columns[:, count:] = columns[:, :1]
        weights = landscape.weights
        if weights is not None:
            columns[dim, :count] = as_array(weights if landscape.flat else weights.double().log())
        else:
            columns[dim, :count] = landscape.flat
        columns[dim, count:] = 0 if landscape.flat else -math.inf
    scale = np.divide(1.0, as_array(landscape.bandwidth.factor)[0], out=np.empty(dim))
    edge = landscape.kernel.edge(landscape.data.dtype) if landscape.flat else 0.0
    return _Ground(columns, scale, edge, landscape.space.spherical)


def climb(landscape: Landscape, seeds: Tensor, limit: int) -> Climb:
    ground, points = _ground(landscape), as_array(seeds).astype(np.float64)
    strength, settled, most = np.empty(len(points)), np.empty(len(points), np.bool_), [0]

    def run(first: int, last: int) -> None:
        rows, scratch = slice(first, last), np.empty(3 * points.shape[1] + ground.columns.shape[1])
        most.append(
            _climb_each(ground, points[rows], limit, scratch, strength[rows], settled[rows])
        )

    run_in_chunks(
        run, len(points), len(points) * ground.columns.size * (5e-10 if ground.edge else 8e-9)
    )
    ends = torch.from_numpy(points).to(seeds.dtype)
    return Climb(ends, torch.from_numpy(strength), torch.from_numpy(settled), max(most))


def polish(landscape: Landscape, points: Tensor) -> Climb:
    return climb(landscape, points, _ENDLESS)


@entry
def _find_leaders(points: Jit, radius: float, found: Jit) -> int:
    count = 0
    for i in range(len(points)):
        led = False
        for k in range(count):
            r2 = 0.0
            for d in range(points.shape[1]):
                r2 += (points[i, d] - points[found[k], d]) ** 2
                if r2 > radius * radius:
                    break
            if r2 <= radius * radius:
                led = True
                break
        found[count] = i
        count += not led
    return count


def leaders(points: Tensor, radius: float) -> Tensor:
    """See ``torch_small.leaders``."""
    found = np.empty(len(points), np.int64)
    return torch.from_numpy(found[: _find_leaders(as_array(points), radius, found)])


@entry
def _find_closest(points: Jit, centres: Jit, distances: Jit, rows: Jit) -> None:
    dim = points.shape[1]
    for i in range(len(points)):
        point, least, best = pointer(points, i * dim), math.inf, 0
        for k in range(len(centres)):
            centre, r2 = pointer(centres, k * dim), 0.0
            for d in range(dim):
                r2 += (point[d] - centre[d]) ** 2
            best, least = choose(r2 < least, k, best), choose(r2 < least, r2, least)
        distances[i], rows[i] = math.sqrt(least), best


def closest(points: Tensor, centres: Tensor) -> tuple[Tensor, Tensor]:
    """See ``merging.closest``."""
    distances, rows = np.empty(len(points)), np.empty(len(points), np.int64)
    _find_closest(as_array(points), as_array(centres), distances, rows)
    return torch.from_numpy(distances), torch.from_numpy(rows)


def rehearse(dtype: torch.dtype) -> None:
    point = torch.ones(1, 1, dtype=torch.float64)
    climb(Landscape(point, Bandwidth.of(point[0, 0]), GAUSSIAN), point, 1)
    leaders(point, 1.0)
    closest(point, point)
