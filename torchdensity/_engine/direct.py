"""Small sums, by one compiled call forward and one backward.

Sorting could not repay itself here, and every torch operation would show in the time. On the CPU,
other kernels than the Gaussian, and anything unusual, such as a NaN or a query far out in the tails,
are handed back to the general path.
A GPU's kernels deal with those themselves, since asking would stall the host.
"""

import math
from collections.abc import Callable
from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx

from torchdensity._engine.direct_matrix import without_matrix
from torchdensity._engine.dispatch import compiled_backend, report
from torchdensity._engine.gradients import DEEPEST
from torchdensity._engine.operands import NOTHING_WANTED, Operands, Wanted, spread_out
from torchdensity._engine.plan import TIGHTEST_FLOAT32
from torchdensity._engine.reference import Reference
from torchdensity._kernels.formulas import GAUSSIAN, Kernel
from torchdensity._runtime.tensors import as_array, cast
from torchdensity._runtime.upstream import in_func_transform

# Past these, pruning and products win. With gradients every pair is stored, in at most 8 MiB.
MOST_PAIRS, _MOST_WORK, _MOST_POINTS, _MOST_AXES = 2**20, 1.5e8, 2**15, 1024
# On a GPU, queries count in whole blocks, and work is pairs times (D + 12).
_GPU_BLOCK, _MOST_GPU_WORK, _MOST_GPU_POINTS, _MOST_GPU_AXES = 128, 2**31, 2**18, 256
_DEEPEST_VALUE = 1e28
_NO_IDS = np.empty((0, 0), np.int64)


class _Call(NamedTuple):
    loops: ModuleType
    reference: Reference
    kernel: Kernel
    operands: Operands
    normaliser: float | None
    general: Callable[[Operands], Tensor]  # the same function, by the general path


def _is_small(operands: Operands) -> bool:
    (batch, count, dim), points = operands.query.shape, operands.data.shape[1]
    pairs = batch * count * points
    if operands.query.is_cpu:
        fits = max(points, count) <= _MOST_POINTS and dim <= _MOST_AXES
        return fits and 0 < pairs <= MOST_PAIRS and pairs * dim <= _MOST_WORK
    fits = points <= _MOST_GPU_POINTS and dim <= _MOST_GPU_AXES
    work = batch * max(count, _GPU_BLOCK) * points * (dim + 12)
    return fits and pairs > 0 and work <= _MOST_GPU_WORK


def direct_log_sum(
    operands: Operands,
    reference: Reference,
    kernel: Kernel,
    rtol: float | None,
    wanted: Wanted,
    normaliser: float | None,
    general: Callable[[Operands, float | None], Tensor],
) -> Tensor | None:
    """As ``log_kernel_sum``, or None if this way does not suit."""
    query = operands.query
    (batch, count, _), points, on_cpu = query.shape, operands.data.shape[1], query.is_cpu
    suits = kernel is GAUSSIAN if on_cpu else kernel.built_in
    if not suits or wanted.weights or wanted.scales or not _is_small(operands):
        return None
    if rtol is not None and rtol < TIGHTEST_FLOAT32 and query.dtype == torch.float32:
        return None
    backend = compiled_backend("direct", query, 0)
    if backend is None:
        return None
    if on_cpu and (backend.name != "numba" or reference.per_point(query.dtype).spoiled is not None):
        return None
    if operands.has_matrix:
        if (found := without_matrix(operands, reference, kernel, rtol, wanted)) is None:
            return None
        plain, whitened, known = found
        total = normaliser if normaliser is None or known is None else normaliser + known
        value = direct_log_sum(plain, whitened, kernel, rtol, plain.wanted, total, general)
        if value is None or normaliser is None:
            return None if value is None else cast(value, operands.result_dtype)
        return cast(value - operands.log_determinant() if known is None else value, query.dtype)

    # One set's unit goes in with the normaliser, which keeps its digits.
    apart = on_cpu and (normaliser is None or batch > 1)
    log_unit = reference.per_point(query.dtype).log_unit if apart else None

    def same(operands: Operands) -> Tensor:
        value = general(operands, normaliser)
        return value if log_unit is None else cast(value - log_unit, query.dtype)

    call = _Call(backend.loops, reference, kernel, operands, normaliser, same)
    if wanted is NOTHING_WANTED or not any(wanted):
        done = _forward(call, False)
        value = None if done is None else done.value
    else:
        value = _Direct.apply(call, query, operands.data, operands.metric)
    if value is None:
        return None
    report(backend.name, "pairs", batch * count, points)
    if log_unit is None:
        return value
    return value + log_unit if normaliser is None else cast(value + log_unit, query.dtype)


class _Packed(NamedTuple):
    points: np.ndarray | None  # None if they are not fit for the loops
    ids: Tensor | None
    log_unit: float  # if there is one set


class _Found(NamedTuple):
    value: Tensor
    state: object  # what the backward loop takes


def _packed(call: _Call) -> _Packed:
    reference, ids = call.reference, call.operands.data_ids
    packed = reference.derived.get(("packed", ids is None))
    if not (isinstance(packed, _Packed) and packed.ids is ids):
        each = reference.per_point(reference.data.dtype)
        points = call.loops.pack(reference.data, each.log_weight, each.stretch, ids)
        unit = 0.0 if each.log_unit is None or len(each.log_unit) > 1 else float(each.log_unit)
        packed = _Packed(points, ids, unit)
        reference.derived["packed", ids is None] = packed
    return packed


def _forward(call: _Call, for_gradients: bool) -> _Found | None:
    operands, normaliser, reference = call.operands, call.normaliser, call.reference
    if not operands.query.is_cpu:
        found = call.loops.forward(operands, reference, call.kernel, normaliser)
        return None if found is None else _Found(*found)
    packed = _packed(call)
    if packed.points is None:
        return None
    value, lowest, state = call.loops.forward(
        as_array(operands.query),
        packed.points,
        operands.data.shape[1],
        as_array(operands.metric),
        _NO_IDS if operands.query_ids is None else as_array(operands.query_ids),
        math.nan if normaliser is None else packed.log_unit - normaliser,
        for_gradients,
    )
    deepest = DEEPEST[operands.query.dtype] if for_gradients else _DEEPEST_VALUE
    return _Found(torch.from_numpy(value), state) if lowest > -deepest else None


class _Context(FunctionCtx):
    call: _Call
    state: object
    saved_tensors: tuple[Tensor, Tensor, Tensor]
    needs_input_grad: tuple[bool, ...]


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, call: _Call, *inputs: Tensor) -> Tensor | None:
        if (found := _forward(call, True)) is None:
            return None
        ctx.call, ctx.state = call, found.state
        ctx.save_for_backward(*inputs)
        return found.value

    @staticmethod
    def backward(ctx: _Context, upstream: Tensor) -> tuple[Tensor | None, ...]:
        (query, data, metric), needed, call = ctx.saved_tensors, ctx.needs_input_grad[1:], ctx.call
        if not (torch.is_grad_enabled() or in_func_transform()):
            given = as_array(upstream) if upstream.is_cpu else upstream
            if (fused := call.loops.backward(ctx.state, given, *needed)) is not None:
                return None, *fused
        with torch.enable_grad():
            # Fresh views, since one tensor may be both the queries and the data.
            inputs = query.view_as(query), data.view_as(data), metric.view_as(metric)
            value = call.general(Operands(*inputs, *call.operands[3:]))
        chosen = [tensor for tensor, on in zip(inputs, needed, strict=True) if on]
        found = torch.autograd.grad(value, chosen, upstream, create_graph=torch.is_grad_enabled())
        return None, *spread_out(found, needed)
