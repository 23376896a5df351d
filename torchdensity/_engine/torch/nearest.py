"""The k smallest distances in plain torch."""

import math

import torch
from torch import Tensor

from torchdensity._engine.nearest import merge_nearest
from torchdensity._engine.problem import Cloud, Search
from torchdensity._engine.tiles import Schedule, TileShape, search_with_pruning
from torchdensity._engine.torch.distances import Measure, TilePairs, tile_limits

_PRUNING = TileShape(queries=256, points=128, min_queries=1024, min_pairs=2**24)
Best = tuple[Tensor, Tensor]


def nearest(search: Search) -> Best:
    return search_with_pruning(search, _PRUNING, dense_search, _scheduled_search)


def _improve(
    search: Search,
    group: slice,
    queries: Cloud,
    index: Tensor | slice,
    best: Best | None,
    measure: Measure | None = None,
) -> Best:
    points = search.points[group, index]
    r2 = TilePairs(queries, points, search.scale[group], False, search.trust, measure).r2
    if queries.ids is not None and points.ids is not None:
        # Distances that overflowed must still come before the excluded row.
        r2.clamp_max_(torch.finfo(r2.dtype).max)
        r2.masked_fill_(queries.ids[..., None] == points.ids[:, None], math.inf)
    r2, at = r2.topk(min(search.k, r2.shape[2]), largest=False)
    rows = at + index.start if isinstance(index, slice) else index[at]
    return (r2, rows) if best is None else merge_nearest([best[0], r2], [best[1], rows], search.k)


def _outputs(search: Search) -> Best:
    r2 = search.scale.new_empty(*search.queries.coords.shape[:2], search.k)
    return r2, torch.empty_like(r2, dtype=torch.long)


def dense_search(search: Search, measure: Measure | None = None) -> Best:
    (batch, count, _), points = search.queries.coords.shape, search.points.coords.shape[1]
    sets, rows, columns = tile_limits(search.queries.coords, points, measure is None)
    columns, out = max(columns, 4 * search.k), _outputs(search)
    for b in range(0, batch, sets):
        for i in range(0, count, rows):
            at, best = (slice(b, b + sets), slice(i, i + rows)), None
            for j in range(0, points, columns):
                index = slice(j, j + columns)
                best = _improve(search, at[0], search.queries[at], index, best, measure)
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
