"""Squared distances from a block of queries to a tile of points, for the Triton kernels.

Coordinates are stored axis by axis: a pointer steps by its ``stride`` from one axis to the next.
"""

from typing import Any

import triton
import triton.language as tl

UNROLLED_DIMENSIONS = tl.constexpr(8)


@triton.jit
def locate(blocks: tl.tensor, groups: tl.tensor, splits: tl.tensor, SPEC: tl.constexpr) -> Any:
    """This program's block, split and batch element, the padded sizes, and its rows; all 64-bit."""
    program = tl.program_id(0).to(tl.int64)
    task = program // splits
    queries, points = blocks.to(tl.int64) * SPEC.rows, groups.to(tl.int64) * SPEC.group
    rows = task % blocks * SPEC.rows + tl.arange(0, SPEC.rows)
    return task, program % splits, task // blocks, queries, points, rows


@triton.jit
def per_query(values: tl.tensor, SPEC: tl.constexpr) -> Any:
    return tl.expand_dims(values, SPEC.point_axis)


@triton.jit
def per_point(values: tl.tensor, SPEC: tl.constexpr) -> Any:
    return tl.expand_dims(values, 1 - SPEC.point_axis)


@triton.jit
def shifted(pair: tl.tuple, at: tl.tensor) -> Any:
    return pair[0], pair[1], pair[2], pair[3] + at, pair[4] + at, pair[5], pair[6]


@triton.jit
def displacement(pair: tl.tuple, d: tl.tensor, SPEC: tl.constexpr) -> Any:
    """Scaled x - q along one axis: subtract first, then scale."""
    q, q_residual, q_stride, x, x_residual, x_stride, scale = pair
    q_at, x_at = d * q_stride, d * x_stride
    u = per_point(tl.load(x + x_at), SPEC) - per_query(tl.load(q + q_at), SPEC)
    if SPEC.residual:
        u += per_point(tl.load(x_residual + x_at), SPEC) - per_query(
            tl.load(q_residual + q_at), SPEC
        )
    return u * tl.load(scale + d)


@triton.jit
def _with_axis(r2: tl.tensor, u: tl.tensor, SPEC: tl.constexpr) -> Any:
    return tl.maximum(r2, u * u) if SPEC.max_norm else r2 + u * u


@triton.jit
def by_differences(pair: tl.tuple, SPEC: tl.constexpr) -> Any:
    u = displacement(pair, 0, SPEC)
    r2 = u * u
    if SPEC.dim <= UNROLLED_DIMENSIONS:
        for d in tl.static_range(1, SPEC.dim):
            r2 = _with_axis(r2, displacement(pair, d, SPEC), SPEC)
    elif SPEC.dim <= 128 or SPEC.max_norm:
        for d in range(1, SPEC.dim):
            r2 = _with_axis(r2, displacement(pair, d, SPEC), SPEC)
    else:
        # Summing in runs keeps rounding errors from piling up over many axes.
        for start in range(1, SPEC.dim, 64):
            run = tl.zeros_like(r2)
            for step in range(64):
                u = displacement(pair, tl.minimum(start + step, SPEC.dim - 1), SPEC)
                run += tl.where(start + step < SPEC.dim, u * u, 0.0)
            r2 += run
    return r2


@triton.jit
def centred_axis(pair: tl.tuple, centre: tl.tensor, d: tl.tensor, SPEC: tl.constexpr) -> Any:
    """The queries along one axis, scaled, from the centre of the points' group."""
    q, q_residual, q_stride, _, _, _, scale = pair
    u = tl.load(q + d * q_stride) - tl.load(centre + d)
    if SPEC.residual:
        u += tl.load(q_residual + d * q_stride)
    return u * tl.load(scale + d)


@triton.jit
def centred_axes(
    pair: tl.tuple, centre: tl.tensor, start: tl.tensor, AXES: tl.constexpr, SPEC: tl.constexpr
) -> Any:
    """Likewise for a run of axes, as (queries, AXES); zero past the last axis."""
    q, q_residual, q_stride, _, _, _, scale = pair
    d = start + tl.arange(0, AXES)
    real, at = d < SPEC.dim, d[None, :] * q_stride
    u = tl.load(q[:, None] + at, real[None, :], 0.0) - tl.load(centre + d, real, 0.0)[None, :]
    if SPEC.residual:
        u += tl.load(q_residual[:, None] + at, real[None, :], 0.0)
    return u * tl.load(scale + d, real, 0.0)[None, :]


@triton.jit
def point_axes(centred: tl.tensor, start: tl.tensor, AXES: tl.constexpr, SPEC: tl.constexpr) -> Any:
    """A run of axes of the centred points, each (AXES, points): the TF32 part, and the rest."""
    address = centred[None, :] + (start + tl.arange(0, AXES))[:, None]
    return tl.load(address), tl.load(address + SPEC.padded_dim)


@triton.jit
def split_tf32(values: tl.tensor) -> Any:
    """The leading 11 bits, which a tensor core multiplies exactly, and the rest."""
    leading = ((values.to(tl.int32, bitcast=True) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)
    return leading, values - leading


@triton.jit
def split_product(left: tl.tuple, right: tl.tuple) -> Any:
    """Three TF32 products are as good as one in float32. The small ones go first, since tensor
    cores truncate as they add."""
    total = tl.dot(left[1], right[0], input_precision="tf32")
    total = tl.dot(left[0], right[1], total, input_precision="tf32")
    return tl.dot(left[0], right[0], total, input_precision="tf32")


@triton.jit
def query_run(pair: tl.tuple, centre: tl.tensor, start: tl.tensor, SPEC: tl.constexpr) -> Any:
    """-2 q, split for the product, and |q|^2, over one run of axes."""
    q = centred_axes(pair, centre, start, SPEC.axes, SPEC)
    return split_tf32(-2.0 * q), tl.sum(q * q, 1)


@triton.jit
def by_product(
    pair: tl.tuple,
    centre: tl.tensor,
    first_run: tl.tuple,
    centred: tl.tensor,
    norms: tl.tensor,
    widest: tl.tensor,
    SPEC: tl.constexpr,
) -> Any:
    """|q|^2 + |x|^2 - 2 q.x on tensor cores, and whether all of the tile is accurate enough."""
    q, own = first_run
    r2 = split_product(q, point_axes(centred, 0, SPEC.axes, SPEC))
    if SPEC.dim > SPEC.axes:
        for start in range(SPEC.axes, SPEC.dim, SPEC.axes):
            more, more_own = query_run(pair, centre, start, SPEC)
            own += more_own
            r2 += split_product(more, point_axes(centred, start, SPEC.axes, SPEC))
    r2 = r2 + tl.load(norms)[None, :] + own[:, None]
    limit = tl.maximum((own + widest) * SPEC.share - SPEC.slack, SPEC.floor)
    good = (tl.min(r2, 1) >= limit) & (own + widest < 1e36)
    return r2, tl.min(good.to(tl.int32), 0) == 1
