"""The k nearest points of one query at a time: down the tree, or along the rows as they are stored.

A few queries would leave a block's lanes empty. These loops also do all that a call needs around
the search, since a torch operation on its input or output would cost more than the search does.
"""

import functools
import math
from typing import NamedTuple

import numpy as np
from numba import types
from numba.extending import intrinsic

from torchdensity._engine.numba.distances import INF
from torchdensity._engine.numba.heap import SHORT_LIST, clear, inserted, put_in_order, replace_top
from torchdensity._engine.numba.lanes import (
    choose,
    lane_count,
    load,
    load_some,
    pointer,
    spread,
    store,
)
from torchdensity._engine.numba.masks import first_lane, not_above
from torchdensity._engine.numba.norms import row_to_row
from torchdensity._engine.numba.tree import BOX_DIMENSIONS, LEAF, MAX_DEPTH, Array
from torchdensity._runtime.compiling import REORDERABLE, Jit, cgutils, entry, inner

_ROUNDING_MARGIN = 1e-4


class Rows(NamedTuple):
    """A point set as it is stored. An empty array means none."""

    coords: Array  # (N, D)
    factors: Array  # (N,): what makes each row a unit vector, for cosines
    ids: Array  # (N,): by default, the row numbers
    scale: Array  # (1,)
    order: float
    coincident: float  # smaller cosine distances are zero


@intrinsic(prefer_literal=True)
def _local(context: Jit, like: Jit, count: Jit) -> Jit:
    """Room on the stack for a constant number of the elements that ``like`` holds."""

    def generate(context: Jit, builder: Jit, signature: Jit, values: Jit) -> Jit:
        return cgutils.alloca_once(builder, context.get_data_type(like.dtype), count.literal_value)

    return types.CPointer(like.dtype)(like, count), generate


@functools.partial(inner, fastmath=REORDERABLE)
def _squared_length(row: Jit, dim: int) -> float:
    total = 0.0
    for d in range(dim):
        total += np.float64(row[d]) * np.float64(row[d])
    return total


@entry
def invert_lengths(coords: Jit, factors: Jit, first: int, last: int) -> None:
    dim = coords.shape[1]
    for row in range(first, last):
        factors[row] = 1 / math.sqrt(_squared_length(pointer(coords, row * dim), dim))


@inner
def read_query(given: Jit, dim: int, cosine: bool, query: Jit) -> float:
    """Copy it, as a unit vector for cosines. Returns 0, or all its distances if it is not finite."""
    length2 = _squared_length(given, dim)
    if 1e-200 < length2 < 1e200:
        factor = 1 / math.sqrt(length2) if cosine else 1.0
        for d in range(dim):
            query[d] = given[d] * factor
        return 0.0
    largest = 0.0
    for d in range(dim):
        query[d] = given[d]
        if given[d] != given[d]:
            return math.nan
        largest = max(largest, abs(given[d]))
    if cosine and not 0 < largest < INF:
        return math.nan
    if cosine:
        for d in range(dim):
            query[d] = given[d] / largest
        factor = 1 / math.sqrt(_squared_length(query, dim))
        for d in range(dim):
            query[d] *= factor
    return INF if largest == INF else 0.0


@inner
def write_result(points: Jit, flaw: float, best: Jit, k: int) -> None:
    """Turn squared scaled distances into distances."""
    for i in range(k):
        if flaw != 0:
            best[i] = flaw
        elif points.factors.size:
            best[i] = best[i] / 2 if best[i] >= 2 * points.coincident else 0
        else:
            best[i] = math.sqrt(best[i]) / points.scale[0]


@functools.partial(inner, inline="always")
def is_left_out(points: Jit, row: int, exclude: Jit, i: int) -> bool:
    return exclude.size > 0 and exclude[i] == (points.ids[row] if points.ids.size else row)


@entry
def scan_rows(
    points: Jit, queries: Jit, exclude: Jit, out: Jit, out_rows: Jit, scratch: Jit, first: int, last: int
) -> None:  # fmt: skip
    (count, dim), k, scale = points.coords.shape, out.shape[1], points.scale[0]
    query, cosine = pointer(scratch, 0), points.factors.size > 0
    for i in range(first, last):
        best, best_rows = pointer(out, i * k), pointer(out_rows, i * k)
        clear(best, best_rows, k)
        flaw = read_query(pointer(queries, i * dim), dim, cosine, query)
        for row in range(count if flaw == 0 else 0):
            factor = points.factors[row] if cosine else scale / scale
            point = pointer(points.coords, row * dim)
            r2 = row_to_row(query, point, factor, scale, dim, points.order)
            if r2 < best[0] and not is_left_out(points, row, exclude, i):
                replace_top(best, best_rows, k, r2, row)
        put_in_order(best, best_rows, k)
        write_result(points, flaw, best, k)


@functools.partial(inner, inline="always")
def _gap_to_box(query: Jit, tree: Jit, node: int, scale: Jit, dim: int) -> Jit:
    low, high = pointer(tree.low, node * dim), pointer(tree.high, node * dim)
    total = zero = scale - scale
    for d in range(dim):
        below, above = low[d] - query[d], query[d] - high[d]
        gap = choose(below > above, below, above)
        gap = choose(gap > zero, gap, zero) * scale
        total += gap * gap
    return total * np.float32(1 - _ROUNDING_MARGIN)


@entry
def walk_tree(
    points: Jit, tree: Jit, queries: Jit, exclude: Jit, out: Jit, out_rows: Jit, first: int, last: int
) -> None:  # fmt: skip
    """Euclidean distances, or cosine ones if the tree holds unit vectors."""
    (count, dim), k, scale = points.coords.shape, out.shape[1], points.scale[0]
    query, r2, gaps = _local(out, BOX_DIMENSIONS), _local(out, LEAF), _local(out, MAX_DEPTH)
    stack, listed_rows = _local(tree.order, MAX_DEPTH), _local(tree.order, SHORT_LIST)
    width, leaves, listed = lane_count(r2), pointer(tree.leaves, 0), _local(out, SHORT_LIST)
    for i in range(first, last):
        best, best_rows = pointer(out, i * k), pointer(out_rows, i * k)
        clear(best, best_rows, k)
        for j in range(SHORT_LIST):
            listed[j], listed_rows[j] = INF, j
        short, short_rows = load_some(listed, 0, SHORT_LIST), load_some(listed_rows, 0, SHORT_LIST)
        worst = best if k > SHORT_LIST else pointer(listed, k - 1)
        flaw = read_query(pointer(queries, i * dim), dim, points.factors.size > 0, query)
        depth, stack[0], gaps[0] = int(flaw == 0), 0, 0
        while depth:
            depth -= 1
            node = np.intp(stack[depth])
            if not gaps[depth] < worst[0]:
                continue
            if leaves[node] > 1:
                left, right = node + 1, node + 2 * leaves[node + 1]
                to_left = _gap_to_box(query, tree, left, scale, dim)
                to_right = _gap_to_box(query, tree, right, scale, dim)
                # The nearer goes on top.
                at_left, at_right = depth + (to_left < to_right), depth + (not to_left < to_right)
                stack[at_left], gaps[at_left] = left, to_left
                stack[at_right], gaps[at_right] = right, to_right
                depth += 2
                continue
            slot = pointer(tree.first_leaf, 0)[node] * LEAF
            tile = pointer(tree.tiles, slot * dim)
            for part in range(0, min(LEAF, count - slot), width):
                total, rows = spread(r2, 0), pointer(tree.order, slot + part)
                for d in range(dim):
                    u = (load(tile, d * LEAF + part) - query[d]) * scale
                    total += u * u
                store(r2, 0, total)
                mask = not_above(total, spread(r2, worst[0]))
                while mask:
                    lane = first_lane(mask)
                    mask &= mask - 1
                    if slot + part + lane >= count or is_left_out(points, rows[lane], exclude, i):
                        continue
                    if k <= SHORT_LIST:
                        short, short_rows = inserted(short, short_rows, r2[lane], rows[lane])
                    elif r2[lane] < best[0]:
                        replace_top(best, best_rows, k, r2[lane], rows[lane])
                store(listed, 0, short)
        if k <= SHORT_LIST:
            store(listed_rows, 0, short_rows)
            for j in range(k):
                best[j], best_rows[j] = listed[j], listed_rows[j]
        else:
            put_in_order(best, best_rows, k)
        write_result(points, flaw, best, k)
