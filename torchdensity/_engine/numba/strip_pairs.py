"""Measuring listed runs of points against a group of queries; these loops vary with the kernel.

A list of points has rows for u, v and the weight. ``sums`` has the blocks' sums, then each part's
totals of powers.
"""

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from torchdensity._engine.lattice.strips import QUERIES_IN_BLOCK as BLOCK
from torchdensity._engine.numba import strip_groups as layout
from torchdensity._engine.numba.lanes import (
    accumulate,
    lane_sum,
    lanewise,
    load_some,
    maximum,
    pointer,
    store,
    widened,
    xp,
)
from torchdensity._engine.numba.strip_groups import LIST, QUARTER, SIFTS, store_where_negative
from torchdensity._engine.numba.strip_points import RUN, WEIGHT, X_RESIDUAL, Y_RESIDUAL, X, Y
from torchdensity._runtime.compiling import Jit, cgutils

POWERS, MOST_POWERS = layout.BLOCKS * BLOCK, 28
SUMS_SIZE = POWERS + layout.PARTS * MOST_POWERS
# Covers the rounding of positions, and the slack that keeps a point on the edge inside.
MARGIN = 1e-5
_NOWHERE = 1e3
# Replaced in each variant.
_term: Jit = None
_square: Jit = None
_sift: Jit = None
_add_pairs: Jit = None
_RESIDUALS = _WEIGHTED = False
_LANES = _DEGREE = 0


def add_by_differences(queries: Jit, runs: Jit, listed: Jit, count: int, sums: Jit) -> int:
    """Subtracting first keeps a point that lies exactly on the edge inside, as the exact path does."""
    x, y = load_some(queries, X * BLOCK, BLOCK), load_some(queries, Y * BLOCK, BLOCK)
    x_scale, y_scale, edge = queries[layout.X_SCALE], queries[layout.Y_SCALE], queries[layout.EDGE]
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


@intrinsic
def _accumulators(context: Jit) -> Jit:
    """Room on the stack, which the compiler turns into registers once the loops are unrolled."""

    def generate(context: Jit, builder: Jit, signature: Jit, values: Jit) -> Jit:
        element = context.get_value_type(types.float64)
        return cgutils.alloca_once(builder, element, size=MOST_POWERS * RUN)

    return types.CPointer(types.float64)(), generate


@lanewise
def _unless_weightless(u: Jit, weight: Jit) -> Jit:
    return xp.where(weight > 0.0, u, _NOWHERE)


@lanewise
def _absolute(x: Jit) -> Jit:
    bits = x.cast(ir.IntType(width := 32 if x.single else 64))
    return bits.emit("and_", bits, 2 ** (width - 1) - 1).cast(x.value.type.element)


@lanewise
def _unless_negative(key: Jit, other: Jit) -> Jit:
    return xp.where(other < 0.0, key.like(1.0), key)


def sift(group: Jit, part: int, points: Jit, count: int, doubtful: Jit, sums: Jit) -> int:
    """Total the powers of the points inside the edge for all the part; returns how many are in doubt."""
    box, inside = pointer(group, layout.BOXES + 4 * part), pointer(group, layout.LISTS + 9 * LIST)
    zero = load_some(group, WEIGHT * BLOCK, _LANES)
    left, right, bottom, top = zero + box[0], zero + box[1], zero + box[2], zero + box[3]
    x, y = (left + right) * 0.5, (bottom + top) * 0.5
    half_width, half_height = (right - left) * 0.5, (top - bottom) * 0.5
    sure, kept, within = zero + group[layout.SURE], 0, 0
    store(points, count, zero + _NOWHERE)
    store(points, LIST + count, zero)
    for j in range(0, count, _LANES):
        u, v = load_some(points, j, _LANES), load_some(points, LIST + j, _LANES)
        across, up = _absolute(u - x), _absolute(v - y)
        a, b = across + half_width, up + half_height
        farthest = (a * a - sure) + b * b
        a, b = maximum(across - half_width, 0.0), maximum(up - half_height, 0.0)
        nearest = _unless_negative((a * a - (1 + MARGIN)) + b * b, farthest)
        if _WEIGHTED:
            weight = load_some(points, 2 * LIST + j, _LANES)
            store_where_negative(doubtful, 2 * LIST + kept, weight, nearest)
            store_where_negative(inside, 2 * LIST + within, weight, farthest)
        store_where_negative(doubtful, LIST + kept, v, nearest)
        store_where_negative(inside, LIST + within, v, farthest)
        kept += store_where_negative(doubtful, kept, u, nearest)
        within += store_where_negative(inside, within, u, farthest)
    if not within:
        return kept
    for row in range(3):
        store(inside, row * LIST + within, zero)
    totals, none = _accumulators(), widened(load_some(group, WEIGHT * BLOCK, RUN))
    for m in range((_DEGREE + 1) * (_DEGREE + 2) // 2):
        store(totals, m * RUN, none)
    for j in range(0, within, RUN):
        s, t = widened(load_some(inside, j, RUN)), widened(load_some(inside, LIST + j, RUN))
        start = widened(load_some(inside, 2 * LIST + j, RUN)) if _WEIGHTED else none + 1.0
        for row in range(_DEGREE + 1):
            term, first = start, row * (2 * _DEGREE + 3 - row) // 2
            for m in range(_DEGREE + 1):
                if m + row <= _DEGREE:
                    store(
                        totals, (first + m) * RUN, load_some(totals, (first + m) * RUN, RUN) + term
                    )
                    term *= s
            start *= t
    powers = pointer(sums, POWERS + part * MOST_POWERS)
    powers[0] += lane_sum(load_some(totals, 0, RUN)) if _WEIGHTED else within
    for m in range(1, (_DEGREE + 1) * (_DEGREE + 2) // 2):
        powers[m] += lane_sum(load_some(totals, m * RUN, RUN))
    return kept


def add_pairs(group: Jit, b: int, points: Jit, count: int, sums: Jit) -> None:
    """Of a power of 1 - r2. About the block's first query, products lose nothing."""
    block, packed = (
        pointer(group, b * layout.ROWS * BLOCK),
        pointer(group, layout.LISTS + 12 * LIST),
    )
    x_centre, y_centre, edge = block[layout.U * BLOCK], block[layout.V * BLOCK], group[layout.EDGE]
    for j in range(0, count, _LANES):
        u = load_some(points, j, _LANES) - x_centre
        v = load_some(points, LIST + j, _LANES) - y_centre
        store(packed, j, u)
        store(packed, LIST + j, v)
        store(packed, 2 * LIST + j, u * u + v * v)
    # An odd count is made even with a point out of reach.
    packed[count], packed[LIST + count], packed[2 * LIST + count] = 0, 0, _NOWHERE
    points[2 * LIST + count] = 0
    x = load_some(block, layout.U * BLOCK, BLOCK) - x_centre
    y = load_some(block, layout.V * BLOCK, BLOCK) - y_centre
    own, x, y = 1.0 - (x * x + y * y), x * 2.0, y * 2.0
    even = odd = load_some(block, WEIGHT * BLOCK, BLOCK)
    # Multiplying by a 1 that the compiler cannot see moves the additions to the less busy units.
    one = edge / edge
    for pair in range((count + 1) // 2):
        for j in range(2):
            point = pointer(packed, 2 * pair + j)
            rest = maximum((own - point[2 * LIST]) + x * point[0] + y * point[LIST], 0.0)
            term = rest * points[2 * LIST + 2 * pair + j] if _WEIGHTED else rest
            for _ in range(_DEGREE // 2 - 1):
                term *= rest
            even, odd = odd, even + (term * one if _DEGREE == 2 and j and not _WEIGHTED else term)
    accumulate(sums, b * BLOCK, even + odd)


def add_by_products(group: Jit, runs: Jit, listed: Jit, count: int, sums: Jit) -> int:
    points = pointer(group, layout.LISTS)
    for k in range(count):
        run = pointer(runs, listed[k] * (5 if _RESIDUALS else 3) * RUN)
        u = load_some(run, X * RUN, RUN) - group[X * BLOCK]
        v = load_some(run, Y * RUN, RUN) - group[Y * BLOCK]
        if _RESIDUALS:
            u += load_some(run, X_RESIDUAL * RUN, RUN)
            v += load_some(run, Y_RESIDUAL * RUN, RUN)
        weight = load_some(run, WEIGHT * RUN, RUN)
        store(points, k * RUN, _unless_weightless(u * group[layout.X_SCALE], weight))
        store(points, LIST + k * RUN, v * group[layout.Y_SCALE])
        store(points, 2 * LIST + k * RUN, weight)
    if not SIFTS:
        _add_pairs(group, 0, points, count * RUN, sums)
        return 0
    blocks, quarter, own = (
        int(group[layout.USED_BLOCKS]),
        pointer(points, 3 * LIST),
        pointer(points, 6 * LIST),
    )
    for first in range(0, blocks, QUARTER):
        some = _sift(group, layout.BLOCKS + first // QUARTER, points, count * RUN, quarter, sums)
        for b in range(first, min(first + QUARTER, blocks) if some else 0):
            _add_pairs(group, b, own, _sift(group, b, quarter, some, own, sums), sums)
    return 0
