"""The log kernel sum, with what its first derivatives need from the same pass."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple

from torch import Tensor

from torchdensity._engine.columns import FIRST, LOG_UNIT, RADIAL, TOTAL, Moments
from torchdensity._engine.operands import NOTHING_WANTED, Operands, Wanted
from torchdensity._engine.plan import Plan
from torchdensity._engine.problem import Cloud, empty_unit
from torchdensity._engine.reference import Reference
from torchdensity._runtime.tensors import cast


class Forward(NamedTuple):
    """A log sum, and each query's derivatives in units of the bandwidth; unwanted ones are empty."""

    log_sum: Tensor  # (B, M)
    by_query: Tensor  # (B, M, D)
    by_bandwidth: Tensor  # (B, M, 1) or (B, M, D)


def forward_widths(operands: Operands, wanted: Wanted) -> tuple[int, int]:
    """The last axes of ``by_query`` and ``by_bandwidth``."""
    by_matrix = wanted.metric and operands.has_matrix
    by_bandwidth = operands.metric.shape[1] if wanted.metric and not by_matrix else 0
    return operands.query.shape[2] if wanted.query or by_matrix else 0, by_bandwidth


def needs_swapped_pass(operands: Operands, wanted: Wanted) -> bool:
    by_matrix = wanted.metric and operands.has_matrix
    return wanted.data or wanted.weights or wanted.scales or by_matrix


@dataclass(eq=False, slots=True)
class LogSum:
    """One call of the reduction: its settings, and what its forward pass leaves for the backward."""

    kernel: str
    rtol: float | None = None
    checked: bool = False  # the data, weights and scales are known to be valid
    wanted: Wanted = NOTHING_WANTED
    backend: str | None = None
    reference: Reference | None = None  # of the operands; None makes one
    baseline: Tensor | None = None  # (B, M): log sums beside which these need only be accurate
    mirrors: Tensor | None = None  # see Problem
    prepared: tuple[Plan, Cloud] | None = field(default=None, init=False)

    def plan(self, operands: Operands) -> Plan:
        reference = self.reference or Reference(
            operands.data, operands.weights, operands.scales, self.checked
        )
        return Plan.of(reference, operands, self.kernel, self.rtol)

    def _note_queries(self, plan: Plan, count: int) -> None:
        if self.reference is not None and self.reference.kept:
            plan.points.note_queries(count)

    def forward(self, operands: Operands) -> Forward:
        plan, (batch, count, dim) = self.plan(operands), operands.query.shape
        query_width, bandwidth_width = widths = forward_widths(operands, self.wanted)
        nothing = operands.query.new_empty(batch, count, 0)
        if count == 0:
            empty = (nothing.new_empty(batch, 0, width) for width in widths)
            return Forward(nothing.new_empty(batch, 0, dtype=operands.result_dtype), *empty)
        moments = Moments.RADIAL if bandwidth_width else Moments.NONE
        moments = (
            Moments.SECOND if bandwidth_width > 1 else Moments.FIRST if query_width else moments
        )
        query, flaw = plan.finite(operands.query)
        queries = plan.cloud(query, operands.query_ids)
        if self.baseline is not None:
            relative = self.baseline if plan.log_unit is None else self.baseline - plan.log_unit
            queries.baseline = relative.to(plan.dtype).clamp_min(empty_unit(plan.dtype))
        sums = plan.sums(queries, plan.points, moments, self.mirrors)
        if needs_swapped_pass(operands, self.wanted):
            self.prepared = plan, queries
        self._note_queries(plan, count)
        total = sums.select(2, TOTAL)
        value = total.log().add_(sums.select(2, LOG_UNIT))
        if plan.log_unit is not None:
            value = value + plan.log_unit
        by_query = by_bandwidth = nothing
        if moments:
            share = total.reciprocal().nan_to_num_(math.nan, 0.0)[..., None]
            if flaw is not None:
                share.masked_fill_(flaw[..., None] != 0, math.nan)
            if query_width:
                by_query = cast(sums[..., FIRST : FIRST + dim] * share, query.dtype)
            if bandwidth_width:
                start = RADIAL if bandwidth_width == 1 else FIRST + dim
                by_bandwidth = cast(sums[..., start : start + bandwidth_width] * share, query.dtype)
        if flaw is not None:
            value.sub_(flaw)
        return Forward(cast(value, operands.result_dtype), by_query, by_bandwidth)

    def first_moments(self, operands: Operands) -> Tensor:
        """The columns up to the first moments, for finite queries."""
        plan = self.plan(operands)
        self._note_queries(plan, operands.query.shape[1])
        sums = plan.sums(plan.cloud(operands.query, operands.query_ids), plan.points, Moments.FIRST)
        if plan.log_unit is not None:
            sums[..., LOG_UNIT].add_(plan.log_unit)
        return sums
