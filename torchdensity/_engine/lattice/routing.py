"""Sending each query to a lattice that can certify it, and the rest to the exact path."""

import dataclasses
import functools
import math
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.columns import (
    FIRST,
    LOG_UNIT,
    MASS,
    RADIAL,
    SLOPE,
    TOTAL,
    Moments,
    column_count,
)
from torchdensity._engine.lattice.design import DEPTH, Array, Speeds, choose_site, stencils
from torchdensity._engine.lattice.lattice import Lattice
from torchdensity._engine.problem import TAIL_TOLERANCE, Cloud, Problem, merge_sums
from torchdensity._kernels.formulas import GAUSSIAN
from torchdensity._runtime.tensors import large_empty, widest_float

_SAMPLE = 1024
_MAX_LATTICES = 6
# Taking an excluded term back out may magnify the error by up to this much.
_EXCLUSION_GAIN = 4.0
# Points this many nats heavier than most would put every other sum out of depth.
_HEAVY = 14.0


def could_pay(problem: Problem, speeds: Speeds) -> bool:
    batch, queries, points, dim = problem.shape
    if problem.kernel is not GAUSSIAN or dim > 3 or problem.stretched or batch > 1:
        return False
    # Even a finished lattice takes a tenth of the fixed time to read.
    if max(queries, 64) * points * speeds.pair < speeds.fixed / 10:
        return False
    queries += problem.points.expected_queries
    worth = queries * points * speeds.pair > 2 * (speeds.fixed + (queries + points) * speeds.point)
    return (
        worth and problem.tolerance >= 1e-11 and widest_float(problem.scale.device) == torch.float64
    )


class _Source(NamedTuple):
    """What is kept with the points between calls."""

    log_unit: float
    channels: list[tuple[float, Tensor | None]]  # sign, and the weights of that sign in that unit
    least_total: float
    heavy: Cloud | None
    origin: Array
    scale: Array
    extent: Array
    sample: Array
    lattices: dict[bool, list[list[Lattice]]]  # by whether they are the finer kind


def _sample(cloud: Cloud, origin: Array, scale: Array) -> Array:
    rows = np.random.default_rng(0).integers(cloud.coords.shape[1], size=_SAMPLE)
    return (
        cloud.coords[0, torch.from_numpy(rows).to(cloud.coords.device)].cpu().numpy() - origin
    ) * scale


def _describe(problem: Problem, loops: ModuleType) -> _Source:
    points, log_unit, heavy = problem.points, 0.0, None
    channels: list[tuple[float, Tensor | None]] = [(1.0, None)]
    total = float(points.coords.shape[1])
    if points.log_weight is not None:
        log_weight = points.log_weight[0]
        some = log_weight[:: max(1, len(log_weight) // _SAMPLE)]
        some = some[some > -math.inf]
        if len(some) and (is_heavy := log_weight > some.quantile(0.95) + _HEAVY).any():
            heavy, log_weight = points[:, is_heavy], log_weight.masked_fill(is_heavy, -math.inf)
        log_unit = float(log_weight.max().nan_to_num(neginf=0.0))
        weights = (log_weight - log_unit).exp_()
        total, channels = float(weights.sum()), [(1.0, weights)]
        if points.sign is not None:
            signed = [(sign, weights * (points.sign[0] == sign)) for sign in (1.0, -1.0)]
            channels = [channel for channel in signed if channel[1].any()] or channels
    scale = problem.scale[0].cpu().double().numpy()
    origin = np.median(_sample(points, 0 * scale, 1 + 0 * scale), 0)
    extent = (loops.extent(points) - origin) * scale
    least = max(total, 1.0) * math.exp(-DEPTH)
    return _Source(
        log_unit, channels, least, heavy, origin, scale, extent, _sample(points, origin, scale), {}
    )


def _row_sums(values: Tensor) -> Tensor:
    """Column by column, which for so few is several times quicker than ``sum(1)``."""
    return functools.reduce(torch.add, values.unbind(1))


def _excluded_terms(problem: Problem, weights: Tensor | None, like: Tensor) -> Tensor:
    """The pairs with equal ids, as lattice columns. One side's ids are its own row numbers."""
    queries, points = problem.queries, problem.points
    assert queries.ids is not None and points.ids is not None
    mine = torch.arange(len(like), device=like.device)
    theirs = queries.ids[0]
    if points.sign is not None:
        # With the roles swapped, the numbered side is the queries, of which these may be a subset.
        size = int(torch.maximum(points.ids.max(), theirs.max())) + 1
        mine = theirs.new_full((size,), -1).index_put_((theirs,), mine)[points.ids[0]]
        theirs = (mine >= 0).nonzero()[:, 0]
        mine = mine[theirs]
    own = queries.coords[0] if points.sign is None else queries.coords[0, mine]
    u = points.coords[0].index_select(0, theirs) - own
    if points.residual is not None and queries.residual is not None:
        u += points.residual[0, theirs] - queries.residual[0, mine]
    u = u.mul_(problem.scale).clamp_(-12, 12)
    squares = u.square()
    terms = (_row_sums(squares)[:, None] * -0.5).exp_()
    terms = terms if weights is None else terms * weights[theirs, None]
    terms = torch.cat([terms, terms * u, terms * squares], 1) if like.shape[1] > 1 else terms
    return terms if points.sign is None else torch.zeros_like(like).index_add_(0, mine, terms)


def _read(problem: Problem, source: _Source, lattices: list[Lattice]) -> tuple[Tensor, Tensor]:
    """The engine's columns from one lattice for each sign, and which queries they certify."""
    dim, baseline = problem.shape[3], problem.queries.baseline
    signed = whole = kept = None
    for lattice, (sign, weights) in zip(lattices, source.channels, strict=True):
        part = lattice.sums(problem.queries, problem.moments != Moments.NONE)
        whole = part[:, 0] if whole is None else whole + part[:, 0]
        if problem.queries.ids is not None:
            part = part - _excluded_terms(problem, weights, part)
        kept = part if kept is None else kept + part
        signed = (part if sign > 0 else -part) if signed is None else signed + sign * part
    assert signed is not None and whole is not None and kept is not None
    beside = kept[:, 0]
    if baseline is not None:
        beside = beside + (baseline[0] - source.log_unit).clamp_max(60).exp() * lattices[0].covers(
            problem.queries
        )
    certified = beside > source.least_total
    if problem.queries.ids is not None:
        certified &= beside * _EXCLUSION_GAIN >= whole
    out = large_empty(problem.scale, len(signed), column_count(problem.moments, dim))
    out[:, LOG_UNIT], out[:, TOTAL] = (
        source.log_unit,
        signed[:, 0] if problem.points.sign is not None else signed[:, 0].clamp_min(0),
    )
    if problem.moments:
        out[:, MASS], out[:, SLOPE] = kept[:, 0], signed[:, 0]
        out[:, RADIAL] = radial = _row_sums(signed[:, 1 + dim :])
        out[:, FIRST:] = signed[:, 1 : 1 + out.shape[1] - FIRST]
        # Beside a coincident point, the moments are too small a part of the sum to read off.
        spread = radial if kept is signed else _row_sums(kept[:, 1 + dim :])
        certified &= (spread >= 0.05 * whole) | (beside > 20 * whole)
    return out, certified


def grid_sum(
    problem: Problem,
    loops: ModuleType,
    speeds: Speeds,
    exact: Callable[[Problem], Tensor],
    report: Callable[[int], None],
) -> Tensor:
    points, (_, _, total, dim) = problem.points, problem.shape
    key = f"grid {loops.__name__}"
    if key not in points.layouts:
        points.layouts[key] = _describe(problem, loops)
    source: _Source = points.layouts[key]
    # Derivatives and exclusions magnify the lattice's error.
    fine = bool(problem.moments) or problem.queries.ids is not None
    error = 0.3 * min(problem.tolerance, 1e-3) / (8 if fine else 1)
    choices = stencils(dim, error, 0.3 * TAIL_TOLERANCE[problem.dtype] * DEPTH / (4 if fine else 1))
    known = source.lattices.setdefault(fine, [])

    out, rows, rest = None, None, problem
    for attempt in range(_MAX_LATTICES):
        left = rest.shape[1]
        if attempt == len(known):
            expected = left + (points.expected_queries if not known else 0)
            if expected * total * speeds.pair < 2 * (speeds.fixed + total * speeds.point):
                break
            sample = _sample(rest.queries, source.origin, source.scale)
            site = choose_site(
                sample, source.sample, source.extent, (expected, total), choices, speeds
            )
            if site is None:
                break
            known.append(
                [
                    Lattice(loops, site, source.origin, source.scale, points, w)
                    for _, w in source.channels
                ]
            )
        sums, certified = _read(rest, source, known[attempt])
        missed = certified.logical_not_().nonzero()[:, 0]
        report(left - len(missed))
        if out is None or rows is None:
            out, rows = sums, missed
        else:
            out[rows], rows = sums, rows[missed]
        if not len(rows):
            break
        rest = dataclasses.replace(problem, queries=problem.queries[:, rows])
        if len(missed) > 0.98 * left and attempt + 1 == len(known):
            break

    if out is None or rows is None:
        return exact(problem)
    if source.heavy is not None:
        out = merge_sums(
            torch.stack([out, exact(dataclasses.replace(problem, points=source.heavy))[0]])
        )
    if len(rows):
        out[rows] = exact(rest)[0]
    return out[None]
