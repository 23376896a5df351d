"""The points within a radius, in Numba: blocks of queries walk the tree and list the pairs that pass."""

import functools
from typing import NamedTuple

import numpy as np
import torch

from torchdensity._engine.numba.distances import (
    exclude_pairs,
    gather,
    open_block,
    query_row,
    scratch_size,
)
from torchdensity._engine.numba.lanes import LANE_BYTES, cache_line, lane_count, load, pointer
from torchdensity._engine.numba.layout import lay_out_both
from torchdensity._engine.numba.masks import first_lane, not_above
from torchdensity._engine.numba.norms import bound_node, measure_points, norm_for
from torchdensity._engine.numba.tree import LEAF, MAX_DEPTH, Array
from torchdensity._engine.problem import Cloud
from torchdensity._engine.search import Neighborhoods, RadiusSearch
from torchdensity._runtime.compiling import Jit, entry
from torchdensity._runtime.tensors import as_array
from torchdensity._runtime.threads import run_each, run_in_chunks

_FIRST_ROOM = 2**17


class Pairs(NamedTuple):
    owners: Array  # queries, counted across the batch
    rows: Array
    r2: Array


@entry
def _list_pairs(
    queries: Jit, tree: Jit, ids: Jit, scale: Jit, reach: Jit, norm: Jit, points: int,
    pairs: Jit, counts: Jit, scratch: Jit, indices: Jit, own_ids: Jit, first: int, last: int,
) -> Jit:  # fmt: skip
    """Returns the first block for which ``pairs`` had no room, and how many pairs came before it."""
    width, dim, count = lane_count(pointer(scratch, 0)), scale.shape[1], reach.shape[1]
    limit, space = pointer(scratch, 0), cache_line(pointer(scratch, width))
    stack, owners = pointer(indices, LEAF + 4), pointer(indices, LEAF + 4 + MAX_DEPTH)
    blocks, listed = (count + width - 1) // width, 0
    for task in range(first, last):
        b, start, before = task // blocks, task % blocks * width, listed
        block = open_block(queries, scale, b, start, norm, space, pointer(indices, 0))
        if ids.size:
            gather(queries, pointer(queries.ids, 0), np.intp(1), b, start, pointer(own_ids, 0))
        for lane in range(width):
            owners[lane] = query_row(queries, b, start + lane)
            limit[lane] = pointer(reach, 0)[owners[lane]] if start + lane < count else -1
        depth, stack[0] = 1, 0
        while depth:
            depth -= 1
            node = stack[depth]
            useful, gap2 = bound_node(block, tree, b, node, norm)
            if useful and not_above(gap2, load(limit, 0)) == 0:
                continue
            if tree.leaves[b, node] > 1:
                stack[depth], stack[depth + 1] = node + 2 * tree.leaves[b, node + 1], node + 1
                depth += 2
                continue
            if listed + LEAF * width > len(pairs.rows):
                return task, before
            slot = tree.first_leaf[b, node] * LEAF
            size = min(LEAF, points - slot)
            slot += b * tree.order.shape[1]
            measure_points(block, pointer(tree.tiles, slot * dim), size, norm)
            if ids.size:
                exclude_pairs(block, pointer(own_ids, 0), pointer(ids, slot), size)
            for j in range(size):
                mask, row = not_above(load(block.r2, j * width), load(limit, 0)), slot + j
                while mask:
                    lane = first_lane(mask)
                    mask &= mask - 1
                    at = np.uintp(listed)
                    pairs.owners[at], pairs.rows[at] = owners[lane], pointer(tree.order, 0)[row]
                    pairs.r2[at] = block.r2[j * width + lane]
                    listed += 1
        for pair in range(before, listed):
            pointer(counts, 0)[pairs.owners[pair]] += 1
    return last, listed


@entry
def _place_pairs(pairs: Jit, places: Jit, r2: Jit, rows: Jit) -> None:
    for pair in range(len(pairs.rows)):
        owner = np.uintp(pairs.owners[pair])
        at = np.uintp(places[owner])
        r2[at], rows[at] = pairs.r2[pair], pairs.rows[pair]
        places[owner] += 1


def within(search: RadiusSearch, order: float) -> Neighborhoods:
    """With squared scaled distances."""
    (batch, count, dim), points = search.queries.coords.shape, search.points.coords.shape[1]
    scale, reach, norm = as_array(search.scale), as_array(search.reach), norm_for(search, order)
    width = LANE_BYTES // scale.itemsize
    queries, layout = lay_out_both(search.queries, search.points, scale)
    ids, counts = layout.ids(search.points.ids), np.zeros((batch, count), np.int64)
    parts: list[Pairs] = []

    def run(first: int, last: int) -> None:
        scratch = np.empty(scratch_size(dim, width) + 2 * width, scale.dtype)
        indices, room = np.empty(LEAF + 4 + MAX_DEPTH + width, np.int32), _FIRST_ROOM
        while first < last:
            pairs = Pairs(*(np.empty(room, kind) for kind in (np.int32, np.int32, scale.dtype)))
            first, listed = _list_pairs(
                queries, layout.tree, ids, scale, reach, norm, points,
                pairs, counts, scratch, indices, np.empty(width, ids.dtype), first, last,
            )  # fmt: skip
            sparse = listed < room // 4
            parts.append(Pairs(*(a[:listed].copy() if sparse else a[:listed] for a in pairs)))
            room *= 4

    blocks = batch * -(-count // width)
    visited = min(points, 500 << min(dim, 30)) if layout.is_sorted else points
    run_in_chunks(run, blocks, seconds=blocks * visited * (dim + 4) * 8e-10)
    places, total = counts.cumsum() - counts.ravel(), int(counts.sum())
    r2, rows = np.empty(total, scale.dtype), np.empty(total, np.int64)
    run_each([functools.partial(_place_pairs, p, places, r2, rows) for p in parts], total * 3e-9)
    return Neighborhoods(*map(torch.from_numpy, (r2, rows, counts)))


VARIANTS = [()]


def rehearse(dtype: torch.dtype) -> None:
    cloud, one = Cloud(torch.zeros(1, 1, 1, dtype=dtype)), torch.ones(1, 1, dtype=dtype)
    within(RadiusSearch(cloud, cloud, one, one), 2.0)
