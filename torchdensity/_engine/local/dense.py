"""Sums over kernels with a matrix each: choosing the loops and the type that they compute in."""

import math
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from torchdensity._engine.dispatch import choose_backend, compiled_backend, report
from torchdensity._engine.local.shapes import Accuracy, DenseShapes, Kernels, Queries
from torchdensity._runtime.tensors import cast

# Below this depth float32 cannot tell the kernels' shares apart well enough for gradients.
_DEEPEST_FLOAT32 = 1000.0


class _Rounding(NamedTuple):
    """What float32 would do to these kernels."""

    per_nat: float  # the relative error of an exponent; it grows with the kernels' correlations
    shift: float  # in kernel widths, of rounding a position near a centre
    fits: bool  # neither the matrices nor their squares leave float32's range


def _rounding(kernels: Kernels) -> _Rounding:
    assert isinstance(kernels.shapes, DenseShapes)
    whitening, variances = kernels.shapes
    steepness = torch.linalg.vector_norm(whitening, dim=1)
    extremes = [
        (steepness * variances.sqrt()).norm(dim=1).max(),
        (steepness * kernels.centres).norm(dim=1).max(),
        variances.log().abs().max(),
    ]
    condition, reach, exponent = torch.stack(extremes).tolist()
    eps = torch.finfo(torch.float32).eps
    return _Rounding(eps * (condition + 2), eps * reach, exponent < 50)


def _float32_depth(kernels: Kernels, queries: Queries, accuracy: Accuracy) -> float:
    """Down to which depth float32 is accurate enough; 0 if it is not worth trying."""
    if accuracy.absolute < 3e-5 or (not kernels.centres.is_cpu and kernels.heights.requires_grad):
        return 0.0
    per_nat, shift, fits = kernels.keep("rounding", lambda: _rounding(kernels))
    absolute, allowed = accuracy.for_rounding
    if queries.coords.dtype == kernels.centres.dtype == torch.float32:
        shift = 0.0
    # The root of (per_nat - allowed) * depth + shift * sqrt(2 * depth) = absolute.
    excess = max(per_nat - allowed, 0.0)
    pace = shift + math.sqrt(shift**2 + 2 * excess * absolute)
    depth = 2 * (absolute / pace) ** 2 if pace else math.inf
    count, dim = kernels.centres.shape
    # Finding the queries that lie deeper would stall a device.
    needed = 2 * dim + math.log(count) if kernels.centres.is_cpu else math.inf
    return depth if fits and depth >= needed else 0.0


def _loops(kernels: Kernels, queries: Queries, dtype: torch.dtype) -> ModuleType:
    (count, dim), asked = kernels.centres.shape, len(queries.coords)
    like = kernels.keep(dtype, lambda: kernels.centres.new_empty(0, dtype=dtype))
    name, loops = choose_backend("local", like, count * asked * (20 + 3 * dim))
    report(name, "pairs", asked, count)
    return loops


def log_sums(kernels: Kernels, queries: Queries, accuracy: Accuracy) -> Tensor:
    def in_type(dtype: torch.dtype, some: Queries) -> Tensor:
        return _loops(kernels, some, dtype).log_sums(kernels, some, dtype, accuracy.prunable_share)

    wide, limit = kernels.heights.dtype, _float32_depth(kernels, queries, accuracy)
    sums = in_type(torch.float32 if limit else wide, queries)
    if limit and sums.is_cpu:
        beside = sums if queries.baseline is None else sums.maximum(queries.baseline)
        deep = (beside.numpy() < -min(limit, _DEEPEST_FLOAT32)).nonzero()[0]
        if len(deep):
            rows = torch.from_numpy(deep)
            sums[rows] = in_type(wide, queries.of_rows(rows))
    return sums


def log_densities(
    kernels: Kernels,
    queries: Queries,
    accuracy: Accuracy,
    result: torch.dtype,
    log_unit: Tensor,
    normaliser: float,
) -> Tensor | None:
    """``log_sums`` with all that comes before and after it, if a GPU's loops can do that at once."""
    if not (queries.coords.is_cuda and compiled_backend("local", queries.coords, 0)):
        return None
    dtype = torch.float32 if _float32_depth(kernels, queries, accuracy) else kernels.heights.dtype
    loops = _loops(kernels, queries, dtype)
    return loops.log_densities(kernels, queries, dtype, result, log_unit, normaliser)


def _type_for_moments(
    kernels: Kernels, queries: Queries, sums: Tensor, accuracy: Accuracy
) -> torch.dtype:
    limit = min(_float32_depth(kernels, queries, accuracy), _DEEPEST_FLOAT32)
    shallow = limit and (not sums.is_cpu or bool((sums > -limit).all()))
    return torch.float32 if shallow else kernels.heights.dtype


def gradients(
    kernels: Kernels,
    queries: Queries,
    sums: Tensor,
    upstream: Tensor,
    wanted: Sequence[bool],
    accuracy: Accuracy,
) -> list[Tensor]:
    dtype = _type_for_moments(kernels, queries, sums, accuracy)
    loops, found = _loops(kernels, queries, dtype), []
    if wanted[0]:
        slopes = loops.query_moments(kernels, queries, sums, dtype, accuracy.prunable_share, False)
        found.append(cast(slopes[0] * upstream[:, None], queries.coords.dtype))
    if any(wanted[1:]):
        assert isinstance(kernels.shapes, DenseShapes)
        mass, steps, products = loops.kernel_moments(kernels, queries, sums, dtype, upstream)
        centres = cast((steps[:, None] @ kernels.shapes.whitening)[:, 0], kernels.centres.dtype)
        each = (centres, mass, -products.tril(), torch.zeros_like(kernels.shapes.variances))
        found += [gradient for gradient, on in zip(each, wanted[1:], strict=True) if on]
    return found


def mean_shift(kernels: Kernels, queries: Queries, sums: Tensor, accuracy: Accuracy) -> Tensor:
    """The gradient, divided by the mean of the kernels' precisions under their shares."""
    dtype = _type_for_moments(kernels, queries, sums, accuracy)
    slopes, precisions = _loops(kernels, queries, dtype).query_moments(
        kernels, queries, sums, dtype, accuracy.prunable_share, True
    )
    return torch.linalg.solve_ex(precisions, slopes).result
