"""The compiled sum over kernels with a matrix each: blocks of queries walk the tree of centres."""

import functools
import math
from typing import NamedTuple

from torchdensity._engine.numba.lanes import (
    accumulate,
    any_above,
    cache_line,
    exp,
    lane_sum,
    lanewise,
    load_part,
    log_floor,
    maximum,
    minimum,
    part_count,
    pointer,
    store,
    xp,
)
from torchdensity._engine.numba.tree import LEAF, Array
from torchdensity._runtime.compiling import Jit, entry, inner

# What a walk adds up. All but the first know each query's log sum already.
LOG_SUMS, SLOPES, PRECISIONS, BY_KERNEL = range(4)
# A sum changes its unit only when a term outgrows it by this many nats, which is rare.
_HEADROOM = 16.0


class Packed(NamedTuple):
    """The kernels in the tree's order, and bounds on those under each node."""

    centres: Array  # (K, D)
    matrices: Array  # (K, packed_size(D)): four rows at a time, column by column up to the diagonal
    heights: Array
    ids: Array  # as wide as the coordinates
    node_height: Array  # the greatest
    node_steepness: Array  # (nodes, D): one over the greatest width along each axis


class Task(NamedTuple):
    """Per-query arrays are in the caller's order; an empty one means none."""

    kind: int
    order: Array  # in which to take the queries
    coords: Array
    ids: Array
    reference: Array  # the baseline, or the log sum if it is known
    upstream: Array
    negligible: float  # a term this many nats from its sum is left out
    lowest_unit: float
    precisions: Array  # (K, D (D + 1) / 2), in the tree's order


def packed_size(dim: int) -> int:
    return sum(4 * min(row + 4, dim) for row in range(0, dim, 4))


@lanewise
def _all_equal_to(like: Jit, value: Jit) -> Jit:
    return value


@lanewise
def _unless_equal(term: Jit, left: Jit, right: Jit) -> Jit:
    return xp.where(left.compare("!=", right), term, -math.inf)


@entry
def pack(whitening: Jit, variances: Jit, tree: Jit, packed: Jit) -> None:
    count, dim = variances.shape
    for slot in range(count):
        source, target = pointer(whitening, tree.order[0, slot] * dim * dim), packed.matrices[slot]
        for row in range(dim):
            start = row // 4 * (row // 4 + 1) * 8 + row % 4
            for column in range(row + 1):
                target[start + 4 * column] = source[row * dim + column]
    for node in range(tree.leaves.shape[1] - 1, -1, -1):
        steepness = packed.node_steepness
        if tree.leaves[0, node] > 1:
            left, right = node + 1, node + 2 * tree.leaves[0, node + 1]
            packed.node_height[node] = max(packed.node_height[left], packed.node_height[right])
            for d in range(dim):
                steepness[node, d] = min(steepness[left, d], steepness[right, d])
            continue
        start = tree.first_leaf[0, node] * LEAF
        packed.node_height[node] = -math.inf
        for slot in range(start, min(start + LEAF, count)):
            packed.node_height[node] = max(packed.node_height[node], packed.heights[slot])
        for d in range(dim):
            widest = 0.0
            for slot in range(start, min(start + LEAF, count)):
                widest = max(widest, variances[tree.order[0, slot], d])
            steepness[node, d] = 0.9999 / math.sqrt(widest)


@inner
def _add_slopes(matrix: Jit, dim: int, steps: Jit, share: Jit, sums: Jit) -> None:
    """The transposed matrix times the steps, for each axis."""
    width = part_count(steps)
    for d in range(dim):
        total = _all_equal_to(share, 0)
        for block in range(d // 4, (dim + 3) // 4):
            column, own = pointer(matrix, block * (block + 1) * 8 + 4 * d), 4 * block * width
            total += (
                load_part(steps, own) * column[0] + load_part(steps, own + width) * column[1]
            ) + (
                load_part(steps, own + 2 * width) * column[2]
                + load_part(steps, own + 3 * width) * column[3]
            )
        store(sums, d * width, load_part(sums, d * width) - total * share)


@inner
def _add_to_kernel(dim: int, offsets: Jit, steps: Jit, weight: Jit, out: Jit) -> None:
    width = part_count(steps)
    out[0] += lane_sum(weight)
    for row in range(dim):
        pull = load_part(steps, row * width) * weight
        out[1 + row] += lane_sum(pull)
        for d in range(row + 1):
            out[1 + dim + row * (row + 1) // 2 + d] += lane_sum(
                pull * load_part(offsets, d * width)
            )


@functools.partial(inner, inline="always")
def _nearer_last(tree: Jit, packed: Jit, node: int, middle: Jit, dim: int) -> tuple[int, int]:
    left, right = node + 1, node + 2 * tree.leaves[0, node + 1]
    lead = 0.0
    for d in range(dim):
        u = (middle[d] - tree.centre[0, left, d]) * packed.node_steepness[node, d]
        v = (middle[d] - tree.centre[0, right, d]) * packed.node_steepness[node, d]
        lead += v * v - u * u
    return (right, left) if lead > 0 else (left, right)


@entry
def walk_blocks(
    task: Jit,
    tree: Jit,
    packed: Jit,
    out: Jit,
    scratch: Jit,
    wide: Jit,
    id_space: Jit,
    stack: Jit,
    first: int,
    last: int,
) -> None:
    """``out`` has a row for each query or, for BY_KERNEL, one for each kernel in the tree's order."""
    coords, sums = cache_line(pointer(scratch, 0)), pointer(wide, 0)
    width, (count, dim), kind = part_count(coords), task.coords.shape, task.kind
    offsets, steps = pointer(coords, dim * width), pointer(coords, 2 * dim * width)
    spare = pointer(steps, (dim + 3) * width)
    moments, own_ids = pointer(spare, 2 * width), pointer(id_space, 0)
    columns = out.shape[1] if SLOPES <= kind <= PRECISIONS else 0
    middle, zero = pointer(moments, columns * width), _all_equal_to(load_part(coords, 0), 0)
    for start in range(first * width, last * width, width):
        for lane in range(width):
            row = min(start + lane, count - 1)
            row = task.order[row] if task.order.size else row
            for d in range(dim):
                coords[d * width + lane] = task.coords[row, d]
            own_ids[lane] = task.ids[row] if task.ids.size else 0
            reference = task.reference[row] if task.reference.size else -math.inf
            spare[lane] = max(reference, task.lowest_unit)
            spare[width + lane] = (
                task.upstream[row] * (start + lane < count) if task.upstream.size else 0
            )
        for d in range(dim):
            middle[d] = lane_sum(load_part(coords, d * width) * (1 / width))
        for i in range((1 + columns) * width):
            sums[i] = 0
        ids, upstream = load_part(own_ids, 0), load_part(spare, width)
        unit, mass = load_part(spare, 0), zero
        lowest = unit + task.negligible
        depth, stack[0] = 1, 0
        while depth:
            depth -= 1
            node, gap = stack[depth], zero
            # No pair is nearer, in its kernel's metric, than along any one axis in that axis's width.
            for d in range(dim):
                q = load_part(coords, d * width)
                outside = maximum(tree.low[0, node, d] - q, q - tree.high[0, node, d])
                gap = maximum(outside * packed.node_steepness[node, d], gap)
            if not any_above(gap * gap * -0.5 + packed.node_height[node], lowest):
                continue
            if tree.leaves[0, node] > 1:
                stack[depth], stack[depth + 1] = _nearer_last(tree, packed, node, middle, dim)
                depth += 2
                continue

            leaf, total = tree.first_leaf[0, node] * LEAF, zero
            for column in range(columns):
                store(moments, column * width, zero)
            for slot in range(leaf, min(leaf + LEAF, len(packed.heights))):
                centre = pointer(packed.centres, slot * dim)
                matrix = rows = pointer(packed.matrices, slot * packed.matrices.shape[1])
                term, matters = zero + packed.heights[slot], True
                if task.ids.size:
                    term = _unless_equal(term, ids, _all_equal_to(ids, packed.ids[slot]))
                # Each row of a triangle only adds to the distance, so far kernels drop out early.
                for row in range(0, dim, 4):
                    a = b = c = e = zero
                    for d in range(row):
                        u, at = load_part(offsets, d * width), pointer(rows, 4 * d)
                        a, b, c, e = a + u * at[0], b + u * at[1], c + u * at[2], e + u * at[3]
                    for d in range(row, min(row + 4, dim)):
                        u, at = load_part(coords, d * width) - centre[d], pointer(rows, 4 * d)
                        store(offsets, d * width, u)
                        a, b, c, e = a + u * at[0], b + u * at[1], c + u * at[2], e + u * at[3]
                    term += (a * a + b * b + c * c + e * e) * -0.5
                    matters, rows = any_above(term, lowest), pointer(rows, 4 * row + 16)
                    if not matters:
                        break
                    if kind != LOG_SUMS:
                        store(steps, row * width, a)
                        store(steps, (row + 1) * width, b)
                        store(steps, (row + 2) * width, c)
                        store(steps, (row + 3) * width, e)
                if not matters:
                    continue
                if kind == LOG_SUMS:
                    if any_above(term - unit, zero + _HEADROOM):
                        peak = maximum(term, unit)
                        shrink, unit = exp(unit - peak), peak
                        total, mass = total * shrink, mass * shrink
                        lowest = maximum(unit + task.negligible, lowest)
                        store(spare, 0, shrink)
                        for lane in range(width):
                            sums[lane] *= spare[lane]
                    total += exp(term - unit)
                    continue
                share = exp(minimum(maximum(term - unit, -1000.0), 1.0))
                total += share
                if kind == BY_KERNEL:
                    own = pointer(out, slot * out.shape[1])
                    _add_to_kernel(dim, offsets, steps, share * upstream, own)
                    continue
                _add_slopes(matrix, dim, steps, share, moments)
                for column in range(dim, columns):
                    more = share * task.precisions[slot, column - dim]
                    store(moments, column * width, load_part(moments, column * width) + more)
            accumulate(sums, 0, total)
            for column in range(columns):
                accumulate(sums, (1 + column) * width, load_part(moments, column * width))
            if kind == LOG_SUMS:
                mass += total
                lowest = maximum(unit + log_floor(mass) + task.negligible, lowest)

        store(spare, 0, unit)
        for lane in range(0 if kind == BY_KERNEL else min(width, count - start)):
            row = task.order[start + lane] if task.order.size else start + lane
            if kind == LOG_SUMS:
                out[row, 0] = spare[lane] + math.log(sums[lane])
            for column in range(columns):
                out[row, column] = sums[(1 + column) * width + lane] / max(sums[lane], 1e-30)
