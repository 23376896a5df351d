"""The screen's loop: bound every pair from its codes, and measure only those that could matter.

A pair's value is stretch * r2 + offset. Each query keeps the k smallest upper bounds on values; a
pair whose lower bound is ``cut`` beyond the largest of those is dropped. The rest wait in a list,
since most will be dropped later, and reading a row in full costs more than all its bounds did.
"""

import functools
import math
from typing import NamedTuple

import numpy as np

from torchdensity._engine.numba.codes import encode
from torchdensity._engine.numba.distances import INF
from torchdensity._engine.numba.heap import clear, put_in_order, replace_top
from torchdensity._engine.numba.int8 import (
    BLOCK,
    TILE_ROWS,
    as_bytes,
    as_floats,
    row_products,
    tile_products,
)
from torchdensity._engine.numba.lanes import cache_line, load_some, pointer, prefetch, store
from torchdensity._engine.numba.masks import first_lane, not_above
from torchdensity._engine.numba.single import is_left_out, read_query, write_result
from torchdensity._engine.numba.tree import Array
from torchdensity._runtime.compiling import REORDERABLE, Jit, entry, inner

# So many points meet each block of a group of queries in turn, while they are in the cache.
SLAB, GROUP = 96, 256
# The columns of Job.terms, and the fields of a waiting pair.
STRETCH, SLOPE, LOW, GAP = range(4)
_LOWER, _UPPER, _ROW = range(3)
_AHEAD = 2  # rows are fetched so many turns before they are measured


class Job(NamedTuple):
    """An empty array means none."""

    terms: (
        Array  # (N, 4): lower bound = STRETCH * query's low + SLOPE * query's step * product + LOW
    )
    scale: Array  # (D,)
    stretch: Array  # (N,)
    offset: Array  # (N,)
    cut: float
    budget: float  # give up once this share of the pairs has had to be measured
    by_rows: bool  # too few queries to fill a block
    queries: Array  # (M, D)
    exclude: Array  # (M,)
    reach: Array  # (M,): larger values are of no interest
    out: Array  # (M, k): distances; or, with totals, the smallest value
    out_rows: Array  # (M, k)
    totals: Array  # (M,): sums of exp((smallest - value) / 2)


class Room(NamedTuple):
    """One thread's scratch space; G is the number of queries in a group, rounded up to blocks."""

    query: Array  # (D,)
    y: Array  # (stride,)
    words: Array  # the codes of one query, then of all: (G / BLOCK, stride / 4, BLOCK)
    per_query: Array  # (4, G): step, low, gap, and the bound that a pair must pass
    uppers: Array  # (G, k)
    upper_rows: Array  # (k,), never read
    waiting: Array  # (G, capacity, 3)
    filled: Array  # (G,)
    chosen: Array  # (capacity,)
    lowers: Array  # (SLAB, BLOCK)
    products: Array  # (TILE_ROWS, BLOCK), or (SLAB,)
    passed: Array  # (2, SLAB): masks of lanes, and their rows


def make_room(job: Job, stride: int, count: int) -> Room:
    size, k = min(count, GROUP), job.out.shape[1]
    # The bounds are looser in more dimensions, beside how much the distances differ.
    padded, capacity = size + -size % BLOCK, 4 * k + min(max(stride, 256), 1024)
    return Room(
        np.empty_like(job.scale),
        np.zeros(stride, np.float32),
        np.empty(((size if job.by_rows else padded) + 1) * stride // 4 + 16, np.int32),
        np.empty((4, padded), np.float32),
        np.empty((size, k), np.float32),
        np.empty(k, np.int32),
        np.empty((size, capacity, 3), np.float32),
        np.empty(size, np.int64),
        np.empty(capacity + 1, np.int32),
        np.empty(SLAB * BLOCK + 16, np.float32),
        np.empty(TILE_ROWS * BLOCK + SLAB + 16, np.int32),
        np.empty((2, SLAB), np.int64),
    )


@functools.partial(inner, fastmath=REORDERABLE)
def _distance2(query: Jit, point: Jit, factor: Jit, scale: Jit, dim: int) -> Jit:
    total = factor - factor
    for d in range(dim):
        u = (point[d] * factor - query[d]) * scale[d]
        total += u * u
    return total


@inner
def _settle(points: Jit, job: Jit, room: Jit, q: int, i: int, finally_: bool) -> int:
    """Shorten the list of query ``q`` of the group, and ``i`` of the job; returns the rows measured."""
    (_, dim), k, capacity = points.coords.shape, job.out.shape[1], room.waiting.shape[1]
    pairs, rows = pointer(room.waiting, q * capacity * 3), room.waiting[q].view(np.int32)
    bound, count = room.per_query[3, q], 0
    for n in range(room.filled[q]):
        lower, upper, row = pairs[3 * n + _LOWER], pairs[3 * n + _UPPER], rows[n, _ROW]
        pairs[3 * count + _LOWER], pairs[3 * count + _UPPER], rows[count, _ROW] = lower, upper, row
        count += lower < bound
    room.filled[q] = count
    if 2 * count < capacity and not finally_:
        return 0
    query, cosine = pointer(room.query, 0), points.factors.size > 0
    read_query(pointer(job.queries, i * dim), dim, cosine, query)
    best, best_rows = pointer(job.out, i * k), pointer(job.out_rows, i * k)
    measured, likeliest, one = 0, room.uppers[q, 0], points.scale[0] / points.scale[0]
    # The likeliest go first, since their exact values rule out most of the others.
    chosen = pointer(room.chosen, 0)
    for sweep in range(2):
        size = 0
        for n in range(count):
            chosen[size] = n
            in_turn = (pairs[3 * n + _UPPER] <= likeliest) == (sweep == 0)
            size += in_turn & (pairs[3 * n + _LOWER] < bound)
        for turn in range(-_AHEAD, size):
            if turn + _AHEAD < size:
                coming = pointer(points.coords, np.intp(rows[chosen[turn + _AHEAD], _ROW]) * dim)
                for d in range(0, dim, 64 // points.coords.itemsize):
                    prefetch(coming, d)
            if turn < 0 or pairs[3 * chosen[turn] + _LOWER] >= bound:
                continue
            row = np.intp(rows[chosen[turn], _ROW])
            point = pointer(points.coords, row * dim)
            factor = points.factors[row] if cosine else one
            value = _distance2(query, point, factor, pointer(job.scale, 0), dim)
            value = value * job.stretch[row] if job.stretch.size else value
            value = value + job.offset[row] if job.offset.size else value
            measured += 1
            if job.totals.size and value < INF:
                gain = (np.float64(best[0]) - np.float64(value)) / 2
                total = job.totals[i]
                job.totals[i] = total * math.exp(-gain) + 1 if gain > 0 else total + math.exp(gain)
            if value < best[0]:
                replace_top(best, best_rows, k, value, row)
                bound = min(bound, np.float32(best[0] + job.cut))
    room.per_query[3, q], room.filled[q] = bound, 0
    return measured


@inner
def _bound_block(
    rows: Jit, stride: int, words: int, starts: Jit, terms: Jit, size: int,
    block: Jit, per_query: Jit, group: int, products: Jit, lowers: Jit, passed: Jit,
) -> int:  # fmt: skip
    """Lower bounds from a block of queries to ``size`` rows; returns how many rows passed in a lane."""
    listed = 0
    for tile in range(0, size, TILE_ROWS):
        tile_products(
            pointer(rows, tile * stride), stride, words, block, pointer(starts, tile), products
        )
        step, low = load_some(per_query, 0, BLOCK), load_some(per_query, group, BLOCK)
        bound = load_some(per_query, 3 * group, BLOCK)
        for r in range(TILE_ROWS):
            own = pointer(terms, 4 * (tile + r))
            lower = as_floats(load_some(products, r * BLOCK, BLOCK)) * step * own[SLOPE]
            lower += low * own[STRETCH] + own[LOW]
            store(lowers, (tile + r) * BLOCK, lower)
            mask = not_above(lower, bound)
            passed[listed], passed[SLAB + listed] = mask, tile + r
            listed += (mask != 0) & (tile + r < size)
    return listed


@inner
def _bound_rows(
    rows: Jit, stride: int, count: int, starts: Jit, terms: Jit, size: int,
    block: Jit, per_query: Jit, group: int, products: Jit, lowers: Jit, passed: Jit,
) -> int:  # fmt: skip
    """The same for ``count`` queries whose codes lie row by row."""
    for j in range(size):
        passed[j] = 0
    for q in range(count):
        for tile in range(0, size, TILE_ROWS):
            query = pointer(block, q * stride // 4)
            row_products(pointer(rows, tile * stride), stride, query, pointer(products, tile))
        step, low, bound = per_query[q], per_query[group + q], per_query[3 * group + q]
        for j in range(size):
            own = pointer(terms, 4 * j)
            lower = np.float32(products[j] + starts[j]) * step * own[SLOPE]
            lower += low * own[STRETCH] + own[LOW]
            lowers[j * BLOCK + q] = lower
            if lower <= bound:
                passed[j] |= 1 << q
    listed = 0
    for j in range(size):
        if passed[j]:
            passed[listed], passed[SLAB + listed] = passed[j], j
            listed += 1
    return listed


@inner
def _open_group(points: Jit, codes: Jit, job: Jit, room: Jit, start: int, count: int) -> None:
    dim, k, words = points.coords.shape[1], job.out.shape[1], codes.bytes.shape[1] // 4
    query, own = pointer(room.query, 0), cache_line(pointer(room.words, 0))
    one = points.scale[0] / points.scale[0]
    for q in range(room.per_query.shape[1]):
        # NaN fails every comparison, so no pair passes in a lane without a usable query.
        room.per_query[0, q], room.per_query[1, q], room.per_query[3, q] = 0, 0, math.nan
    for q in range(count):
        i = start + q
        clear(pointer(job.out, i * k), pointer(job.out_rows, i * k), k)
        clear(pointer(room.uppers, q * k), pointer(room.upper_rows, 0), k)
        room.filled[q] = 0
        if read_query(pointer(job.queries, i * dim), dim, points.factors.size > 0, query) != 0:
            continue
        step, low, gap, _ = encode(query, one, codes, dim > 0, pointer(room.y, 0), as_bytes(own))
        room.per_query[0, q], room.per_query[1, q] = step, low
        room.per_query[2, q], room.per_query[3, q] = gap, job.reach[i] if job.reach.size else INF
        at, apart = (q * words, 1) if job.by_rows else ((q - q % BLOCK) * words + q % BLOCK, BLOCK)
        for word in range(words):
            own[words + at + word * apart] = own[word]


@entry
def screen_queries(points: Jit, codes: Jit, job: Jit, room: Jit, first: int, last: int) -> bool:
    """False if it gave up."""
    (total, dim), k, stride = points.coords.shape, job.out.shape[1], codes.bytes.shape[1]
    group, capacity = room.per_query.shape[1], room.waiting.shape[1]
    blocks = pointer(cache_line(pointer(room.words, 0)), stride // 4)
    lowers, products = cache_line(pointer(room.lowers, 0)), cache_line(pointer(room.products, 0))
    passed, filled, uppers = (
        pointer(room.passed, 0),
        pointer(room.filled, 0),
        pointer(room.uppers, 0),
    )
    gaps, bounds = pointer(room.per_query, 2 * group), pointer(room.per_query, 3 * group)
    pairs, pair_rows = pointer(room.waiting, 0), pointer(room.waiting.view(np.int32), 0)
    for start in range(first, last, GROUP):
        count, measured = min(GROUP, last - start), 0
        _open_group(points, codes, job, room, start, count)
        for slab in range(0, total, SLAB):
            size, rows = min(SLAB, total - slab), pointer(codes.bytes, slab * stride)
            starts, terms = pointer(codes.starts, slab), pointer(job.terms, 4 * slab)
            for lead in range(0, count, BLOCK):
                block, per_query = (
                    pointer(blocks, lead * stride // 4),
                    pointer(room.per_query, lead),
                )
                if job.by_rows:
                    listed = _bound_rows(
                        rows, stride, min(BLOCK, count - lead), starts, terms, size,
                        block, per_query, group, products, lowers, passed,
                    )  # fmt: skip
                else:
                    listed = _bound_block(
                        rows, stride, (dim + 3) // 4, starts, terms, size,
                        block, per_query, group, products, lowers, passed,
                    )  # fmt: skip
                n = 0
                # One loop over all the lanes that passed has fewer branches to mispredict than two.
                while n < listed:
                    mask, j = passed[n], passed[SLAB + n]
                    lane, passed[n] = first_lane(mask), mask & (mask - 1)
                    n += mask & (mask - 1) == 0
                    q, lower = lead + lane, lowers[j * BLOCK + lane]
                    if is_left_out(points, slab + j, job.exclude, start + q):
                        continue
                    upper = lower + terms[4 * j + STRETCH] * gaps[q] + terms[4 * j + GAP]
                    at = 3 * (q * capacity + filled[q])
                    pairs[at + _LOWER], pairs[at + _UPPER], pair_rows[at + _ROW] = (
                        lower,
                        upper,
                        slab + j,
                    )
                    filled[q] += lower < bounds[q]
                    if upper < uppers[q * k]:
                        replace_top(
                            pointer(uppers, q * k), pointer(room.upper_rows, 0), k, upper, j
                        )
                        bounds[q] = min(bounds[q], uppers[q * k] + job.cut)
                    if filled[q] == capacity:
                        measured += _settle(points, job, room, q, start + q, count < 0)
            if measured > count * (job.budget * total + capacity):
                return False
        for q in range(count):
            i = start + q
            _settle(points, job, room, q, i, count > 0)
            if not job.totals.size:
                best, best_rows = pointer(job.out, i * k), pointer(job.out_rows, i * k)
                query, cosine = pointer(room.query, 0), points.factors.size > 0
                put_in_order(best, best_rows, k)
                flaw = read_query(pointer(job.queries, i * dim), dim, cosine, query)
                write_result(points, flaw, best, k)
    return True
