"""The compiled weighted mean: log sums by class, and sums of the values."""

import functools

import numpy as np

from torchdensity._engine.numba.distances import open_block, query_row
from torchdensity._engine.numba.lanes import (
    any_above,
    cache_line,
    exp,
    lane_count,
    lanewise,
    load,
    maximum,
    pointer,
    spread,
    store,
    xp,
)
from torchdensity._engine.numba.mean_walk import (
    CLASS_ROWS,
    DROPPED,
    SPARE,
    TOTAL,
    UNIT,
    Walk,
    end_of_class,
    largest_term,
    measure_terms,
    next_leaf,
    start_walk,
)
from torchdensity._engine.numba.tile_algebra import add_product, log, quotient
from torchdensity._engine.numba.tree import LEAF
from torchdensity._runtime.compiling import Jit, entry, inner

# A sum changes its unit only when a term outgrows it by this many nats, which is rare.
_HEADROOM = 16.0
# The values of this many leaves are summed apart from the rest, so that long sums do not drift.
_RUN = 16
# A leaf is dropped once measured if it would use under this share of what a query can still drop.
_BUDGET_SHARE = 1 / 8


def scratch_rows(classes: int, values: int) -> int:
    return LEAF + 1 + CLASS_ROWS * classes + 3 * values + 1


@lanewise
def _unless_empty(value: Jit, total: Jit) -> Jit:
    return xp.where(total > 0.0, value, 0.0)


@functools.partial(inner, inline="always")
def _add_class(
    r2: Jit, log_weight: Jit, start: int, stop: int, own: Jit, sums: Jit, values: int, share: float
) -> bool:
    """Turn a class's rows of ``r2`` into terms and add them up; False if they were dropped."""
    width = lane_count(r2)
    unit, total = load(own, UNIT * width), load(own, TOTAL * width)
    peak = largest_term(r2, log_weight, start, stop)
    if any_above(peak - unit, spread(r2, _HEADROOM)):
        peak = maximum(peak, unit)
        shrink, unit = exp(unit - peak), peak
        total *= shrink
        store(own, UNIT * width, unit)
        store(own, DROPPED * width, load(own, DROPPED * width) * shrink)
        store(own, SPARE * width, load(own, SPARE * width) * shrink)
        for v in range(3 * values):
            store(sums, v * width, load(sums, v * width) * shrink)
    elif stop - start == LEAF:
        bound, dropped = exp(peak - unit) * LEAF, load(own, DROPPED * width)
        if not any_above(bound, (total * share - dropped) * _BUDGET_SHARE):
            store(own, DROPPED * width, dropped + bound)
            return False
    added = spread(r2, 0)
    for j in range(start, stop):
        size = exp(load(r2, j * width) * -0.5 + log_weight[j] - unit)
        store(r2, j * width, size)
        added += size
    # Compensated: SPARE holds what the total has lost.
    added += load(own, SPARE * width)
    store(own, TOTAL * width, total + added)
    store(own, SPARE * width, added - ((total + added) - total))
    return True


@inner
def _close_run(sums: Jit, values: int) -> None:
    """Move the latest run's sums to the totals after them, keeping what that loses after those."""
    width = lane_count(sums)
    for v in range(values):
        total = load(sums, (values + v) * width)
        added = load(sums, v * width) + load(sums, (2 * values + v) * width)
        store(sums, v * width, spread(sums, 0))
        store(sums, (values + v) * width, total + added)
        store(sums, (2 * values + v) * width, added - ((total + added) - total))


@inner
def scatter(queries: Jit, lanes: Jit, step: int, out: Jit, b: int, start: int) -> None:
    """Copy rows of lanes, ``step`` apart, to their queries' rows of (B, M, columns)."""
    width, columns = lane_count(lanes), out.shape[2]
    for first in range(0, columns, 32):
        for lane in range(min(width, queries.coords.shape[1] - start)):
            row = pointer(out, query_row(queries, b, start + lane) * columns)
            for c in range(first, min(first + 32, columns)):
                row[c] = lanes[c * step + lane]


@entry
def mean_blocks(
    queries: Jit,
    codes: Jit,
    tree: Jit,
    rows: Jit,
    scale: Jit,
    penalties: Jit,
    settings: Jit,
    log_sums: Jit,
    means: Jit,
    excess: Jit,
    scratch: Jit,
    indices: Jit,
    id_space: Jit,
    first: int,
    last: int,
) -> None:
    ratios = cache_line(pointer(scratch, 0))
    width, values = lane_count(ratios), means.shape[2]
    classes, step = pointer(ratios, (LEAF + 1) * width), CLASS_ROWS * width
    sums = pointer(classes, settings.classes * step)
    space, blocks = pointer(sums, 3 * values * width), (settings.queries + width - 1) // width
    for task in range(first, last):
        b, start = task // blocks, task % blocks * width
        block = open_block(queries, scale, b, start, settings, space, pointer(indices, 0))
        costs = pointer(penalties, b * penalties.shape[1])
        walk = Walk(classes, ratios, pointer(id_space, 0), costs, pointer(indices, LEAF + 4))
        start_walk(queries, codes, settings, walk, b, start)
        for row in range(CLASS_ROWS * settings.classes + 3 * values):
            store(classes, row * width, spread(sums, 0))
        for c in range(settings.classes):
            store(classes, c * step + UNIT * width, spread(sums, settings.empty_unit))

        depth, run = np.intp(1), 0
        while True:
            slot, depth = next_leaf(block, tree, rows, settings, walk, b, depth)
            if slot < 0:
                break
            count = min(LEAF, settings.points - slot)
            slot += b * tree.order.shape[1]
            measure_terms(block, tree, rows, settings, walk, slot, count)
            labels, weights = pointer(rows.labels, slot), pointer(rows.log_weight, slot)
            done, kept = 0, True
            while done < count:
                stop, own = end_of_class(labels, done, count), pointer(classes, labels[done] * step)
                share = settings.prunable_share
                kept, done = (
                    _add_class(block.r2, weights, done, stop, own, sums, values, share),
                    stop,
                )
            if values and kept:
                given = pointer(rows.values, slot * values)
                add_product(block.r2, count, width, given, values, np.intp(1), values, sums)
                run += 1
                if run % _RUN == 0:
                    _close_run(sums, values)

        _close_run(sums, values)
        for v in range(values):
            total = load(classes, TOTAL * width)
            store(sums, v * width, quotient(load(sums, (values + v) * width), total))
        scatter(queries, sums, width, means, b, start)
        for c in range(settings.classes):
            own = pointer(classes, c * step)
            unit, total = load(own, UNIT * width), load(own, TOTAL * width)
            height = log(total)
            store(own, UNIT * width, unit + height)
            store(own, SPARE * width, _unless_empty((unit - (unit + height)) + height, total))
        scatter(queries, pointer(classes, UNIT * width), step, log_sums, b, start)
        scatter(queries, pointer(classes, SPARE * width), step, excess, b, start)
