"""First derivatives of the log kernel sum, from the forward moments and one pass with roles swapped."""

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from torchdensity._engine.columns import FIRST, LOG_UNIT, RADIAL, TOTAL, Moments
from torchdensity._engine.log_sum import Forward, LogSum, forward_widths, needs_swapped_pass
from torchdensity._engine.operands import Gradients, Operands, Wanted
from torchdensity._engine.plain import plain_log_sum
from torchdensity._engine.plan import Plan
from torchdensity._engine.problem import TOLERANCE, Cloud
from torchdensity._engine.recompute import over_chunks, pull_back
from torchdensity._kernels.lookup import named_kernel
from torchdensity._runtime.tensors import cast, widest_float

# Deeper than this many nats, exponents are too coarse for two passes to share a sum out alike.
DEEPEST = {torch.float32: 1e3, torch.float64: 1e8}
# A matrix's gradient is assembled from positions, whose size in bandwidths multiplies its error.
WIDEST_FLOAT32_MATRIX = 50.0


def log_sum_gradients(
    upstream: Tensor, operands: Operands, forward: Forward, call: LogSum
) -> Gradients:
    """Gradients of ``(upstream * log_sum).sum()`` for the operands in ``call.wanted``."""
    wanted = call.wanted
    if upstream.numel() == 0:
        given = zip(operands, wanted, strict=False)
        return Gradients(
            *(torch.zeros_like(x) if on and x is not None else None for x, on in given)
        )
    widths = (forward.by_query.shape[2], forward.by_bandwidth.shape[2])
    if any(a > b for a, b in zip(forward_widths(operands, wanted), widths, strict=True)):
        # Under vmap, the forward pass cannot see which gradients will be asked for.
        forward = call.forward(operands)
    if not needs_swapped_pass(operands, wanted):
        return _gradients(upstream, operands, forward, wanted, None)

    if (prepared := call.prepared) is None:
        plan = call.plan(operands)
        prepared = plan, plan.cloud(plan.finite(operands.query)[0], operands.query_ids)
    call.prepared = None
    coarse = _too_coarse(operands, forward, prepared[0], wanted)
    if coarse is None:
        return _gradients(upstream, operands, forward, wanted, prepared)
    extra = _carefully(upstream, operands, coarse, call)
    if coarse.all():
        return extra
    rest = _gradients(upstream.masked_fill(coarse, 0), operands, forward, wanted, prepared)
    pairs = zip(rest, extra, strict=True)
    return Gradients(*(a if a is None or b is None else a + b for a, b in pairs))


def _too_coarse(operands: Operands, forward: Forward, plan: Plan, wanted: Wanted) -> Tensor | None:
    """Which queries (M,) need more care than their float type gives; None if there are none."""
    data, value = operands.data, forward.log_sum
    narrow = data.dtype != widest_float(data.device)
    if narrow and wanted.metric and plan.whitener and plan.whitener.range > WIDEST_FLOAT32_MATRIX:
        return torch.ones_like(value[0], dtype=torch.bool)
    height = value if plan.log_unit is None else value - plan.log_unit
    deep = ((height < -DEEPEST[data.dtype]) & (height > -math.inf)).any(0)
    return deep if deep.any() else None


def _carefully(upstream: Tensor, operands: Operands, rows: Tensor, call: LogSum) -> Gradients:
    """In a wider type; where there is none, by one pass that keeps its own shares."""
    ids, wide = operands.query_ids, widest_float(upstream.device)
    some = operands._replace(
        query=operands.query[:, rows].to(wide),
        data=operands.data.to(wide),
        query_ids=None if ids is None else ids[:, rows],
    )
    upstream = upstream[:, rows].to(wide)
    if wide != operands.data.dtype:
        call = dataclasses.replace(call, rtol=TOLERANCE[wide], reference=None, baseline=None)
        found = log_sum_gradients(upstream, some, call.forward(some), call)
    else:
        kernel = named_kernel(call.kernel)

        def of_chunk(part: slice, chunk: Operands) -> Sequence[Tensor]:
            def value(*values: Tensor) -> Tensor:
                return plain_log_sum(Operands(*values), kernel)

            return pull_back(value, chunk, call.wanted, upstream[:, part])

        found = Gradients(*over_chunks(of_chunk, some, call.wanted, 1))
    if found.query is not None:
        by_query = torch.zeros_like(operands.query, dtype=wide)
        by_query[:, rows] = found.query
        found = found._replace(query=by_query)
    return Gradients(*(g if g is None else g.to(x) for g, x in zip(found, operands, strict=False)))


def _gradients(
    upstream: Tensor,
    operands: Operands,
    forward: Forward,
    wanted: Wanted,
    prepared: tuple[Plan, Cloud] | None,
) -> Gradients:
    metric, dtype = operands.metric, operands.query.dtype
    upstream = cast(upstream, dtype)
    per_query = upstream[..., None]
    # A NaN row that the loss ignores must not reach the other gradients.
    ignored = per_query == 0
    pull_on_query = (per_query * forward.by_query).masked_fill_(ignored, 0)
    swapped = Gradients()
    if prepared is not None:
        swapped = _swapped_pass(upstream, operands, forward, *prepared, wanted)

    by_metric = None
    if wanted.metric and not operands.has_matrix:
        by_metric = (per_query * forward.by_bandwidth).masked_fill_(ignored, 0).sum(1) / metric
    elif wanted.metric:
        assert prepared is not None and swapped.data is not None
        plan = prepared[0]
        assert plan.whitener is not None
        sides = ((pull_on_query, plan.finite(operands.query)[0]), (swapped.data, operands.data))
        by_metric = torch.add(
            *(pull.to(metric.dtype).mT @ (x - plan.whitener.centre) for pull, x in sides)
        )

    def in_data_units(pull: Tensor) -> Tensor:
        if operands.has_matrix:
            return (pull.to(metric.dtype) @ metric).to(dtype)
        return pull.div_(cast(metric, dtype).unsqueeze(1))

    return swapped._replace(
        query=in_data_units(pull_on_query) if wanted.query else None,
        data=in_data_units(swapped.data) if wanted.data and swapped.data is not None else None,
        metric=by_metric,
    )


def _swapped_pass(
    upstream: Tensor,
    operands: Operands,
    forward: Forward,
    plan: Plan,
    queries: Cloud,
    wanted: Wanted,
) -> Gradients:
    """Each data point sums over the queries, weighted by upstream / their own sums.

    The data's gradient is left in units of the bandwidth.
    """
    weights, scales, points = operands.weights, operands.scales, plan.points
    dim = operands.data.shape[2]
    height = forward.log_sum if plan.log_unit is None else forward.log_sum - plan.log_unit
    log_weight = cast(upstream.abs().log_() - height, plan.dtype)
    as_points = Cloud(
        queries.coords,
        queries.residual,
        log_weight.nan_to_num_(-math.inf, -math.inf, -math.inf),
        cast(upstream.sign(), plan.dtype),
        ids=queries.ids,
        geometry=queries.geometry,
    )
    as_queries = Cloud(
        points.coords,
        points.residual,
        stretch=points.stretch,
        ids=points.ids,
        geometry=points.geometry,
    )
    with_pull = wanted.data or (wanted.metric and operands.has_matrix)
    sums = plan.sums(as_queries, as_points, Moments.FIRST if with_pull else Moments.RADIAL)

    # Zero times an overflowing upstream is NaN, which must stay visible to a gradient scaler.
    unit = sums[..., LOG_UNIT].add(upstream.sum(1, keepdim=True), alpha=0)
    weighted = (unit if points.log_weight is None else unit + points.log_weight).exp()
    pull = by_weight = by_scale = None
    if with_pull:
        pull = cast(sums[..., FIRST:] * weighted[..., None], operands.data.dtype)
    if wanted.weights and weights is not None and plan.log_unit is not None:
        log_factor = unit - plan.log_unit - (0 if scales is None else dim * scales.log())
        by_weight = (log_factor.exp() * sums[..., TOTAL]).to(weights.dtype)
    if wanted.scales and scales is not None:
        by_scale = weighted * (sums[..., RADIAL] - dim * sums[..., TOTAL]) / scales
        by_scale = by_scale.to(scales.dtype)
    return Gradients(data=pull, weights=by_weight, scales=by_scale)
