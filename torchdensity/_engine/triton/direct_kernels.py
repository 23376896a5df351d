"""The Triton kernels of small Gaussian sums, which read the caller's tensors as they lie.

None switches an input off. A tile is (others, own rows).
"""

from typing import Any

import triton
import triton.language as tl

# NaN cannot be a global too: Triton would find that it has changed since compiling.
INF = tl.constexpr(float("inf"))
_SIZES = ["count", "points", "each", "splits"]


@triton.jit
def _locate(count: tl.tensor, splits: tl.tensor, SPEC: tl.constexpr) -> Any:
    """This program's batch element, split and rows; rows past the end repeat the last."""
    program, blocks = tl.program_id(0).to(tl.int64), tl.cdiv(count, SPEC.rows)
    rows = program // splits % blocks * SPEC.rows + tl.arange(0, SPEC.rows)
    return program // splits // blocks, program % splits, tl.minimum(rows, count - 1), rows < count


@triton.jit
def _step(pair: tl.tuple, d: tl.tensor) -> Any:
    q, q_stride, x, x_stride, scale = pair
    return (tl.load(x + d * x_stride) - tl.load(q + d * q_stride)) * tl.load(scale + d)


@triton.jit
def _terms(pair: tl.tuple, i: tl.tensor, j: tl.tensor, extras: tl.tuple, SPEC: tl.constexpr) -> Any:
    """Log terms of queries i and points j, with r2 and the stretch.

    Every rounding is spelled out, so that the backward pass finds the same bits, and its shares add
    up to one however deep in the tails a query lies.
    """
    log_weight, stretch, query_ids, ids = extras
    r2 = tl.zeros((SPEC.columns, SPEC.rows), pair[4].dtype.element_ty)
    for d in range(SPEC.dim):
        u = _step(pair, tl.cast(d, tl.int64))
        r2 = tl.fma(u, u, r2)
    factor, height = tl.zeros_like(r2) + 1.0, tl.zeros_like(r2)
    if SPEC.stretched:
        factor *= tl.load(stretch + j)
    if SPEC.weighted:
        height += tl.load(log_weight + j)
    term = tl.fma(r2, -0.5 * factor, height)
    if SPEC.excluding:
        term = tl.where(tl.load(query_ids + i) == tl.load(ids + j), -INF, term)
    return term, r2, factor


@triton.jit
def _flaws(rows: tl.tensor, stride: tl.tensor, SPEC: tl.constexpr) -> Any:
    """For each row: NaN if it holds one, or else infinity if it holds one, or else zero."""
    flaw = tl.zeros(rows.shape, rows.dtype.element_ty)
    for d in range(SPEC.dim):
        size = tl.abs(tl.load(rows + tl.cast(d, tl.int64) * stride))
        flaw += tl.where(size < INF, 0.0, size)
    return flaw


@triton.jit
def _added(unit: tl.tensor, total: tl.tensor, units: tl.tensor, totals: tl.tensor) -> Any:
    peak = tl.maximum(unit, tl.max(units, 0))
    return peak, total * tl.exp(unit - peak) + tl.sum(totals * tl.exp(units - peak[None, :]), 0)


@triton.jit(do_not_specialize=_SIZES)
def parts_kernel(
    query: tl.tensor,
    query_strides: tl.tuple,
    data: tl.tensor,
    data_strides: tl.tuple,
    scale: tl.tensor,
    extras: tl.tuple,
    parts: tl.tensor,
    count: tl.tensor,
    points: tl.tensor,
    each: tl.tensor,
    splits: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """``parts`` (B, splits, M, 2) gets the log unit and total of ``each`` points."""
    b, split, rows, real = _locate(count, splits, SPEC)
    q = query + b * query_strides[0] + rows[None, :] * query_strides[1]
    total = tl.zeros((SPEC.rows,), parts.dtype.element_ty)
    unit = tl.full((SPEC.rows,), SPEC.empty_unit, total.dtype)
    start, stop = split * each, tl.minimum(split * each + each, points)
    while start < stop:
        at = start + tl.arange(0, SPEC.columns)[:, None]
        others = tl.minimum(at, stop - 1)
        x = data + b * data_strides[0] + others * data_strides[1]
        pair = (q, query_strides[2], x, data_strides[2], scale + b * SPEC.dim)
        term, _, _ = _terms(pair, b * count + rows[None, :], b * points + others, extras, SPEC)
        one = tl.full(at.shape, 1.0, total.dtype)
        if not SPEC.checked:
            one = tl.where(_flaws(x, data_strides[2], SPEC) == 0, one, float("nan"))
        unit, total = _added(unit, total, tl.where(at < stop, term, -INF), one)
        start += SPEC.columns
    parts += ((b * splits + split) * count + rows) * 2
    tl.store(parts, unit, real)
    tl.store(parts + 1, total, real)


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
    SPEC: tl.constexpr,
) -> None:
    """Merge the parts into ``sums`` (B, M, 2), where an infinite unit marks an unusable query."""
    b, _, rows, real = _locate(count, 1, SPEC)
    total = tl.zeros((SPEC.rows,), parts.dtype.element_ty)
    unit, start = tl.full((SPEC.rows,), SPEC.empty_unit, total.dtype), b * 0
    while start < splits:
        at = start + tl.arange(0, SPEC.columns)[:, None]
        part = parts + ((b * splits + at) * count + rows[None, :]) * 2
        units, totals = tl.load(part, at < splits, -INF), tl.load(part + 1, at < splits, 0.0)
        unit, total = _added(unit, total, units, totals)
        start += SPEC.columns

    d = tl.minimum(tl.arange(0, SPEC.padded_dim), SPEC.dim - 1).to(tl.int64)
    inverse = tl.load(scale + b * SPEC.dim + d)
    usable = tl.min(((inverse > 0) & (inverse < INF)).to(tl.int32), 0) == 1
    if spoiled is not None:
        usable &= tl.load(spoiled + b) == 0
    total = tl.where(usable, total, float("nan"))
    value = unit.to(tl.float64) + tl.log(total.to(tl.float64))
    if log_unit is not None:
        value += tl.load(log_unit + b).to(tl.float64)
    if SPEC.normalised:
        width = tl.load(widths + b * width_strides[0] + d * width_strides[1]).to(tl.float64)
        value -= tl.sum(tl.where(tl.arange(0, SPEC.padded_dim) < SPEC.dim, tl.log(width), 0.0), 0)
        value -= normaliser
    flaw = _flaws(query + b * query_strides[0] + rows * query_strides[1], query_strides[2], SPEC)
    rows += b * count
    tl.store(out + rows, tl.where(flaw == 0, value, -flaw.to(tl.float64)), real)
    tl.store(sums + 2 * rows, tl.where(flaw == 0, unit, INF), real)
    tl.store(sums + 2 * rows + 1, tl.where(flaw == 0, total, float("nan")), real)


@triton.jit
def _accumulate(
    address: tl.tensor, weight: tl.tensor, values: tl.tensor, begun: tl.tensor, real: tl.tensor
) -> None:
    added = tl.sum(tl.where(weight == 0, 0.0, weight * values), 0)
    tl.store(address, tl.load(address, real & begun, 0.0) + added, real)


@triton.jit(do_not_specialize=_SIZES)
def pulls_kernel(
    query: tl.tensor,
    query_strides: tl.tuple,
    data: tl.tensor,
    data_strides: tl.tuple,
    scale: tl.tensor,
    extras: tl.tuple,
    sums: tl.tensor,
    upstream: tl.tensor,
    upstream_strides: tl.tuple,
    pulls: tl.tensor,
    by_widths: tl.tensor,
    count: tl.tensor,
    points: tl.tensor,
    each: tl.tensor,
    splits: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """Gradients from ``each`` others, for rows that are queries or, if swapped, points.

    ``pulls`` is (B, splits, D, rows), and ``by_widths`` (B, splits, widths, rows).
    """
    own_count, other_count = (points, count) if SPEC.swapped else (count, points)
    b, split, rows, real = _locate(own_count, splits, SPEC)
    scale += b * SPEC.dim
    start, stop = split * each, tl.minimum(split * each + each, other_count)
    while start < stop:
        at, begun = start + tl.arange(0, SPEC.columns)[:, None], start > split * each
        others = tl.minimum(at, stop - 1)
        i, j = (others, rows[None, :]) if SPEC.swapped else (rows[None, :], others)
        q = query + b * query_strides[0] + i * query_strides[1]
        x = data + b * data_strides[0] + j * data_strides[1]
        pair = (q, query_strides[2], x, data_strides[2], scale)
        term, r2, stretch = _terms(pair, b * count + i, b * points + j, extras, SPEC)
        unit, total = tl.load(sums + 2 * (b * count + i)), tl.load(sums + 2 * (b * count + i) + 1)
        given = tl.load(upstream + b * upstream_strides[0] + i * upstream_strides[1]).to(r2.dtype)
        # A NaN row that the loss ignores must not reach the other gradients.
        counts = (at < stop) & (given != 0)
        if SPEC.swapped:
            counts &= unit < INF
        share = tl.exp(term - unit) * (given / tl.where(total == 0, 1.0, total))
        weight, first = tl.where(counts, share, 0.0), b * splits + split
        if by_widths is not None and SPEC.widths == 1:
            change = (r2 * stretch - SPEC.normalised * SPEC.dim) * tl.load(scale)
            _accumulate(by_widths + first * own_count + rows, weight, change, begun, real)
        if pulls is not None or SPEC.widths > 1:
            for d in range(SPEC.dim):
                u, cell = _step(pair, tl.cast(d, tl.int64)), (first * SPEC.dim + d) * own_count
                pull = u * stretch * tl.load(scale + d)
                if pulls is not None:
                    signed = -pull if SPEC.swapped else pull
                    _accumulate(pulls + cell + rows, weight, signed, begun, real)
                if by_widths is not None and SPEC.widths > 1:
                    by_axis = pull * u - SPEC.normalised * tl.load(scale + d)
                    _accumulate(by_widths + cell + rows, weight, by_axis, begun, real)
        tl.debug_barrier()
        start += SPEC.columns
