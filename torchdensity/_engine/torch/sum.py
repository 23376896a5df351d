"""The kernel sum in plain torch, on any device and with any kernel."""

import bisect
import functools
import math

import torch
from torch import Tensor

from torchdensity._engine.columns import Moments
from torchdensity._engine.problem import Cloud, Problem, empty_unit, merge_sums
from torchdensity._engine.tiles import Schedule, TileShape, may_stop, with_pruning
from torchdensity._engine.torch.distances import Measure, TilePairs, tile_limits, tile_size
from torchdensity._kernels import formulas as kernels
from torchdensity._runtime.tensors import widest_float

_PRUNING = TileShape(queries=256, points=128, min_queries=1024, min_pairs=2**24)
# Sorting is some hundreds of launches, in which an accelerator does several whole tiles.
_ACCELERATOR_PRUNING = TileShape(queries=256, points=256, min_queries=4096, min_pairs=2**29)
_FIRST_VISITS = 8

Doubts = list[Tensor] | None


def kernel_sum(problem: Problem) -> Tensor:
    if problem.scale.is_cpu:
        return with_pruning(problem, _PRUNING, dense_sum, _scheduled_sum)

    def run(doubts: Doubts) -> Tensor:
        loops = (functools.partial(loop, doubts=doubts) for loop in (dense_sum, _batched_sum))
        return with_pruning(problem, _ACCELERATOR_PRUNING, *loops)

    trust = problem.trust(0.0)
    if trust is None or not trust.slack or widest_float(problem.scale.device) != torch.float64:
        return run(None)
    # With such slack a float64 product is almost never in doubt, so one look at the end will do.
    doubts: list[Tensor] = []
    sums = run(doubts)
    return run(None) if doubts and torch.stack(doubts).any() else sums


def dense_sum(problem: Problem, measure: Measure | None = None, doubts: Doubts = None) -> Tensor:
    tile_sum = functools.partial(_tile_sum, problem, measure=measure, doubts=doubts)
    batch, queries, points, _ = problem.shape
    sets, rows, columns = tile_limits(problem.queries.coords, points, measure is None)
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
            out[group, i : i + rows] = (
                parts[0] if len(parts) == 1 else merge_sums(torch.stack(parts))
            )
    return out


def _scheduled_sum(problem: Problem, schedule: Schedule) -> Tensor:
    batch, _, points, _ = problem.shape
    out = problem.new_sums()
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
                parts.append(_tile_sum(problem, block, nearby, problem.scale[group]))
                done += len(chosen)
                # What the first tiles hold says how far to go; looking again later gains little.
                if len(parts) & (len(parts) - 1) == 0:
                    needed = int(
                        (~may_stop(problem, merge_sums(torch.stack(parts)), remaining)).sum()
                    )
            out[group, rows] = merge_sums(torch.stack(parts))
    return out


def _batched_sum(problem: Problem, schedule: Schedule, doubts: Doubts) -> Tensor:
    """Many tiles of queries at once, each with its own points. The host reads how far to go, once."""
    (batch, count, points, dim), device = problem.shape, problem.scale.device
    order, tiles = schedule.order.flatten(0, 1), schedule.order.shape[1]
    every = torch.arange(len(order), device=device)
    own, within = (torch.arange(size, device=device) for size in schedule[:2])
    room = max(1, tile_size(problem.scale) // (max(schedule.queries, dim) * schedule.points))

    def visit(chosen: Tensor, start: int, stop: int) -> Tensor:
        parts = []
        for some in chosen.split(max(1, room // (stop - start))):
            sets, rows = (some // tiles)[:, None], (some % tiles * schedule.queries)[:, None] + own
            index = (order[some, start:stop, None] * schedule.points + within).flatten(1)
            block = problem.queries[sets, rows.clamp_max(count - 1)]
            nearby = problem.points[sets, index.clamp_max(points - 1)]
            if nearby.log_weight is None:
                nearby.log_weight = torch.zeros_like(index, dtype=problem.dtype)
            nearby.log_weight.masked_fill_(index >= points, -math.inf)
            parts.append(_tile_sum(problem, block, nearby, problem.scale[sets[:, 0]], None, doubts))
        return torch.cat(parts)

    done = min(_FIRST_VISITS, room, order.shape[1])
    sums = visit(every, 0, done)
    needed = (~may_stop(problem, sums, schedule.remaining.flatten(0, 1))).sum(1)
    needed, ranked = needed.sort()
    lengths = needed.tolist()
    while done < lengths[-1]:
        chosen = ranked[bisect.bisect_right(lengths, done) :]
        stop = min(done + min(max(done // 4, room // len(chosen), 1), room), lengths[-1])
        sums[chosen] = merge_sums(torch.stack([sums[chosen], visit(chosen, done, stop)]))
        done = stop
    return sums.reshape(batch, -1, sums.shape[2])[:, :count]


def _tile_sum(
    problem: Problem,
    queries: Cloud,
    points: Cloud,
    scale: Tensor,
    measure: Measure | None = None,
    doubts: Doubts = None,
) -> Tensor:
    kernel, dtype, moments = problem.kernel, problem.dtype, problem.moments
    pairs = TilePairs(queries, points, scale, kernel.max_norm, problem.trust, measure, doubts)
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
    # exp is many times slower where it underflows, so those terms are raised, then zeroed.
    lowest = math.log(torch.finfo(dtype).tiny) + 8
    size = torch.threshold_(term.sub_(unit).clamp_min_(lowest).exp_(), math.exp(lowest + 1), 0.0)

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
