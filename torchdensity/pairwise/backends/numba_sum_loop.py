"""The compiled kernel sum: each block of queries walks the tree of points, nearest nodes first."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from torchdensity.kernels import KERNELS, rebind
from torchdensity.pairwise.backends.numba_cache import entry, inner, specialise
from torchdensity.pairwise.backends.numba_distances import (
    INF,
    exclude_pairs,
    gap_to_node,
    measure_leaf,
    open_block,
    push_children,
    scratch_size,
)
from torchdensity.pairwise.backends.numba_lanes import (
    accumulate,
    any_above,
    cache_line,
    exp,
    keep_alive,
    lanewise,
    load,
    maximum,
    minimum,
    pointer,
    spread,
    store,
    xp,
)
from torchdensity.pairwise.backends.numba_tree import LEAF, MAX_DEPTH, Array
from torchdensity.pairwise.problem import FIRST, LOG_UNIT, MASS, RADIAL, SLOPE, TOTAL, Moments

# A sum changes its unit only when a term outgrows it by this many nats, which is rare.
_HEADROOM = 16.0
# A node is skipped if it would use at most this share of what a query may still drop.
_BUDGET_SHARE = 1 / 8
_WITH_FIRST, _WITH_SECOND = int(Moments.FIRST), int(Moments.SECOND)

# Bound for each variant by sum_loop.
log_term: Any = None
factors: Any = None
with_moments = False


class Values(NamedTuple):
    """Per-point inputs in tree order; an empty array means none."""

    residual: Array
    ids: Array
    stretch: Array
    log_weight: Array
    sign: Array
    node_log_weight: Array  # of all the points under each node
    node_stretch: Array  # the least under each node


class Settings(NamedTuple):
    width: int
    moments: int
    points: int
    queries: int
    prunable_share: float
    edge: float
    empty_unit: float
    stretched: bool
    max_norm: bool
    product: bool
    share: float
    slack: float
    floor: float


@entry
def bound_weights(tree: Any, values: Any, count: int) -> None:
    for b in range(len(tree.leaves)):
        for node in range(tree.leaves.shape[1] - 1, -1, -1):
            if tree.leaves[b, node] == 1:
                start = tree.first_leaf[b, node] * LEAF
                heaviest, least = -INF, INF
                for slot in range(start, start + LEAF):
                    heaviest = max(heaviest, values.log_weight[b, slot])
                    least = min(least, values.stretch[b, slot])
                total = heaviest + math.log(min(LEAF, count - start))
            else:
                left, right = node + 1, node + 2 * tree.leaves[b, node + 1]
                total = np.logaddexp(values.node_log_weight[b, left], values.node_log_weight[b, right])
                least = min(values.node_stretch[b, left], values.node_stretch[b, right])
            values.node_log_weight[b, node], values.node_stretch[b, node] = total, least


@functools.cache
def _formulas(name: str) -> tuple[Any, Any]:
    kernel = KERNELS[name]
    exponent, shape, slope = (rebind(f, xp) for f in (kernel.exponent, kernel.shape, kernel.slope))

    def log_term(r2: Any, log_weight: Any, edge: Any) -> Any:
        value = exponent(r2) + log_weight
        return xp.where(r2 > edge, -INF, value) if kernel.compact else value

    def factors(r2: Any, edge: Any) -> Any:
        # Pairs that count for nothing must still give finite factors: zero times infinity is NaN.
        r2 = xp.minimum(r2, edge)
        return shape(r2), slope(r2), r2

    return lanewise(log_term), lanewise(factors, results=3)


@inner
def _add_moments(
    block: Any, x: Any, x_residual: Any, slopes: Any, count: int, sums: Any, second: bool
) -> None:
    """Weighted displacements from the chosen rows, by differences: positions would cancel."""
    width, dim, zero = block.width, block.dim, spread(x, 0)
    for d in range(0, dim, 2):
        e = min(d + 1, dim - 1)
        q_d, q_e = load(block.coords, d * LEAF), load(block.coords, e * LEAF)
        first_d = first_e = second_d = second_e = zero
        for k in range(count):
            j = block.rows[k]
            slope = load(slopes, k * width)
            u, v = x[d * LEAF + j] - q_d, x[e * LEAF + j] - q_e
            if block.has_residual:
                u += x_residual[d * LEAF + j] - load(block.residual, d * LEAF)
                v += x_residual[e * LEAF + j] - load(block.residual, e * LEAF)
            if second:
                pull_u, pull_v = slope * block.scale[d] * u, slope * block.scale[e] * v
                first_d, first_e = first_d + pull_u, first_e + pull_v
                second_d, second_e = second_d + pull_u * u, second_e + pull_v * v
            else:
                first_d, first_e = first_d + slope * u, first_e + slope * v
        if second:
            accumulate(sums, (FIRST + dim + d) * width, second_d * block.scale[d])
            if e > d:
                accumulate(sums, (FIRST + dim + e) * width, second_e * block.scale[e])
        else:
            first_d, first_e = first_d * block.scale[d], first_e * block.scale[e]
        accumulate(sums, (FIRST + d) * width, first_d)
        if e > d:
            accumulate(sums, (FIRST + e) * width, first_e)


def _add_leaf(
    block: Any,
    settings: Any,
    log_weight: Any,
    sign: Any,
    stretch: Any,
    count: int,
    unit: Any,
    negligible: Any,
    slopes: Any,
) -> Any:
    """One leaf's sums in the given unit, and its largest log term, which shows if they overflowed."""
    width, edge = block.width, spread(slopes, settings.edge)
    peak = spread(slopes, -INF)
    total = mass = slope_sum = radial = spread(slopes, 0)
    kept = 0
    for j in range(count):
        r2 = load(block.r2, j * width)
        term = log_term(r2, log_weight[j], edge)
        peak = maximum(peak, term)
        size = exp(term - unit)
        shape, slope, r2 = factors(r2, edge)
        if with_moments:
            mass += size * shape * minimum(r2, 1.0)
            block.rows[kept] = j
            matters = any_above(size, negligible)
            size *= sign[j]
            slope *= size
            radial += slope * r2
            slope *= stretch[j]
            slope_sum += slope
            store(slopes, kept * width, slope)
            kept += matters
        total += size * shape
    return peak, total, mass if with_moments else total, slope_sum, radial, kept


def _sum_blocks(
    queries: Any,
    query_values: Any,
    tree: Any,
    values: Any,
    scale: Any,
    settings: Any,
    out: Any,
    first: int,
    last: int,
) -> None:
    width, columns, dim = settings.width, out.shape[2], scale.shape[1]
    scratch = np.empty(scratch_size(dim, width) + (LEAF + 1) * width, scale.dtype)
    indices = np.empty(LEAF + 4 + MAX_DEPTH, np.int32)
    wide = np.empty((columns + 1, width), np.float64)
    slopes, sums = cache_line(pointer(scratch, 0)), pointer(wide, 0)
    stack = pointer(indices, LEAF + 4)
    blocks = (settings.queries + width - 1) // width
    zero = spread(slopes, 0)
    for task in range(first, last):
        b, start = task // blocks, task % blocks * width
        block = open_block(
            queries, query_values.residual, scale, b, start, settings,
            pointer(slopes, LEAF * width), pointer(indices, 0),
        )  # fmt: skip
        query_slot = b * queries.order.shape[1] + start
        own_stretch = load(pointer(query_values.stretch, query_slot), 0)
        for i in range(columns * width):
            sums[i] = 0
        unit, mass, dropped = spread(slopes, settings.empty_unit), zero, zero
        exact_streak, depth = 0, 1
        stack[0] = 0
        while depth:
            depth -= 1
            node = stack[depth]
            useful, gap2 = gap_to_node(block, tree, b, node)
            if useful:
                gap2 *= own_stretch * values.node_stretch[b, node]
                bound = log_term(gap2, values.node_log_weight[b, node], settings.edge)
                bound = exp(minimum(bound - unit, 80.0))
                allowance = (mass * settings.prunable_share - dropped) * _BUDGET_SHARE
                if not any_above(bound, maximum(allowance, 0.0)):
                    dropped += bound
                    continue
            if tree.leaves[b, node] > 1:
                depth = push_children(block, tree, b, node, stack, depth)
                continue

            slot = tree.first_leaf[b, node] * LEAF
            count = min(LEAF, settings.points - slot)
            slot += b * tree.order.shape[1]
            x, x_residual = pointer(tree.tiles, slot * dim), pointer(values.residual, slot * dim)
            stretch = pointer(values.stretch, slot)
            # After a leaf that the product could not serve, its neighbours are unlikely to differ.
            product = settings.product and exact_streak == 0
            exact = measure_leaf(block, x, x_residual, count, settings, product)
            exact_streak = 4 if product and 2 * exact > count else max(exact_streak - 1, 0)
            if settings.stretched:
                for j in range(count):
                    r2 = load(block.r2, j * width)
                    store(block.r2, j * width, r2 * own_stretch * stretch[j])
            if values.ids.size:
                own_ids = pointer(query_values.ids, query_slot)
                exclude_pairs(block, own_ids, pointer(values.ids, slot), count)

            while True:
                peak, total, leaf_mass, slope, radial, kept = _add_leaf(
                    block, settings, pointer(values.log_weight, slot), pointer(values.sign, slot),
                    stretch, count, unit, mass * (settings.prunable_share / settings.points), slopes,
                )  # fmt: skip
                if not any_above(peak - unit, spread(slopes, _HEADROOM)):
                    break
                shrink = exp(unit - maximum(unit, peak))
                unit, mass, dropped = maximum(unit, peak), mass * shrink, dropped * shrink
                store(slopes, 0, shrink)
                for column in range(columns):
                    for lane in range(width):
                        sums[column * width + lane] *= slopes[lane]
            mass += leaf_mass
            accumulate(sums, TOTAL * width, total)
            if with_moments:
                accumulate(sums, SLOPE * width, slope)
                accumulate(sums, RADIAL * width, radial)
                if kept and settings.moments >= _WITH_FIRST:
                    second = settings.moments == _WITH_SECOND
                    _add_moments(block, x, x_residual, slopes, kept, sums, second)

        store(slopes, 0, unit)
        store(slopes, width, mass)
        for lane in range(min(width, settings.queries - start)):
            row = queries.order[b, start + lane]
            out[b, row, LOG_UNIT], out[b, row, TOTAL] = slopes[lane], wide[TOTAL, lane]
            if with_moments:
                out[b, row, MASS] = slopes[width + lane]
                for column in range(SLOPE, columns):
                    factor = 1 if column == RADIAL else query_values.stretch[b, start + lane]
                    out[b, row, column] = wide[column, lane] * factor
    keep_alive(scratch, indices, wide)



@functools.cache
def sum_loop(name: str, moments: bool) -> Any:
    """The loop for one kernel; it compiles when first called with each float type."""
    scope = dict(zip(("log_term", "factors"), _formulas(name), strict=True), with_moments=moments)
    scope["_add_leaf"] = inner(specialise(_add_leaf, scope), inline="always")
    return entry(specialise(_sum_blocks, scope), f"{name}_{int(moments)}")
