"""Squared distances from one block of query lanes to a node of the tree, or to a leaf's points.

All arguments are pointers. A leaf's coordinates are (D, LEAF); ``r2`` is (LEAF, width).
"""

import functools
from typing import NamedTuple

import numpy as np

from torchdensity._engine.numba.lanes import (
    any_above,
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
    prefetch,
    spread,
    sqrt,
    store,
    xp,
)
from torchdensity._engine.numba.tree import BOX_DIMENSIONS, LEAF
from torchdensity._runtime.compiling import REORDERABLE, Jit, inner

# Summing the axes in runs keeps the operands in the first-level cache and rounding errors short.
AXIS_RUN = 32
# The error of a product distance, in units of rounding of |q|^2 + |x|^2.
PRODUCT_ROUNDINGS = 16
PRODUCT_DIMENSIONS = 3
_ROUNDING_MARGIN = 1e-4
INF = float("inf")


class Block(NamedTuple):
    """A block of queries, with the scratch space its loops share."""

    dim: int
    scale: Jit
    coords: Jit  # (D, width)
    residual: Jit
    has_residual: bool
    max_norm: bool
    centre: Jit  # (D,)
    centred: Jit  # (D, width): -2 (q - centre) * scale
    norms: Jit  # (runs + 1, width): |q - centre|^2 for each run of axes, then for all
    spread2: float  # the mean of |q - centre|^2
    packed: Jit  # (AXIS_RUN + 2, LEAF): (x - centre) * scale, its norm in this run and in all; a spare row
    r2: Jit
    rows: Jit  # (LEAF + 4,) indices into the leaf


def scratch_size(dim: int, width: int) -> int:
    return (LEAF + 3 * dim + dim // AXIS_RUN + 3) * width + (AXIS_RUN + 2) * LEAF + dim


@functools.partial(inner, inline="always")
def query_row(queries: Jit, b: int, place: int) -> int:
    """Which query, counted across the batch, takes a place; the last fills the spare places."""
    count = queries.coords.shape[1]
    place = min(place, count - 1)
    return b * count + (queries.order[b, place] if queries.order.size else place)


@inner
def gather(queries: Jit, values: Jit, axes: int, b: int, start: int, lanes: Jit) -> None:
    """Copy a block's values, ``axes`` for each query, into rows of lanes."""
    width = lane_count(lanes)
    for lane in range(width):
        own = pointer(values, query_row(queries, b, start + lane) * axes)
        for d in range(axes):
            lanes[d * width + lane] = own[d]


@inner
def open_block(
    queries: Jit, scale: Jit, b: int, start: int, settings: Jit, scratch: Jit, rows: Jit
) -> Jit:
    """Lay out the scratch space, and centre the queries on their mean to keep products small."""
    width, dim = lane_count(scratch), scale.shape[1]
    runs, has_residual = (dim + AXIS_RUN - 1) // AXIS_RUN, queries.residual.size > 0
    packed = pointer(scratch, LEAF * width)
    centred = pointer(packed, (AXIS_RUN + 2) * LEAF + width)
    coords, residual = pointer(centred, dim * width), pointer(centred, 2 * dim * width)
    norms = pointer(centred, 3 * dim * width)
    centre = pointer(norms, (runs + 1) * width)
    gather(queries, pointer(queries.coords, 0), dim, b, start, coords)
    if has_residual:
        gather(queries, pointer(queries.residual, 0), dim, b, start, residual)
    total = spread(scratch, 0)
    for run in range(runs):
        norm = spread(scratch, 0)
        for d in range(run * AXIS_RUN, min(run * AXIS_RUN + AXIS_RUN, dim)):
            q = load(coords, d * width)
            centre[d] = lane_sum(q * (1 / width))
            u = q - centre[d]
            if has_residual:
                u += load(residual, d * width)
            u *= scale[b, d]
            store(centred, d * width, u * -2.0)
            norm += u * u
        store(norms, run * width, norm)
        total += norm
    store(norms, runs * width, total)
    return Block(
        dim, pointer(scale, b * dim), coords, residual, has_residual,
        settings.max_norm, centre, centred, norms, lane_sum(total) / width, packed, scratch, rows,
    )  # fmt: skip


@functools.partial(inner, fastmath=REORDERABLE)
def _centre_distance2(block: Jit, centre: Jit) -> Jit:
    total = block.scale[0] * np.float32(0)
    for d in range(block.dim):
        u = (block.centre[d] - centre[d]) * block.scale[d]
        total += u * u
    return total


@functools.partial(inner, inline="always")
def push_children(block: Jit, tree: Jit, b: int, node: int, stack: Jit, depth: int) -> int:
    """Stack a node's children so that the nearer is visited first; returns the new depth."""
    left, right = node + 1, node + 2 * tree.leaves[b, node + 1]
    centres = pointer(tree.centre, b * tree.leaves.shape[1] * block.dim)
    to_left = _centre_distance2(block, pointer(centres, left * block.dim))
    to_right = _centre_distance2(block, pointer(centres, right * block.dim))
    stack[depth], stack[depth + 1] = (right, left) if to_left < to_right else (left, right)
    return depth + 2


@inner
def _box_gap(block: Jit, low: Jit, high: Jit) -> Jit:
    gap2 = spread(low, 0)
    for d in range(block.dim):
        q = load(block.coords, d * lane_count(low))
        u = maximum(maximum(low[d] - q, q - high[d]), 0.0) * block.scale[d]
        gap2 = maximum(gap2, u * u) if block.max_norm else gap2 + u * u
    return gap2 * (1 - _ROUNDING_MARGIN)


@inner
def _ball_gap(block: Jit, centre: Jit, radius: Jit) -> Jit:
    even = odd = spread(centre, 0)
    for d in range(block.dim):
        u = (load(block.coords, d * lane_count(centre)) - centre[d]) * block.scale[d]
        even, odd = odd, even + u * u
    gap = maximum(sqrt(even + odd) * (1 - _ROUNDING_MARGIN) - radius * (1 + _ROUNDING_MARGIN), 0.0)
    return gap * gap


@functools.partial(inner, inline="always")
def gap_to_node(block: Jit, tree: Jit, b: int, node: int) -> Jit:
    """Whether a bound was worth computing, and each lane's least squared distance to the node."""
    at = (b * tree.leaves.shape[1] + node) * block.dim
    if block.dim <= BOX_DIMENSIONS or block.max_norm:
        return True, _box_gap(block, pointer(tree.low, at), pointer(tree.high, at))
    centre, radius = pointer(tree.centre, at), tree.radius[b, node]
    # In many dimensions the queries lie near a shell about their centre, at right angles to the node.
    if _centre_distance2(block, centre) + block.spread2 < 2.5 * radius * radius:
        return False, spread(centre, 0)
    return True, _ball_gap(block, centre, radius)


@inner
def by_differences(block: Jit, x: Jit, x_residual: Jit, count: int) -> None:
    """Fill the first ``count`` of ``block.rows`` exactly: subtract first, then scale."""
    width, rows, r2, scale = lane_count(block.r2), block.rows, block.r2, block.scale
    zero = spread(r2, 0)
    if block.dim <= 2 and not (block.has_residual or block.max_norm):
        last = (block.dim - 1) * LEAF
        q_first, q_last = load(block.coords, 0), load(block.coords, (block.dim - 1) * width)
        first_scale, last_scale = spread(r2, scale[0]), spread(r2, scale[1] if last else 0)
        for j in range(count):
            u, v = (q_first - x[j]) * first_scale, (q_last - x[last + j]) * last_scale
            store(r2, j * width, u * u + v * v)
        return
    rows[count] = rows[count - 1]
    for k in range(0, count, 2):
        i, j = rows[k], rows[k + 1]
        total_i = total_j = zero
        for start in range(0, block.dim, AXIS_RUN):
            sum_i = sum_j = zero
            for d in range(start, min(start + AXIS_RUN, block.dim)):
                q = load(block.coords, d * width)
                u, v = q - x[d * LEAF + i], q - x[d * LEAF + j]
                if block.has_residual:
                    q = load(block.residual, d * width)
                    u += q - x_residual[d * LEAF + i]
                    v += q - x_residual[d * LEAF + j]
                u, v = u * scale[d], v * scale[d]
                if block.max_norm:
                    total_i, total_j = maximum(total_i, u * u), maximum(total_j, v * v)
                else:
                    sum_i, sum_j = sum_i + u * u, sum_j + v * v
            total_i, total_j = total_i + sum_i, total_j + sum_j
        store(r2, i * width, total_i)
        store(r2, j * width, total_j)


@inner
def by_product(block: Jit, x: Jit, x_residual: Jit, count: int) -> Jit:
    """Fill the rows as |q|^2 + |x|^2 - 2 q.x; returns each lane's smallest."""
    width, packed, r2 = lane_count(block.r2), block.packed, block.r2
    run_norm, norm = AXIS_RUN * LEAF, (AXIS_RUN + 1) * LEAF
    zero, nearest = spread(r2, 0), pointer(packed, (AXIS_RUN + 2) * LEAF)
    for start in range(0, block.dim, AXIS_RUN):
        axes = min(AXIS_RUN, block.dim - start)
        for j in range(0, LEAF, width):
            squares = zero
            for d in range(start, start + axes):
                u = load(x, d * LEAF + j) - block.centre[d]
                if block.has_residual:
                    u += load(x_residual, d * LEAF + j)
                u *= block.scale[d]
                store(packed, (d - start) * LEAF + j, u)
                squares += u * u
            store(packed, run_norm + j, squares)
            store(packed, norm + j, squares + load(packed, norm + j) if start else squares)
        ahead, step = (start + AXIS_RUN) * LEAF, part_count(r2)
        store(nearest, 0, spread(r2, INF))
        for part in range(0, width, step):
            own = load_part(block.norms, start // AXIS_RUN * width + part)
            centred, least = pointer(block.centred, start * width + part), load_part(nearest, part)
            for j in range(0, count, 4):
                s0, s1 = own + packed[run_norm + j], own + packed[run_norm + j + 1]
                s2, s3 = own + packed[run_norm + j + 2], own + packed[run_norm + j + 3]
                for d in range(axes):
                    q, at = load_part(centred, d * width), d * LEAF + j
                    s0, s1 = s0 + q * packed[at], s1 + q * packed[at + 1]
                    s2, s3 = s2 + q * packed[at + 2], s3 + q * packed[at + 3]
                    prefetch(x, ahead + j * AXIS_RUN + 4 * d)
                at = j * width + part
                if start:
                    s0, s1 = s0 + load_part(r2, at), s1 + load_part(r2, at + width)
                    s2, s3 = s2 + load_part(r2, at + 2 * width), s3 + load_part(r2, at + 3 * width)
                store(r2, at, s0)
                store(r2, at + width, s1)
                store(r2, at + 2 * width, s2)
                store(r2, at + 3 * width, s3)
                least = minimum(least, minimum(minimum(s0, s1), minimum(s2, s3)))
            store(nearest, part, least)
    return load(nearest, 0)


@functools.partial(inner, inline="always")
def measure_leaf(
    block: Jit, x: Jit, x_residual: Jit, count: int, trust: Jit, try_product: bool
) -> int:
    """Fill ``block.r2`` to the accuracy that ``trust`` asks; returns how many rows were exact."""
    doubtful = count
    if try_product:
        doubtful = _doubtful_rows(block, by_product(block, x, x_residual, count), count, trust)
    if doubtful == count:
        for j in range(count):
            block.rows[j] = j
    if doubtful:
        by_differences(block, x, x_residual, doubtful)
    return doubtful


@inner
def _doubtful_rows(block: Jit, nearest: Jit, count: int, trust: Jit) -> int:
    width, norm = lane_count(block.r2), (AXIS_RUN + 1) * LEAF
    own = load(block.norms, (block.dim + AXIS_RUN - 1) // AXIS_RUN * width)
    limit = own * trust.share - trust.slack
    norms = load(block.packed, norm)
    for j in range(width, LEAF, width):
        norms = maximum(norms, load(block.packed, norm + j))
    widest = largest(norms)
    # Norms this large may have overflowed in the product.
    if any_above(own + widest, spread(block.r2, 1e36)):
        return count
    doubtful = 0
    if any_above(maximum(limit + widest * trust.share, trust.floor), nearest):
        for j in range(count):
            bound = maximum(limit + block.packed[norm + j] * trust.share, trust.floor)
            block.rows[doubtful] = j
            doubtful += any_above(bound, load(block.r2, j * width))
    return doubtful


@lanewise
def _unless_equal(r2: Jit, left: Jit, right: Jit) -> Jit:
    return xp.where(left.compare("!=", right), r2, INF)


@inner
def exclude_pairs(block: Jit, query_ids: Jit, ids: Jit, count: int) -> None:
    """Move pairs with equal ids infinitely far apart."""
    own = load(query_ids, 0)
    for j in range(count):
        at = j * lane_count(block.r2)
        store(block.r2, at, _unless_equal(load(block.r2, at), own, spread(ids, ids[j])))
