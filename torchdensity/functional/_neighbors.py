"""Nearest neighbours and neighbours within a radius, with differentiable distances."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdensity._engine.index import Index
from torchdensity._engine.metric import Metric
from torchdensity._engine.nearest import nearest
from torchdensity._engine.search import Neighborhoods
from torchdensity._model.neighbors import (
    check_neighbor_count,
    distances_to,
    may_differentiate,
    read_metric,
    read_radius,
    with_gradients,
)
from torchdensity._runtime.arguments import Batch, nan_if_no_such_row, point_sets, query_rows
from torchdensity._runtime.masks import fill_masked, read_mask, without_padding
from torchdensity._runtime.tensors import check_points


class _Sets(NamedTuple):
    """A call's arguments with one batch axis, and with real rows in place of any padding."""

    batch: Batch
    query: Tensor
    data: Tensor
    exclude: Tensor | None
    mask: Tensor | None
    query_mask: Tensor | None


def _read_sets(
    query: Any, data: Any, metric: Metric, exclude: Any, mask: Any, query_mask: Any
) -> _Sets:
    query, data = point_sets(query, data)
    mask, query_mask = read_mask(mask, data), read_mask(query_mask, query, "query_mask")
    query, data = without_padding(query, query_mask), without_padding(data, mask)
    if mask is not None and metric.cosine:
        data = torch.where(mask[..., None], data, 1.0)  # A set with no real row is all zeros.
    batch = Batch(query, (data, 2))
    return _Sets(
        batch,
        batch.fold_queries(query, 1),
        batch.fold(data, 2),
        query_rows(exclude, query, data, batch),
        batch.fold_optional(mask),
        None if query_mask is None else batch.fold_queries(query_mask, 0),
    )


def _nearest_real_rows(sets: _Sets, mask: Tensor, k: int, metric: Metric) -> tuple[Tensor, Tensor]:
    """Distances and rows (B, M, k); inf and -1 where a set has no more real rows."""
    padding = sets.query.new_zeros(sets.query.shape[:2], dtype=torch.long)
    spare = sets.exclude is not None
    distances, rows = nearest(
        sets.query,
        sets.data,
        k + spare,
        padding,
        metric.cosine,
        order=metric.order,
        ids=mask.long(),
    )
    real = mask.sum(1)[:, None, None]
    absent = torch.arange(k + spare, device=rows.device) >= real
    distances = distances.masked_fill(absent & ~distances.isnan(), math.inf)
    rows = rows.masked_fill(absent, -1)
    if sets.exclude is None:
        return distances, rows
    passed = (rows == sets.exclude[..., None]).cumsum(2)[..., :k] > 0
    return (
        torch.where(passed, distances[..., 1:], distances[..., :k]),
        torch.where(passed, rows[..., 1:], rows[..., :k]),
    )


def knn(
    query: Any,
    data: Any,
    k: int,
    *,
    metric: str = "minkowski",
    p: float = 2,
    exclude: Any = None,
    mask: Any = None,
    query_mask: Any = None,
) -> tuple[Tensor, Tensor]:
    """Distances and row numbers (..., M, k) of each query's nearest rows of ``data``, nearest first.

    Args:
        query: (..., M, D). A row with NaN gets NaN distances.
        data: (..., N, D). NaN or infinity in a set makes all its distances NaN.
        metric: "minkowski" for (sum |q - x|^p)^(1/p), which by default is "euclidean";
            "manhattan"; "chebyshev"; or "cosine" for one minus the cosine of the angle.
        exclude: (..., M), a row of ``data`` that each query may not have as a neighbour.
        mask: (..., N), True for the real rows. Where they are fewer than k, the missing
            neighbours have distance inf and row -1.
        query_mask: (..., M), True for the real queries; the others get zeros.

    >>> knn(torch.tensor([[2.5]]), torch.tensor([[0.0], [1.0], [3.0]]), 2)
    (tensor([[0.5000, 1.5000]]), tensor([[2, 1]]))
    """
    measure = read_metric(metric, p)
    sets = _read_sets(query, data, measure, exclude, mask, query_mask)
    query, data = sets.query, sets.data
    k = check_neighbor_count(k, "k", data.shape[1] - (exclude is not None))
    if sets.mask is None:
        distances, rows = nearest(query, data, k, sets.exclude, measure.cosine, order=measure.order)
    else:
        distances, rows = _nearest_real_rows(sets, sets.mask, k, measure)
    if may_differentiate(query, data):
        again = distances_to(query, data, rows, measure)
        # Data that is not finite must spoil the gradients too, whichever rows were found.
        again = again * torch.where(distances.isnan(), distances, 1.0)
        distances = again if sets.mask is None else torch.where(rows < 0, distances, again)
    distances, rows = (fill_masked(part, sets.query_mask, 1) for part in (distances, rows))
    distances = nan_if_no_such_row(sets.batch.unfold(distances), exclude, data.shape[1], 1)
    return distances, sets.batch.unfold(rows)


def radius_neighbors(
    query: Any,
    data: Any,
    radius: Any,
    *,
    metric: str = "minkowski",
    p: float = 2,
    exclude: Any = None,
    sort_results: bool = False,
    mask: Any = None,
    query_mask: Any = None,
) -> Neighborhoods:
    """The rows of ``data`` no further than ``radius`` from each query.

    Returns ``(distances, rows, counts)``. The first two hold the first query's neighbours, then the
    second's, and so on through the batch; ``counts`` (..., M) says how many each query has. A query
    that is masked or not finite has none.

    Args:
        radius: a number, or (..., M) for each query.
        sort_results: put each query's neighbours in order of distance.

    The other arguments are as for :func:`knn`.

    >>> found = radius_neighbors([[0.0], [2.5]], [[0.0], [1.0], [3.0]], 1, sort_results=True)
    >>> found.rows.split(found.counts.tolist())
    (tensor([0, 1]), tensor([2]))
    """
    measure = read_metric(metric, p)
    sets = _read_sets(query, data, measure, exclude, mask, query_mask)
    query, data, batch = sets.query, sets.data, sets.batch
    shape = (*batch.shape, batch.rows)
    real = None if sets.query_mask is None else sets.query_mask.reshape(shape)
    radii = read_radius(radius, shape, query, real).reshape(query.shape[:2])
    check_points(data, "data")
    if sets.mask is None:
        found = Index(data, measure).within(query, radii, sets.exclude)
    else:
        padding = torch.zeros_like(radii, dtype=torch.long)
        found = Index(data, measure, sets.mask.long()).within(query, radii, padding)
        if sets.exclude is not None:
            found = found.without(found.rows == sets.exclude.flatten()[found.owners()])
    found = found.in_order_of_distance() if sort_results else found
    found = with_gradients(found, query, data, measure)
    return found._replace(counts=batch.unfold(found.counts))
