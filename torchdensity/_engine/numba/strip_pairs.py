"""Measuring listed runs of points against a block of queries; these loops vary with the kernel."""

from torchdensity._engine.lattice.strips import QUERIES_IN_BLOCK as BLOCK
from torchdensity._engine.numba.lanes import (
    accumulate,
    load_some,
    pointer,
    store,
)
from torchdensity._engine.numba.strip_points import (
    RUN,
    WEIGHT,
    X_RESIDUAL,
    Y_RESIDUAL,
    X,
    Y,
)
from torchdensity._runtime.compiling import Jit

LISTED_RUNS = 64
# After a block's rows come the two scales and the edge, and then room for the listed runs.
CONSTANTS, PACKED = 5 * BLOCK, 6 * BLOCK
BLOCK_SIZE = PACKED + 4 * RUN * (LISTED_RUNS + 16)
# Replaced in each variant.
_term: Jit = None
_square: Jit = None
_RESIDUALS = False


def add_by_differences(queries: Jit, runs: Jit, listed: Jit, count: int, sums: Jit) -> int:
    """Subtracting first keeps a point that lies exactly on the edge inside, as the exact path does."""
    x, y = load_some(queries, X * BLOCK, BLOCK), load_some(queries, Y * BLOCK, BLOCK)
    x_scale, y_scale, edge = queries[CONSTANTS], queries[CONSTANTS + 1], queries[CONSTANTS + 2]
    total = load_some(queries, WEIGHT * BLOCK, BLOCK)
    for k in range(count):
        run = pointer(runs, listed[k] * (5 if _RESIDUALS else 3) * RUN)
        for j in range(RUN):
            u, v = x - run[X * RUN + j], y - run[Y * RUN + j]
            if _RESIDUALS:
                u += load_some(queries, X_RESIDUAL * BLOCK, BLOCK) - run[X_RESIDUAL * RUN + j]
                v += load_some(queries, Y_RESIDUAL * BLOCK, BLOCK) - run[Y_RESIDUAL * RUN + j]
            u, v = u * x_scale, v * y_scale
            total += _term(_square(u, v), edge) * run[WEIGHT * RUN + j]
    accumulate(sums, 0, total)
    return 0


def add_by_products(queries: Jit, runs: Jit, listed: Jit, count: int, sums: Jit) -> int:
    """About the block's first query, where everything is so near that products lose nothing."""
    x_scale, y_scale, edge = queries[CONSTANTS], queries[CONSTANTS + 1], queries[CONSTANTS + 2]
    x_centre, y_centre, packed = queries[X * BLOCK], queries[Y * BLOCK], pointer(queries, PACKED)
    for k in range(count):
        run = pointer(runs, listed[k] * (5 if _RESIDUALS else 3) * RUN)
        u, v = load_some(run, X * RUN, RUN) - x_centre, load_some(run, Y * RUN, RUN) - y_centre
        if _RESIDUALS:
            u, v = (
                u + load_some(run, X_RESIDUAL * RUN, RUN),
                v + load_some(run, Y_RESIDUAL * RUN, RUN),
            )
        u, v = u * x_scale, v * y_scale
        store(packed, 4 * k * RUN, u * -2.0)
        store(packed, (4 * k + 1) * RUN, v * -2.0)
        store(packed, (4 * k + 2) * RUN, u * u + v * v)
        store(packed, (4 * k + 3) * RUN, load_some(run, WEIGHT * RUN, RUN))
    x = (
        load_some(queries, X * BLOCK, BLOCK)
        - x_centre
        + load_some(queries, X_RESIDUAL * BLOCK, BLOCK)
    )
    y = (
        load_some(queries, Y * BLOCK, BLOCK)
        - y_centre
        + load_some(queries, Y_RESIDUAL * BLOCK, BLOCK)
    )
    x, y = x * x_scale, y * y_scale
    even = odd = load_some(queries, WEIGHT * BLOCK, BLOCK)
    own = x * x + y * y
    for k in range(count):
        run = pointer(packed, 4 * k * RUN)
        for j in range(RUN):
            r2 = (own + run[2 * RUN + j]) + x * run[j] + y * run[RUN + j]
            even, odd = odd, even + _term(r2, edge) * run[3 * RUN + j]
    accumulate(sums, 0, even + odd)
    return 0
