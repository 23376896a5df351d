"""From a caller's tensors to back-end problems: the log kernel sum and its first derivatives."""

import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdensity._engine.columns import FIRST, LOG_UNIT, RADIAL, TOTAL, Moments
from torchdensity._engine.problem import TOLERANCE, Cloud, Problem, empty_unit, safe_range
from torchdensity._engine.sums import run_kernel_sum
from torchdensity._engine.whitening import Whitener
from torchdensity._kernels.lookup import named_kernel
from torchdensity._runtime.tensors import (
    all_finite,
    cast,
    check_points,
    check_scales,
    check_weights,
    widest_float,
)

# Below this tolerance float32's own rounding is too coarse, and the sum runs in float64.
_TIGHTEST_FLOAT32 = 3e-5


class Operands(NamedTuple):
    """The tensors of log sum_j w_j s_j^-D k(|metric(x_j - q)| / s_j)."""

    query: Tensor  # (B, M, D)
    data: Tensor  # (B, N, D)
    metric: Tensor  # bandwidths (B, 1) or (B, D) to divide by, or a matrix (B, D, D) to multiply by
    weights: Tensor | None = None  # (B, N)
    scales: Tensor | None = None  # (B, N)
    query_ids: Tensor | None = None  # (B, M): pairs with equal ids are left out
    data_ids: Tensor | None = None  # (B, N)


DIFFERENTIABLE = 5


@dataclass(frozen=True, eq=False)
class Options:
    kernel: str
    rtol: float | None = None
    checked: bool = False  # the data, weights and scales are known to be valid
    wanted: tuple[bool, ...] = (False,) * DIFFERENTIABLE  # gradients, by operand
    backend: str | None = None
    cache: dict[Any, Any] | None = field(default=None, repr=False)  # for all but the queries
    memo: dict[str, Any] | None = field(
        default=None, repr=False
    )  # from a forward pass to its backward
    baseline: Tensor | None = None  # (B, M): log sums beside which these need only be accurate


class Frame:
    """The data as back ends take it, and the map that brings queries to the same space."""

    def __init__(self, operands: Operands, options: Options, dtype: torch.dtype) -> None:
        _, data, metric, weights, scales, _, ids = operands
        if not options.checked:
            check_points(data, "data")
            if weights is not None:
                check_weights(weights, "weights")
            if scales is not None:
                check_scales(scales, "scales")
        self.kernel, self.dtype = named_kernel(options.kernel), dtype
        self.tolerance = options.rtol or TOLERANCE[data.dtype]
        self.whitener = None
        batch, _, dim = data.shape
        data = cast(data, dtype)
        if metric.ndim == 3:
            if not all_finite(metric):
                raise ValueError(
                    "bandwidth: a matrix must be finite, symmetric and positive definite"
                )
            strict = self.kernel.compact or scales is not None
            self.whitener = Whitener(
                metric, data, 0 if strict else safe_range(self.tolerance, dtype)
            )
            self.scale = data.new_ones(batch, dim)
        else:
            self.scale = torch.reciprocal(metric.expand(batch, dim), out=data.new_empty(batch, dim))
            if not options.checked and not all_finite(self.scale.log()):
                raise ValueError(f"bandwidth must be positive and finite in {dtype}")
        self.points = self.cloud(data, ids)
        log_weight = None if weights is None else weights.log()
        if scales is not None:
            self.points.stretch = scales.pow(-2).to(dtype)
            log_volume = dim * scales.log()
            log_weight = -log_volume if log_weight is None else log_weight - log_volume
        # Only weights relative to the largest reach the back end, so that their units cost no digits.
        self.log_unit = None
        if log_weight is not None:
            self.log_unit = log_weight.amax(1, keepdim=True).nan_to_num(neginf=0.0)
            self.points.log_weight = (log_weight - self.log_unit).to(dtype)

    def cloud(self, coords: Tensor, ids: Tensor | None) -> Cloud:
        if self.whitener is None:
            return Cloud(cast(coords, self.dtype), ids=ids)
        return Cloud(*self.whitener(cast(coords, self.dtype)), ids=ids)

    def sums(self, queries: Cloud, points: Cloud, moments: Moments) -> Tensor:
        return run_kernel_sum(
            Problem(queries, points, self.scale, self.kernel, moments, self.tolerance)
        )


def frame_for(operands: Operands, options: Options) -> Frame:
    data = operands.data
    tight = options.rtol is not None and options.rtol < _TIGHTEST_FLOAT32
    dtype = widest_float(data.device) if tight else data.dtype
    if options.cache is None:
        return Frame(operands, options, dtype)
    key = (data.dtype, operands.data_ids is None, options.kernel, options.rtol)
    frame: Frame | None = options.cache.get(key)
    if frame is None:
        frame = options.cache[key] = Frame(operands, options, dtype)
    return frame


def finite_queries(operands: Operands) -> tuple[Tensor, Tensor | None]:
    """Queries with a data point in place of each non-finite row, and a mask of those rows."""
    query = operands.query
    # On an accelerator, asking whether there are any would stall the host.
    if query.is_cpu and all_finite(query):
        return query, None
    bad = ~query.isfinite().all(2)
    return torch.where(bad[..., None], operands.data[:, :1], query), bad


class Forward(NamedTuple):
    """A log sum, and each query's derivatives in units of the bandwidth; unwanted ones are empty."""

    log_sum: Tensor  # (B, M)
    by_query: Tensor  # (B, M, D)
    by_bandwidth: Tensor  # (B, M, 1) or (B, M, D)


def forward_widths(operands: Operands, wanted: tuple[bool, ...]) -> tuple[int, int]:
    """The last axes of ``by_query`` and ``by_bandwidth``."""
    matrix, dim = operands.metric.ndim == 3, operands.query.shape[2]
    by_bandwidth = operands.metric.shape[1] if wanted[2] and not matrix else 0
    return dim if wanted[0] or (wanted[2] and matrix) else 0, by_bandwidth


def needs_swapped_pass(operands: Operands, wanted: tuple[bool, ...]) -> bool:
    return wanted[1] or wanted[3] or wanted[4] or (wanted[2] and operands.metric.ndim == 3)


def log_sum_dtype(operands: Operands) -> torch.dtype:
    """The log sum takes the weights' and scales' type if it is wider: their units may be large."""
    dtypes = [x.dtype for x in (operands.query, operands.weights, operands.scales) if x is not None]
    return torch.float64 if torch.float64 in dtypes else torch.float32


def log_sum(operands: Operands, options: Options) -> Forward:
    frame = frame_for(operands, options)
    batch, count, dim = operands.query.shape
    query_width, bandwidth_width = forward_widths(operands, options.wanted)
    nothing = operands.query.new_empty(batch, count, 0)
    if count == 0:
        empty = [nothing.new_empty(batch, 0, width) for width in (query_width, bandwidth_width)]
        return Forward(nothing.new_empty(batch, 0, dtype=log_sum_dtype(operands)), *empty)
    moments = Moments.FIRST if query_width else Moments.RADIAL if bandwidth_width else Moments.NONE
    if bandwidth_width > 1:
        moments = Moments.SECOND
    query, bad = finite_queries(operands)
    queries = frame.cloud(query, operands.query_ids)
    if options.baseline is not None:
        relative = options.baseline if frame.log_unit is None else options.baseline - frame.log_unit
        queries.baseline = relative.to(frame.dtype).clamp_min(empty_unit(frame.dtype))
    sums = frame.sums(queries, frame.points, moments)
    if options.memo is not None and needs_swapped_pass(operands, options.wanted):
        options.memo["prepared"] = frame, queries
    if options.cache is not None:
        frame.points.note_queries(count)
    total = sums.select(2, TOTAL)
    value = total.log().add_(sums.select(2, LOG_UNIT))
    if frame.log_unit is not None:
        value = value + frame.log_unit
    by_query = by_bandwidth = nothing
    if moments:
        share = total.reciprocal().nan_to_num_(posinf=0.0)[..., None]
        if bad is not None:
            share.masked_fill_(bad[..., None], math.nan)
        if query_width:
            by_query = cast(sums[..., FIRST : FIRST + dim] * share, query.dtype)
        if bandwidth_width:
            start = RADIAL if bandwidth_width == 1 else FIRST + dim
            by_bandwidth = cast(sums[..., start : start + bandwidth_width] * share, query.dtype)
    if bad is not None:
        unknown = operands.query.isnan().any(2)
        value = value.masked_fill_(bad, -math.inf).masked_fill_(unknown, math.nan)
    return Forward(cast(value, log_sum_dtype(operands)), by_query, by_bandwidth)


def local_sums(operands: Operands, options: Options) -> Tensor:
    """The sums up to the first moments, for finite queries."""
    frame = frame_for(operands, options)
    frame.points.note_queries(operands.query.shape[1])
    sums = frame.sums(frame.cloud(operands.query, operands.query_ids), frame.points, Moments.FIRST)
    if frame.log_unit is not None:
        sums[..., LOG_UNIT] += frame.log_unit
    return sums
