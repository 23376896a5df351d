"""The k smallest distances in Triton: each query keeps a heap, which few tiles ever touch."""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchdensity._engine.problem import Search
from torchdensity._engine.tiles import Schedule, TileShape, search_with_pruning
from torchdensity._engine.triton import layout
from torchdensity._engine.triton.distances import (
    by_differences,
    by_product,
    locate,
    per_point,
    per_query,
    query_run,
    shifted,
)
from torchdensity._engine.triton.layout import Launch

INF = tl.constexpr(float("inf"))

LAUNCHES = {
    "nearest by differences": [Launch(128, 16, 4, 1), Launch(128, 32, 4, 1), Launch(256, 16, 4, 1)],
    "nearest by product": [Launch(64, 32, 4, 1), Launch(64, 64, 4, 1), Launch(128, 64, 8, 1)],
}


class Spec(NamedTuple):
    dim: int
    padded_dim: int  # 0 when distances are by differences alone
    point_axis: int
    share: float
    levels: int
    excluding: bool
    scheduled: bool
    rows: int
    columns: int
    group: int
    axes: int = 16
    slack: float = 0.0
    floor: float = 0.0
    residual: bool = False
    max_norm: bool = False


@triton.jit
def _replace_worst(
    heap: tl.tuple, new: tl.tensor, row: tl.tensor, active: tl.tensor, SPEC: tl.constexpr
) -> Any:
    """Sift each active query's new entry down from the root of its max-heap; returns the new root."""
    values, rows, stride, k = heap
    at = tl.zeros_like(row)
    for _ in range(SPEC.levels):
        child = 2 * at + 1
        left = tl.load(values + child * stride, active & (child < k), -INF)
        right = tl.load(values + (child + 1) * stride, active & (child + 1 < k), -INF)
        child += (right > left).to(child.dtype)
        larger = tl.maximum(left, right)
        sinks = active & (larger > new)
        moved_row = tl.load(rows + child * stride, sinks, 0)
        # Threads may hold the same query, so nobody writes before all have read.
        tl.debug_barrier()
        tl.store(values + at * stride, tl.where(sinks, larger, new), active)
        tl.store(rows + at * stride, tl.where(sinks, moved_row, row), active)
        at, active = child, sinks
    tl.debug_barrier()
    return tl.load(values)


@triton.jit
def _offer(
    heap: tl.tuple, r2: tl.tensor, first_row: tl.tensor, worst: tl.tensor, SPEC: tl.constexpr
) -> Any:
    column = per_point(tl.arange(0, SPEC.columns), SPEC)
    least = tl.min(r2, SPEC.point_axis)
    while tl.max((least < worst).to(tl.int32), 0) > 0:
        chosen = tl.min(
            tl.where(r2 == per_query(least, SPEC), column, SPEC.columns), SPEC.point_axis
        )
        worst = _replace_worst(heap, least, first_row + chosen, least < worst, SPEC)
        r2 = tl.where(column == per_query(chosen, SPEC), INF, r2)
        least = tl.min(r2, SPEC.point_axis)
    return worst


@triton.jit(do_not_specialize=["blocks", "groups", "splits", "count", "k"])
def nearest_kernel(
    q: tl.tensor,
    q_ids: tl.tensor,
    x: tl.tensor,
    ids: tl.tensor,
    centres: tl.tensor,
    centred: tl.tensor,
    norms: tl.tensor,
    widest: tl.tensor,
    scale: tl.tensor,
    order: tl.tensor,
    gaps: tl.tensor,
    out: tl.tensor,
    out_rows: tl.tensor,
    blocks: tl.tensor,
    groups: tl.tensor,
    splits: tl.tensor,
    count: tl.tensor,
    k: tl.tensor,
    SPEC: tl.constexpr,
) -> None:
    task, split, b, queries, points, rows = locate(blocks, groups, splits, SPEC)
    q += b * SPEC.dim * queries + rows
    x += b * SPEC.dim * points
    pair = (q, q, queries, x, x, points, scale + b * SPEC.dim)
    own = (b * splits + split) * k * queries + rows
    heap = (out + own, out_rows + own, queries, k)
    worst = tl.load(out + own)
    visit = split
    while visit < groups:
        group = tl.load(order + task * groups + visit) if SPEC.scheduled else visit
        centre = centres + (b * groups + group) * SPEC.dim
        if SPEC.padded_dim:
            first_run, radius2 = (
                query_run(pair, centre, 0, SPEC),
                tl.load(widest + b * groups + group),
            )
        for step in range(0, SPEC.group, SPEC.columns):
            at = group * SPEC.group + step + tl.arange(0, SPEC.columns)
            if SPEC.padded_dim:
                tile = centred + (b * points + at) * (2 * SPEC.padded_dim)
                r2, trusted = by_product(
                    pair, centre, first_run, tile, norms + b * points + at, radius2, SPEC
                )
                if not trusted:
                    r2 = by_differences(shifted(pair, at), SPEC)
            else:
                r2 = by_differences(shifted(pair, at), SPEC)
            r2 = tl.where(per_point(at < count, SPEC), r2, INF)
            if SPEC.excluding:
                own_ids = per_query(tl.load(q_ids + b * queries + rows), SPEC)
                r2 = tl.where(own_ids == per_point(tl.load(ids + b * points + at), SPEC), INF, r2)
            worst = _offer(heap, r2, (group * SPEC.group + step).to(tl.int32), worst, SPEC)
        visit += splits
        if SPEC.scheduled:
            gap2 = tl.load(gaps + task * groups + visit, visit < groups, 0.0)
            visit = tl.where(gap2 >= tl.max(worst, 0), groups, visit)


def _launch_for(search: Search) -> tuple[Launch, bool]:
    scale = search.scale
    suits = scale.dtype == torch.float32 and scale.shape[1] >= layout.PRODUCT_DIMENSIONS
    if suits and (card := layout.card(scale)).multiplies_tf32:
        return LAUNCHES["nearest by product"][0].for_products_on(card), True
    return LAUNCHES["nearest by differences"][0], False


def plan(search: Search, schedule: Schedule | None) -> tuple[int, list[Any], Launch]:
    queries, cloud, scale, k = search.queries, search.points, search.scale, search.k
    (batch, count, dim), points = queries.coords.shape, cloud.coords.shape[1]
    (launch, product), group = _launch_for(search), layout.group_size(points, schedule)
    spec = Spec(
        dim=dim,
        padded_dim=triton.cdiv(dim, 16) * 16 * product,
        point_axis=int(product),
        share=search.trust(layout.PRODUCT_ROUNDOFF / 2).share,
        levels=k.bit_length(),
        excluding=cloud.ids is not None,
        scheduled=schedule is not None,
        rows=launch.rows,
        columns=launch.columns,
        group=group,
    )
    if (key := f"triton nearest {group}") not in cloud.layouts:
        x = layout.padded(cloud.coords, group)
        grouped = (
            layout.centre_groups(x, x, scale, group, spec.padded_dim) if product else [scale] * 4
        )
        cloud.layouts[key] = [x, layout.padded_ids(cloud, group, scale), *grouped]
    blocks, groups = triton.cdiv(count, launch.rows), triton.cdiv(points, group)
    # Each split fills heaps of its own, so it should see many more points than they hold.
    splits = max(
        1, min(groups, points // (64 * k), layout.programs_wanted(scale) // (batch * blocks))
    )
    out = scale.new_full((batch, splits, k, blocks * launch.rows), math.inf)
    arguments = [
        *(
            layout.padded(queries.coords, launch.rows),
            layout.padded_ids(queries, launch.rows, scale),
        ),
        *(*cloud.layouts[key], scale, *layout.visits(schedule, scale)),
        *(out, torch.zeros_like(out, dtype=torch.int32), blocks, groups, splits, points, k),
        layout.as_constants(spec),
    ]
    return batch * blocks * splits, arguments, launch


def _launch(search: Search, schedule: Schedule | None = None) -> tuple[Tensor, Tensor]:
    programs, arguments, launch = plan(search, schedule)
    with layout.on_device_of(search.scale):
        nearest_kernel[(programs,)](*arguments, **launch.options)
    r2, rows = (
        out.flatten(1, 2).mT[:, : search.queries.coords.shape[1]] for out in arguments[-8:-6]
    )
    r2, at = r2.topk(search.k, largest=False)
    return r2, rows.gather(2, at).long()


def nearest(search: Search) -> tuple[Tensor, Tensor]:
    shape = TileShape(_launch_for(search)[0].rows, layout.GROUP, **layout.PRUNING_FROM)
    return search_with_pruning(search, shape, _launch, _launch)
