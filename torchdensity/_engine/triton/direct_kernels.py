"""The Triton kernels of small sums, which read the caller's tensors as they lie.

None switches an input off. A tile is (others, own rows).
"""

from typing import Any

import triton
import triton.language as tl

from torchdensity._engine.triton.row_kernels import INF, added, flaws, locate

_SIZES = ["count", "points", "each", "splits"]


@triton.jit
def _step(pair: tl.tuple, d: tl.tensor) -> Any:
    q, q_stride, x, x_stride, scale = pair
    return (tl.load(x + d * x_stride) - tl.load(q + d * q_stride)) * tl.load(scale + d)


@triton.jit
def _terms(pair: tl.tuple, i: tl.tensor, j: tl.tensor, extras: tl.tuple, SPEC: tl.constexpr) -> Any:
    """Log terms of queries i and points j, with the stretched r2, kept finite, and the stretch.

    Every rounding is spelled out, so that the backward pass finds the same bits, and its shares add
    up to one however deep in the tails a query lies.
    """
    log_weight, stretch, query_ids, ids = extras
    r2 = tl.zeros((SPEC.columns, SPEC.rows), pair[4].dtype.element_ty)
    for d in range(SPEC.dim):
        u = _step(pair, tl.cast(d, tl.int64))
        r2 = tl.maximum(u * u, r2) if SPEC.max_norm else tl.fma(u, u, r2)
    factor, height = tl.zeros_like(r2) + 1.0, tl.zeros_like(r2)
    if SPEC.stretched:
        factor *= tl.load(stretch + j)
    if SPEC.weighted:
        height += tl.load(log_weight + j)
    edge = tl.full((1, 1), SPEC.edge, r2.dtype)  # A bare number would be rounded to float32.
    if SPEC.gaussian:
        term = tl.fma(r2, -0.5 * factor, height)
    elif SPEC.compact:
        term = tl.where(r2 * factor > edge, -INF, height)
    else:
        term = SPEC.exponent(r2 * factor) + height
    if SPEC.excluding:
        term = tl.where(tl.load(query_ids + i) == tl.load(ids + j), -INF, term)
    return term, tl.where(r2 * factor < edge, r2 * factor, edge), factor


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
    b, split, rows, real = locate(count, splits, SPEC.rows)
    q = query + b * query_strides[0] + rows[None, :] * query_strides[1]
    total = tl.zeros((SPEC.rows,), parts.dtype.element_ty)
    unit = tl.full((SPEC.rows,), SPEC.empty_unit, total.dtype)
    start, stop = split * each, tl.minimum(split * each + each, points)
    while start < stop:
        at = start + tl.arange(0, SPEC.columns)[:, None]
        others = tl.minimum(at, stop - 1)
        x = data + b * data_strides[0] + others * data_strides[1]
        pair = (q, query_strides[2], x, data_strides[2], scale + b * SPEC.dim)
        term, r2, _ = _terms(pair, b * count + rows[None, :], b * points + others, extras, SPEC)
        one = tl.full(at.shape, 1.0, total.dtype)
        if not SPEC.checked:
            one = tl.where(flaws(x, data_strides[2], SPEC.dim) == 0, one, float("nan"))
        unit, total = added(unit, total, tl.where(at < stop, term, -INF), one * SPEC.shape(r2))
        start += SPEC.columns
    parts += ((b * splits + split) * count + rows) * 2
    tl.store(parts, unit, real)
    tl.store(parts + 1, total, real)


@triton.jit
def _accumulate(
    address: tl.tensor, weight: tl.tensor, values: tl.tensor, begun: tl.tensor, real: tl.tensor
) -> None:
    more = tl.sum(tl.where(weight == 0, 0.0, weight * values), 0)
    tl.store(address, tl.load(address, real & begun, 0.0) + more, real)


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
    b, split, rows, real = locate(own_count, splits, SPEC.rows)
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
        counts = (at < stop) & (given != 0) & (total != 0)
        if SPEC.swapped:
            counts &= unit < INF
        share = tl.exp(term - unit) * (given / total)
        weight, first = tl.where(counts, share, 0.0), b * splits + split
        shape, slope = SPEC.normalised * SPEC.shape(r2), SPEC.slope(r2)
        if by_widths is not None and SPEC.widths == 1:
            change = (r2 * slope - shape * SPEC.dim) * tl.load(scale)
            _accumulate(by_widths + first * own_count + rows, weight, change, begun, real)
        if pulls is not None or SPEC.widths > 1:
            for d in range(SPEC.dim):
                u, cell = _step(pair, tl.cast(d, tl.int64)), (first * SPEC.dim + d) * own_count
                pull = u * (stretch * slope) * tl.load(scale + d)
                if pulls is not None:
                    signed = -pull if SPEC.swapped else pull
                    _accumulate(pulls + cell + rows, weight, signed, begun, real)
                if by_widths is not None and SPEC.widths > 1:
                    by_axis = pull * u - shape * tl.load(scale + d)
                    _accumulate(by_widths + cell + rows, weight, by_axis, begun, real)
        tl.debug_barrier()
        start += SPEC.columns
