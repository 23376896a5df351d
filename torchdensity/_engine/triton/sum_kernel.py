"""The Triton kernel sum: a program takes one block of queries through its list of point groups."""

from typing import Any

import triton
import triton.language as tl

from torchdensity._engine import columns
from torchdensity._engine.triton.distances import (
    by_differences,
    by_product,
    centred_axes,
    centred_axis,
    displacement,
    locate,
    per_point,
    per_query,
    point_axes,
    query_run,
    shifted,
    split_product,
    split_tf32,
)

LOG2_E = tl.constexpr(1.4426950408889634)
INF = tl.constexpr(float("inf"))
LOG_UNIT, TOTAL, MASS = (tl.constexpr(c) for c in (columns.LOG_UNIT, columns.TOTAL, columns.MASS))
SLOPE, RADIAL, FIRST = (tl.constexpr(c) for c in (columns.SLOPE, columns.RADIAL, columns.FIRST))
WITH_FIRST = tl.constexpr(int(columns.Moments.FIRST))
WITH_SECOND = tl.constexpr(int(columns.Moments.SECOND))
# How distances are found. The last two fall back on the first wherever they would be inexact.
DIFFERENCES, CENTRED, PRODUCT = (tl.constexpr(method) for method in range(3))


@triton.jit
def _add_terms(
    r2: tl.tensor,
    sums: tl.tuple,
    own: tl.tuple,
    values: tl.tuple,
    at: tl.tensor,
    SPEC: tl.constexpr,
) -> Any:
    """Add a tile to the running sums, in base 2; also returns the slopes and the change of unit."""
    unit, total, lost, mass, slope_sum, radial = sums
    own_stretch, own_ids = own
    log_weight, sign, stretch, ids = values
    if SPEC.stretched:
        both = per_query(own_stretch, SPEC) * per_point(tl.load(stretch + at), SPEC)
        r2 *= both
    weight = per_point(tl.load(log_weight + at), SPEC)
    edge = tl.full((1, 1), SPEC.edge, r2.dtype)  # A bare number would be rounded to float32.
    if SPEC.gaussian:
        term = r2 * (-0.5 * LOG2_E) + weight
    elif SPEC.compact:
        term = tl.where(r2 > edge, -INF, weight)
    else:
        term = SPEC.exponent(r2) * LOG2_E + weight
    if SPEC.excluding:
        term = tl.where(per_query(own_ids, SPEC) == per_point(tl.load(ids + at), SPEC), -INF, term)
    peak = tl.maximum(unit, tl.max(term, SPEC.point_axis))
    shrink = tl.exp2(unit - peak)
    size = tl.exp2(term - per_query(peak, SPEC))
    # Pairs that count for nothing must still give finite factors: zero times infinity is NaN.
    r2 = tl.where(r2 < edge, r2, edge)
    value = size * SPEC.shape(r2)
    slope = size
    if SPEC.moments:
        mass = mass * shrink + tl.sum(value * tl.minimum(r2, 1.0), SPEC.point_axis)
        signs = per_point(tl.load(sign + at), SPEC)
        value *= signs
        slope = size * signs * SPEC.slope(r2)
        radial = radial * shrink + tl.sum(slope * r2, SPEC.point_axis)
        if SPEC.stretched:
            slope *= both
        slope_sum = slope_sum * shrink + tl.sum(slope, SPEC.point_axis)
    # Compensated, so that millions of like terms do not drift.
    before, added = total * shrink, tl.sum(value, SPEC.point_axis) - lost * shrink
    total = before + added
    return (peak, total, (total - before) - added, mass, slope_sum, radial), slope, shrink


@triton.jit
def _update(address: tl.tensor, shrink: tl.tensor, added: tl.tensor) -> None:
    tl.store(address, tl.load(address) * shrink + added)


@triton.jit
def _moments_by_differences(
    pair: tl.tuple, slope: tl.tensor, shrink: tl.tensor, out: tl.tensor, SPEC: tl.constexpr
) -> None:
    stride = pair[2]
    for d in range(SPEC.dim):
        u = displacement(pair, d, SPEC)
        _update(out + (FIRST + d) * stride, shrink, tl.sum(slope * u, SPEC.point_axis))
        if SPEC.moments == WITH_SECOND:
            _update(
                out + (FIRST + SPEC.dim + d) * stride,
                shrink,
                tl.sum(slope * u * u, SPEC.point_axis),
            )


@triton.jit
def _moments_by_product(
    pair: tl.tuple,
    centre: tl.tensor,
    centred: tl.tensor,
    slope: tl.tensor,
    shrink: tl.tensor,
    out: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Only for trusted tiles, whose pairs are too far apart for positions to cancel."""
    weight, slopes = tl.sum(slope, 1)[:, None], split_tf32(slope)
    for start in range(0, SPEC.dim, 16):
        q = centred_axes(pair, centre, start, 16, SPEC)
        leading, rest = point_axes(centred, start, 16, SPEC)
        x = tl.trans(leading + rest)
        d = start + tl.arange(0, 16)[None, :]
        address = out[:, None] + (FIRST + d) * pair[2]
        pulled = split_product(slopes, split_tf32(x))
        first = pulled - q * weight
        tl.store(address, tl.load(address, d < SPEC.dim) * shrink[:, None] + first, d < SPEC.dim)
        if SPEC.moments == WITH_SECOND:
            second = split_product(slopes, split_tf32(x * x)) - q * (pulled + first)
            address += SPEC.dim * pair[2]
            tl.store(
                address, tl.load(address, d < SPEC.dim) * shrink[:, None] + second, d < SPEC.dim
            )


@triton.jit
def _centred_group(
    pair: tl.tuple,
    centre: tl.tensor,
    centred: tl.tensor,
    sums: tl.tuple,
    own: tl.tuple,
    values: tl.tuple,
    at: tl.tensor,
    SPEC: tl.constexpr,
) -> Any:
    """A group narrow enough that coordinates scaled about its centre keep all the digits needed."""
    own_axes = ()
    for d in tl.static_range(SPEC.dim):
        own_axes += (centred_axis(pair, centre, d, SPEC),)  # type: ignore[assignment]
    for step in range(0, SPEC.group, SPEC.columns):
        r2 = tl.zeros((SPEC.columns, SPEC.rows), sums[0].dtype)
        for d in tl.static_range(SPEC.dim):
            x = tl.load(centred + d * pair[5] + at + step)
            u = x[:, None] - own_axes[d][None, :]
            r2 += u * u
        sums, _, _ = _add_terms(r2, sums, own, values, at + step, SPEC)
    return sums


@triton.jit
def _exact_group(
    pair: tl.tuple,
    sums: tl.tuple,
    own: tl.tuple,
    values: tl.tuple,
    at: tl.tensor,
    out: tl.tensor,
    SPEC: tl.constexpr,
) -> Any:
    for step in range(0, SPEC.group, SPEC.columns):
        tile = shifted(pair, at + step)
        r2 = by_differences(tile, SPEC)
        sums, slope, shrink = _add_terms(r2, sums, own, values, at + step, SPEC)
        if SPEC.moments >= WITH_FIRST:
            _moments_by_differences(tile, slope, shrink, out, SPEC)
            tl.debug_barrier()
    return sums


@triton.jit
def _product_group(
    pair: tl.tuple,
    centre: tl.tensor,
    centred: tl.tensor,
    norms: tl.tensor,
    widest: tl.tensor,
    sums: tl.tuple,
    own: tl.tuple,
    values: tl.tuple,
    at: tl.tensor,
    out: tl.tensor,
    SPEC: tl.constexpr,
) -> Any:
    first_run = query_run(pair, centre, 0, SPEC)
    for step in range(0, SPEC.group, SPEC.columns):
        here = at + step
        tile = centred + here * (2 * SPEC.padded_dim)
        r2, trusted = by_product(pair, centre, first_run, tile, norms + here, widest, SPEC)
        if not trusted:
            r2 = by_differences(shifted(pair, here), SPEC)
        sums, slope, shrink = _add_terms(r2, sums, own, values, here, SPEC)
        if SPEC.moments >= WITH_FIRST:
            if trusted:
                _moments_by_product(pair, centre, tile, slope, shrink, out, SPEC)
            else:
                _moments_by_differences(shifted(pair, here), slope, shrink, out, SPEC)
            # The two routes share the rows among threads differently.
            tl.debug_barrier()
    return sums


@triton.jit(do_not_specialize=["blocks", "groups", "splits"])
def sum_kernel(
    q: tl.tensor,
    q_residual: tl.tensor,
    q_stretch: tl.tensor,
    q_ids: tl.tensor,
    x: tl.tensor,
    x_residual: tl.tensor,
    log_weight: tl.tensor,
    sign: tl.tensor,
    stretch: tl.tensor,
    ids: tl.tensor,
    centres: tl.tensor,
    centred: tl.tensor,
    norms: tl.tensor,
    widest: tl.tensor,
    scale: tl.tensor,
    order: tl.tensor,
    remaining: tl.tensor,
    out: tl.tensor,
    blocks: tl.tensor,
    groups: tl.tensor,
    splits: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Both sets are padded to whole blocks and groups, so nothing needs a mask."""
    task, split, b, queries, points, rows = locate(blocks, groups, splits, SPEC)
    q_at, x_at = b * SPEC.dim * queries + rows, b * SPEC.dim * points
    pair = (
        q + q_at,
        q_residual + q_at,
        queries,
        x + x_at,
        x_residual + x_at,
        points,
        scale + b * SPEC.dim,
    )
    values = (log_weight + b * points, sign + b * points, stretch + b * points, ids + b * points)
    out += (b * splits + split) * SPEC.outputs * queries + rows
    centred += b * (2 * SPEC.padded_dim if SPEC.method == PRODUCT else SPEC.dim) * points

    zero = tl.zeros((SPEC.rows,), out.dtype.element_ty)
    own_stretch = tl.load(q_stretch + b * queries + rows) if SPEC.stretched else zero
    own = (own_stretch, tl.load(q_ids + b * queries + rows) if SPEC.excluding else zero)
    sums = (zero + SPEC.empty_unit, zero, zero, zero, zero, zero)
    visit = split
    while visit < groups:
        group = tl.load(order + task * groups + visit) if SPEC.scheduled else visit
        at = group * SPEC.group + tl.arange(0, SPEC.columns)
        centre = centres + (b * groups + group) * SPEC.dim
        if SPEC.method == PRODUCT:
            radius2 = tl.load(widest + b * groups + group)
            sums = _product_group(
                pair, centre, centred, norms + b * points, radius2, sums, own, values, at, out, SPEC
            )
        elif SPEC.method == CENTRED:
            if tl.load(widest + b * groups + group) < SPEC.narrow:
                sums = _centred_group(pair, centre, centred, sums, own, values, at, SPEC)
            else:
                sums = _exact_group(pair, sums, own, values, at, out, SPEC)
        else:
            sums = _exact_group(pair, sums, own, values, at, out, SPEC)
        visit += splits
        if SPEC.scheduled:
            least = tl.min(sums[0] + tl.log2(sums[3] if SPEC.moments else sums[1]), 0)
            rest = tl.load(remaining + task * groups + visit, visit < groups, 0.0)
            visit = tl.where((rest - SPEC.log_prunable_share) * LOG2_E <= least, groups, visit)

    tl.store(out + LOG_UNIT * queries, sums[0] * (1 / LOG2_E))
    tl.store(out + TOTAL * queries, sums[1])
    if SPEC.moments:
        tl.store(out + MASS * queries, sums[3])
        tl.store(out + SLOPE * queries, sums[4])
        tl.store(out + RADIAL * queries, sums[5])
