"""First derivatives of the log kernel sum, from the forward moments and one pass with roles swapped."""

import dataclasses
import math

import torch
from torch import Tensor

from torchdensity._engine import planner
from torchdensity._engine.columns import FIRST, LOG_UNIT, RADIAL, TOTAL, Moments
from torchdensity._engine.planner import DIFFERENTIABLE, Forward, Frame, Operands, Options
from torchdensity._engine.problem import TOLERANCE, Cloud
from torchdensity._runtime.tensors import cast, widest_float

# Deeper than this many nats, float32 exponents are too coarse to share a sum out among its terms.
_DEEPEST_FLOAT32 = 1000.0
# A matrix's gradient is assembled from positions, whose size in bandwidths multiplies its error.
_WIDEST_FLOAT32_MATRIX = 50.0

Gradients = list[Tensor | None]


def log_sum_gradients(
    upstream: Tensor, operands: Operands, forward: Forward, options: Options
) -> Gradients:
    """Gradients of ``(upstream * log_sum).sum()`` for the operands in ``options.wanted``."""
    wanted = options.wanted
    if upstream.numel() == 0:
        given = zip(operands, wanted, strict=False)
        return [torch.zeros_like(x) if on and x is not None else None for x, on in given]
    widths = (forward.by_query.shape[2], forward.by_bandwidth.shape[2])
    if any(a > b for a, b in zip(planner.forward_widths(operands, wanted), widths, strict=True)):
        # Under vmap, the forward pass cannot see which gradients will be asked for.
        forward = planner.log_sum(operands, options)

    frame = queries = None
    if planner.needs_swapped_pass(operands, wanted):
        frame, queries = (options.memo or {}).pop("prepared", (None, None))
        if frame is None:
            frame = planner.frame_for(operands, dataclasses.replace(options, checked=True))
            queries = frame.cloud(planner.finite_queries(operands)[0], operands.query_ids)
    coarse = _too_coarse(operands, forward, frame, options)
    if coarse is None:
        return _gradients(upstream, operands, forward, frame, queries, options)
    extra = _in_float64(upstream, operands, coarse, options)
    if coarse.all():
        return extra
    rest = _gradients(upstream.masked_fill(coarse, 0), operands, forward, frame, queries, options)
    return [a if a is None or b is None else a + b for a, b in zip(rest, extra, strict=True)]


def _too_coarse(
    operands: Operands, forward: Forward, frame: Frame | None, options: Options
) -> Tensor | None:
    """Which queries (M,) need float64 for their terms' gradients; None if there are none."""
    data, value = operands.data, forward.log_sum
    if frame is None or data.dtype == widest_float(data.device):
        return None
    if options.wanted[2] and frame.whitener and frame.whitener.range > _WIDEST_FLOAT32_MATRIX:
        return torch.ones_like(value[0], dtype=torch.bool)
    height = value if frame.log_unit is None else value - frame.log_unit
    if float(height.min()) > -_DEEPEST_FLOAT32:
        return None
    deep = ((height < -_DEEPEST_FLOAT32) & (height > -math.inf)).any(0)
    return deep if deep.any() else None


def _in_float64(upstream: Tensor, operands: Operands, rows: Tensor, options: Options) -> Gradients:
    ids = operands.query_ids
    wide = operands._replace(
        query=operands.query[:, rows].double(),
        data=operands.data.double(),
        query_ids=None if ids is None else ids[:, rows],
    )
    options = dataclasses.replace(
        options, rtol=TOLERANCE[torch.float64], cache=None, memo=None, baseline=None
    )
    forward = planner.log_sum(wide, options)
    gradients = log_sum_gradients(upstream[:, rows].double(), wide, forward, options)
    if gradients[0] is not None:
        by_query, gradients[0] = gradients[0], torch.zeros_like(operands.query, dtype=torch.float64)
        gradients[0][:, rows] = by_query
    return [g if g is None else g.to(x) for g, x in zip(gradients, operands, strict=False)]


def _gradients(
    upstream: Tensor,
    operands: Operands,
    forward: Forward,
    frame: Frame | None,
    queries: Cloud | None,
    options: Options,
) -> Gradients:
    wanted, metric, dtype = options.wanted, operands.metric, operands.query.dtype
    out: Gradients = [None] * DIFFERENTIABLE
    upstream = cast(upstream, dtype)
    per_query = upstream[..., None]
    # A NaN row that the loss ignores must not reach the other gradients.
    ignored = per_query == 0
    pull_on_query = (per_query * forward.by_query).masked_fill_(ignored, 0)
    pull_on_data = None
    if frame is not None and queries is not None:
        pull_on_data, out[3], out[4] = _swapped_pass(
            upstream, operands, forward, frame, queries, wanted
        )

    widths = metric if metric.ndim == 3 else cast(metric, dtype).unsqueeze(1)
    for index, pull in enumerate((pull_on_query, pull_on_data)):
        if wanted[index] and pull is not None:
            if metric.ndim == 3:
                out[index] = (pull.to(metric.dtype) @ metric).to(dtype)
            else:
                out[index] = pull.div_(widths)
    if wanted[2] and metric.ndim == 2:
        by_bandwidth = (per_query * forward.by_bandwidth).masked_fill_(ignored, 0)
        out[2] = by_bandwidth.sum(1) / metric
    elif wanted[2]:
        assert frame is not None and frame.whitener is not None and pull_on_data is not None
        centre = frame.whitener.centre
        query = planner.finite_queries(operands)[0]
        sides = ((pull_on_query, query), (pull_on_data, operands.data))
        out[2] = torch.add(*(pull.to(metric.dtype).mT @ (x - centre) for pull, x in sides))
    return out


def _swapped_pass(
    upstream: Tensor,
    operands: Operands,
    forward: Forward,
    frame: Frame,
    queries: Cloud,
    wanted: tuple[bool, ...],
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """Each data point sums over the queries, weighted by upstream / their own sums."""
    _, data, metric, weights, scales, _, _ = operands
    dim, points = data.shape[2], frame.points
    height = forward.log_sum if frame.log_unit is None else forward.log_sum - frame.log_unit
    log_weight = cast(upstream.abs().log_() - height, frame.dtype)
    queries.log_weight = log_weight.nan_to_num_(-math.inf, -math.inf, -math.inf)
    queries.sign = cast(upstream.sign(), frame.dtype)
    with_pull = wanted[1] or (wanted[2] and metric.ndim == 3)
    as_queries = Cloud(
        points.coords,
        points.residual,
        stretch=points.stretch,
        ids=points.ids,
        geometry=points.geometry,
    )
    sums = frame.sums(as_queries, queries, Moments.FIRST if with_pull else Moments.RADIAL)

    # Zero times an overflowing upstream is NaN, which must stay visible to a gradient scaler.
    unit = sums[..., LOG_UNIT].add(upstream.sum(1, keepdim=True), alpha=0)
    weighted = (unit if points.log_weight is None else unit + points.log_weight).exp()
    pull = by_weight = by_scale = None
    if with_pull:
        pull = cast(sums[..., FIRST:] * weighted[..., None], data.dtype)
    if wanted[3] and weights is not None and frame.log_unit is not None:
        log_factor = unit - frame.log_unit - (0 if scales is None else dim * scales.log())
        by_weight = (log_factor.exp() * sums[..., TOTAL]).to(weights.dtype)
    if wanted[4] and scales is not None:
        by_scale = (weighted * (sums[..., RADIAL] - dim * sums[..., TOTAL]) / scales).to(
            scales.dtype
        )
    return pull, by_weight, by_scale
