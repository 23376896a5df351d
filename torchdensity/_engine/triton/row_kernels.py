"""The Triton kernels that prepare or finish each query, in one launch where torch would take many.

None switches an input off.
"""

from typing import Any

import triton
import triton.language as tl

from torchdensity._engine.triton import elementary
from torchdensity._engine.triton.formulas import jitted
from torchdensity._kernels import warping

# NaN cannot be a global too: Triton would find that it has changed since compiling.
INF = tl.constexpr(float("inf"))
ROWS, _PARTS = tl.constexpr(128), tl.constexpr(8)
_bend = jitted(warping.bend, elementary)


@triton.jit
def locate(count: tl.tensor, splits: tl.tensor, size: tl.constexpr) -> Any:
    """This program's batch element, split and rows; rows past the end repeat the last."""
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(count, size)
    rows = program // splits % blocks * size + tl.arange(0, size)
    return program // splits // blocks, program % splits, tl.minimum(rows, count - 1), rows < count


@triton.jit
def flaws(rows: tl.tensor, stride: tl.tensor, dim: tl.constexpr) -> Any:
    """For each row: NaN if it holds one, or else infinity if it holds one, or else zero."""
    flaw = tl.zeros(rows.shape, rows.dtype.element_ty)
    for d in range(dim):
        size = tl.abs(tl.load(rows + tl.cast(d, tl.int64) * stride))
        flaw += tl.where(size < INF, 0.0, size)
    return flaw


@triton.jit
def added(unit: tl.tensor, total: tl.tensor, units: tl.tensor, totals: tl.tensor) -> Any:
    peak = tl.maximum(unit, tl.max(units, 0))
    return peak, total * tl.exp(unit - peak) + tl.sum(totals * tl.exp(units - peak[None, :]), 0)


@triton.jit
def _merged(
    units: tl.tensor, totals: tl.tensor, stride: tl.tensor, splits: tl.tensor, empty: tl.constexpr
) -> Any:
    """Of partial sums that lie ``stride`` apart, from each row's first."""
    total = tl.zeros((ROWS,), units.dtype.element_ty)
    unit, start = tl.full((ROWS,), empty, total.dtype), splits.to(tl.int64) * 0
    while start < splits:
        at = start + tl.arange(0, _PARTS)[:, None]
        some = tl.load(units[None, :] + at * stride, at < splits, -INF)
        values = tl.load(totals[None, :] + at * stride, at < splits, 0.0)
        unit, total = added(unit, total, some, values)
        start += _PARTS
    return unit, total


@triton.jit(do_not_specialize=["count", "splits", "columns"])
def merge_kernel(
    parts: tl.tensor,
    strides: tl.tuple,
    out: tl.tensor,
    count: tl.tensor,
    splits: tl.tensor,
    columns: tl.tensor,
    empty: tl.constexpr,
) -> None:
    """From (splits, B, M, columns) to (B, M, columns). A program takes one column after the unit."""
    b, column, rows, real = locate(count, columns - 1, ROWS)
    units = parts + b * strides[1] + rows * strides[2]
    unit, total = _merged(units, units + (column + 1) * strides[3], strides[0], splits, empty)
    out += (b * count + rows) * columns
    tl.store(out, unit, real & (column == 0))
    tl.store(out + column + 1, total, real)


@triton.jit(do_not_specialize=["count", "splits"])
def finish_kernel(
    query: tl.tensor,
    query_strides: tl.tuple,
    widths: tl.tensor,
    width_strides: tl.tuple,
    scale: tl.tensor,
    log_unit: tl.tensor,
    spoiled: tl.tensor,
    parts: tl.tensor,
    sums: tl.tensor,
    out: tl.tensor,
    normaliser: tl.float64,
    count: tl.tensor,
    splits: tl.tensor,
    dim: tl.constexpr,
    padded_dim: tl.constexpr,
    empty: tl.constexpr,
) -> None:
    """From ``parts`` (B, splits, M, 2) to log sums, less the normaliser and the widths' logs.

    ``sums`` (B, M, 2) gets the merged parts, where an infinite unit marks an unusable query.
    """
    b, _, rows, real = locate(count, 1, ROWS)
    units = parts + (b * splits * count + rows) * 2
    unit, total = _merged(units, units + 1, count.to(tl.int64) * 2, splits, empty)
    d = tl.minimum(tl.arange(0, padded_dim), dim - 1).to(tl.int64)
    if scale is not None:
        inverse = tl.load(scale + b * dim + d)
        usable = tl.min(((inverse > 0) & (inverse < INF)).to(tl.int32), 0) == 1
        total = tl.where(usable, total, float("nan"))
    if spoiled is not None:
        total = tl.where(tl.load(spoiled + b) == 0, total, float("nan"))
    value = unit.to(tl.float64) + tl.log(total.to(tl.float64)) - normaliser
    if log_unit is not None:
        value += tl.load(log_unit + b).to(tl.float64)
    if widths is not None:
        width = tl.load(widths + b * width_strides[0] + d * width_strides[1]).to(tl.float64)
        value -= tl.sum(tl.where(tl.arange(0, padded_dim) < dim, tl.log(width), 0.0), 0)
    flaw = flaws(query + b * query_strides[0] + rows * query_strides[1], query_strides[2], dim)
    rows += b * count
    tl.store(out + rows, tl.where(flaw == 0, value, -flaw.to(tl.float64)), real)
    if sums is not None:
        tl.store(sums + 2 * rows, tl.where(flaw == 0, unit, INF), real)
        tl.store(sums + 2 * rows + 1, tl.where(flaw == 0, total, float("nan")), real)


@triton.jit(do_not_specialize=["count"])
def whiten_kernel(
    points: tl.tensor,
    strides: tl.tuple,
    centre: tl.tensor,
    matrix: tl.tensor,
    matrix_strides: tl.tuple,
    out: tl.tensor,
    count: tl.tensor,
    dim: tl.constexpr,
) -> None:
    """A program takes one axis of (x - centre) @ matrix.mT. An unusable row keeps its flaw."""
    b, axis, rows, real = locate(count, dim, ROWS)
    x = points + b * strides[0] + rows * strides[1]
    matrix += b * matrix_strides[0] + axis * matrix_strides[1]
    total = tl.zeros((ROWS,), tl.float64)
    for d in range(dim):
        at = tl.cast(d, tl.int64)
        offset = tl.load(x + at * strides[2]).to(tl.float64) - tl.load(centre + b * dim + at)
        total += offset * tl.load(matrix + at * matrix_strides[2])
    flaw = flaws(x, strides[2], dim).to(tl.float64)
    tl.store(out + (b * count + rows) * dim + axis, tl.where(flaw == 0, total, flaw), real)


@triton.jit(do_not_specialize=["count"])
def warp_kernel(
    points: tl.tensor,
    strides: tl.tuple,
    fields: tl.tuple,
    walls: tl.tensor,
    out: tl.tensor,
    log_slopes: tl.tensor,
    count: tl.tensor,
    dim: tl.constexpr,
) -> None:
    """Warped (M, D) points, held within the ``walls`` (2, D), and the sum of their axes' log slopes."""
    _, _, rows, real = locate(count, 1, ROWS)
    shift, scale, power, gain, origin = fields
    total = tl.zeros((ROWS,), tl.float64)
    for d in range(dim):
        x = tl.load(points + rows * strides[0] + tl.cast(d, tl.int64) * strides[1]).to(tl.float64)
        own = (tl.load(shift + d), tl.load(scale + d), tl.load(power + d))
        z, log_slope = _bend(x, own[0], own[1], own[2], tl.load(gain + d), tl.load(origin + d))
        if walls is not None:
            held = tl.minimum(tl.maximum(z, tl.load(walls + d)), tl.load(walls + dim + d))
            z = tl.where(tl.abs(z) < INF, held, z)
        tl.store(out + rows * dim + d, z, real)
        total += tl.where(tl.abs(log_slope) < INF, log_slope, 0.0)
    tl.store(log_slopes + rows, total, real)
