"""Launching the kernels that prepare or finish each query."""

from collections.abc import Sequence

import torch
import triton
from torch import Tensor

from torchdensity._engine.problem import empty_unit
from torchdensity._engine.triton import row_kernels
from torchdensity._engine.triton.layout import Launch, on_device_of

_LAUNCH = Launch(row_kernels.ROWS.value, 1, 4, 1)


def launch_by_rows(
    kernel: triton.JITFunction, like: Tensor, repeats: int, *arguments: object
) -> None:
    """With so many programs for each block of the rows (B, M, ...) of ``like``."""
    if programs := len(like) * triton.cdiv(like.shape[1], _LAUNCH.rows) * repeats:
        with on_device_of(like):
            kernel[(programs,)](*arguments, **_LAUNCH.options)


def _packed(values: Tensor | None) -> Tensor | None:
    return None if values is None else values.contiguous()


def merged(parts: Tensor) -> Tensor:
    """As ``merge_sums``."""
    splits, _, count, columns = parts.shape
    out, empty = parts.new_empty(parts.shape[1:]), empty_unit(parts.dtype)
    arguments = parts, parts.stride(), out, count, splits, columns, empty
    launch_by_rows(row_kernels.merge_kernel, out, columns - 1, *arguments)
    return out


def finished(
    parts: Tensor,
    query: Tensor,
    dtype: torch.dtype,
    normaliser: float,
    log_unit: Tensor | None,
    spoiled: Tensor | None = None,
    widths: Tensor | None = None,
    scale: Tensor | None = None,
    sums: Tensor | None = None,
) -> Tensor:
    """(B, M); see ``finish_kernel``."""
    batch, count, dim = query.shape
    out = query.new_empty(batch, count, dtype=dtype)
    launch_by_rows(
        *(row_kernels.finish_kernel, out, 1, query, query.stride()),
        *(widths, (0, 0) if widths is None else widths.stride(), scale),
        *(_packed(log_unit), _packed(spoiled), parts, sums, out, float(normaliser), count),
        *(parts.shape[1], dim, triton.next_power_of_2(dim), empty_unit(parts.dtype)),
    )
    return out


def whitened(points: Tensor, centre: Tensor, matrix: Tensor, dtype: torch.dtype) -> Tensor:
    """(B, M, D) points, about a float64 ``centre`` (B, 1, D)."""
    (_, count, dim), out = points.shape, points.new_empty(points.shape, dtype=dtype)
    given = points, points.stride(), centre.contiguous(), matrix, matrix.stride()
    launch_by_rows(row_kernels.whiten_kernel, out, dim, *given, out, count, dim)
    return out


def warped(
    points: Tensor, fields: Sequence[Tensor], walls: Tensor | None, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Of (1, M, D) points; see ``warp_kernel``."""
    (_, count, dim), out = points.shape, points.new_empty(points.shape, dtype=dtype)
    log_slopes = points.new_empty(1, count, dtype=torch.float64)
    given = points, points.stride()[1:], tuple(map(_packed, fields)), _packed(walls)
    launch_by_rows(row_kernels.warp_kernel, out, 1, *given, out, log_slopes, count, dim)
    return out, log_slopes
