"""The k smallest distances in plain torch."""

import math

import torch
from torch import Tensor

from torchdensity._engine.problem import Cloud, Search
from torchdensity._engine.search import RadiusSearch, merge_nearest
from torchdensity._engine.tiles import Schedule, TileShape, search_with_pruning
from torchdensity._engine.torch.distances import TilePairs, tile_limits

_PRUNING = TileShape(queries=256, points=128, min_queries=1024, min_pairs=2**24)
_POINTS_WORTH_A_STALL = 2**16
Best = tuple[Tensor, Tensor]


def nearest(search: Search, order: float = 2.0) -> Best:
    # Pruning reads the host for each tile of queries, which an accelerator repays only on many points.
    prunable = search.scale.is_cpu or search.points.coords.shape[1] >= _POINTS_WORTH_A_STALL
    if order != 2 or not prunable:
        return _dense_search(search, order)
    return search_with_pruning(search, _PRUNING, _dense_search, _scheduled_search)


def _powered(queries: Tensor, points: Tensor, order: float) -> Tensor:
    """Distances (B, M, N); each pair is divided by its largest difference, so no power overflows."""
    largest = torch.cdist(queries, points, math.inf).clamp_min_(torch.finfo(points.dtype).tiny)
    total = torch.zeros_like(largest)
    for q, x in zip(queries.unbind(2), points.unbind(2), strict=True):
        total += (q[..., None] - x[:, None]).abs_().div_(largest).pow_(order)
    return total.pow_(1 / order).mul_(largest)


def tile_distances(
    search: Search | RadiusSearch, group: slice, queries: Cloud, points: Cloud, order: float
) -> Tensor:
    """Squared scaled distances (B, M, N); infinite for the pairs that are left out."""
    scale = search.scale[group]
    if order == 2:
        r2 = TilePairs(queries, points, scale, False, search.trust).r2
    else:
        measure = torch.cdist if order in (1, math.inf) else _powered
        r2 = measure(queries.coords, points.coords, order).mul_(scale[:, :1, None]).square_()
    if queries.ids is not None and points.ids is not None:
        # Distances that overflowed must still come before the excluded row.
        r2.clamp_max_(torch.finfo(r2.dtype).max)
        r2.masked_fill_(queries.ids[..., None] == points.ids[:, None], math.inf)
    return r2


def _improve(
    search: Search,
    group: slice,
    queries: Cloud,
    index: Tensor | slice,
    best: Best | None,
    order: float = 2.0,
) -> Best:
    r2 = tile_distances(search, group, queries, search.points[group, index], order)
    r2, at = r2.topk(min(search.k, r2.shape[2]), largest=False)
    rows = at + index.start if isinstance(index, slice) else index[at]
    return (r2, rows) if best is None else merge_nearest([best, (r2, rows)], search.k)


def _outputs(search: Search) -> Best:
    r2 = search.scale.new_empty(*search.queries.coords.shape[:2], search.k)
    return r2, torch.empty_like(r2, dtype=torch.long)


def _dense_search(search: Search, order: float = 2.0) -> Best:
    (batch, count, _), points = search.queries.coords.shape, search.points.coords.shape[1]
    sets, rows, columns = tile_limits(search.queries.coords, points)
    columns, out = max(columns, 4 * search.k), _outputs(search)
    for b in range(0, batch, sets):
        for i in range(0, count, rows):
            at, best = (slice(b, b + sets), slice(i, i + rows)), None
            for j in range(0, points, columns):
                index = slice(j, j + columns)
                best = _improve(search, at[0], search.queries[at], index, best, order)
            assert best is not None
            out[0][at], out[1][at] = best
    return out


def _scheduled_search(search: Search, schedule: Schedule) -> Best:
    out, points = _outputs(search), search.points.coords.shape[1]
    within = torch.arange(schedule.points, device=search.scale.device)
    step = max(tile_limits(search.queries.coords, points)[2], 4 * search.k) // schedule.points + 1
    for b, (orders, gaps) in enumerate(zip(schedule.order, schedule.remaining, strict=True)):
        for tile, (order, gap2) in enumerate(zip(orders, gaps, strict=True)):
            at = (slice(b, b + 1), slice(tile * schedule.queries, (tile + 1) * schedule.queries))
            best, done, needed = None, 0, len(order)
            while done < needed:
                chosen = order[done : min(done + step, needed)]
                index = (chosen[:, None] * schedule.points + within).flatten()
                best = _improve(search, at[0], search.queries[at], index[index < points], best)
                done += len(chosen)
                if best[0].shape[2] == search.k:
                    needed = int((gap2 <= best[0].max()).sum())
            assert best is not None
            out[0][at], out[1][at] = best
    return out
