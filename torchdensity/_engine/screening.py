"""Which jobs are offered to the 8-bit screen; the screen then samples the points to see if it pays."""

from types import ModuleType

from torch import Tensor

from torchdensity._engine.columns import Moments
from torchdensity._engine.dispatch import compiled_backend, report
from torchdensity._engine.problem import Problem
from torchdensity._kernels.formulas import GAUSSIAN

_LEAST_DIMENSIONS, _LEAST_POINTS = 48, 1024
# Encoding the points costs about as much as scanning them for this many queries.
_QUERIES_PER_ENCODING = 4
# Pairs times dimensions: less does not repay the sampling.
_LEAST_WORK = 2e7


def suits_screen(points: Tensor) -> bool:
    batch, count, dim = points.shape
    return dim >= _LEAST_DIMENSIONS and count >= _LEAST_POINTS and batch == 1 and points.is_cpu


def screen_loops(points: Tensor, queries: int, seen: int) -> ModuleType | None:
    """For points (B, N, D) that have met ``seen`` queries, these ``queries`` among them."""
    _, count, dim = points.shape
    if (
        not suits_screen(points)
        or seen <= _QUERIES_PER_ENCODING
        or seen * count * dim < _LEAST_WORK
    ):
        return None
    backend = compiled_backend("screen", points, queries * count * (8 + dim / 4))
    return None if backend is None else backend.loops


def screened_sum(problem: Problem) -> Tensor | None:
    """The engine's columns, or None where the screen does not apply or would not pay."""
    queries, points, (_, count, size, _) = problem.queries, problem.points, problem.shape
    if problem.kernel is not GAUSSIAN or problem.moments != Moments.NONE:
        return None
    if any(
        x is not None for x in (queries.stretch, queries.residual, points.residual, points.sign)
    ):
        return None
    # A kept cloud counts each call as at least a block of queries.
    loops = screen_loops(points.coords, count, count + points.expected_queries // 64)
    if loops is None:
        return None
    coords, store = points.geometry.get("screen", (None, {}))
    if coords is not points.coords:
        coords, store = points.geometry["screen"] = points.coords, {}
    if (sums := loops.screened_sum(problem, store)) is not None:
        report("numba", "screen", count, size)
    return sums
