"""Taking a matrix bandwidth out of a small sum, by whitening its points. Autograd follows that."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchdensity._engine.dispatch import compiled_backend
from torchdensity._engine.gradients import WIDEST_FLOAT32_MATRIX
from torchdensity._engine.operands import Operands, Wanted
from torchdensity._engine.plan import Plan
from torchdensity._engine.problem import TOLERANCE, safe_range
from torchdensity._engine.reference import Reference
from torchdensity._engine.whitening import Whitener
from torchdensity._kernels.formulas import Kernel
from torchdensity._runtime.tensors import cast


class _Whitened(NamedTuple):
    reference: Reference
    unit: Tensor  # the bandwidth that is left
    centre: Tensor
    log_determinant: float | None  # if the host knows it


def _moved(points: Tensor, centre: Tensor, matrix: Tensor, dtype: torch.dtype) -> Tensor:
    if points.is_cpu:
        return cast((points - centre) @ matrix.mT, dtype)
    if not (torch.is_grad_enabled() and (points.requires_grad or matrix.requires_grad)):
        backend = compiled_backend("rows", points, 0)
        fused = backend and backend.loops.whitened(points, centre, matrix, dtype)
        if fused is not None:
            return fused
    # NaN and infinity go round the product, which would spread them to the matrix's gradient.
    finite = points.nan_to_num(0.0, 0.0, 0.0)
    flaws = points.detach() - finite.detach()
    return cast((finite - centre) @ matrix.mT + flaws, dtype)


def _whiten(operands: Operands, reference: Reference, safe: float, kept: bool) -> _Whitened | None:
    """Within a ``safe`` range, rounding the whitened points is harmless; measuring it is a stall."""
    data, matrix = operands.data, operands.metric
    whitener = Whitener(matrix, data, safe) if safe and (data.is_cpu or kept) else None
    if whitener is not None and not whitener.keeps_residuals:
        dtype, centre = data.dtype, whitener.centre
    elif not data.is_cpu and data.dtype != matrix.dtype:
        # Float32 points lose nothing in float64, however far they spread.
        dtype, centre = matrix.dtype, data.detach()[:, :1].to(matrix.dtype)
    else:
        return None
    points = cast((data - centre) @ matrix.mT, dtype)
    whitened = Reference(points, reference.weights, reference.scales, reference.checked)
    unit, known = matrix.new_ones(len(data), 1), None
    whitened.metric = unit
    if len(data) == 1 and not matrix.requires_grad and (data.is_cpu or kept):
        known = -float(matrix[0].diagonal().log().sum())
    return _Whitened(whitened, unit, centre, known)


def without_matrix(
    operands: Operands, reference: Reference, kernel: Kernel, rtol: float | None, wanted: Wanted
) -> tuple[Operands, Reference, float | None] | None:
    """The same sum at unit bandwidth, and the matrix's log determinant if the host knows it."""
    if kernel.compact:
        return None  # Rounding would move pairs across its edge.
    dtype, matrix = operands.data.dtype, operands.metric
    safe = safe_range(rtol or TOLERANCE[dtype], dtype) if operands.scales is None else 0.0
    if wanted.metric and dtype == torch.float32:
        safe = min(safe, WIDEST_FLOAT32_MATRIX)
    kept = reference.kept and not (wanted.metric or wanted.data)
    if kept and (matrix is reference.metric or matrix.is_cpu):
        own = matrix is reference.metric
        store = None if own else Plan.of(reference, operands, kernel.name, rtol).points.layouts
        found = reference.keep(
            ("direct", rtol), lambda: _whiten(operands, reference, safe, True), store
        )
    else:
        found = _whiten(operands, reference, safe, False)
    if found is None:
        return None
    points = found.reference.data
    query = _moved(operands.query, found.centre, matrix, points.dtype)
    plain = operands._replace(query=query, data=points, metric=found.unit)
    return plain, found.reference, found.log_determinant
