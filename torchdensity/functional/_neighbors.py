"""Nearest neighbours, with differentiable distances."""

import math
from typing import Any

import torch
from torch import Tensor

from torchdensity._engine.nearest import nearest, unit_vectors
from torchdensity._kernels.radial import log_ball_volume, log_sphere_area
from torchdensity._runtime.arguments import (
    Batch,
    check_choice,
    check_count,
    point_sets,
    query_rows,
)
from torchdensity._runtime.upstream import in_forward_mode, in_func_transform

METRICS = ("euclidean", "cosine")
_CHUNK_ELEMENTS = 2**24


def check_neighbor_count(k: Any, name: str, available: int) -> int:
    count = check_count(k, name)
    if count > available:
        raise ValueError(
            f"{name} is {count}, but only {available} rows (n_samples) can be neighbours"
        )
    return count


def _chunk_distances(query: Tensor, data: Tensor, rows: Tensor, cosine: bool) -> Tensor:
    chosen = data[torch.arange(len(data), device=data.device)[:, None, None], rows]
    valid = query.isfinite().all(2, keepdim=True)
    if cosine:
        valid = valid & (query != 0).any(2, keepdim=True)
    # A bad row keeps its NaN to itself: its gradient must not reach the data.
    safe = torch.where(valid, query, 1.0)[:, :, None]
    if cosine:
        return torch.where(
            valid, (unit_vectors(chosen) - unit_vectors(safe)).square().sum(3) / 2, math.nan
        )
    difference = chosen - safe
    unit = difference.detach().abs().amax(3).clamp_min(torch.finfo(data.dtype).tiny)
    distances = (difference / unit[..., None]).norm(dim=3) * unit
    return torch.where(valid, distances, query.detach().abs().sum(2, keepdim=True))


def _is_traced() -> bool:
    return in_func_transform() or in_forward_mode()


def may_differentiate(query: Tensor, data: Tensor) -> bool:
    return (torch.is_grad_enabled() and (query.requires_grad or data.requires_grad)) or _is_traced()


def distances_to(query: Tensor, data: Tensor, rows: Tensor, cosine: bool) -> Tensor:
    """The distances to ``rows`` again, as part of the graph."""
    step = max(1, _CHUNK_ELEMENTS // (len(rows) * rows.shape[2] * query.shape[2]))
    if _is_traced() or query.shape[1] <= step:
        return _chunk_distances(query, data, rows, cosine)
    from torch.utils.checkpoint import checkpoint

    chunks = zip(query.split(step, 1), rows.split(step, 1), strict=True)
    return torch.cat(
        [checkpoint(_chunk_distances, q, data, r, cosine, use_reentrant=False) for q, r in chunks],
        1,
    )


def knn(
    query: Any, data: Any, k: int, *, metric: str = "euclidean", exclude: Any = None
) -> tuple[Tensor, Tensor]:
    """Distances and row numbers (..., M, k) of each query's nearest rows of ``data``, nearest first.

    Args:
        query: (..., M, D). A row with NaN gets NaN distances.
        data: (..., N, D).
        metric: "euclidean", or "cosine" for one minus the cosine of the angle.
        exclude: (..., M), a row of ``data`` that each query may not have as a neighbour.

    >>> knn(torch.tensor([[2.5]]), torch.tensor([[0.0], [1.0], [3.0]]), 2)
    (tensor([[0.5000, 1.5000]]), tensor([[2, 1]]))
    """
    query, data = point_sets(query, data)
    check_choice(metric, METRICS, "metric")
    k = check_neighbor_count(k, "k", data.shape[-2] - (exclude is not None))
    batch, cosine = Batch(query, (data, 2)), metric == "cosine"
    exclude = query_rows(exclude, query, data, batch)
    query, data = batch.fold_queries(query, 1), batch.fold(data, 2)
    distances, rows = nearest(query, data, k, exclude, cosine)
    if may_differentiate(query, data):
        distances = distances_to(query, data, rows, cosine)
    return batch.unfold(distances), batch.unfold(rows)


def log_volume_within(distance: Tensor, dim: int, cosine: bool) -> Tensor:
    """Of the ball of that radius, or of the unit sphere's cap of that cosine distance."""
    if not cosine:
        return dim * distance.log() + log_ball_volume(dim)
    # The cap's share of the sphere is the incomplete beta function I_x(a, a), by its series below 1/2.
    a, x = (dim - 1) / 2, (distance / 2).clamp_max(1 - torch.finfo(distance.dtype).eps)
    small = torch.where(x <= 0.5, x, 1 - x)
    series = torch.ones_like(small)
    for n in range(int(60 + 13 * math.sqrt(a)), -1, -1):
        series = 1 + series * small * ((2 * a + n) / (a + 1 + n))
    constant = math.lgamma(2 * a) - 2 * math.lgamma(a) - math.log(a)
    log_share = a * (small * (1 - small)).log() + series.log() + constant
    return torch.where(x <= 0.5, log_share, (-log_share.exp()).log1p()) + log_sphere_area(dim)
