"""The inner loops of small Gaussian sums. Points sit in the lanes, and distances are differences."""

import math
from typing import NamedTuple

import numpy as np

from torchdensity._engine.numba.lanes import (
    cache_line,
    exp,
    lane_count,
    lane_sum,
    lanewise,
    largest,
    load,
    load_part,
    maximum,
    minimum,
    part_count,
    pointer,
    spread,
    store,
    xp,
)
from torchdensity._engine.numba.team import on_stack, run_together, take_next
from torchdensity._runtime.compiling import Jit, entry, inner

GROUP = 4  # queries that share each load of the points
EXTRA_ROWS = 3  # after the D rows of packed coordinates: log weights, stretches and ids
# Within these, no squared difference overflows, and none that matters underflows.
_LARGEST, _WIDEST = 1e15, 1e8
_INF = float("inf")


class Job(NamedTuple):
    """Pointers and sizes. ``padded`` is the number of points, rounded up to whole lanes."""

    query: Jit  # (B, M, D)
    packed: Jit  # (B, D + EXTRA_ROWS, padded)
    scale: Jit  # (B, D)
    stats: Jit  # (B, M, 4): peak, total, radial moment, and the excluded id
    pairs: Jit  # (B, M, padded) if ``stored``, or GROUP rows for each thread
    factor: Jit  # (B, M): upstream / total
    by_query: Jit  # (B, M, D)
    by_data: Jit  # (B, D, padded)
    second: Jit  # (B, parts, D)
    tasks: Jit
    slots: Jit
    batch: int
    queries: int
    padded: int
    dim: int
    uniform: int  # one bandwidth for all axes
    stored: int
    query_tasks: int
    point_tasks: int
    with_second: int


@entry
def pack(x: Jit, log_weight: Jit, stretch: Jit, ids: Jit, out: Jit, padded: int) -> bool:
    """Returns whether the points are all fit for these loops."""
    (batch, count, dim), fit = x.shape, True
    values = pointer(x, 0)
    for i in range(x.size):
        fit &= abs(values[i]) < _LARGEST
    for b in range(batch):
        rows = pointer(cache_line(pointer(out, 0)), b * (dim + EXTRA_ROWS) * padded)
        for start in range(0, padded, 16):
            for d in range(dim):
                for j in range(start, min(start + 16, padded)):
                    rows[d * padded + j] = values[(b * count + min(j, count - 1)) * dim + d]
        for j in range(padded):
            real = j < count
            rows[dim * padded + j] = (
                -_INF if not real else log_weight[b, j] if log_weight.size else 0
            )
            rows[(dim + 1) * padded + j] = stretch[b, j] if real and stretch.size else 1
            rows[(dim + 2) * padded + j] = ids[b, j] if real and ids.size else -2
    return fit


@inner
def _measure(job: Jit, b: int, first: int, last: int, out: Jit) -> None:
    """Squared distances from up to GROUP queries; a uniform bandwidth is left for later."""
    dim, padded = job.dim, job.padded
    x, scale = pointer(job.packed, b * (dim + EXTRA_ROWS) * padded), pointer(job.scale, b * dim)
    q0, q1 = pointer(job.query, first * dim), pointer(job.query, min(first + 1, last) * dim)
    q2, q3 = pointer(job.query, min(first + 2, last) * dim), pointer(job.query, last * dim)
    zero = load_part(x, 0) * 0.0
    for j in range(0, padded, part_count(x)):
        s0 = s1 = s2 = s3 = zero
        if first == last:
            for d in range(dim):
                u = load_part(x, d * padded + j) - q0[d]
                u = u if job.uniform else u * scale[d]
                s0 += u * u
            store(out, j, s0)
            continue
        if job.uniform:
            for d in range(dim):
                p = load_part(x, d * padded + j)
                u0, u1, u2, u3 = p - q0[d], p - q1[d], p - q2[d], p - q3[d]
                s0, s1, s2, s3 = s0 + u0 * u0, s1 + u1 * u1, s2 + u2 * u2, s3 + u3 * u3
        else:
            for d in range(dim):
                p, s = load_part(x, d * padded + j), scale[d]
                u0, u1, u2, u3 = (p - q0[d]) * s, (p - q1[d]) * s, (p - q2[d]) * s, (p - q3[d]) * s
                s0, s1, s2, s3 = s0 + u0 * u0, s1 + u1 * u1, s2 + u2 * u2, s3 + u3 * u3
        store(out, j, s0)
        store(out, min(1, last - first) * padded + j, s1)
        store(out, min(2, last - first) * padded + j, s2)
        store(out, (last - first) * padded + j, s3)


@lanewise
def _unless_excluded(r2: Jit, ids: Jit, excluded: Jit) -> Jit:
    return xp.where(ids.compare("!=", excluded), xp.minimum(r2, 1e30), 1e30)


@inner
def _sum_row(job: Jit, b: int, row: Jit, stats: Jit) -> None:
    """Turn a query's squared distances into its terms, each times its point's stretch."""
    padded, width = job.padded, lane_count(row)
    log_weight = pointer(job.packed, (b * (job.dim + EXTRA_ROWS) + job.dim) * padded)
    stretch, ids = pointer(log_weight, padded), pointer(log_weight, 2 * padded)
    unit = spread(row, job.scale[b * job.dim] if job.uniform else 1)
    peak, excluded = spread(row, -_INF), spread(row, stats[3])
    for j in range(0, padded, width):
        r2 = _unless_excluded(
            load(row, j) * (unit * unit) * load(stretch, j), load(ids, j), excluded
        )
        store(row, j, r2)
        peak = maximum(peak, load(log_weight, j) - r2 * 0.5)
    top, total, radial = largest(peak), spread(row, 0), spread(row, 0)
    for j in range(0, padded, width):
        r2 = load(row, j)
        size = exp(minimum(load(log_weight, j) - r2 * 0.5 - top, 0.0))
        total += size
        if job.stored:
            radial += size * r2
            store(row, j, size * load(stretch, j))
    stats[0], stats[1], stats[2] = top, lane_sum(total), lane_sum(radial)


def forward_task(address: Jit) -> int:
    job = address[0]
    groups, slot = (job.queries + GROUP - 1) // GROUP, take_next(job.slots)
    # Several groups at a time, so that threads seldom meet at the counter.
    stride = max(1, 32768 // (job.padded * (job.dim + 8)))
    while True:
        start = take_next(job.tasks) * stride
        if start >= job.batch * groups:
            return 0
        for task in range(start, min(start + stride, job.batch * groups)):
            b = task // groups
            first = b * job.queries + task % groups * GROUP
            last = min(first + GROUP, (b + 1) * job.queries) - 1
            rows = pointer(job.pairs, (first if job.stored else slot * GROUP) * job.padded)
            _measure(job, b, first, last, rows)
            for i in range(first, last + 1):
                _sum_row(job, b, pointer(rows, (i - first) * job.padded), pointer(job.stats, 4 * i))


@inner
def _pull_on_queries(job: Jit, b: int, i: int, k: int) -> None:
    """Two queries and two axes at a time."""
    dim, padded = job.dim, job.padded
    x, scale = pointer(job.packed, b * (dim + EXTRA_ROWS) * padded), pointer(job.scale, b * dim)
    row_i, row_k = pointer(job.pairs, i * padded), pointer(job.pairs, k * padded)
    q_i, q_k, zero = pointer(job.query, i * dim), pointer(job.query, k * dim), load_part(x, 0) * 0.0
    for d in range(0, dim, 2):
        e = d + (d + 1 < dim)
        i_d = i_e = k_d = k_e = zero
        for j in range(0, padded, part_count(x)):
            w, v = load_part(row_i, j), load_part(row_k, j)
            x_d, x_e = load_part(x, d * padded + j), load_part(x, e * padded + j)
            i_d, i_e = i_d + w * (x_d - q_i[d]), i_e + w * (x_e - q_i[e])
            k_d, k_e = k_d + v * (x_d - q_k[d]), k_e + v * (x_e - q_k[e])
        square_d, square_e = scale[d] * scale[d], scale[e] * scale[e]
        job.by_query[i * dim + d] = lane_sum(i_d) * square_d * job.factor[i]
        job.by_query[i * dim + e] = lane_sum(i_e) * square_e * job.factor[i]
        job.by_query[k * dim + d] = lane_sum(k_d) * square_d * job.factor[k]
        job.by_query[k * dim + e] = lane_sum(k_e) * square_e * job.factor[k]


@inner
def _pull_on_points(job: Jit, b: int, part: int, d: int) -> None:
    """One part of the points, along two axes."""
    dim, padded, e = job.dim, job.padded, d + (d + 1 < job.dim)
    j = part * part_count(job.packed)
    x = pointer(job.packed, b * (dim + EXTRA_ROWS) * padded + j)
    x_d, x_e = load_part(x, d * padded), load_part(x, e * padded)
    first_d = first_e = second_d = second_e = x_d * 0.0
    for i in range(b * job.queries, (b + 1) * job.queries):
        w = load_part(job.pairs, i * padded + j) * job.factor[i]
        u, v = job.query[i * dim + d] - x_d, job.query[i * dim + e] - x_e
        first_d, first_e = first_d + w * u, first_e + w * v
        if job.with_second:
            second_d, second_e = second_d + u * u * w, second_e + v * v * w
    scale = pointer(job.scale, b * dim)
    store(job.by_data, (b * dim + d) * padded + j, first_d * (scale[d] * scale[d]))
    store(job.by_data, (b * dim + e) * padded + j, first_e * (scale[e] * scale[e]))
    second = pointer(job.second, (b * (padded // part_count(x)) + part) * dim)
    second[d], second[e] = lane_sum(second_d), lane_sum(second_e)


def backward_task(address: Jit) -> int:
    job = address[0]
    parts = job.padded // part_count(job.packed)
    while True:
        task, b = divmod(take_next(job.tasks), job.batch)
        if task >= job.point_tasks + job.query_tasks:
            return 0
        if task < job.point_tasks:
            start = task // parts * 16
            for d in range(start, min(start + 16, job.dim), 2):
                _pull_on_points(job, b, task % parts, d)
        else:
            first, last = b * job.queries + (task - job.point_tasks) * 16, (b + 1) * job.queries - 1
            for i in range(first, min(first + 16, last + 1), 2):
                _pull_on_queries(job, b, i, min(i + 1, last))


@inner
def _job(
    query: Jit, packed: Jit, padded: int, widths: Jit, work: Jit, stored: int, out: Jit
) -> Jit:
    """``work`` holds the scales, the stats and then the pairs; ``out`` has the fields that follow."""
    batch, count, dim = query.shape
    stats = pointer(work, batch * dim)
    factor, by_query, by_data, second, tasks, slots, query_tasks, point_tasks, with_second = out
    return Job(
        pointer(query, 0), cache_line(pointer(packed, 0)), pointer(work, 0), stats,
        cache_line(pointer(stats, 4 * batch * count)), factor, by_query, by_data, second, tasks, slots,
        batch, count, padded, dim, 1 if widths.shape[1] == 1 else 0, stored,
        query_tasks, point_tasks, with_second,
    )  # fmt: skip


@entry
def forward(
    query: Jit, packed: Jit, padded: int, widths: Jit, ids: Jit, shift: float, stored: int,
    work: Jit, out: Jit, team: int, threads: int, task: int,
) -> float:  # fmt: skip
    """Returns the lowest peak term, or NaN if the inputs are not fit for these loops.

    Unless ``shift`` is NaN, it is added to each log sum, less the bandwidth's log determinant.
    """
    (batch, count, dim), none, zero = query.shape, pointer(work, 0), np.intp(0)
    unused = (none, none, none, none, on_stack(zero), on_stack(zero), zero, zero, zero)
    job, fit = _job(query, packed, padded, widths, work, stored, unused), True
    for i in range(query.size):
        fit &= abs(job.query[i]) < _LARGEST
    for b in range(batch):
        for d in range(dim):
            width = widths[b, 0 if job.uniform else d]
            fit &= 1 / _WIDEST < width < _WIDEST
            job.scale[b * dim + d] = 1 / width
        for i in range(count):
            job.stats[4 * (b * count + i) + 3] = ids[b, i] if ids.size else -1
    if not fit:
        return math.nan
    run_together(team, threads, task, job)
    lowest = 0.0
    for b in range(batch):
        offset = 0.0
        if shift == shift:
            offset = shift
            for d in range(widths.shape[1]):
                offset -= math.log(widths[b, d]) * (dim if job.uniform else 1)
        for i in range(count):
            stats = pointer(job.stats, 4 * (b * count + i))
            lowest = lowest if lowest < stats[0] else stats[0]
            out[b, i] = stats[0] + (math.log(stats[1]) + offset)
    return lowest


@entry
def backward(
    query: Jit, packed: Jit, padded: int, widths: Jit, normalised: bool, work: Jit, upstream: Jit,
    spare: Jit, by_query: Jit, by_data: Jit, by_width: Jit, team: int, threads: int, task: int,
) -> None:  # fmt: skip
    """An empty gradient is not wanted."""
    (batch, count, dim), zero = query.shape, np.intp(0)
    parts, pulls = padded // part_count(pointer(work, 0)), cache_line(pointer(spare, 0))
    second = pointer(pulls, batch * dim * padded)
    factor, with_second = pointer(second, batch * parts * dim), by_width.shape[1] > 1
    job = _job(query, packed, padded, widths, work, np.intp(1), (
        factor, pointer(by_query, 0), pulls, second, on_stack(zero), on_stack(zero),
        (count + 15) // 16 if by_query.size else zero,
        parts * ((dim + 15) // 16) if by_data.size or with_second else zero, np.intp(with_second),
    ))  # fmt: skip
    for i in range(batch * count):
        factor[i] = pointer(upstream, 0)[i] / job.stats[4 * i + 1]
    run_together(team, threads, task, job)
    for b in range(len(by_data)):
        for start in range(0, by_data.shape[1], 16):
            for d in range(dim):
                for j in range(start, min(start + 16, by_data.shape[1])):
                    by_data[b, j, d] = pulls[(b * dim + d) * padded + j]
    for b in range(len(by_width)):
        total = radial = 0.0
        for i in range(count):
            total += upstream[b, i] * normalised
            radial += factor[b * count + i] * job.stats[4 * (b * count + i) + 2]
        if not with_second:
            by_width[b, 0] = (radial - total * dim) / widths[b, 0]
        for d in range(dim * with_second):
            squares = 0.0
            for part in range(parts):
                squares += second[(b * parts + part) * dim + d]
            by_width[b, d] = (squares / (widths[b, d] * widths[b, d]) - total) / widths[b, d]
