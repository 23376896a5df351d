"""What every neighbour method needs beside the search: its metric, and distances that differentiate."""

import math
import numbers

import torch
from torch import Tensor

from torchdensity._engine.metric import COSINE, Metric
from torchdensity._engine.search import Neighborhoods
from torchdensity._runtime.arguments import check_choice, check_count
from torchdensity._runtime.masks import fill_masked
from torchdensity._runtime.tensors import as_float_tensor
from torchdensity._runtime.upstream import in_forward_mode, in_func_transform

_ORDERS = {"euclidean": 2.0, "manhattan": 1.0, "chebyshev": math.inf}
_ORDERS |= {"l2": 2.0, "l1": 1.0, "cityblock": 1.0, "infinity": math.inf}
METRICS = ("minkowski", "cosine", *_ORDERS)
_CHUNK_ELEMENTS = 2**24


def read_metric(name: str, p: object = 2) -> Metric:
    """As in scikit-learn, only "minkowski" looks at ``p``."""
    check_choice(name, METRICS, "metric")
    if name != "minkowski":
        return COSINE if name == "cosine" else Metric(_ORDERS[name])
    if isinstance(p, bool) or not isinstance(p, numbers.Real) or not float(p) >= 1:
        raise ValueError(f"p must be a number from 1 to infinity, got {p!r}")
    return Metric(float(p))


def check_neighbor_count(k: object, name: str, available: int) -> int:
    count = k if type(k) is int and k > 0 else check_count(k, name)
    if count > available:
        raise ValueError(
            f"{name} is {count}, but only {available} rows can be neighbours (n_samples = {available})"
        )
    return count


def read_radius(
    radius: object, shape: tuple[int, ...], like: Tensor, real: Tensor | None = None
) -> Tensor:
    """One for each query of that shape; -1, which holds nothing, for those that are not ``real``."""
    radii = as_float_tensor(radius, "radius", like.device).detach()
    try:
        radii = radii.expand(shape)
    except RuntimeError:
        raise ValueError(
            f"radius must be a number or have shape {shape}, got {tuple(radii.shape)}"
        ) from None
    if not (fill_masked(radii, real) >= 0).all():
        raise ValueError("radius must be zero or more, and not NaN")
    return fill_masked(radii, real, fill=-1).to(like.dtype)


def _is_traced() -> bool:
    return in_func_transform() or in_forward_mode()


def may_differentiate(query: Tensor, data: Tensor) -> bool:
    return ((query.requires_grad or data.requires_grad) and torch.is_grad_enabled()) or _is_traced()


def _chunk_distances(query: Tensor, data: Tensor, rows: Tensor, metric: Metric) -> Tensor:
    chosen = data[torch.arange(data.shape[0], device=data.device)[:, None, None], rows]
    valid = query.isfinite().all(2, keepdim=True)
    if metric.cosine:
        valid = valid & (query != 0).any(2, keepdim=True)
    # A bad row keeps its NaN to itself: its gradient must not reach the data.
    distances = metric.between(chosen, torch.where(valid, query, 1.0)[:, :, None])
    flaw = math.nan if metric.cosine else query.detach().abs().sum(2, keepdim=True)
    return torch.where(valid, distances, flaw)


def distances_to(query: Tensor, data: Tensor, rows: Tensor, metric: Metric) -> Tensor:
    """The distances from queries (B, M, D) to their ``rows`` (B, M, k) again, as part of the graph."""
    if _is_traced() or torch.compiler.is_exporting():
        return _chunk_distances(query, data, rows, metric)
    step = max(1, _CHUNK_ELEMENTS // max(1, len(rows) * rows.shape[2] * query.shape[2]))
    if query.shape[1] <= step:
        return _chunk_distances(query, data, rows, metric)
    from torch.utils.checkpoint import checkpoint

    chunks = zip(query.split(step, 1), rows.split(step, 1), strict=True)
    return torch.cat(
        [checkpoint(_chunk_distances, q, data, r, metric, use_reentrant=False) for q, r in chunks],
        1,
    )


def _pair_distances(
    query: Tensor, data: Tensor, owners: Tensor, rows: Tensor, metric: Metric
) -> Tensor:
    return metric.between(data[owners // query.shape[1], rows], query.flatten(0, 1)[owners])


def with_gradients(
    found: Neighborhoods, query: Tensor, data: Tensor, metric: Metric
) -> Neighborhoods:
    """The same pairs of queries (B, M, D) and data (B, N, D), their distances part of the graph."""
    if not may_differentiate(query, data):
        return found
    from torch.utils.checkpoint import checkpoint

    step = max(1, _CHUNK_ELEMENTS // query.shape[2])
    parts = [
        checkpoint(_pair_distances, query, data, owners, rows, metric, use_reentrant=False)
        for owners, rows in zip(found.owners().split(step), found.rows.split(step), strict=True)
    ]
    return found._replace(distances=torch.cat(parts))
