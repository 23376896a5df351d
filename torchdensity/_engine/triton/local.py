"""Launching the Triton sums over kernels with a matrix each. ``torch/local.py`` says what they return."""

import torch
import triton
from torch import Tensor

from torchdensity._engine.local.shapes import Kernels, Queries
from torchdensity._engine.torch import local as in_torch
from torchdensity._engine.triton.layout import on_device_of, programs_wanted
from torchdensity._engine.triton.local_kernels import by_kernel_kernel, by_query_kernel
from torchdensity._engine.triton.rows import finished

_BLOCK = 128
_FEWEST_KERNELS = 16
_TILE_ELEMENTS = 1024


def _inputs(
    kernels: Kernels, queries: Queries, sums: Tensor | None, dtype: torch.dtype
) -> list[Tensor | None]:
    def packed() -> list[Tensor]:
        parts = kernels.centres, kernels.shapes[0], kernels.heights
        return [values.detach().to(dtype).contiguous() for values in parts]

    excluding = queries.ids is not None and kernels.ids is not None
    own_ids, ids = (
        x.contiguous() if excluding and x is not None else None for x in (queries.ids, kernels.ids)
    )
    coords = queries.coords.detach().to(dtype).contiguous()
    known = None if sums is None else sums.detach().to(dtype).contiguous()
    return [coords, own_ids, known, *kernels.keep(("triton", dtype), packed), ids]


def plan_by_query(
    kernels: Kernels, queries: Queries, sums: Tensor | None, dtype: torch.dtype
) -> tuple[tuple[int, int], list[object], Tensor]:
    """The grid, the arguments and the output. Few queries share the kernels out among programs."""
    (total, dim), count = kernels.centres.shape, len(queries.coords)
    blocks = triton.cdiv(count, _BLOCK)
    wanted = triton.cdiv(programs_wanted(queries.coords), max(blocks, 1))
    each = max(triton.cdiv(total, wanted), _FEWEST_KERNELS)
    splits = triton.cdiv(total, each)
    out = queries.coords.new_empty(splits, count, 2 if sums is None else 2 + dim, dtype=dtype)
    arguments = [*_inputs(kernels, queries, sums, dtype), out, count, total, each, dim, _BLOCK]
    return (blocks, splits), arguments, out


def plan_by_kernel(
    kernels: Kernels, queries: Queries, sums: Tensor, dtype: torch.dtype, upstream: Tensor
) -> tuple[tuple[int], list[object], list[Tensor]]:
    total, dim = kernels.centres.shape
    padded = max(triton.next_power_of_2(dim), 2)
    out = [sums.new_empty(total, *[dim] * axes, dtype=dtype) for axes in range(3)]
    inputs = *_inputs(kernels, queries, sums, dtype), upstream.detach().to(dtype).contiguous()
    sizes = len(sums), dim, padded, max(_TILE_ELEMENTS // padded**2, 1)
    return (total,), [*inputs, *out, *sizes], out


def _by_query(
    kernels: Kernels, queries: Queries, sums: Tensor | None, dtype: torch.dtype
) -> Tensor:
    grid, arguments, out = plan_by_query(kernels, queries, sums, dtype)
    if out.numel():
        with on_device_of(out):
            by_query_kernel[grid](*arguments)
    return out


def log_sums(kernels: Kernels, queries: Queries, dtype: torch.dtype, share: float) -> Tensor:
    return log_densities(kernels, queries, dtype, kernels.heights.dtype, None, 0.0)


def log_densities(
    kernels: Kernels,
    queries: Queries,
    dtype: torch.dtype,
    result: torch.dtype,
    log_unit: Tensor | None,
    normaliser: float,
) -> Tensor:
    """Log sums in a ``log_unit``, less the normaliser, at queries that need not be finite."""
    parts = _by_query(kernels, queries, None, dtype)
    return finished(parts[None], queries.coords[None], result, normaliser, log_unit)[0]


def query_moments(
    kernels: Kernels,
    queries: Queries,
    sums: Tensor,
    dtype: torch.dtype,
    share: float,
    with_precisions: bool,
) -> tuple[Tensor, Tensor]:
    if with_precisions:
        # A matrix for each query would not fit a thread's registers, and is one product in torch.
        return in_torch.query_moments(kernels, queries, sums, dtype, share, with_precisions)
    out = _by_query(kernels, queries, sums, dtype).sum(0, dtype=kernels.heights.dtype)
    return out[:, 2:] / out[:, 1:2].clamp_min(1e-30), sums[:0]


def kernel_moments(
    kernels: Kernels, queries: Queries, sums: Tensor, dtype: torch.dtype, upstream: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    grid, arguments, (mass, first, second) = plan_by_kernel(kernels, queries, sums, dtype, upstream)
    with on_device_of(sums):
        by_kernel_kernel[grid](*arguments)
    return mass.to(sums.dtype), first.to(sums.dtype), second.to(sums.dtype)
