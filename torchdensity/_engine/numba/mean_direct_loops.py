"""The loops of small weighted means and class posteriors: Gaussian, with one width, every pair kept.

Each block of queries has these rows of lanes in ``work``: its coordinates, then for each sum its
peak and its total, then its results, and then what the backward pass makes of their gradients.
"""

import functools
from typing import NamedTuple

import numpy as np

from torchdensity._engine.numba.lanes import (
    exp,
    lane_count,
    lane_sum,
    load,
    load_part,
    maximum,
    part_count,
    pointer,
    spread,
    store,
)
from torchdensity._engine.numba.team import take_next
from torchdensity._engine.numba.tile_algebra import add_product, log, quotient, turn
from torchdensity._engine.numba.tree import LEAF
from torchdensity._runtime.compiling import Jit, inner

_INF = float("inf")
_LOWEST = -1e37


class Job(NamedTuple):
    query: Jit  # (queries, dim)
    data: Jit  # (points, dim)
    values: Jit  # (points, columns), for a mean
    work: Jit
    pairs: Jit  # (blocks or threads, padded points, lanes): each term over its sum's peak
    spare: Jit  # for each thread
    out: Jit  # (queries, columns); backward, the queries' gradients
    by_data: Jit
    by_values: Jit
    precision: Jit  # (1 + blocks,): 1 / width^2, then each block's sum of slopes times r2
    labels: Jit
    exclude: Jit
    slots: Jit  # counts the threads
    tasks: Jit
    queries: int
    points: int
    dim: int
    columns: int
    classes: int  # 0 for a mean
    excluding: int
    stored: int
    of_query: int
    of_data: int
    of_values: int
    of_width: int


def block_rows(dim: int, columns: int) -> int:
    return dim + 4 * columns + 1


def spare_size(dim: int, columns: int) -> int:
    return (2 * LEAF + 2 * dim + columns) * LEAF


rows_of_block, _spare_size = (inner(f, inline="always") for f in (block_rows, spare_size))


@inner
def to_lanes(rows: Jit, count: int, columns: int, lanes: Jit, width: int) -> None:
    """(count, columns) as (columns, width); the last row fills the spare lanes."""
    for lane in range(width):
        row = pointer(rows, min(lane, count - 1) * columns)
        for c in range(columns):
            lanes[c * width + lane] = row[c]


@inner
def _to_rows(lanes: Jit, width: int, count: int, columns: int, factor: Jit, rows: Jit) -> None:
    for lane in range(count):
        for c in range(columns):
            rows[lane * columns + c] = lanes[c * width + lane] * factor


@inner
def _measure(job: Jit, coords: Jit, terms: Jit) -> None:
    """-r2 / 2 by differences, for four points at a time."""
    width, dim, last = lane_count(coords), job.dim, job.points - 1
    factor = job.precision[0] * np.float32(-0.5)
    for part in range(0, width, part_count(coords)):
        for j in range(0, job.points, 4):
            x0, x1 = pointer(job.data, j * dim), pointer(job.data, min(j + 1, last) * dim)
            x2 = pointer(job.data, min(j + 2, last) * dim)
            x3 = pointer(job.data, min(j + 3, last) * dim)
            s0 = s1 = s2 = s3 = load_part(coords, part) * 0.0
            for d in range(dim):
                q = load_part(coords, d * width + part)
                u0, u1, u2, u3 = q - x0[d], q - x1[d], q - x2[d], q - x3[d]
                s0, s1, s2, s3 = s0 + u0 * u0, s1 + u1 * u1, s2 + u2 * u2, s3 + u3 * u3
            store(terms, j * width + part, s0 * factor)
            store(terms, (j + 1) * width + part, s1 * factor)
            store(terms, (j + 2) * width + part, s2 * factor)
            store(terms, (j + 3) * width + part, s3 * factor)


@functools.partial(inner, inline="always")
def _mean(job: Jit, terms: Jit, peaks: Jit, totals: Jit, results: Jit) -> None:
    width, peak, total = lane_count(terms), spread(terms, _LOWEST), spread(terms, 0)
    for j in range(job.points):
        peak = maximum(load(terms, j * width), peak)
    for v in range(job.columns):
        store(results, v * width, total)
    for start in range(0, job.points, LEAF):
        added, count = spread(terms, 0), min(LEAF, job.points - start)
        for j in range(start, start + count):
            size = exp(load(terms, j * width) - peak)
            store(terms, j * width, size)
            added += size
        total += added
        tile, values = pointer(terms, start * width), pointer(job.values, start * job.columns)
        add_product(tile, count, width, values, job.columns, np.intp(1), job.columns, results)
    store(peaks, 0, peak)
    store(totals, 0, total)
    for v in range(job.columns):
        store(results, v * width, quotient(load(results, v * width), total))


@functools.partial(inner, inline="always")
def _posterior(job: Jit, terms: Jit, peaks: Jit, totals: Jit, results: Jit) -> None:
    width, top, whole = lane_count(terms), spread(terms, _LOWEST), spread(terms, 0)
    for c in range(job.classes):
        store(peaks, c * width, top)
        store(totals, c * width, whole)
    for j in range(job.points):
        at, term = job.labels[j] * width, load(terms, j * width)
        store(peaks, at, maximum(term, load(peaks, at)))
        top = maximum(term, top)
    for j in range(job.points):
        at = job.labels[j] * width
        size = exp(load(terms, j * width) - load(peaks, at))
        store(terms, j * width, size)
        store(totals, at, load(totals, at) + size)
    for c in range(job.classes):
        whole += load(totals, c * width) * exp(load(peaks, c * width) - top)
    for c in range(job.classes):
        share = log(quotient(load(totals, c * width), whole))
        store(results, c * width, (load(peaks, c * width) - top) + share)


def forward_task(address: Jit) -> int:
    job = address[0]
    width, dim, columns, slot = lane_count(job.work), job.dim, job.columns, take_next(job.slots)
    padded = (job.points + LEAF - 1) // LEAF * LEAF
    while True:
        start = take_next(job.tasks) * width
        if start >= job.queries:
            return 0
        count, coords = (
            min(width, job.queries - start),
            pointer(job.work, start * rows_of_block(dim, columns)),
        )
        terms = pointer(job.pairs, (start if job.stored else slot * width) * padded)
        to_lanes(pointer(job.query, start * dim), count, dim, coords, width)
        _measure(job, coords, terms)
        for lane in range(count * job.excluding):
            terms[job.exclude[start + lane] * width + lane] = -_INF
        peaks = pointer(coords, dim * width)
        totals, results = pointer(peaks, columns * width), pointer(peaks, 2 * columns * width)
        if job.classes:
            _posterior(job, terms, peaks, totals, results)
        else:
            _mean(job, terms, peaks, totals, results)
        _to_rows(results, width, count, columns, np.float32(1), pointer(job.out, start * columns))


@inner
def spread_upstream(job: Jit, upstream: Jit) -> None:
    """Leave what multiplies a term: for its class, or for each of its values and then for all."""
    width, columns = lane_count(job.work), job.columns
    for start in range(0, job.queries, width):
        totals = pointer(
            job.work, start * rows_of_block(job.dim, columns) + (job.dim + columns) * width
        )
        results, given = pointer(totals, columns * width), pointer(totals, 2 * columns * width)
        to_lanes(
            pointer(upstream, start * columns),
            min(width, job.queries - start),
            columns,
            given,
            width,
        )
        whole = spread(given, 0)
        for c in range(columns):
            for lane in range(job.queries - start, width):
                given[c * width + lane] = 0
            own = load(given, c * width)
            whole += own if job.classes else own * load(results, c * width)
        for c in range(columns):
            own = load(given, c * width)
            if job.classes:
                own -= whole * exp(load(results, c * width))
            store(given, c * width, quotient(own, load(totals, c * width if job.classes else 0)))
        store(given, columns * width, quotient(0.0 - whole, load(totals, 0)))


@inner
def _find_slopes(job: Jit, terms: Jit, given: Jit, first: int, count: int, slopes: Jit) -> None:
    """For a leaf's worth of points: what the loss gains from each pair's log term."""
    width, columns = lane_count(terms), job.columns
    for j in range(count):
        store(
            slopes,
            j * width,
            load(given, (job.labels[first + j] if job.classes else columns) * width),
        )
    if not job.classes:
        values = pointer(job.values, first * columns)
        add_product(given, columns, width, values, np.intp(1), columns, count, slopes)
    for j in range(count):
        store(slopes, j * width, load(slopes, j * width) * load(terms, j * width))


@inner
def _pull(slopes: Jit, rows: int, width: int, own: Jit, others: Jit, dim: int, out: Jit) -> None:
    """out[d, :] += sum_k slopes[k, :] * (others[k, d] - own[d, :]), for two axes at a time."""
    for part in range(0, width, part_count(slopes)):
        for d in range(0, dim, 2):
            e = d + (d + 1 < dim)
            own_d, own_e = load_part(own, d * width + part), load_part(own, e * width + part)
            sum_d, sum_e = load_part(out, d * width + part), load_part(out, e * width + part)
            for k in range(rows):
                slope = load_part(slopes, k * width + part)
                sum_d += slope * (others[k * dim + d] - own_d)
                sum_e += slope * (others[k * dim + e] - own_e)
            store(out, d * width + part, sum_d)
            store(out, e * width + part, sum_e)


def backward_task(address: Jit) -> int:
    """First a task for each leaf of points, then one for each block of queries; none shares output."""
    job = address[0]
    width, dim, columns, leaf = lane_count(job.work), job.dim, job.columns, np.intp(LEAF)
    slopes = pointer(job.spare, take_next(job.slots) * _spare_size(dim, columns))
    turned, own = pointer(slopes, LEAF * LEAF), pointer(slopes, 2 * LEAF * LEAF)
    pulls, by_values = pointer(own, dim * LEAF), pointer(own, 2 * dim * LEAF)
    padded, rows = (job.points + LEAF - 1) // LEAF * LEAF, rows_of_block(dim, columns)
    leaves = padded // LEAF if job.of_data or job.of_values else 0
    blocks = (job.queries + width - 1) // width if job.of_query or job.of_width else 0
    while True:
        task = take_next(job.tasks)
        if task >= leaves + blocks:
            return 0
        for at in range(0, (dim + columns) * LEAF, width):
            store(pulls, at, spread(pulls, 0))
        if task < leaves:
            first, count = task * LEAF, min(LEAF, job.points - task * LEAF)
            to_lanes(pointer(job.data, first * dim), count, dim, own, leaf)
            for start in range(0, job.queries, width):
                terms = pointer(job.pairs, start * padded + first * width)
                given = pointer(job.work, start * rows + (dim + 3 * columns) * width)
                real = min(width, job.queries - start)
                if job.of_data:
                    _find_slopes(job, terms, given, first, count, slopes)
                    turn(slopes, turned)
                    _pull(turned, real, leaf, own, pointer(job.query, start * dim), dim, pulls)
                if job.of_values:
                    turn(terms, turned)
                    add_product(turned, real, leaf, given, np.intp(1), width, columns, by_values)
            out = pointer(job.by_data, first * dim)
            _to_rows(pulls, leaf, count * job.of_data, dim, job.precision[0], out)
            out = pointer(job.by_values, first * columns)
            _to_rows(by_values, leaf, count * job.of_values, columns, np.float32(1), out)
            continue
        start = (task - leaves) * width
        coords, radial = pointer(job.work, start * rows), spread(pulls, 0)
        for first in range(0, job.points, LEAF):
            terms, count = (
                pointer(job.pairs, start * padded + first * width),
                min(LEAF, job.points - first),
            )
            _find_slopes(
                job, terms, pointer(coords, (dim + 3 * columns) * width), first, count, slopes
            )
            if job.of_query:
                _pull(slopes, count, width, coords, pointer(job.data, first * dim), dim, pulls)
            for j in range(count * job.of_width):
                peak = load(coords, (dim + (job.labels[first + j] if job.classes else 0)) * width)
                radial += load(slopes, j * width) * (
                    maximum(log(load(terms, j * width)), -1e3) + peak
                )
        real, out = min(width, job.queries - start) * job.of_query, pointer(job.out, start * dim)
        _to_rows(pulls, width, real, dim, job.precision[0], out)
        job.precision[1 + task - leaves] = -2 * lane_sum(radial)
