"""Sorting points into compact leaves under a binary tree of bounds, for the Numba loops."""

import functools
import math
from typing import NamedTuple

import numpy as np

from torchdensity._engine.numba.lanes import (
    choose,
    lane_count,
    lane_sum,
    largest,
    load,
    maximum,
    minimum,
    pointer,
    spread,
)
from torchdensity._runtime.compiling import REORDERABLE, Jit, entry, inner
from torchdensity._runtime.threads import run_each, run_in_chunks

LEAF = 64
MAX_DEPTH = 256
# Boxes suit cuts along the axes, which suit few dimensions; balls and oblique cuts suit many.
BOX_DIMENSIONS = 12
_SAMPLE = 32
_SHARED_BUILD_SECONDS = 0.005

Array = np.ndarray


class Tree(NamedTuple):
    """Nodes are in pre-order: the children of n are n + 1 and n + 2 * leaves[n + 1]."""

    order: Array  # (B, leaves * LEAF): the row in each slot; padding repeats the last
    tiles: Array  # (B, leaves, D, LEAF)
    first_leaf: Array  # (B, nodes)
    leaves: Array  # (B, nodes)
    low: Array  # (B, nodes, D)
    high: Array
    centre: Array
    radius: Array  # (B, nodes), in scaled units


def aligned(shape: tuple[int, ...], dtype: Jit) -> Array:
    """An empty array that starts on a cache line, so that vector loads never straddle two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < 1 << 18:
        return np.empty(shape, dtype)
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


@functools.partial(inner, inline="always")
def _partition(keys: Jit, order: Jit, start: int, stop: int, pivot: Jit, inclusive: bool) -> int:
    """Move keys below the pivot to the front, without branching on them."""
    boundary = start
    for i in range(start, stop):
        key, row = keys[i], order[i]
        keys[i], order[i] = keys[boundary], order[boundary]
        keys[boundary], order[boundary] = key, row
        boundary += (key < pivot) | (inclusive & (key == pivot))
    return boundary


@inner
def select(keys: Jit, order: Jit, count: int, pivot: Jit, cut: int) -> int:
    """Put the ``cut`` smallest keys first, starting from a guess at the boundary; returns ``cut``.

    A negative ``cut`` stands for the leaf boundary nearest to the guess.
    """
    leaves = (count + LEAF - 1) // LEAF
    fewest = leaves // 8 + (leaves < 8)
    start, stop, state, inclusive = 0, count, 12345, False
    # Random pivots need a few dozen rounds; the cap is for NaN keys, which never split.
    for _ in range(400):
        boundary = _partition(keys, order, start, stop, pivot, inclusive)
        if cut < 0:
            cut = min(max((boundary + LEAF // 2) // LEAF, fewest), leaves - fewest) * LEAF
        elif boundary == start and not inclusive:
            inclusive = True
            continue
        if boundary == cut or (inclusive and boundary > cut):
            break
        start, stop = (boundary, stop) if boundary < cut else (start, boundary)
        # Aim just past the cut on the longer side, so that most keys drop out at once.
        near_start, inclusive = cut - start < stop - cut, False
        for draw in range(min(16, (stop - start) // (3 * min(cut - start, stop - cut)) + 1)):
            state = (state * 1103515245 + 12345) & 0x7FFFFFFF
            key = keys[start + (state * (stop - start) >> 31)]
            if draw == 0 or (key < pivot) == near_start:
                pivot = key
    return cut


@inner
def _axis_keys(x: Jit, dim: int, scale: Jit, keys: Jit, order: Jit, count: int) -> Jit:
    """Keys along the widest axis of a sample; returns the middle of that axis."""
    step = count // _SAMPLE
    axis, widest, middle = 0, -1.0, x[0]
    for d in range(dim):
        low = high = x[order[0] * dim + d]
        for s in range(_SAMPLE):
            value = x[order[s * step] * dim + d]
            low, high = choose(value < low, value, low), choose(value > high, value, high)
        if (high - low) * scale[d] > widest:
            axis, widest, middle = d, (high - low) * scale[d], low + (high - low) * np.float32(0.5)
    for i in range(count):
        keys[i] = x[order[i] * dim + axis]
    return middle


@functools.partial(inner, fastmath=REORDERABLE)
def _oblique_keys(
    x: Jit, dim: int, scale: Jit, keys: Jit, order: Jit, count: int, direction: Jit
) -> Jit:
    """Keys along the line between the two means of a sample, which tends to pass between clusters."""
    origin, far = pointer(x, order[0] * dim), pointer(x, order[count - 1] * dim)
    for d in range(dim):
        direction[d] = (far[d] - origin[d]) * scale[d] * scale[d]
    middle = zero = scale[0] * np.float32(0)
    for sweep in range(3):
        size, step = (_SAMPLE, count // _SAMPLE) if sweep < 2 else (count, 1)
        mean = zero
        for s in range(size):
            point, key = pointer(x, order[s * step] * dim), zero
            for d in range(dim):
                key += (point[d] - origin[d]) * direction[d]
            keys[s] = key
            mean += key
        mean /= np.float32(size)
        above = 0
        for s in range(size):
            above += keys[s] > mean
        middle = zero
        for s in range(size):
            weight = np.float32(1 / above if keys[s] > mean else -1 / (size - above))
            middle += np.float32(0.5) * abs(weight) * keys[s]
            if sweep < 2:
                point, kept = pointer(x, order[s * step] * dim), np.float32(s > 0)
                for d in range(dim):
                    pull = (point[d] - origin[d]) * scale[d] * scale[d]
                    direction[d] = direction[d] * kept + pull * weight
    return middle


@entry
def _split_nodes(
    x: Jit, scale: Jit, tree: Jit, keys: Jit, direction: Jit, first: int, last: int
) -> None:
    """Give each node in a range, counted across the batch, its children; with keys, sort its points."""
    count, dim, nodes = x.shape[1], x.shape[2], tree.leaves.shape[1]
    first_leaf, leaves = pointer(tree.first_leaf, 0), pointer(tree.leaves, 0)
    for node in range(first, last):
        if leaves[node] == 1:
            continue
        b, start, left = node // nodes, first_leaf[node] * LEAF, leaves[node] // 2
        if keys.size:
            size = min(leaves[node] * LEAF, count - start)
            points, own_scale = pointer(x, b * count * dim), pointer(scale, b * dim)
            own_keys = pointer(keys, b * count + start)
            order = pointer(tree.order, b * tree.order.shape[1] + start)
            if dim <= BOX_DIMENSIONS:
                middle = _axis_keys(points, dim, own_scale, own_keys, order, size)
            else:
                work = pointer(direction, 0)
                middle = _oblique_keys(points, dim, own_scale, own_keys, order, size, work)
            left = select(own_keys, order, size, middle, -1) // LEAF
        right = node + 2 * left
        first_leaf[node + 1], leaves[node + 1] = first_leaf[node], left
        first_leaf[right], leaves[right] = first_leaf[node] + left, leaves[node] - left


@entry
def _bound_nodes(x: Jit, scale: Jit, tree: Jit, first: int, last: int) -> None:
    """Fill the tiles and bounds of a range of nodes, children before parents."""
    count, dim, nodes = x.shape[1], x.shape[2], tree.leaves.shape[1]
    leaves, radius = pointer(tree.leaves, 0), pointer(tree.radius, 0)
    for node in range(last - 1, first - 1, -1):
        b = node // nodes
        low, high = pointer(tree.low, node * dim), pointer(tree.high, node * dim)
        centre, own_scale = pointer(tree.centre, node * dim), pointer(scale, b * dim)
        if leaves[node] > 1:
            right = 2 * leaves[node + 1]
            share, to_left, to_right = leaves[node + right] / leaves[node], 0.0, 0.0
            for d in range(dim):
                one, other = dim + d, right * dim + d
                low[d] = choose(low[one] < low[other], low[one], low[other])
                high[d] = choose(high[one] > high[other], high[one], high[other])
                centre[d] = (1 - share) * centre[one] + share * centre[other]
                u, v = (
                    (centre[d] - centre[one]) * own_scale[d],
                    (centre[d] - centre[other]) * own_scale[d],
                )
                to_left, to_right = to_left + u * u, to_right + v * v
            radius[node] = max(
                math.sqrt(to_left) + radius[node + 1], math.sqrt(to_right) + radius[node + right]
            )
            continue
        start = pointer(tree.first_leaf, 0)[node] * LEAF
        slot = b * tree.order.shape[1] + start
        order, tile = pointer(tree.order, slot), pointer(tree.tiles, slot * dim)
        for j in range(count - start, LEAF):
            order[j] = order[j - 1]
        # In runs of axes, since a whole column of the tile would evict itself from the cache.
        for run in range(0, dim, 32):
            for j in range(LEAF):
                point = pointer(x, (b * count + order[j]) * dim)
                for d in range(run, min(run + 32, dim)):
                    tile[d * LEAF + j] = point[d]
        width = lane_count(tile)
        for d in range(dim):
            least = most = load(tile, d * LEAF)
            mean = spread(tile, 0)
            for j in range(0, LEAF, width):
                values = load(tile, d * LEAF + j)
                least, most = minimum(least, values), maximum(most, values)
                mean += values * (1 / LEAF)
            low[d], high[d], centre[d] = -largest(0.0 - least), largest(most), lane_sum(mean)
        widest = spread(tile, 0)
        for j in range(0, LEAF, width):
            squares = spread(tile, 0)
            for d in range(dim):
                offsets = (load(tile, d * LEAF + j) - centre[d]) * own_scale[d]
                squares += offsets * offsets
            widest = maximum(widest, squares)
        radius[node] = math.sqrt(largest(widest))


def build_tree(x: Array, scale: Array, sort: bool) -> Tree:
    """Tile (B, N, D) points. Unsorted, the bounds still hold but seldom prune."""
    batch, count, dim = x.shape
    leaves = -(-count // LEAF)
    nodes = 2 * leaves - 1
    order = np.arange(leaves * LEAF, dtype=np.int32)[None]
    links = np.zeros((2, batch, nodes), np.int32)
    links[1, :, 0] = leaves
    bounds = np.empty((3, batch, nodes, dim), x.dtype)
    tree = Tree(
        order if batch == 1 else order.repeat(batch, 0),
        aligned((batch, leaves, dim, LEAF), x.dtype),
        *(links[0], links[1], bounds[0], bounds[1], bounds[2]),
        np.empty((batch, nodes), x.dtype),
    )
    keys = np.empty((batch, count if sort else 0), x.dtype)

    def split(first: int, last: int) -> None:
        _split_nodes(x, scale, tree, keys, np.empty(dim, x.dtype), first, last)

    def grow(first: int, last: int) -> None:
        split(first, last)
        _bound_nodes(x, scale, tree, first, last)

    seconds = batch * count * (2 * dim + sort * (5 + dim / 10) * leaves.bit_length()) * 1e-9
    if batch > 1 or seconds < _SHARED_BUILD_SECONDS:
        run_in_chunks(lambda a, b: grow(a * nodes, b * nodes), batch, seconds)
        return tree
    # The top levels are split one by one; the subtrees under them are independent jobs.
    sizes, level = tree.leaves[0], [0]
    top: list[int] = []
    subtree = max(1, int(leaves * min(1 / 8, 0.02 / seconds)))
    while wide := [node for node in level if sizes[node] > subtree]:
        run_each([functools.partial(split, node, node + 1) for node in wide], seconds / 8)
        children = [child for node in wide for child in (node + 1, node + 2 * int(sizes[node + 1]))]
        top, level = top + wide, [node for node in level if sizes[node] <= subtree] + children
    run_each(
        [functools.partial(grow, node, node + 2 * int(sizes[node]) - 1) for node in level], seconds
    )
    for node in reversed(top):
        _bound_nodes(x, scale, tree, node, node + 1)
    return tree


def widen(tree: Tree, scale: Array) -> None:
    """Loosen the bounds to cover the residuals that the points and nearby queries carry."""
    slack = np.maximum(np.abs(tree.low), np.abs(tree.high)) * (2 * np.finfo(scale.dtype).eps)
    tree.low[...] -= slack
    tree.high[...] += slack
    tree.radius[...] += np.linalg.norm(slack * scale[:, None], axis=-1)


def refill(tree: Tree, x: Array, scale: Array) -> Tree:
    """The same order and nodes, around other coordinates of the same points."""
    batch, nodes = tree.leaves.shape
    fresh = {
        name: np.empty_like(getattr(tree, name)) for name in ("low", "high", "centre", "radius")
    }
    tree = tree._replace(tiles=aligned(tree.tiles.shape, x.dtype), **fresh)
    _bound_nodes(x, scale, tree, 0, batch * nodes)
    return tree
