"""The compiled loops of the lattice; the lanes run along its last axis.

``frame`` holds a placement, D numbers for each of: origin, scale, shift, the box's two corners and
the shape. Its last number says whether there are residuals.
"""

import functools
import math

import numpy as np

from torchdensity._engine.lattice.design import FAINTEST, FAINTEST_SINGLE, WIDEST_WINDOW
from torchdensity._engine.numba.lanes import (
    any_above,
    cache_line,
    choose,
    exp,
    lane_count,
    lane_sum,
    lanewise,
    load,
    load_some,
    maximum,
    minimum,
    pointer,
    prefetch,
    spread,
    store,
    widened,
    xp,
)
from torchdensity._runtime.compiling import Jit, entry, inner, specialise

# The work space starts with the numbers 0, 1, 2 and so on; rows of windows follow.
_ROW = WIDEST_WINDOW + 16
FEW_QUERIES = 16
WORK_SIZE = 8 * _ROW
# Points taken in order of position lie all over memory, so they are fetched this far ahead.
_AHEAD = 12
# Replaced in each variant.
_DIM = _LANES = 0
_MOMENTS = False


@entry
def find_extent(x: Jit, lanes: Jit) -> None:
    """The least and greatest values in each of D vectors' worth of lanes, which keep to one axis."""
    flat, low = pointer(x, 0), pointer(lanes, 0)
    width, span = lane_count(flat), lanes.shape[1]
    high, whole = pointer(low, span), x.size - x.size % span
    for start in range(0, whole, span):
        for at in range(0, span, width):
            store(low, at, minimum(load(low, at), load(flat, start + at)))
            store(high, at, maximum(load(high, at), load(flat, start + at)))
    for at in range(x.size - whole):
        low[at], high[at] = min(low[at], flat[whole + at]), max(high[at], flat[whole + at])


def _locate(
    x: Jit, residual: Jit, i: int, frame: Jit, width: int, offsets: Jit, first: Jit
) -> bool:
    """Whether the point is on the lattice; its window's first node and offset on each axis."""
    for d in range(_DIM):
        at = x[i * _DIM + d] - frame[d]
        if frame[6 * _DIM]:
            at += residual[i * _DIM + d]
        at = at * frame[_DIM + d] + frame[2 * _DIM + d]
        if not frame[3 * _DIM + d] <= at <= frame[4 * _DIM + d]:
            return False
        node = int(at + (1 - width / 2))
        first[d], offsets[d] = node, node - at
    return True


def find_bricks(
    points: Jit, width: int, shift: int, bricks: Jit, keys: Jit, work: Jit, first: int, last: int
) -> None:
    """Number each point's brick of 2^shift nodes a side, by colour first: bricks of one colour lie
    two apart, so their windows never meet. Last comes its place among the brick's 4^D parts, whose
    windows fit the fastest cache. Points off the lattice come after all the others."""
    x, residual, frame = pointer(points.x, 0), pointer(points.residual, 0), pointer(points.frame, 0)
    corner, each = pointer(points.corner, 0), 1
    for d in range(_DIM):
        each *= bricks[d]
    for i in range(first, last):
        colour, place, part = 2**_DIM, 0, 0
        if _locate(x, residual, i, frame, width, pointer(work, 0), corner):
            colour = 0
            for d in range(_DIM):
                brick, part = corner[d] >> shift, 4 * part + (corner[d] >> (shift - 2) & 3)
                colour, place = 2 * colour + (brick & 1), place * bricks[d] + (brick >> 1)
        keys[i] = (colour * each + place) * 4**_DIM + part


@entry
def sort_by_key(keys: Jit, starts: Jit, order: Jit) -> None:
    """``starts`` comes in as zeros, two more than there are keys' values."""
    for key in keys:
        starts[key + 2] += 1
    for key in range(2, len(starts)):
        starts[key] += starts[key - 1]
    for i in range(len(keys)):
        order[starts[keys[i] + 1]] = i
        starts[keys[i] + 1] += 1


def spread_bricks(
    points: Jit,
    order: Jit,
    starts: Jit,
    weights: Jit,
    decays: Jit,
    width: int,
    shift: int,
    brick: Jit,
    values: Jit,
    work: Jit,
    first: int,
    last: int,
) -> None:
    """Each run of points is summed in float64 in ``brick``, and then moved onto ``values``; both have
    three axes. With no values, the brick is the whole lattice, and keeps its sums."""
    x, residual, frame = pointer(points.x, 0), pointer(points.residual, 0), pointer(points.frame, 0)
    taps, offsets = load_some(pointer(work, 0), 0, _LANES), pointer(work, _ROW)
    windows, corner = pointer(work, 2 * _ROW), pointer(points.corner, 0)
    row, within = brick.shape[2], (1 << shift) - 1
    plane = row * brick.shape[1]
    for run in range(first, last):
        for turn in range(starts[run], starts[run + 1]):
            i = order[turn] if order.size else turn
            if turn + _AHEAD < order.size:
                coming = order[turn + _AHEAD]
                prefetch(x, coming * _DIM)
                prefetch(pointer(weights, 0), coming * (weights.size > 0))
                prefetch(pointer(decays, 0), coming * (decays.size > 1))
            if not _locate(x, residual, i, frame, width, offsets, corner):
                continue
            # Vectors that straddle two cache lines are slow to store, so start on a line.
            early = corner[_DIM - 1] & 7 if _DIM > 1 else 0
            node, decay = 0, decays[i if len(decays) > 1 else 0]
            for d in range(_DIM):
                before = early if d == _DIM - 1 else 0
                node = node * brick.shape[3 - _DIM + d] + (corner[d] & within) - before
                for j in range(0, width + before, _LANES):
                    u = taps + (j - before) + offsets[d]
                    store(windows, d * _ROW + j, exp(u * u * -decay))
            weight = weights[i] if weights.size else 1.0
            for a in range(width if _DIM == 3 else 1):
                for j in range(0, width + early, 8):
                    outer = widened(load_some(windows, (_DIM - 1) * _ROW + j, 8))
                    outer *= weight * windows[a] if _DIM == 3 else weight
                    line = pointer(brick, node + a * plane + j)
                    for b in range(width if _DIM > 1 else 1):
                        term = outer * windows[(_DIM - 2) * _ROW + b] if _DIM > 1 else outer
                        store(line, b * row, load_some(line, b * row, 8) + term)
        if not values.size or starts[run] == starts[run + 1]:
            continue
        top = corner[0] & ~within if _DIM == 3 else 0
        side = corner[_DIM - 2] & ~within if _DIM > 1 else 0
        front = corner[_DIM - 1] & ~within
        for a in range(min(brick.shape[0], values.shape[0] - top)):
            for b in range(min(brick.shape[1], values.shape[1] - side)):
                source = pointer(brick, a * plane + b * row)
                target = pointer(
                    values, ((top + a) * values.shape[1] + side + b) * values.shape[2] + front
                )
                # Lanes past the window would reach into the next brick of this colour.
                for c in range(min(within + width, values.shape[2] - front)):
                    target[c] += source[c]
                for c in range(row):
                    source[c] = 0


@lanewise
def _unless_faint(value: Jit) -> Jit:
    return xp.where(value > (FAINTEST_SINGLE if value.single else FAINTEST), value, 0.0)


@entry
def smooth_lines(values: Jit, taps: Jit, scratch: Jit, first: int, last: int) -> None:
    """Convolve (outer, length, inner) in place along its middle axis; tasks are runs of lanes."""
    line, (_, length, inner_size) = cache_line(pointer(scratch, 0)), values.shape
    width, radius, zero = lane_count(line), len(taps) // 2, spread(line, 0)
    # Along the last axis the lanes hold neighbouring nodes of one line; otherwise one node of many.
    along = inner_size == 1
    step, runs = 1 if along else width, (inner_size + width - 1) // width
    spare = pointer(line, (length + 2 * radius + 1) * step + width)
    for task in range(first, last):
        start = task % runs * width
        own = pointer(values, task // runs * length * inner_size + start)
        stride, stop = (width, length) if along else (inner_size, length * inner_size)
        low, high = length, 0
        for place, at in enumerate(range(0, stop, stride)):
            count, target = min(width, length - at if along else inner_size - start), radius * step
            target += place * width
            if count == width:
                store(line, target, load(own, at))
            else:
                store(line, target, zero)
                for lane in range(count):
                    line[target + lane] = own[at + lane]
            if any_above(load(line, target), zero):
                low, high = min(low, place), place
        reach = (radius + width - 1) // width if along else radius
        for place in range(
            max(low - reach, 0), min(high + reach + 1, (stop + stride - 1) // stride)
        ):
            centre, at = pointer(line, radius * step + place * width), place * stride
            total = zero
            for k in range(radius, 0, -1):
                total += (load(centre, k * step) + load(centre, -k * step)) * taps[radius + k]
            total = _unless_faint(total + load(centre, 0) * taps[radius])
            count = min(width, length - at if along else inner_size - start)
            if count == width:
                store(own, at, total)
            else:
                store(spare, 0, total)
                for lane in range(count):
                    own[at + lane] = spare[lane]


def gather_points(
    points: Jit,
    order: Jit,
    width: int,
    shape: Jit,
    values: Jit,
    fresh: bool,
    out: Jit,
    work: Jit,
    first: int,
    last: int,
) -> None:
    x, residual, frame = pointer(points.x, 0), pointer(points.residual, 0), pointer(points.frame, 0)
    taps, offsets = load_some(pointer(work, 0), 0, _LANES), pointer(work, _ROW)
    windows, corner, (decay, slope, curvature) = (
        pointer(work, 2 * _ROW),
        pointer(points.corner, 0),
        shape,
    )
    row, zero, inner_axis = values.shape[2], taps * 0.0, 3 * (_DIM - 2) * _ROW
    plane, columns = row * values.shape[1], 1 + 2 * _DIM * _MOMENTS
    for turn in range(first, last):
        i = order[turn] if order.size else turn
        if turn + _AHEAD < order.size:
            prefetch(x, order[turn + _AHEAD] * _DIM)
            prefetch(pointer(out, 0), order[turn + _AHEAD] * columns)
        sums, inside = (
            pointer(out, i * columns),
            _locate(x, residual, i, frame, width, offsets, corner),
        )
        for column in range(columns if fresh else 0):
            sums[column] = choose(inside, 0.0, math.nan)
        if not inside:
            continue
        node = 0
        for d in range(_DIM):
            node = node * values.shape[3 - _DIM + d] + corner[d]
        for d in range(_DIM - 1):
            for j in range(0, width, _LANES):
                u = taps + offsets[d] + j
                window, u = exp(u * u * -decay), u * slope
                store(windows, 3 * d * _ROW + j, window)
                if _MOMENTS:
                    store(windows, (3 * d + 1) * _ROW + j, window * u)
                    store(windows, (3 * d + 2) * _ROW + j, window * (u * u + curvature))
        for j in range(0, width, _LANES):
            total = outer_first = outer_second = inner_first = inner_second = zero
            for a in range(width if _DIM == 3 else 1):
                plain = once = twice = zero
                for b in range(width if _DIM > 1 else 1):
                    line = load_some(pointer(values, node + j), a * plane + b * row, _LANES)
                    plain += line * windows[inner_axis + b] if _DIM > 1 else line
                    if _MOMENTS and _DIM > 1:
                        once += line * windows[inner_axis + _ROW + b]
                        twice += line * windows[inner_axis + 2 * _ROW + b]
                weight = windows[a] if _DIM == 3 else np.float32(1)
                total += plain * weight
                inner_first, inner_second = (
                    inner_first + once * weight,
                    inner_second + twice * weight,
                )
                if _MOMENTS and _DIM == 3:
                    outer_first += plain * windows[_ROW + a]
                    outer_second += plain * windows[2 * _ROW + a]
            u = taps + offsets[_DIM - 1] + j
            window, u = exp(u * u * -decay), u * slope
            sums[0] += lane_sum(total * window)
            if _MOMENTS:
                sums[_DIM] += lane_sum(total * window * u)
                sums[2 * _DIM] += lane_sum(total * window * (u * u + curvature))
            if _MOMENTS and _DIM > 1:
                sums[_DIM - 1] += lane_sum(inner_first * window)
                sums[2 * _DIM - 1] += lane_sum(inner_second * window)
            if _MOMENTS and _DIM == 3:
                sums[1] += lane_sum(outer_first * window)
                sums[4] += lane_sum(outer_second * window)


@entry
def mark_near(
    x: Jit, log_weight: Jit, stretch: Jit, scale: Jit, queries: Jit, margin: float, near: Jit
) -> None:
    """Mark the points whose terms come within ``margin`` nats of the best so far, for any of the
    queries (D, FEW_QUERIES)."""
    lanes, dim = pointer(queries, 0), x.shape[1]
    zero = load_some(lanes, 0, FEW_QUERIES) * 0.0
    lowest = zero - math.inf
    for i in range(len(x)):
        r2 = zero
        for d in range(dim):
            u = (load_some(lanes, d * FEW_QUERIES, FEW_QUERIES) - x[i, d]) * scale[d]
            r2 += u * u
        term = r2 * (stretch[i] * -0.5 if stretch.size else -0.5)
        term += log_weight[i] if log_weight.size else 0.0
        if any_above(term, lowest):
            # The factor covers the rounding of terms far out in the tails.
            near[i], lowest = True, maximum(minimum(term, term * 1.00001) - margin, lowest)


@functools.cache
def variant(loop: Jit, dim: int, itemsize: int, moments: bool = False) -> Jit:
    lanes = 16 if dim > 1 and itemsize == 4 else 8
    scope = {"_DIM": dim, "_LANES": lanes, "_MOMENTS": moments}
    locate = inner(specialise(_locate, **scope))
    return entry(specialise(loop, **scope, _locate=locate), f"{dim}_{lanes}_{int(moments)}")
