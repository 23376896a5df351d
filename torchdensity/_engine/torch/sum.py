"""The kernel sum in plain torch, on any device and with any kernel."""

import dataclasses
import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchdensity._engine.columns import Moments
from torchdensity._engine.problem import Cloud, Problem, empty_unit, merge_sums
from torchdensity._engine.tiles import Schedule, TileShape, in_tiles, may_stop, with_pruning
from torchdensity._engine.torch.distances import Measure, TilePairs, tile_limits, tile_size
from torchdensity._engine.torch.lifting import LiftedPairs, lifted, safe_centre
from torchdensity._kernels import formulas as kernels

_PRUNING = TileShape(queries=256, points=128, min_queries=1024, min_pairs=2**24)
# Sorting is some hundreds of launches, in which an accelerator does several whole tiles.
_ACCELERATOR_PRUNING = TileShape(queries=256, points=256, min_queries=4096, min_pairs=2**29)
_FIRST_VISITS = 8

Pairs = Callable[[Cloud, Cloud, Tensor], TilePairs | LiftedPairs]


def kernel_sum(problem: Problem) -> Tensor:
    if problem.scale.is_cpu:
        return with_pruning(problem, _PRUNING, dense_sum, _scheduled_sum)
    centre = safe_centre(problem)

    def prepared(part: Problem) -> tuple[Problem, Pairs]:
        return (part, _measured(part)) if centre is None else (lifted(part, centre), LiftedPairs)

    return with_pruning(
        problem,
        _ACCELERATOR_PRUNING,
        lambda part: _dense_sum(*prepared(part)),
        lambda part, schedule: _batched_sum(*prepared(part), schedule),
    )


def _measured(problem: Problem, measure: Measure | None = None) -> Pairs:
    max_norm = problem.kernel.max_norm
    return functools.partial(TilePairs, max_norm=max_norm, trust_for=problem.trust, measure=measure)


def dense_sum(problem: Problem, measure: Measure | None = None) -> Tensor:
    return _dense_sum(problem, _measured(problem, measure), measure is None)


def _dense_sum(problem: Problem, pairs: Pairs, copies: bool = True) -> Tensor:
    tile_sum = functools.partial(_tile_sum, problem, pairs)
    batch, queries, points, _ = problem.shape
    sets, rows, columns = tile_limits(problem.queries.coords, points, copies)
    if batch <= sets and queries <= rows and points <= columns:
        return tile_sum(problem.queries, problem.points, problem.scale)
    out = problem.new_sums()
    for b in range(0, batch, sets):
        group = slice(b, b + sets)
        for i in range(0, queries, rows):
            block, scale = problem.queries[group, i : i + rows], problem.scale[group]
            parts = [
                tile_sum(block, problem.points[group, j : j + columns], scale)
                for j in range(0, points, columns)
            ]
            out[group, i : i + rows] = _merged(parts)
    return out


def _merged(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else merge_sums(torch.stack(parts))


def _scheduled_sum(problem: Problem, schedule: Schedule) -> Tensor:
    batch, _, points, _ = problem.shape
    out, pairs = problem.new_sums(), _measured(problem)
    within = torch.arange(schedule.points, device=out.device)
    step = max(1, tile_limits(problem.queries.coords, points)[2] // schedule.points)
    for b in range(batch):
        group = slice(b, b + 1)
        for tile, (order, remaining) in enumerate(
            zip(schedule.order[b], schedule.remaining[b], strict=True)
        ):
            rows = slice(tile * schedule.queries, (tile + 1) * schedule.queries)
            block, parts = problem.queries[group, rows], []
            done, needed = 0, len(order)
            while done < needed:
                chosen = order[done : min(done + step, needed)]
                index = (chosen[:, None] * schedule.points + within).flatten()
                nearby = problem.points[group, index[index < points]]
                parts.append(_tile_sum(problem, pairs, block, nearby, problem.scale[group]))
                done += len(chosen)
                # What the first tiles hold says how far to go; looking again later gains little.
                if len(parts) & (len(parts) - 1) == 0:
                    needed = int((~may_stop(problem, _merged(parts), remaining)).sum())
            out[group, rows] = _merged(parts)
    return out


def _as_tiles(cloud: Cloud, size: int) -> Cloud:
    """With every set's tiles along the batch axis. The last point fills its tile, at no weight."""
    tiles = cloud.map(lambda values: in_tiles(values, size))
    (batch, count, _), spare = cloud.coords.shape, -cloud.coords.shape[1] % size
    if spare and tiles.log_weight is not None:
        tiles.log_weight.view(batch, -1)[:, count:].fill_(-math.inf)
    return tiles.map(lambda values: values.flatten(0, 1))


def _batched_sum(problem: Problem, pairs: Pairs, schedule: Schedule) -> Tensor:
    """Many tiles of queries at once, each with its own points. The host reads how far to go, once."""
    (batch, count, total, dim), (_, rows, columns) = problem.shape, schedule.order.shape
    points, order, scale = problem.points, schedule.order, problem.scale
    if points.log_weight is None:
        points = dataclasses.replace(points, log_weight=scale.new_zeros(batch, total))
    if batch > 1:
        order = order + columns * torch.arange(batch, device=order.device)[:, None, None]
    points, order = _as_tiles(points, schedule.points), order.flatten(0, 1)
    room = max(1, tile_size(scale) // (max(schedule.queries, dim) * schedule.points))

    def visit(blocks: Cloud, scales: Tensor, visits: Tensor) -> Tensor:
        parts = []
        for some in visits.split(room, 1):
            nearby = points[some].map(lambda values: values.flatten(1, 2))
            parts.append(_tile_sum(problem, pairs, blocks, nearby, scales))
        return _merged(parts)

    def sweep(blocks: Cloud, scales: Tensor, visits: Tensor, lengths: list[int]) -> Tensor:
        """Each block makes at least so many visits; the longest come first."""
        parts, start = [], 0
        while start < len(lengths):
            run = slice(start, min(start + max(1, room // lengths[start]), len(lengths)))
            parts.append(visit(blocks[run], scales[run], visits[run, : lengths[start]]))
            start = run.stop
        return torch.cat(parts)

    blocks = _as_tiles(problem.queries, schedule.queries)
    scales = scale[:, None].expand(-1, rows, -1).flatten(0, 1)
    done = min(_FIRST_VISITS, room, columns)
    sums = sweep(blocks, scales, order, [done] * len(order))
    spared = may_stop(problem, sums, schedule.remaining.flatten(0, 1)).sum(1)
    spared, ranked = spared.sort()
    if lengths := [left for n in spared.tolist() if (left := columns - n - done) > 0]:
        chosen = ranked[: len(lengths)]
        rest = sweep(blocks[chosen], scales[chosen], order[chosen, done:], lengths)
        sums[chosen] = _merged([sums[chosen], rest])
    return sums.reshape(batch, -1, sums.shape[2])[:, :count]


def _tile_sum(
    problem: Problem, pairs_of: Pairs, queries: Cloud, points: Cloud, scale: Tensor
) -> Tensor:
    kernel, dtype, moments = problem.kernel, problem.dtype, problem.moments
    pairs = pairs_of(queries, points, scale)
    r2 = pairs.r2
    stretches = [
        cloud.stretch.unsqueeze(axis)
        for cloud, axis in ((queries, 2), (points, 1))
        if cloud.stretch is not None
    ]
    for stretch in stretches:
        r2 *= stretch

    edge = min(kernel.edge(dtype), torch.finfo(dtype).max)
    if kernel.compact:
        term = torch.zeros_like(r2).masked_fill_(r2 > edge, -math.inf)
    else:
        term = kernel.exponent(r2)
    if points.log_weight is not None:
        term += points.log_weight[:, None]
    if queries.ids is not None and points.ids is not None:
        term.masked_fill_(queries.ids[..., None] == points.ids[:, None], -math.inf)
    unit = term.amax(2, keepdim=True).clamp_min_(empty_unit(dtype))
    size = _exp_(term.sub_(unit))

    if moments or kernel.shape is not kernels.one:
        r2.clamp_max_(edge)
    value = size if kernel.shape is kernels.one else size * kernel.shape(r2)
    if not moments:
        return torch.cat([unit, value.sum(2, keepdim=True)], 2)

    mass = (value * r2.clamp_max(1)).sum(2)
    if points.sign is not None:
        value, size = value * points.sign[:, None], size * points.sign[:, None]
    slope = size if kernel.slope is kernels.one else size * kernel.slope(r2)
    radial = (slope * r2).sum(2)
    for stretch in stretches:
        slope = slope * stretch
    columns = [unit, torch.stack([value.sum(2), mass, slope.sum(2), radial], 2)]
    if moments >= Moments.FIRST:
        columns += pairs.moments(slope, second=moments == Moments.SECOND)
    return torch.cat(columns, 2)


def _exp_(terms: Tensor) -> Tensor:
    if not terms.is_cpu:
        return terms.exp_()
    # The CPU's is many times slower where it underflows, so those terms are raised, then zeroed.
    lowest = math.log(torch.finfo(terms.dtype).tiny) + 8
    return torch.threshold_(terms.clamp_min_(lowest).exp_(), math.exp(lowest + 1), 0.0)
