"""Sending each query to lattices that can certify it, and the rest to the exact path."""

import dataclasses
import math
from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from torchdensity._engine.dispatch import compiled_backend
from torchdensity._engine.lattice import strips
from torchdensity._engine.lattice.design import DEPTH, Speeds, Stencil, stencils
from torchdensity._engine.lattice.exclusion import Exact
from torchdensity._engine.lattice.reading import Lattices
from torchdensity._engine.lattice.siting import choose_site
from torchdensity._engine.lattice.source import describe, sample_of
from torchdensity._engine.problem import DROPPED_TERMS, TAIL_TOLERANCE, Problem
from torchdensity._kernels.formulas import GAUSSIAN
from torchdensity._runtime.tensors import widest_float

_MAX_SITES = 6
_FEW_QUERIES = 128
# Nats kept in hand, because the exact path prunes again.
_SIFTING_SLACK = 5.0
# Per-point widths take several lattices, and longer to plan.
_STRETCHED_COST = 8


def could_pay(problem: Problem, speeds: Speeds) -> bool:
    batch, queries, points, dim = problem.shape
    if dim > 3 or batch > 1 or problem.queries.stretch is not None:
        return False
    pair = speeds.pair if problem.points.stretch is None else speeds.pair / _STRETCHED_COST
    # Even a finished lattice takes a tenth of the fixed time to read.
    if max(queries, 64) * points * pair < speeds.fixed / 10:
        return False
    queries += problem.points.expected_queries
    worth = queries * points * pair > 2 * (speeds.fixed + (queries + points) * speeds.point)
    if (
        not worth
        or problem.tolerance < 1e-11
        or widest_float(problem.scale.device) != torch.float64
    ):
        return False
    return problem.kernel is GAUSSIAN or strips.suits(problem)


def _sifted(problem: Problem, loops: ModuleType) -> Problem:
    """For a few queries in the tails, one pass over the points costs less than sorting them."""
    points = problem.points
    if points.residual is not None or problem.queries.ids is not None or problem.moments:
        return problem
    margin = math.log(problem.shape[2] / problem.prunable_share) + _SIFTING_SLACK
    rows = loops.points_that_matter(problem, margin)
    return dataclasses.replace(problem, points=points[:, rows]) if len(rows) else problem


def _stencils(problem: Problem, fine: bool) -> list[Stencil]:
    error = DROPPED_TERMS * min(problem.tolerance, 1e-3) / (8 if fine else 1)
    tail_error = DROPPED_TERMS * TAIL_TOLERANCE[problem.dtype] * DEPTH / (4 if fine else 1)
    return stencils(problem.shape[3], error, tail_error, bool(problem.moments))


def grid_sum(
    problem: Problem,
    loops: ModuleType,
    speeds: Speeds,
    exact: Exact,
    report: Callable[[int], None],
) -> Tensor:
    points, (_, count, total, dim) = problem.points, problem.shape
    work, kernel = 8.0 * count * total, problem.kernel
    if kernel is not GAUSSIAN:
        found = loops.COMPILED and compiled_backend("strips", problem.scale, work, (kernel.name,))
        return strips.strip_sum(problem, found.loops, exact, report) if found else exact(problem)
    if loops.COMPILED:
        if compiled_backend("lattice", problem.scale, work, (dim,)) is None:
            return exact(problem)
        speeds = speeds._replace(most_nodes=speeds.most_nodes * 8 // problem.scale.element_size())
    if (key := ("grid", loops.__name__)) not in points.summaries:
        points.summaries[key] = describe(problem, loops), {}
    source, sites = points.summaries[key]
    if source is None:
        return exact(problem)
    # Derivatives and exclusions magnify the lattice's error. A fine one, once built, serves all.
    choices = _stencils(problem, fine=True)
    if not (problem.moments or problem.queries.ids is not None):
        coarse = _stencils(problem, fine=False)
        choices = choices if sites.get(choices[0]) and not sites.get(coarse[0]) else coarse
    # Positions round at the lattice's far end, and a pair's exponent moves by its distance times that.
    rounding = 1.5 * torch.finfo(torch.float64).eps * math.sqrt(2 * DEPTH)
    speeds = speeds._replace(longest_side=DROPPED_TERMS * problem.tolerance / rounding)
    known: list[Lattices] = sites.setdefault(choices[0], [])

    out, rows, rest = None, None, problem
    for attempt in range(_MAX_SITES):
        left = rest.shape[1]
        if attempt == len(known):
            expected = left + (points.expected_queries if not known else 0)
            if expected * total * speeds.pair < 2 * (speeds.fixed + total * speeds.point):
                break
            sample = (sample_of(rest.queries, problem.scale)[0] - source.origin) * source.scale
            if (site := choose_site(sample, expected, source, choices, speeds)) is None:
                break
            known.append(Lattices(loops, source, site, points))
        sums, certified = known[attempt].read(rest, exact)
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
    if len(rows):
        # Many small calls do better to share one sorted copy of the points.
        sift = loops.COMPILED and len(rows) <= _FEW_QUERIES and 50 * count >= total
        out[rows] = exact(_sifted(rest, loops) if sift else rest)[0]
    return out[None]
