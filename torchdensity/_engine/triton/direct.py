"""Launching small sums: two or three launches forward, and two for each gradient."""

from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from torchdensity._engine.operands import Operands
from torchdensity._engine.problem import empty_unit
from torchdensity._engine.reference import Reference
from torchdensity._engine.triton.direct_kernels import parts_kernel, pulls_kernel
from torchdensity._engine.triton.formulas import profile
from torchdensity._engine.triton.layout import Launch, as_constants, on_device_of, programs_wanted
from torchdensity._engine.triton.rows import finished
from torchdensity._kernels.formulas import Kernel

LAUNCH = Launch(128, 8, 4, 1)
_MOST_SPLITS = 256


class Spec(NamedTuple):
    """Everything that a variant of the kernels is compiled for."""

    exponent: Any
    shape: Any
    slope: Any
    source: str
    gaussian: bool
    compact: bool
    max_norm: bool
    edge: float
    dim: int
    widths: int
    weighted: bool
    stretched: bool
    excluding: bool
    checked: bool
    normalised: int
    empty_unit: float
    rows: int
    columns: int
    swapped: bool = False


class State(NamedTuple):
    operands: Operands
    inputs: tuple[object, ...]  # the leading arguments of the kernels that visit pairs
    sums: Tensor
    spec: Spec


def _shared_out(own: Tensor, others: int) -> tuple[int, int, int]:
    """The number of blocks of own rows, the others that each program takes, and the splits."""
    blocks = len(own) * triton.cdiv(own.shape[1], LAUNCH.rows)
    wanted = min(triton.cdiv(programs_wanted(own), blocks), _MOST_SPLITS)
    each = triton.cdiv(others, wanted * LAUNCH.columns) * LAUNCH.columns
    return blocks, each, triton.cdiv(others, each)


def _scale(metric: Tensor, query: Tensor, reference: Reference) -> Tensor:
    """(B, D) inverse widths, kept for the bandwidth that the reference was made with."""

    def make() -> Tensor:
        out = query.new_empty(len(query), query.shape[2])
        return torch.reciprocal(metric.detach().expand_as(out), out=out)

    return reference.keep("scale", make) if metric is reference.metric else make()


def forward(
    operands: Operands, reference: Reference, kernel: Kernel, normaliser: float | None
) -> tuple[Tensor, State]:
    query, data, dtype = operands.query, operands.data, operands.query.dtype
    (batch, count, dim), points = query.shape, data.shape[1]
    scale, per_point = _scale(operands.metric, query, reference), reference.per_point(dtype)
    spec = Spec(
        *profile(kernel, dtype),
        dim=dim,
        widths=operands.metric.shape[1],
        weighted=per_point.log_weight is not None,
        stretched=per_point.stretch is not None,
        excluding=operands.query_ids is not None and operands.data_ids is not None,
        checked=reference.checked,
        normalised=int(normaliser is not None),
        empty_unit=empty_unit(dtype),
        rows=LAUNCH.rows,
        columns=LAUNCH.columns,
    )
    extras = (per_point.log_weight, per_point.stretch, operands.query_ids, operands.data_ids)
    given = tuple(scale if values is None else values.contiguous() for values in extras)
    inputs = query, query.stride(), data, data.stride(), scale, given
    blocks, each, splits = _shared_out(query, points)
    parts, sums = query.new_empty(batch, splits, count, 2), query.new_empty(batch, count, 2)
    with on_device_of(query):
        parts_kernel[(blocks * splits,)](
            *inputs, parts, count, points, each, splits, as_constants(spec), **LAUNCH.options
        )
    widths = operands.metric.detach().expand(batch, dim) if spec.normalised else None
    out = finished(
        *(parts, query, dtype if spec.normalised else operands.result_dtype, normaliser or 0.0),
        *(per_point.log_unit, per_point.spoiled, widths, scale, sums),
    )
    return out, State(operands, inputs, sums, spec)


def _pass(
    state: State, upstream: Tensor, swapped: bool, of_points: bool, of_widths: bool
) -> tuple[Tensor | None, Tensor | None]:
    query, data, metric = state.operands[:3]
    own, other = (data, query) if swapped else (query, data)
    (batch, count, dim), spec = own.shape, state.spec._replace(swapped=swapped)
    blocks, each, splits = _shared_out(own, other.shape[1])
    pulls = own.new_empty(batch, splits, dim, count) if of_points else None
    by_widths = own.new_empty(batch, splits, spec.widths, count) if of_widths else None
    with on_device_of(own):
        pulls_kernel[(blocks * splits,)](
            *(*state.inputs, state.sums, upstream, upstream.stride(), pulls, by_widths),
            *(query.shape[1], data.shape[1], each, splits, as_constants(spec)),
            **LAUNCH.options,
        )
    return (
        None if pulls is None else torch.sum(pulls.mT, 1, out=own.new_empty(own.shape)),
        None if by_widths is None else by_widths.sum((1, 3), dtype=metric.dtype),
    )


def backward(
    state: State, upstream: Tensor, of_query: bool, of_data: bool, of_widths: bool
) -> tuple[Tensor | None, ...]:
    by_query = by_data = by_widths = None
    if of_query or of_widths:
        by_query, by_widths = _pass(state, upstream, False, of_query, of_widths)
    if of_data:
        by_data, _ = _pass(state, upstream, True, True, False)
    return by_query, by_data, by_widths
