"""The weighted mean and its gradients in plain torch, on any device and with any kernel."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from torchdensity._engine.mean_job import Job, Pulls, Sums, Terms, Upstream, Wanted
from torchdensity._engine.mean_plain import for_rows, log_terms, mismatches, over_classes
from torchdensity._engine.problem import Cloud, empty_unit
from torchdensity._engine.tiles import TileShape, make_schedule, sort_both
from torchdensity._engine.torch.distances import TilePairs, tile_limits
from torchdensity._kernels.formulas import one

_PRUNING = TileShape(queries=256, points=128, min_queries=1024, min_pairs=2**24)


class _Tile(NamedTuple):
    sets: slice
    rows: slice | Tensor
    columns: slice | Tensor


def _tiles(job: Job, log_sums: Tensor) -> Iterator[_Tile]:
    """The tiles that matter, judged by ``log_sums``, which the caller may raise between them."""
    problem = job.problem
    batch, count, points, _ = problem.shape
    sets, rows, columns = tile_limits(problem.queries.coords, points)
    # Deciding where to stop reads values, which on an accelerator costs more than it saves.
    prunable = job.classes == 1 and problem.kernel.built_in and log_sums.is_cpu
    if not (prunable and _PRUNING.pays(problem.queries, problem.points)):
        for b in range(0, batch, sets):
            for i in range(0, count, rows):
                for j in range(0, points, columns):
                    yield _Tile(slice(b, b + sets), slice(i, i + rows), slice(j, j + columns))
        return
    queries, tiled, size = sort_both(problem.queries, problem.points, problem.scale, _PRUNING)
    schedule = make_schedule(problem, queries, tiled, _PRUNING.queries, size)
    within, step = torch.arange(size, device=log_sums.device), max(1, columns // size)
    for b in range(batch):
        for block, own in enumerate(queries.order[b].split(_PRUNING.queries)):
            order, remaining = schedule.order[b, block], schedule.remaining[b, block]
            done, needed = 0, len(order)
            while done < needed:
                chosen = order[done : min(done + step, needed)]
                index = (chosen[:, None] * size + within).flatten()
                yield _Tile(slice(b, b + 1), own, tiled.order[b, index[index < points]])
                done += len(chosen)
                least = log_sums[b, own].min() + math.log(problem.prunable_share)
                needed = int((remaining > least).sum())


def _pairs(job: Job, queries: Tensor, points: Tensor, sets: slice) -> TilePairs:
    problem = job.problem
    scale, max_norm = problem.scale[sets], problem.kernel.max_norm
    return TilePairs(Cloud(queries), Cloud(points), scale, max_norm, problem.trust)


def _exp(exponent: Tensor) -> Tensor:
    """exp is many times slower where it underflows, so those terms are raised, then zeroed."""
    lowest = math.log(torch.finfo(exponent.dtype).tiny) + 8
    return torch.threshold_(exponent.clamp_(lowest, 1).exp_(), math.exp(lowest + 1), 0.0)


def _product(left: Tensor, right: Tensor) -> Tensor:
    """Out of reach of TF32 and bfloat16, should the user have allowed them."""
    if torch.get_float32_matmul_precision() == "highest" or left.device.type == "mps":
        return left @ right
    return (left.double() @ right.double()).to(left.dtype)


def means(job: Job, training: bool) -> Sums:
    query, kernel, classes = job.terms.query, job.problem.kernel, job.classes
    units = query.new_full((*query.shape[:2], classes), empty_unit(query.dtype))
    totals, log_sums = torch.zeros_like(units), torch.full_like(units, -math.inf)
    sums = query.new_zeros(*query.shape[:2], job.value_count)
    for tile in _tiles(job, log_sums):
        part, at = job.terms.part(*tile), (tile.sets, tile.rows)
        term, r2 = log_terms(part, _pairs(job, part.query, part.data, tile.sets).r2, kernel)
        before = units[at]
        unit = over_classes(term, part.labels, classes, largest=True).maximum(before)
        shrink = (before - unit).exp_()
        size = _exp(term.sub_(for_rows(unit, part.labels)))
        size = size if kernel.shape is one else size.mul_(kernel.shape(r2))
        total = over_classes(size, part.labels, classes, False).addcmul_(totals[at], shrink)
        units[at], totals[at], log_sums[at] = unit, total, total.log().add_(unit)
        if part.values is not None:
            sums[at] = _product(size, part.values).addcmul_(sums[at], shrink)
    if job.value_count:
        sums /= totals.masked_fill(totals == 0, 1.0)
    if not training:
        return Sums(log_sums, sums, query.new_empty(*query.shape[:2], 0))
    return Sums(log_sums, sums, (units - log_sums).add_(totals.log_()).nan_to_num_(0.0, 0.0, 0.0))


def gradients(job: Job, sums: Sums, upstream: Upstream, wanted: Wanted) -> Pulls:
    terms, kernel = job.terms, job.problem.kernel
    out = Pulls(
        *(
            x.new_zeros(x.shape, dtype=terms.data.dtype) if on and x is not None else None
            for x, on in zip(terms, wanted, strict=False)
        )
    )
    # An empty sum has no terms, and a finite stand-in keeps them zero.
    heights = sums.log_sums.nan_to_num(neginf=0.0)
    for tile in _tiles(job, sums.log_sums):
        part, at = terms.part(*tile), (tile.sets, tile.rows)
        pairs = _pairs(job, part.query, part.data, tile.sets)
        term, r2 = log_terms(part, pairs.r2, kernel)
        term.sub_(for_rows(heights[at], part.labels)).sub_(for_rows(sums.excess[at], part.labels))
        # Near a compact kernel's edge the shape is small, and the rest of the term large.
        size = _exp(term) if kernel.shape is one else term.clamp_max_(80).exp_()
        share = size if kernel.shape is one else size * kernel.shape(r2)
        effect = for_rows(upstream.offsets[at], part.labels)
        if upstream.by_means is not None and part.values is not None:
            by_means = upstream.by_means[at]
            effect = _product(by_means, part.values.mT).add_(effect)
            if out.values is not None:
                out.values[tile.sets, tile.columns] += _product(share.mT, by_means)
        if out.log_weights is not None:
            out.log_weights[tile.sets, tile.columns] += (share * effect).sum(1)
        if out.penalties is not None:
            lost = [(share * effect * differs).sum((1, 2)) for differs in mismatches(part)]
            out.penalties[tile.sets] -= torch.stack(lost, 1)
        slope = size * effect if kernel.slope is one else size * effect * kernel.slope(r2)
        _add_pulls(job, out, tile, part, pairs, slope, r2)
    return out


def _add_pulls(
    job: Job, out: Pulls, tile: _Tile, part: Terms, pairs: TilePairs, slope: Tensor, r2: Tensor
) -> None:
    per_axis = out.widths is not None and out.widths.shape[1] > 1
    moments = pairs.moments(slope, per_axis) if out.query is not None or per_axis else []
    if out.query is not None:
        out.query[tile.sets, tile.rows] += moments[0]
    if out.widths is not None:
        out.widths[tile.sets] += (
            moments[1].sum(1) if per_axis else (slope * r2).sum((1, 2))[:, None]
        )
    if out.data is not None:
        swapped = _pairs(job, part.data, part.query, tile.sets)
        out.data[tile.sets, tile.columns] += swapped.moments(slope.mT, False)[0]
