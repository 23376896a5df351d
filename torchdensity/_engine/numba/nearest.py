"""The k smallest distances in Numba: each block of queries walks the tree, nearest nodes first."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.numba import nearest_plan
from torchdensity._engine.numba.distances import (
    INF,
    exclude_pairs,
    gather,
    open_block,
    push_children,
    query_row,
    scratch_size,
)
from torchdensity._engine.numba.lanes import (
    LANE_BYTES,
    any_above,
    cache_line,
    lane_count,
    lanewise,
    load,
    pointer,
    spread,
    store,
    xp,
)
from torchdensity._engine.numba.layout import lay_out_both
from torchdensity._engine.numba.nearest_plan import Plan as Plan
from torchdensity._engine.numba.norms import Norm, bound_node, measure_points, norm_for
from torchdensity._engine.numba.tree import LEAF, MAX_DEPTH, select
from torchdensity._engine.problem import Cloud, Search
from torchdensity._runtime.compiling import Jit, entry, inner
from torchdensity._runtime.tensors import as_array
from torchdensity._runtime.threads import run_in_chunks

# Up to here all lanes keep sorted lists in step. Longer lists are kept loose, and cut when full.
_LONGEST_SORTED = 32


class Settings(NamedTuple):
    k: int
    room: int
    points: int
    queries: int
    norm: Norm


@lanewise
def _if_nearer(chosen: Jit, other: Jit, new: Jit, held: Jit) -> Jit:
    return xp.where(new < held, chosen, other)


@inner
def _insert_sorted(r2: Jit, count: int, rows: Jit, best: Jit, best_rows: Jit, k: int) -> None:
    """The lists are (k, width); each lane's new distance sinks in from the far end."""
    width = lane_count(r2)
    for j in range(count):
        new, held = load(r2, j * width), load(best, (k - 1) * width)
        if not any_above(held, new):
            continue
        row, held_row = spread(best_rows, rows[j]), load(best_rows, (k - 1) * width)
        for at in range((k - 1) * width, 0, -width):
            before, before_row = load(best, at - width), load(best_rows, at - width)
            store(best, at, _if_nearer(before, _if_nearer(new, held, new, held), new, before))
            store(
                best_rows,
                at,
                _if_nearer(before_row, _if_nearer(row, held_row, new, held), new, before),
            )
            held, held_row = before, before_row
            if not any_above(held, new):
                break
        else:
            store(best, 0, _if_nearer(new, held, new, held))
            store(best_rows, 0, _if_nearer(row, held_row, new, held))


@inner
def _cut_to_k(best: Jit, best_rows: Jit, filled: int, k: int) -> Jit:
    """Move the k smallest to the front; returns the largest of them."""
    if filled > k:
        select(best, best_rows, filled, best[k // 2], k)
    worst = best[0]
    for i in range(k):
        worst = best[i] if best[i] > worst else worst
    return worst


@inner
def _append_loose(
    r2: Jit,
    count: int,
    rows: Jit,
    best: Jit,
    best_rows: Jit,
    worst: Jit,
    filled: Jit,
    settings: Jit,
) -> None:
    """The lists are (width, room)."""
    width, kept = lane_count(r2), 0
    listed = pointer(filled, width)
    for j in range(count):
        listed[kept] = j
        kept += any_above(load(worst, 0), load(r2, j * width))
    for lane in range(width if kept else 0):
        own, own_rows = (
            pointer(best, lane * settings.room),
            pointer(best_rows, lane * settings.room),
        )
        size, limit = np.intp(filled[lane]), worst[lane]
        for i in range(kept):
            own[size], own_rows[size] = r2[listed[i] * width + lane], rows[listed[i]]
            size += own[size] < limit
        if size + LEAF >= settings.room or (size >= settings.k and limit == INF):
            worst[lane], size = _cut_to_k(own, own_rows, size, settings.k), settings.k
        filled[lane] = size


@entry
def _search_blocks(
    queries: Jit,
    tree: Jit,
    ids: Jit,
    scale: Jit,
    settings: Jit,
    out: Jit,
    out_rows: Jit,
    scratch: Jit,
    indices: Jit,
    lists: Jit,
    list_rows: Jit,
    first: int,
    last: int,
) -> None:
    space = cache_line(pointer(scratch, 0))
    width, dim, k = lane_count(space), scale.shape[1], settings.k
    best, best_rows = cache_line(pointer(lists, 0)), cache_line(pointer(list_rows, 0))
    in_step = k <= _LONGEST_SORTED
    worst = pointer(best, (k - 1 if in_step else settings.room) * width)
    own_ids = pointer(best_rows, (settings.room + 1) * width)
    stack, filled = pointer(indices, LEAF + 4), pointer(indices, LEAF + 4 + MAX_DEPTH)
    blocks = (settings.queries + width - 1) // width
    for task in range(first, last):
        b, start = task // blocks, task % blocks * width
        block = open_block(queries, scale, b, start, settings.norm, space, pointer(indices, 0))
        if ids.size:
            gather(queries, pointer(queries.ids, 0), np.intp(1), b, start, own_ids)
        for i in range(settings.room + 1):
            store(best, i * width, spread(best, INF))
            store(best_rows, i * width, spread(best_rows, 0))
        for lane in range(width):
            filled[lane] = 0
        depth, stack[0] = 1, 0
        while depth:
            depth -= 1
            node = stack[depth]
            useful, gap2 = bound_node(block, tree, b, node, settings.norm)
            if useful and not any_above(load(worst, 0), gap2):
                continue
            if tree.leaves[b, node] > 1:
                depth = push_children(block, tree, b, node, stack, depth)
                continue
            slot = tree.first_leaf[b, node] * LEAF
            count = min(LEAF, settings.points - slot)
            slot += b * tree.order.shape[1]
            x, rows = pointer(tree.tiles, slot * dim), pointer(tree.order, slot)
            measure_points(block, x, count, settings.norm)
            if ids.size:
                exclude_pairs(block, own_ids, pointer(ids, slot), count)
            if in_step:
                _insert_sorted(block.r2, count, rows, best, best_rows, k)
            else:
                _append_loose(block.r2, count, rows, best, best_rows, worst, filled, settings)

        for lane in range(min(width, settings.queries - start)):
            at = query_row(queries, b, start + lane) * k
            source, step = (lane, width) if in_step else (lane * settings.room, 1)
            if not in_step:
                _cut_to_k(
                    pointer(best, source), pointer(best_rows, source), np.intp(filled[lane]), k
                )
            for i in range(k):
                pointer(out, at)[i] = best[source + i * step]
                pointer(out_rows, at)[i] = best_rows[source + i * step]


def nearest(search: Search, order: float = 2.0) -> tuple[Tensor, Tensor]:
    batch, count, dim = search.queries.coords.shape
    points, k = search.points.coords.shape[1], search.k
    scale = as_array(search.scale)
    width = LANE_BYTES // scale.itemsize
    queries, layout = lay_out_both(search.queries, search.points, scale)
    ids = layout.ids(search.points.ids)
    room = k if k <= _LONGEST_SORTED else k + k // 2 + 2 * LEAF
    settings = Settings(k, room, points, count, norm_for(search, order))
    out, out_rows = np.empty((batch, count, k), scale.dtype), np.empty((batch, count, k), np.int64)

    def run(first: int, last: int) -> None:
        _search_blocks(
            queries, layout.tree, ids, scale, settings, out, out_rows,
            np.empty(scratch_size(dim, width) + width, scale.dtype),
            np.empty(2 * LEAF + 5 + MAX_DEPTH + width, np.int32),
            np.empty((room + 2) * width, scale.dtype), np.empty((room + 3) * width, ids.dtype),
            first, last,
        )  # fmt: skip

    def sort(first: int, last: int) -> None:
        r2, rows = out.reshape(-1, k)[first:last], out_rows.reshape(-1, k)[first:last]
        rows[:] = np.take_along_axis(rows, r2.argsort(1), 1)
        r2.sort(1)

    blocks = batch * -(-count // width)
    # In few dimensions, pruning leaves only the nearby leaves.
    visited = min(points, (k + 200) * 2 ** min(dim, 30)) if layout.is_sorted else points
    run_in_chunks(run, blocks, seconds=blocks * (visited * (dim + 4) * 8e-10 + k * 2e-6))
    if k > _LONGEST_SORTED:
        run_in_chunks(sort, batch * count, seconds=out.size * 2e-8)
    return torch.from_numpy(out), torch.from_numpy(out_rows)


VARIANTS = [()]


def rehearse(dtype: torch.dtype) -> None:
    cloud, scale = Cloud(torch.zeros(1, 1, 1, dtype=dtype)), torch.ones(1, 1, dtype=dtype)
    nearest_plan.rehearse_loops(as_array(scale).dtype)
    nearest(Search(cloud, cloud, scale, 1))
