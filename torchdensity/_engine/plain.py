"""The log kernel sum in ordinary differentiable operations: slow, but right under any transform."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchdensity._engine.operands import Operands
from torchdensity._kernels.formulas import Kernel

_CHUNK_ELEMENTS = 2**21


def query_chunks(operands: Operands) -> Iterator[tuple[slice, Operands]]:
    step = max(1, _CHUNK_ELEMENTS // operands.data.numel())
    for start in range(0, max(operands.query.shape[1], 1), step):
        rows, ids = slice(start, start + step), operands.query_ids
        chunk_ids = None if ids is None else ids[:, rows]
        yield rows, operands._replace(query=operands.query[:, rows], query_ids=chunk_ids)


def _terms(operands: Operands, kernel: Kernel) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Every pair's displacement, r2 and weighted exp(exponent), and the log unit of the last.

    All are stored, so callers pass one chunk of queries at a time.
    """
    query, data, metric, weights, scales, query_ids, data_ids = operands
    finite = query.isfinite().all(2)
    u = data[:, None] - torch.where(finite[..., None], query, 0.0)[:, :, None]
    if metric.ndim == 3:
        u = (u.to(metric.dtype) @ metric.mT[:, None]).to(u.dtype)
    else:
        u = u / metric.to(u.dtype)[:, None, None]
    r2 = u.square().amax(3) if kernel.max_norm else u.square().sum(3)
    if scales is not None:
        r2 = r2 / scales.to(r2.dtype).square()[:, None]
    counted = (r2 <= kernel.edge(r2.dtype)) & finite[..., None]
    if query_ids is not None and data_ids is not None:
        counted = counted & (query_ids[..., None] != data_ids[:, None])
    r2 = torch.where(counted, r2, 0.0)
    term = torch.zeros_like(r2) + kernel.exponent(r2)
    if scales is not None:
        term = term - data.shape[2] * scales.log()[:, None]
    term = torch.where(counted, term, -math.inf)

    # Weights multiply rather than add their logarithm, so that a zero weight keeps its gradient.
    weighted = term if weights is None else term + weights.log()[:, None]
    unit = weighted.detach().amax(2, keepdim=True).nan_to_num(neginf=0.0)
    size = (term - unit).clamp_max(math.log(torch.finfo(unit.dtype).max) - 1).exp()
    return u, r2, size if weights is None else size * weights[:, None], unit[..., 0]


def plain_log_sum(operands: Operands, kernel: Kernel) -> Tensor:
    _, r2, size, unit = _terms(operands, kernel)
    total = (size * kernel.shape(r2)).sum(2)
    value = torch.where(total > 0, torch.where(total > 0, total, 1.0).log() + unit, -math.inf)
    return torch.where(operands.query.isnan().any(2), math.nan, value)


def plain_shift(operands: Operands, kernel: Kernel) -> Tensor:
    """The mean-shift step, in bandwidths."""
    u, r2, size, _ = _terms(operands, kernel)
    slope = size * kernel.slope(r2)
    total = slope.sum(2, keepdim=True)
    return ((slope[..., None] * u).sum(2) / torch.where(total > 0, total, 1.0)).to(u.dtype)
