"""Tile pruning in tensor operations, for the back ends that take their tiles from a list.

Both sets are sorted into compact tiles. Each tile of queries visits the tiles of points in order of
what they could add, and stops once all the rest cannot matter to any of its sums so far.
"""

import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchdensity._engine.columns import LOG_UNIT, MASS, TOTAL
from torchdensity._engine.problem import Cloud, Problem, Search
from torchdensity._runtime.tensors import widest_float

_MAX_POINT_TILES = 2048
_MOST_VISITS = 2**24  # in one schedule, which takes about 50 bytes for each while it is made
_BOX_DIMENSIONS = 12
_ROUNDING_MARGIN = 1e-4


class TileShape(NamedTuple):
    """A back end's tile sizes (powers of two), and the least job that repays sorting."""

    queries: int
    points: int
    min_queries: int
    min_pairs: int

    def pays(self, queries: Cloud, points: Cloud) -> bool:
        sizes = queries.coords.shape[1], points.coords.shape[1]
        return min(sizes) >= self.min_queries and sizes[0] * sizes[1] >= self.min_pairs


class Schedule(NamedTuple):
    queries: int
    points: int
    order: Tensor  # (B, query tiles, point tiles): the order of visits
    # For each visit: the log of the most that it and all later ones can add to a sum; or, in a
    # search, their least squared distance.
    remaining: Tensor


class Tiled(NamedTuple):
    """A sorted cloud, and per-tile bounds (B, tiles, ...)."""

    cloud: Cloud
    order: Tensor
    low: Tensor
    high: Tensor
    centre: Tensor
    radius: Tensor


def compact_order(coords: Tensor, scale: Tensor, tile: int) -> Tensor:
    """A permutation (B, N) whose aligned runs of ``tile`` points are compact, by repeated halving."""
    batch, count, _ = coords.shape
    size = tile << math.ceil(math.log2(max(count / tile, 1)))
    # Padding sorts to the end at every level, so the real points stay a prefix.
    order = torch.arange(size, device=coords.device).expand(batch, size)
    sets = torch.arange(batch, device=coords.device)[:, None, None]
    while size > tile:
        groups = order.reshape(batch, -1, size)[:, : -(-count // size)]
        padding = groups >= count
        rows = torch.where(padding, groups[..., :1], groups)
        sample = coords[sets, rows[..., :: max(1, size // 64)]]
        axis = sample.mul_(scale[:, None, None]).var(2).argmax(2, keepdim=True)
        keys = coords[sets, rows, axis].masked_fill_(padding, math.inf)
        order = groups.gather(2, keys.argsort(dim=2)).flatten(1)
        size //= 2
    return order[:, :count]


def in_tiles(values: Tensor, tile: int) -> Tensor:
    """(B, N, ...) as (B, tiles, tile, ...), the last point filling the last tile."""
    padding = values[:, -1:].expand(-1, -values.shape[1] % tile, *values.shape[2:])
    return torch.cat([values, padding], 1).unflatten(1, (-1, tile))


def sort_into_tiles(cloud: Cloud, scale: Tensor, tile: int) -> Tiled:
    key = f"order in tiles of {tile}"
    if key not in cloud.geometry:
        cloud.geometry[key] = compact_order(cloud.coords, scale, tile)
    order = cloud.geometry[key]
    cloud = cloud[torch.arange(len(order), device=order.device)[:, None], order]
    tiles = in_tiles(cloud.coords, tile)
    low, high = tiles.aminmax(dim=2)
    centre = tiles.mean(2)
    radius = tiles.sub_(centre[:, :, None]).mul_(scale[:, None, None]).norm(dim=3).amax(2)
    if cloud.residual is not None:
        slack = torch.maximum(low.abs(), high.abs()) * (2 * torch.finfo(low.dtype).eps)
        low, high, radius = low - slack, high + slack, radius + (slack * scale[:, None]).norm(dim=2)
    return Tiled(cloud, order, low, high, centre, radius)


def tile_gaps(
    queries: Tiled, points: Tiled, scale: Tensor, max_norm: bool
) -> tuple[Tensor, Tensor]:
    """The least squared distance between tiles, and the distance between their centres."""
    wide = widest_float(scale.device)
    ends = [tiled.centre.to(wide) * scale[:, None] for tiled in (queries, points)]
    apart = torch.cdist(ends[0], ends[1], compute_mode="donot_use_mm_for_euclid_dist")
    if scale.shape[1] > _BOX_DIMENSIONS and not max_norm:
        query_reach, point_reach = (
            tiled.radius * (1 + _ROUNDING_MARGIN) + end.norm(dim=2) * torch.finfo(wide).eps
            for tiled, end in zip((queries, points), ends, strict=True)
        )
        gap2 = (apart - query_reach[..., None] - point_reach[:, None]).clamp_min_(0).square_()
    else:
        gap2 = torch.zeros_like(apart, dtype=scale.dtype)
        for d in range(scale.shape[1]):
            gap = torch.maximum(
                points.low[:, None, :, d] - queries.high[..., d, None],
                queries.low[..., d, None] - points.high[:, None, :, d],
            )
            gap = gap.clamp_min_(0).mul_(scale[:, d, None, None]).square_()
            gap2 = torch.maximum(gap2, gap) if max_norm else gap2.add_(gap)
    gap2 = gap2.to(scale.dtype).nan_to_num_(0.0, math.inf).mul_(1 - _ROUNDING_MARGIN)
    return gap2, apart.to(scale.dtype)


def sort_both(
    queries: Cloud, points: Cloud, scale: Tensor, shape: TileShape
) -> tuple[Tiled, Tiled, int]:
    """Both clouds in tiles, and the size of the points' tiles; the points keep theirs for reuse."""
    count = points.coords.shape[1]
    tile = max(shape.points, 1 << (count // _MAX_POINT_TILES).bit_length())
    key = f"tiles of {tile}"
    if key not in points.layouts:
        points.layouts[key] = sort_into_tiles(points, scale, tile)
    return sort_into_tiles(queries, scale, shape.queries), points.layouts[key], tile


def unsort(values: Tensor, order: Tensor) -> Tensor:
    return torch.empty_like(values).scatter_(1, order[..., None].expand_as(values), values)


def _schedule(problem: Problem, queries: Tiled, points: Tiled, rows: int, columns: int) -> Schedule:
    kernel = problem.kernel
    gap2, apart = tile_gaps(queries, points, problem.scale, kernel.max_norm)
    for tiled, tile, axis in ((queries, rows, 2), (points, columns, 1)):
        if tiled.cloud.stretch is not None:
            gap2 *= in_tiles(tiled.cloud.stretch, tile).amin(2).unsqueeze(axis)
    bound = torch.zeros_like(gap2) + kernel.exponent(gap2)
    bound.masked_fill_(gap2 > kernel.edge(problem.dtype), -math.inf)
    if points.cloud.log_weight is None:
        bound += math.log(columns)
    else:
        bound += in_tiles(points.cloud.log_weight, columns).logsumexp(2)[:, None]
    # Among tiles that touch, the nearest goes first, so that the sums grow early.
    order = (bound - 1e-3 * apart).argsort(dim=2, descending=True)
    remaining = bound.gather(2, order).flip(2).logcumsumexp(2).flip(2)
    return Schedule(rows, columns, order, remaining)


def _in_chunks(queries: Tiled, points: Tiled, tile: int) -> Iterator[Tiled]:
    """Runs of the queries' tiles, each few enough for one schedule."""
    step = max(1, _MOST_VISITS // points.radius.numel())
    for start in range(0, queries.radius.shape[1], step):
        rows = slice(start * tile, (start + step) * tile)
        bounds = (values[:, start : start + step] for values in queries[2:])
        yield Tiled(queries.cloud[:, rows], queries.order[:, rows], *bounds)


def make_schedule(
    problem: Problem, queries: Tiled, points: Tiled, rows: int, columns: int
) -> Schedule:
    """For all the queries at once, at 12 or 16 bytes a visit."""
    chunks = _in_chunks(queries, points, rows)
    first, *rest = (_schedule(problem, some, points, rows, columns) for some in chunks)
    if not rest:
        return first
    order = torch.cat([part.order for part in (first, *rest)], 1)
    return Schedule(rows, columns, order, torch.cat([part.remaining for part in (first, *rest)], 1))


def _joined(parts: list[Tensor], order: Tensor) -> Tensor:
    return unsort(parts[0] if len(parts) == 1 else torch.cat(parts, 1), order)


def may_stop(problem: Problem, sums: Tensor, remaining: Tensor) -> Tensor:
    """For sums (tiles, queries, columns): which of each tile's visits it can do without."""
    mass = sums[..., MASS if problem.moments else TOTAL]
    least = (sums[..., LOG_UNIT] + mass.log()).amin(1, keepdim=True)
    return remaining <= least + math.log(problem.prunable_share)


def with_pruning(
    problem: Problem,
    shape: TileShape,
    dense: Callable[[Problem], Tensor],
    scheduled: Callable[[Problem, Schedule], Tensor],
) -> Tensor:
    """Run a back end's loop, on sorted tiles where that can pay."""
    # Nothing says that a user's profile falls with distance.
    if not (problem.kernel.built_in and shape.pays(problem.queries, problem.points)):
        return dense(problem)
    queries, tiled, columns = sort_both(problem.queries, problem.points, problem.scale, shape)
    parts = []
    for some in _in_chunks(queries, tiled, shape.queries):
        ordered = dataclasses.replace(problem, queries=some.cloud, points=tiled.cloud)
        parts.append(scheduled(ordered, _schedule(problem, some, tiled, shape.queries, columns)))
    return _joined(parts, queries.order)


def search_with_pruning(
    search: Search,
    shape: TileShape,
    dense: Callable[[Search], tuple[Tensor, Tensor]],
    scheduled: Callable[[Search, Schedule], tuple[Tensor, Tensor]],
) -> tuple[Tensor, Tensor]:
    if not shape.pays(search.queries, search.points):
        return dense(search)
    queries, points, columns = sort_both(search.queries, search.points, search.scale, shape)
    distances, found = [], []
    for some in _in_chunks(queries, points, shape.queries):
        gap2, apart = tile_gaps(some, points, search.scale, False)
        order = torch.where(gap2 > 0, gap2, -1 / apart).argsort(dim=2)
        ordered = dataclasses.replace(search, queries=some.cloud, points=points.cloud)
        r2, rows = scheduled(
            ordered, Schedule(shape.queries, columns, order, gap2.gather(2, order))
        )
        distances.append(r2)
        found.append(points.order.gather(1, rows.flatten(1)).view_as(rows))
    return _joined(distances, queries.order), _joined(found, queries.order)
