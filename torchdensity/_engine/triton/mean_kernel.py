"""The Triton weighted mean and its gradients. A tile is (the program's own rows, others)."""

from typing import Any

import triton
import triton.language as tl

from torchdensity._engine.triton.distances import (
    by_differences,
    displacement,
    shifted,
    split_product,
    split_tf32,
)

INF = tl.constexpr(float("inf"))


@triton.jit
def _product(left: tl.tensor, right: tl.tensor, SPEC: tl.constexpr) -> Any:
    if left.dtype == tl.float32 and SPEC.tf32:
        out = split_product(split_tf32(left), split_tf32(right))
    elif left.dtype == tl.float32:
        out = tl.dot(left, right, input_precision="ieee")
    else:
        out = tl.sum(left[:, :, None] * right[None, :, :], 1)
    return out


@triton.jit
def _log_terms(
    pair: tl.tuple, rows: tl.tuple, i: tl.tensor, j: tl.tensor, SPEC: tl.constexpr
) -> Any:
    """For queries i and points j: log terms but for the kernel's shape, and an r2 where that is finite."""
    log_weight, penalties, query_codes, codes, query_ids, ids = rows
    r2 = by_differences(pair, SPEC)
    absent = r2 > tl.full((1, 1), SPEC.edge, r2.dtype)
    if SPEC.excluding:
        absent |= tl.load(query_ids + i) == tl.load(ids + j)
    r2 = tl.where(absent, 0.0, r2)
    term = tl.zeros_like(r2) + SPEC.exponent(r2) + tl.load(log_weight + j)
    for k in range(SPEC.codes):
        differs = tl.load(query_codes + i * SPEC.codes + k) != tl.load(codes + j * SPEC.codes + k)
        term -= tl.where(differs, tl.load(penalties + k), 0.0)
    return tl.where(absent, -INF, term), r2


@triton.jit(do_not_specialize=["queries", "points", "classes", "groups"])
def mean_kernel(
    q: tl.tensor,
    x: tl.tensor,
    scale: tl.tensor,
    values: tl.tensor,
    log_weight: tl.tensor,
    penalties: tl.tensor,
    query_codes: tl.tensor,
    codes: tl.tensor,
    query_ids: tl.tensor,
    ids: tl.tensor,
    bounds: tl.tensor,
    order: tl.tensor,
    remaining: tl.tensor,
    units: tl.tensor,
    totals: tl.tensor,
    sums: tl.tensor,
    queries: tl.tensor,
    points: tl.tensor,
    classes: tl.tensor,
    groups: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """A program takes one block of queries, one class, and one run of the values' columns.

    The points are in class order, between ``bounds``; or, if scheduled, of one class and in groups.
    """
    program, queries, points = (
        tl.program_id(0).to(tl.int64),
        queries.to(tl.int64),
        points.to(tl.int64),
    )
    run, label, task = (
        program % SPEC.runs,
        program // SPEC.runs % classes,
        program // SPEC.runs // classes,
    )
    b, own = (
        task // (queries // SPEC.rows),
        task % (queries // SPEC.rows) * SPEC.rows + tl.arange(0, SPEC.rows),
    )
    q_at, x_at = q + b * SPEC.dim * queries + own, x + b * SPEC.dim * points
    pair = (q_at, q_at, queries, x_at, x_at, points, scale + b * SPEC.dim)
    rows = (log_weight, penalties + b * SPEC.codes, query_codes, codes, query_ids, ids)
    i, v = b * queries + own, run * SPEC.run + tl.arange(0, SPEC.run)

    total = tl.zeros((SPEC.rows,), units.dtype.element_ty)
    unit, lost = tl.full((SPEC.rows,), SPEC.empty_unit, total.dtype), total
    carried, visit = tl.zeros((SPEC.rows, SPEC.run), total.dtype), groups * 0
    while visit < groups:
        if SPEC.scheduled:
            start = tl.load(order + task * groups + visit) * SPEC.group
            stop = start + SPEC.group
        else:
            start = tl.load(bounds + b * (classes + 1) + label)
            stop = tl.load(bounds + b * (classes + 1) + label + 1)
        while start < stop:
            at = start + tl.arange(0, SPEC.columns)
            j = b * points + at
            term, r2 = _log_terms(shifted(pair, at), rows, i[:, None], j[None, :], SPEC)
            term = tl.where(at[None, :] < stop, term, -INF)
            peak = tl.maximum(unit, tl.max(term, 1))
            size, shrink = tl.exp(term - peak[:, None]) * SPEC.shape(r2), tl.exp(unit - peak)
            # Compensated, so that millions of like terms do not drift.
            before, added = total * shrink, tl.sum(size, 1) - lost * shrink
            unit, total = peak, before + added
            lost = (total - before) - added
            if SPEC.values:
                tile = tl.load(values + j[:, None] * SPEC.values + v[None, :])
                carried = carried * shrink[:, None] + _product(size, tile, SPEC)
            start += SPEC.columns
        visit += 1
        if SPEC.scheduled:
            rest = tl.load(remaining + task * groups + visit, visit < groups, 0.0)
            visit = tl.where(
                rest - SPEC.log_share <= tl.min(unit + tl.log(total), 0), groups, visit
            )

    tl.store(units + i * classes + label, unit, run == 0)
    tl.store(totals + i * classes + label, total, run == 0)
    if SPEC.values:
        tl.store(sums + i[:, None] * SPEC.values + v[None, :], carried)


@triton.jit
def _add(address: tl.tensor, added: tl.tensor) -> None:
    tl.store(address, tl.load(address) + added)


@triton.jit(do_not_specialize=["queries", "points", "classes", "groups"])
def gradient_kernel(
    q: tl.tensor,
    x: tl.tensor,
    scale: tl.tensor,
    values: tl.tensor,
    log_weight: tl.tensor,
    penalties: tl.tensor,
    query_codes: tl.tensor,
    codes: tl.tensor,
    query_ids: tl.tensor,
    ids: tl.tensor,
    labels: tl.tensor,
    needed: tl.tensor,
    heights: tl.tensor,
    excess: tl.tensor,
    offsets: tl.tensor,
    by_means: tl.tensor,
    out: tl.tensor,
    queries: tl.tensor,
    points: tl.tensor,
    classes: tl.tensor,
    groups: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    """A program owns a block of queries or, if swapped, of points, and fills their rows of ``out``.

    After D pulls, a query's row has D sums of slope u^2 and the penalties' sums; a point's has the
    sum for its log weight and then those for its values.
    """
    task, queries, points = tl.program_id(0).to(tl.int64), queries.to(tl.int64), points.to(tl.int64)
    if SPEC.swapped:
        mine, theirs, count, others = x, q, points, queries
    else:
        mine, theirs, count, others = q, x, queries, points
    b, first = task // (count // SPEC.rows), task % (count // SPEC.rows) * SPEC.rows
    own = first + tl.arange(0, SPEC.rows)
    mine, theirs = mine + b * SPEC.dim * count + own, theirs + b * SPEC.dim * others
    pair = (mine, mine, count, theirs, theirs, others, scale + b * SPEC.dim)
    rows = (log_weight, penalties + b * SPEC.codes, query_codes, codes, query_ids, ids)
    own, v = b * count + own, tl.arange(0, SPEC.run)
    out += own * SPEC.outputs
    start = others * 0
    while start < others:
        matters = start >= 0
        if SPEC.scheduled:
            block = (start if SPEC.swapped else first) // SPEC.rows + b * (queries // SPEC.rows)
            matters = (
                tl.load(needed + block * groups + (first if SPEC.swapped else start) // SPEC.group)
                != 0
            )
        if matters:
            at = start + tl.arange(0, SPEC.columns)
            tile, other = shifted(pair, at), b * others + at
            if SPEC.swapped:
                i, j, own_values, other_values = other[None, :], own[:, None], values, by_means
            else:
                i, j, own_values, other_values = own[:, None], other[None, :], by_means, values
            term, r2 = _log_terms(tile, rows, i, j, SPEC)
            cell = i * classes + tl.load(labels + j)
            size = tl.exp(tl.minimum(term - tl.load(heights + cell) - tl.load(excess + cell), 80.0))
            share, effect = size * SPEC.shape(r2), tl.load(offsets + cell)
            for run in range(0, SPEC.values, SPEC.run):
                left = tl.load(own_values + own[:, None] * SPEC.values + run + v[None, :])
                right = tl.load(other_values + other[:, None] * SPEC.values + run + v[None, :])
                effect += _product(left, tl.trans(right), SPEC)
                if SPEC.swapped:
                    _add(
                        out[:, None] + SPEC.dim + 1 + run + v[None, :], _product(share, right, SPEC)
                    )
            if SPEC.swapped:
                _add(out + SPEC.dim, tl.sum(share * effect, 1))
            else:
                for k in range(SPEC.codes):
                    differs = tl.load(query_codes + i * SPEC.codes + k) != tl.load(
                        codes + j * SPEC.codes + k
                    )
                    _add(out + 2 * SPEC.dim + k, tl.sum(tl.where(differs, -share * effect, 0.0), 1))
            slope = size * effect * SPEC.slope(r2)
            for d in range(SPEC.dim):
                u = displacement(tile, d, SPEC)
                _add(out + d, tl.sum(slope * u, 1))
                if not SPEC.swapped:
                    _add(out + SPEC.dim + d, tl.sum(slope * u * u, 1))
            tl.debug_barrier()
        start += SPEC.columns
