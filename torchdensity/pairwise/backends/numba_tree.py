"""Sorting points into compact leaves under a binary tree of bounds, for the Numba loops."""

import functools
import math
from typing import Any, NamedTuple

import numpy as np

from torchdensity.pairwise.backends.numba_cache import REORDERABLE, entry, inner
from torchdensity.pairwise.threads import run_in_chunks

LEAF = 64
MAX_DEPTH = 256
# Boxes suit cuts along the axes, which suit few dimensions; balls and oblique cuts suit many.
BOX_DIMENSIONS = 12
_SAMPLE = 32

Array = np.ndarray[Any, Any]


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


def aligned(shape: tuple[int, ...], dtype: Any) -> Array:
    """An empty array that starts on a cache line, so that vector loads never straddle two."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < 1 << 16:
        return np.empty(shape, dtype)
    raw = np.empty(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return raw[start : start + size].view(dtype).reshape(shape)


@inner
def _partition(keys: Any, order: Any, start: int, stop: int, pivot: Any) -> int:
    """Move keys below the pivot to the front, without branching on them."""
    boundary = np.uint64(start)
    for i in range(np.uint64(start), np.uint64(stop)):
        key, row = keys[i], order[i]
        keys[i], order[i] = keys[boundary], order[boundary]
        keys[boundary], order[boundary] = key, row
        boundary += np.uint64(key < pivot)
    return np.int64(boundary)  # type: ignore[return-value]


@inner
def _select(keys: Any, order: Any, start: int, stop: int, cut: int) -> None:
    """Put the smallest keys before ``cut``. It may give up: a poor cut costs speed, not accuracy."""
    state = 12345
    for _ in range(48):
        if not start < cut < stop:
            return
        # Aim just past the cut on the longer side, so that most keys drop out at once.
        near_start = cut - start < stop - cut
        draws = min(8, (stop - start) // (2 * min(cut - start, stop - cut)) + 1)
        pivot = keys[start]
        for draw in range(draws):
            state = (state * 1103515245 + 12345) & 0x7FFFFFFF
            key = keys[start + (state * (stop - start) >> 31)]
            if draw == 0 or (key < pivot) == near_start:
                pivot = key
        boundary = _partition(keys, order, start, stop, pivot)
        if boundary == start:
            boundary = _partition(keys, order, start, stop, np.nextafter(pivot, np.abs(pivot) + 1e30))
            if boundary >= cut:
                return
        if boundary <= cut:
            start = boundary
        else:
            stop = boundary


@inner
def _axis_keys(x: Any, scale: Any, keys: Any, order: Any, start: int, stop: int) -> float:
    """Keys along the widest axis of a sample; returns the middle of that axis."""
    step = (stop - start) // _SAMPLE
    axis, widest, middle = 0, -1.0, 0.0
    for d in range(x.shape[1]):
        low = high = x[order[start], d]
        for i in range(start, stop, step):
            low, high = min(low, x[order[i], d]), max(high, x[order[i], d])
        if (high - low) * scale[d] > widest:
            axis, widest, middle = d, (high - low) * scale[d], 0.5 * low + 0.5 * high
    for slot in range(np.uint64(start), np.uint64(stop)):
        keys[slot] = x[order[slot], axis]
    return middle


@functools.partial(inner, fastmath=REORDERABLE)
def _project(x: Any, row: int, origin: int, direction: Any) -> Any:
    total = (x[row, 0] - x[origin, 0]) * direction[0] * np.float32(0)
    for d in range(x.shape[1]):
        total += (x[row, d] - x[origin, d]) * direction[d]
    return total


@functools.partial(inner, fastmath=REORDERABLE)
def _oblique_keys(
    x: Any, scale: Any, keys: Any, order: Any, start: int, stop: int, direction: Any
) -> float:
    """Keys along the line between the two means of a sample, which tends to pass between clusters."""
    dim, origin, step = x.shape[1], order[start], (stop - start) // _SAMPLE
    for d in range(dim):
        direction[d] = (x[order[stop - 1], d] - x[origin, d]) * scale[d] * scale[d]
    middle = 0.0
    for sweep in range(3):
        middle, above = 0.0, 0
        for s in range(_SAMPLE):
            keys[start + s] = _project(x, order[start + s * step], origin, direction)
            middle += keys[start + s] / _SAMPLE
        for s in range(_SAMPLE):
            above += keys[start + s] > middle
        if above == 0 or above == _SAMPLE:
            break
        centre = 0.0
        if sweep < 2:
            for d in range(dim):
                direction[d] = 0
        for s in range(_SAMPLE):
            weight = 1 / above if keys[start + s] > middle else -1 / (_SAMPLE - above)
            centre += 0.5 * abs(weight) * keys[start + s]
            if sweep < 2:
                row = order[start + s * step]
                for d in range(dim):
                    direction[d] += (x[row, d] - x[origin, d]) * scale[d] * scale[d] * weight
        middle = centre
    for i in range(start, stop):
        keys[i] = _project(x, order[i], origin, direction)
    return middle


@inner
def _split(
    x: Any, scale: Any, keys: Any, order: Any, start: int, leaves: int, direction: Any
) -> int:
    """Cut a node's points in two at a leaf boundary; returns the leaves on the left."""
    stop = min(start + leaves * LEAF, len(x))
    if x.shape[1] <= BOX_DIMENSIONS:
        middle = _axis_keys(x, scale, keys, order, start, stop)
    else:
        middle = _oblique_keys(x, scale, keys, order, start, stop, direction)
    boundary = _partition(keys, order, start, stop, middle)
    fewest = max(1, leaves // 8)
    left = min(max((boundary - start + LEAF // 2) // LEAF, fewest), leaves - fewest)
    cut = start + left * LEAF
    if cut < boundary:
        _select(keys, order, start, boundary, cut)
    else:
        _select(keys, order, boundary, stop, cut)
    return left


@functools.partial(inner, fastmath=REORDERABLE)
def _fill_leaf(x: Any, scale: Any, tree: Any, b: int, node: int, spread: Any) -> None:
    leaf, dim = tree.first_leaf[b, node], x.shape[1]
    tile = tree.tiles[b, leaf]
    for j in range(LEAF):
        row = tree.order[b, leaf * LEAF + j]
        spread[j] = 0
        for d in range(dim):
            tile[d, j] = x[row, d]
    for d in range(dim):
        low = high = tile[d, 0]
        offset = low - low
        for j in range(LEAF):
            low, high = min(low, tile[d, j]), max(high, tile[d, j])
            offset += tile[d, j] - tile[d, 0]
        tree.low[b, node, d], tree.high[b, node, d] = low, high
        tree.centre[b, node, d] = min(max(tile[d, 0] + offset / LEAF, low), high)
        centre = tree.centre[b, node, d]
        for j in range(LEAF):
            u = (tile[d, j] - centre) * scale[d]
            spread[j] += u * u
    widest = spread[0]
    for j in range(LEAF):
        widest = max(widest, spread[j])
    tree.radius[b, node] = math.sqrt(widest)


@inner
def _join_children(scale: Any, tree: Any, b: int, node: int) -> None:
    left = node + 1
    right = node + 2 * tree.leaves[b, left]
    share = tree.leaves[b, right] / tree.leaves[b, node]
    to_left = to_right = 0.0
    for d in range(len(scale)):
        tree.low[b, node, d] = min(tree.low[b, left, d], tree.low[b, right, d])
        tree.high[b, node, d] = max(tree.high[b, left, d], tree.high[b, right, d])
        one, other = tree.centre[b, left, d], tree.centre[b, right, d]
        tree.centre[b, node, d] = (1 - share) * one + share * other
        u = np.float64((tree.centre[b, node, d] - one) * scale[d])
        v = np.float64((tree.centre[b, node, d] - other) * scale[d])
        to_left, to_right = to_left + u * u, to_right + v * v  # type: ignore[assignment]
    tree.radius[b, node] = max(
        math.sqrt(to_left) + tree.radius[b, left], math.sqrt(to_right) + tree.radius[b, right]
    )


@entry
def _grow(x: Any, scale: Any, tree: Any, keys: Any, sort: bool, first: int, last: int) -> None:
    count, dim = x.shape[1:]
    work = np.empty(max(dim, LEAF), x.dtype)
    nodes = tree.leaves.shape[1]
    for b in range(first, last):
        order = tree.order[b]
        for slot in range(count):
            order[slot] = slot
        tree.first_leaf[b, 0], tree.leaves[b, 0] = 0, tree.tiles.shape[1]
        for node in range(nodes):
            leaf, leaves = tree.first_leaf[b, node], np.int64(tree.leaves[b, node])
            if leaves > 1:
                left = leaves // 2
                if sort:
                    left = _split(x[b], scale[b], keys[b], order, leaf * LEAF, leaves, work)
                right = node + 2 * left
                tree.first_leaf[b, node + 1], tree.leaves[b, node + 1] = leaf, left
                tree.first_leaf[b, right], tree.leaves[b, right] = leaf + left, leaves - left
        for slot in range(count, len(order)):
            order[slot] = order[count - 1]
        for node in range(nodes - 1, -1, -1):
            if tree.leaves[b, node] == 1:
                _fill_leaf(x[b], scale[b], tree, b, node, work)
            else:
                _join_children(scale[b], tree, b, node)


def build_tree(x: Array, scale: Array, sort: bool) -> Tree:
    """Tile (B, N, D) points. Unsorted, the bounds still hold but seldom prune."""
    batch, count, dim = x.shape
    leaves = -(-count // LEAF)
    nodes = 2 * leaves - 1
    links = np.empty((2, batch, nodes), np.int32)
    bounds = np.empty((3, batch, nodes, dim), x.dtype)
    tree = Tree(
        np.empty((batch, leaves * LEAF), np.uint32),
        aligned((batch, leaves, dim, LEAF), x.dtype),
        *(links[0], links[1], bounds[0], bounds[1], bounds[2]),
        np.empty((batch, nodes), x.dtype),
    )
    keys = np.empty((batch, count if sort else 0), x.dtype)
    run_in_chunks(functools.partial(_grow, x, scale, tree, keys, sort), batch, x.size * 5e-9)
    return tree


def widen(tree: Tree, scale: Array) -> None:
    """Loosen the bounds to cover the residuals that the points and nearby queries carry."""
    slack = np.maximum(np.abs(tree.low), np.abs(tree.high)) * (2 * np.finfo(scale.dtype).eps)
    tree.low[...] -= slack
    tree.high[...] += slack
    tree.radius[...] += np.linalg.norm(slack * scale[:, None], axis=-1)
