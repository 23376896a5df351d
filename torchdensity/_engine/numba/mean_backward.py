"""The weighted mean's compiled gradients, for queries and points in one walk.

Sums over the points run with the queries in the lanes. For sums over the queries the tile is turned,
and added to a copy of the points' gradients that belongs to one thread.
"""

import functools
from typing import NamedTuple

import numpy as np

from torchdensity._engine.numba.distances import INF, open_block, query_row
from torchdensity._engine.numba.lanes import (
    any_above,
    cache_line,
    exp,
    lane_count,
    lane_sum,
    lanewise,
    load,
    minimum,
    pointer,
    spread,
    store,
    xp,
)
from torchdensity._engine.numba.mean_forward import scatter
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
    where_differs,
)
from torchdensity._engine.numba.tile_algebra import add_product, add_pulls, turn
from torchdensity._engine.numba.tree import LEAF, Array
from torchdensity._runtime.compiling import Jit, entry, inner

# Pulls come from products of positions only in a block whose mean squared radius, in bandwidths, is
# under this: their rounding grows with that radius.
_NARROW = 2000.0
_PRODUCT_DIMENSIONS = 3
_BUDGET_SHARE = 1 / 8
# Sums of a block, by lane: of the slopes, of the slopes times r2, then of each penalty's effects.
_SLOPE, _RADIAL, _PENALTIES = range(3)


class Given(NamedTuple):
    """By query, in the caller's order."""

    log_sums: Array
    excess: Array
    offsets: Array
    by_means: Array  # or empty


class Found(NamedTuple):
    """Gradients; an empty array is unwanted. All but the first have an axis of parts in front."""

    query: Array  # (B, M, D)
    data: Array  # (parts, B, leaves, D, LEAF)
    widths: Array  # (parts, B, 1 or D)
    values: Array  # (parts, B, leaves, V, LEAF)
    log_weights: Array  # (parts, B, leaves, 1, LEAF)
    penalties: Array  # (parts, B, K)


class _Space(NamedTuple):
    slopes: Jit  # (LEAF, lanes)
    turned: Jit  # (lanes, LEAF)
    offsets: Jit  # (classes, lanes)
    by_means: Jit  # (V, lanes)
    pulls: Jit  # (D, lanes)
    squares: Jit  # (D, lanes)
    centred: Jit  # (D, lanes): the queries, scaled about their centre
    points: Jit  # (D, LEAF): a leaf, likewise
    totals: Jit  # (_PENALTIES + K, lanes)


def scratch_rows(classes: int, values: int, dim: int, codes: int, width: int) -> int:
    own = (CLASS_ROWS + 1) * classes + values + dim * (3 + LEAF // width) + _PENALTIES + codes
    return 3 * LEAF + 2 + own


@lanewise
def _never_lowest(height: Jit) -> Jit:
    return xp.where(height > -INF, height, INF)


@inner
def _gather(
    queries: Jit, values: Jit, b: int, start: int, lanes: Jit, step: int, spare: float
) -> None:
    """Columns of (B, M, columns) as rows of lanes, ``step`` apart; lanes with no query get ``spare``."""
    width, columns = lane_count(lanes), values.shape[2]
    real = min(width, queries.coords.shape[1] - start)
    for first in range(0, columns, 32):
        for lane in range(width):
            row = pointer(values, query_row(queries, b, start + lane) * columns)
            for c in range(first, min(first + 32, columns)):
                lanes[c * step + lane] = row[c] if lane < real else spare


@inner
def _find_slopes(
    block: Jit, rows: Jit, settings: Jit, walk: Jit, space: Jit, slot: int, count: int, values: int
) -> bool:
    """Leave the pairs' shares in ``block.r2`` and their effects in ``slopes``, or drop the leaf."""
    r2, slopes, width = block.r2, space.slopes, lane_count(block.r2)
    labels, weights = pointer(rows.labels, slot), pointer(rows.log_weight, slot)
    done, radial = 0, load(space.totals, _RADIAL * width)
    while done < count:
        stop = end_of_class(labels, done, count)
        own = pointer(walk.classes, labels[done] * CLASS_ROWS * width)
        unit, excess = load(own, UNIT * width), load(own, SPARE * width)
        if stop - done == LEAF:
            bound = exp(minimum(largest_term(r2, weights, done, stop) - unit, 80.0)) * LEAF
            dropped = load(own, DROPPED * width)
            if not any_above(bound, (settings.prunable_share - dropped) * _BUDGET_SHARE):
                store(own, DROPPED * width, dropped + bound)
                return False
        offset = load(space.offsets, labels[done] * width)
        for j in range(done, stop):
            store(slopes, j * width, offset)
        if values:
            given = pointer(rows.values, slot * values)
            add_product(space.by_means, values, width, given, np.intp(1), values, count, slopes)
        for j in range(done, stop):
            distance = load(r2, j * width)
            share = exp(minimum(distance * -0.5 + weights[j] - unit - excess, 1.0))
            slope = share * load(slopes, j * width)
            radial += slope * minimum(distance, 1e30)
            store(r2, j * width, share)
            store(slopes, j * width, slope)
        done = stop
    store(space.totals, _RADIAL * width, radial)
    for j in range(count, LEAF):
        store(r2, j * width, spread(r2, 0))
        store(slopes, j * width, spread(r2, 0))
    return True


@functools.partial(inner, inline="always")
def _add_penalties(rows: Jit, walk: Jit, space: Jit, slot: int, count: int) -> None:
    width, columns = lane_count(space.slopes), rows.codes.shape[2]
    for k in range(columns):
        own, codes = load(walk.ids, (1 + k) * width), pointer(rows.codes, slot * columns + k)
        total = load(space.totals, (_PENALTIES + k) * width)
        for j in range(count):
            slope = load(space.slopes, j * width)
            total -= where_differs(slope, own, spread(codes, codes[j * columns]))
        store(space.totals, (_PENALTIES + k) * width, total)


@inner
def _pull_by_products(
    block: Jit, space: Jit, x: Jit, count: int, on_queries: bool, on_points: bool, out: Jit
) -> None:
    width, dim, one = lane_count(x), block.dim, np.intp(1)
    for d in range(dim):
        for j in range(d * LEAF, (d + 1) * LEAF, width):
            store(space.points, j, (load(x, j) - block.centre[d]) * block.scale[d])
    if on_queries:
        add_product(space.slopes, count, width, space.points, one, one * LEAF, dim, space.pulls)
        total = load(space.totals, _SLOPE * width)
        for j in range(count):
            total += load(space.slopes, j * width)
        store(space.totals, _SLOPE * width, total)
    if on_points:
        add_product(space.turned, width, one * LEAF, space.centred, one, width, dim, out)
        for j in range(0, LEAF, width):
            total = spread(x, 0)
            for i in range(width):
                total += load(space.turned, i * LEAF + j)
            for at in range(j, dim * LEAF, LEAF):
                store(out, at, load(out, at) - load(space.points, at) * total)


@entry
def gradient_blocks(
    queries: Jit,
    codes: Jit,
    tree: Jit,
    rows: Jit,
    scale: Jit,
    penalties: Jit,
    settings: Jit,
    given: Jit,
    found: Jit,
    scratch: Jit,
    indices: Jit,
    id_space: Jit,
    part: int,
    first: int,
    last: int,
    stride: int,
) -> None:
    ratios = cache_line(pointer(scratch, 0))
    width, dim, values = lane_count(ratios), scale.shape[1], given.by_means.shape[2]
    slopes, step, one = pointer(ratios, (LEAF + 1) * width), CLASS_ROWS * width, np.intp(1)
    classes = pointer(slopes, 2 * LEAF * width)
    offsets = pointer(classes, settings.classes * step)
    pulls = pointer(offsets, (settings.classes + values) * width)
    totals, total_rows = pointer(pulls, dim * (3 * width + LEAF)), _PENALTIES + penalties.shape[1]
    space = _Space(
        slopes, pointer(slopes, LEAF * width), offsets, pointer(offsets, settings.classes * width),
        pulls, pointer(pulls, dim * width), pointer(pulls, 2 * dim * width),
        pointer(pulls, 3 * dim * width), totals,
    )  # fmt: skip
    block_space = pointer(totals, total_rows * width)
    blocks, zero = (settings.queries + width - 1) // width, spread(ratios, 0)
    # r2 is the plain squared distance only for the Gaussian with no penalties.
    indirect = settings.profile_stage != 0 or penalties.size > 0
    per_axis = found.widths.size > 0 and (found.widths.shape[2] > 1 or indirect)
    on_queries, on_points = found.query.size > 0, found.data.size > 0

    for task in range(first, last, stride):
        b, start = task // blocks, task % blocks * width
        block = open_block(queries, scale, b, start, settings, block_space, pointer(indices, 0))
        costs = pointer(penalties, b * penalties.shape[1])
        walk = Walk(classes, ratios, pointer(id_space, 0), costs, pointer(indices, LEAF + 4))
        start_walk(queries, codes, settings, walk, b, start)
        _gather(queries, given.log_sums, b, start, pointer(classes, UNIT * width), step, INF)
        _gather(queries, given.excess, b, start, pointer(classes, SPARE * width), step, 0.0)
        _gather(queries, given.offsets, b, start, offsets, width, 0.0)
        _gather(queries, given.by_means, b, start, space.by_means, width, 0.0)
        for c in range(settings.classes):
            # Beside an infinite sum every share is zero, as those of an empty one must be.
            height = load(classes, c * step + UNIT * width)
            store(classes, c * step + UNIT * width, _never_lowest(height))
            store(classes, c * step + TOTAL * width, zero + 1.0)
            store(classes, c * step + DROPPED * width, zero)
        for row in range(2 * dim):
            store(pulls, row * width, zero)
        for row in range(total_rows):
            store(totals, row * width, zero)
        by_products = dim >= _PRODUCT_DIMENSIONS and block.spread2 < _NARROW
        for d in range(dim):
            u = (load(block.coords, d * width) - block.centre[d]) * block.scale[d]
            store(space.centred, d * width, u)

        depth = one
        while True:
            slot, depth = next_leaf(block, tree, rows, settings, walk, b, depth)
            if slot < 0:
                break
            count = min(LEAF, settings.points - slot)
            slot += b * tree.order.shape[1]
            measure_terms(block, tree, rows, settings, walk, slot, count)
            if not _find_slopes(block, rows, settings, walk, space, slot, count, values):
                continue
            x, own_slot = pointer(tree.tiles, slot * dim), part * tree.order.size + slot
            if found.values.size and values:
                turn(block.r2, space.turned)
                out = pointer(found.values, own_slot * values)
                add_product(
                    space.turned, width, one * LEAF, space.by_means, one, width, values, out
                )
            if found.log_weights.size:
                out = pointer(found.log_weights, own_slot)
                for j in range(count):
                    out[j] += lane_sum(load(slopes, j * width))
            if found.penalties.size:
                _add_penalties(rows, walk, space, slot, count)
            if settings.profile_stage:
                for j in range(count):
                    store(slopes, j * width, load(slopes, j * width) * load(ratios, j * width))
            out = pointer(found.data, own_slot * dim)
            if on_points:
                turn(slopes, space.turned)
            if per_axis or (on_queries and not by_products):
                add_pulls(
                    slopes, count, width, block.coords, x, one * LEAF, block.scale, dim,
                    pulls, space.squares, per_axis,
                )  # fmt: skip
            if by_products and (on_queries or on_points):
                _pull_by_products(
                    block, space, x, count, on_queries and not per_axis, on_points, out
                )
            elif on_points:
                add_pulls(
                    space.turned, width, one * LEAF, x, block.coords, width, block.scale, dim,
                    out, out, width < 0,
                )  # fmt: skip

        if by_products:
            for d in range(dim):
                back = load(space.centred, d * width) * load(totals, _SLOPE * width)
                store(pulls, d * width, load(pulls, d * width) - back)
        if on_queries:
            scatter(queries, pulls, width, found.query, b, start)
        if per_axis:
            for d in range(dim):
                axis = min(d, found.widths.shape[2] - 1)
                found.widths[part, b, axis] += lane_sum(load(space.squares, d * width))
        elif found.widths.size:
            found.widths[part, b, 0] += lane_sum(load(totals, _RADIAL * width))
        for k in range(found.penalties.shape[2]):
            found.penalties[part, b, k] += lane_sum(load(totals, (_PENALTIES + k) * width))


@entry
def untile(tiled: Jit, order: Jit, out: Jit) -> None:
    """Add up the parts' (B, leaves, columns, LEAF), as (B, N, columns) in the caller's order."""
    batch, count, columns = out.shape
    size = order.size * columns
    total = pointer(tiled, 0)
    for part in range(1, len(tiled)):
        for at in range(0, size, lane_count(total)):
            store(total, at, load(total, at) + load(total, part * size + at))
    for b in range(batch):
        for slot in range(count):
            leaf = pointer(total, (b * order.shape[1] + slot - slot % LEAF) * columns + slot % LEAF)
            row = pointer(out, (b * count + order[b, slot]) * columns)
            for c in range(columns):
                row[c] = leaf[c * LEAF]
