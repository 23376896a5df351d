"""Launching the Triton weighted mean and its gradients."""

import math
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from torchdensity._engine.mean_job import Job, Pulls, Sums, Upstream, Wanted
from torchdensity._engine.problem import empty_unit
from torchdensity._engine.tiles import Schedule, TileShape, make_schedule, sort_both, unsort
from torchdensity._engine.triton import layout
from torchdensity._engine.triton.formulas import profile
from torchdensity._engine.triton.layout import Launch, as_constants, on_device_of, padded
from torchdensity._engine.triton.mean_kernel import gradient_kernel, mean_kernel

LAUNCHES = {torch.float32: Launch(64, 16, 4, 1), torch.float64: Launch(32, 8, 4, 1)}
# How many columns of the values are multiplied at once.
_RUNS = {torch.float32: (16, 32), torch.float64: (4, 8)}

Plan = tuple[int, list[Any], Launch]


class Spec(NamedTuple):
    """Everything that a variant of the kernels is compiled for."""

    exponent: Any
    shape: Any
    slope: Any
    source: str  # Triton's disk cache does not look inside the three functions
    gaussian: bool
    compact: bool
    max_norm: bool
    edge: float
    empty_unit: float
    log_share: float
    dim: int
    values: int  # padded to whole runs
    run: int
    runs: int
    codes: int
    excluding: bool
    scheduled: bool
    rows: int
    columns: int
    group: int
    tf32: bool
    swapped: bool = False
    outputs: int = 0
    point_axis: int = 1
    residual: bool = False


class Arranged(NamedTuple):
    """The terms in the order that the kernels take, padded."""

    operands: list[Tensor]  # the leading arguments of both kernels
    labels: Tensor
    query_order: Tensor | None
    point_order: Tensor | None
    schedule: Schedule | None
    spec: Spec


def _in_order(values: Tensor, order: Tensor | None) -> Tensor:
    return (
        values
        if order is None
        else values[torch.arange(len(order), device=order.device)[:, None], order]
    )


def _restored(values: Tensor, order: Tensor | None, count: int) -> Tensor:
    return values[:, :count].contiguous() if order is None else unsort(values[:, :count], order)


def _rows(
    values: Tensor, order: Tensor | None, size: int, fill: float = 0, columns: int = 0
) -> Tensor:
    """(B, N, ...) in order, and padded to ``size`` rows and at least so many columns."""
    sides = (0, max(columns - values.shape[2], 0)) if values.ndim == 3 else ()
    padding = (*sides, 0, size - values.shape[1])
    return torch.nn.functional.pad(_in_order(values, order), padding, value=fill).contiguous()


def arrange(job: Job) -> Arranged:
    problem, terms, (_, count, points, dim) = job.problem, job.terms, job.problem.shape
    launch, kernel, scale = LAUNCHES[problem.dtype], problem.kernel, problem.scale
    shape = TileShape(launch.rows, layout.GROUP, **layout.PRUNING_FROM)
    query_order = point_order = schedule = None
    if job.classes == 1 and shape.pays(problem.queries, problem.points):
        own, tiled, group = sort_both(problem.queries, problem.points, scale, shape)
        query_order, point_order = own.order, tiled.order
        schedule = make_schedule(problem, own, tiled, launch.rows, group)
    elif terms.labels is not None:
        point_order = terms.labels.argsort(dim=1, stable=True)
    least, most = _RUNS[problem.dtype]
    run = min(max(triton.next_power_of_2(max(job.value_count, 1)), least), most)
    runs = triton.cdiv(job.value_count, run)
    spec = Spec(
        *profile(kernel, problem.dtype),
        empty_unit=empty_unit(problem.dtype),
        log_share=math.log(problem.prunable_share),
        dim=dim,
        values=runs * run,
        run=run,
        runs=max(runs, 1),
        codes=0 if terms.penalties is None else terms.penalties.shape[1],
        excluding=terms.data_ids is not None,
        scheduled=schedule is not None,
        rows=launch.rows,
        columns=launch.columns,
        group=schedule.points if schedule else launch.rows,
        tf32=layout.card(scale).multiplies_tf32,
    )
    # A class's last tile may reach one tile past the points.
    queries = count + -count % spec.rows
    size = (
        points + -points % spec.group
        if schedule
        else triton.cdiv(points + spec.columns, spec.rows) * spec.rows
    )

    def by_query(values: Tensor | None) -> Tensor:
        return scale if values is None else _rows(values, query_order, queries)

    def by_point(values: Tensor | None, fill: float = 0, columns: int = 0) -> Tensor:
        return scale if values is None else _rows(values, point_order, size, fill, columns)

    nothing = torch.zeros_like(terms.data[..., 0])
    operands = [
        padded(_in_order(terms.query, query_order), queries),
        padded(_in_order(terms.data, point_order), size),
        scale,
        by_point(terms.values, 0, spec.values),
        by_point(nothing if terms.log_weights is None else terms.log_weights, -math.inf),
        scale if terms.penalties is None else terms.penalties.contiguous(),
        *(by_query(terms.query_codes), by_point(terms.data_codes)),
        *(by_query(terms.query_ids), by_point(terms.data_ids)),
    ]
    labels = by_point(nothing.long() if terms.labels is None else terms.labels, job.classes - 1)
    return Arranged(operands, labels, query_order, point_order, schedule, spec)


def _sizes(job: Job, arranged: Arranged) -> list[int]:
    groups = 1 if arranged.schedule is None else arranged.schedule.order.shape[2]
    return [arranged.operands[0].shape[2], arranged.operands[1].shape[2], job.classes, groups]


def plan_means(job: Job, arranged: Arranged) -> Plan:
    """The number of programs, the kernel's arguments, and how to launch it."""
    spec, scale, (batch, _, points, _) = arranged.spec, job.problem.scale, job.problem.shape
    sizes = _sizes(job, arranged)
    classes = torch.arange(job.classes + 1, device=scale.device).repeat(batch, 1)
    bounds = torch.searchsorted(arranged.labels, classes).clamp_max_(points)
    results = [
        scale.new_empty(batch, sizes[0], width)
        for width in (job.classes, job.classes, spec.values or 1)
    ]
    arguments = [*arranged.operands, bounds, *layout.visits(arranged.schedule, scale), *results]
    programs = batch * sizes[0] // spec.rows * job.classes * spec.runs
    return programs, [*arguments, *sizes, as_constants(spec)], LAUNCHES[scale.dtype]


def means(job: Job, training: bool) -> Sums:
    arranged, count = arrange(job), job.problem.shape[1]
    programs, arguments, launch = plan_means(job, arranged)
    with on_device_of(job.problem.scale):
        mean_kernel[(programs,)](*arguments, **launch.options)
    units, totals, sums = (_restored(x, arranged.query_order, count) for x in arguments[-8:-5])
    log_totals = totals.log()
    log_sums, sums = units + log_totals, sums[..., : job.value_count]
    sums = sums / totals.masked_fill(totals == 0, 1.0) if job.value_count else sums.clone()
    excess = (units - log_sums).add_(log_totals).nan_to_num_(0.0, 0.0, 0.0) if training else None
    return Sums(
        log_sums, sums, log_sums.new_empty(*units.shape[:2], 0) if excess is None else excess
    )


def plan_gradients(
    job: Job, arranged: Arranged, sums: Sums, upstream: Upstream, swapped: bool
) -> Plan:
    spec, scale, order = arranged.spec, job.problem.scale, arranged.query_order
    sizes, needed = _sizes(job, arranged), scale
    if (schedule := arranged.schedule) is not None:
        least = (
            _rows(sums.log_sums, order, sizes[0], math.inf)
            .reshape(len(scale), -1, spec.rows)
            .amin(2)
        )
        matters = (schedule.remaining > least[..., None] + spec.log_share).to(torch.int8)
        needed = torch.empty_like(matters).scatter_(2, schedule.order, matters).contiguous()
    if upstream.by_means is None:
        spec = spec._replace(values=0)
    outputs = spec.dim + (1 + spec.values if swapped else spec.dim + spec.codes)
    spec = spec._replace(swapped=swapped, outputs=outputs)
    # Beside an infinite sum every share is zero, as those of an empty one must be.
    heights = sums.log_sums.masked_fill(sums.log_sums == -math.inf, math.inf)
    given = [
        _rows(heights, order, sizes[0], math.inf),
        *(_rows(values, order, sizes[0]) for values in (sums.excess, upstream.offsets)),
        scale
        if upstream.by_means is None
        else _rows(upstream.by_means, order, sizes[0], 0, spec.values),
    ]
    out = scale.new_zeros(len(scale), sizes[swapped], outputs)
    arguments = [
        *arranged.operands,
        arranged.labels,
        needed,
        *given,
        out,
        *sizes,
        as_constants(spec),
    ]
    return len(scale) * sizes[swapped] // spec.rows, arguments, LAUNCHES[scale.dtype]


def gradients(job: Job, sums: Sums, upstream: Upstream, wanted: Wanted) -> Pulls:
    arranged, terms, (_, count, points, dim) = arrange(job), job.terms, job.problem.shape

    def run(swapped: bool) -> Tensor:
        programs, arguments, launch = plan_gradients(job, arranged, sums, upstream, swapped)
        with on_device_of(job.problem.scale):
            gradient_kernel[(programs,)](*arguments, **launch.options)
        order, size = (arranged.point_order, points) if swapped else (arranged.query_order, count)
        return _restored(arguments[-6], order, size)

    found: dict[str, Tensor] = {}
    if wanted.query or wanted.widths or wanted.penalties:
        rows = run(False)
        widths = rows[..., dim : 2 * dim].sum(1).sum_to_size(terms.widths.shape)
        found |= {
            "query": rows[..., :dim],
            "widths": widths,
            "penalties": rows[..., 2 * dim :].sum(1),
        }
    if wanted.data or wanted.values or wanted.log_weights:
        rows = run(True)
        values = _rows(rows[..., dim + 1 :], None, points, 0, job.value_count)[
            ..., : job.value_count
        ]
        found |= {"data": rows[..., :dim], "log_weights": rows[..., dim], "values": values}
    return Pulls(
        *(found[name].contiguous() if on else None for name, on in wanted._asdict().items())
    )
