"""The edge of a radius search. The loops reach a little too far; pairs near it are measured again."""

import torch
from torch import Tensor

from torchdensity._engine.metric import Metric
from torchdensity._engine.problem import TAIL_TOLERANCE
from torchdensity._engine.search import Neighborhoods
from torchdensity._runtime.tensors import widest_float

_REMEASURED_ELEMENTS = 2**22


def edge_margin(dtype: torch.dtype) -> float:
    """More than the loops' relative error in a distance."""
    return TAIL_TOLERANCE[dtype]


def _plain_distance(metric: Metric, left: Tensor, right: Tensor) -> Tensor:
    """Scaled only by a power of two, so that whole numbers give the distance that they should."""
    if metric.cosine:
        return metric.between(left, right)
    difference = left - right
    unit = difference.abs().amax(1).log2().floor().nan_to_num(neginf=0.0).exp2()
    distance = torch.linalg.vector_norm(difference / unit[:, None], metric.order, dim=1) * unit
    return distance.where(distance.isfinite(), metric.between(left, right))


def settle_edge(
    found: Neighborhoods, query: Tensor, data: Tensor, radius: Tensor, metric: Metric
) -> Neighborhoods:
    """For queries (B, M, D), data (B, N, D) and radii (B, M)."""
    radius = radius.flatten()
    inner = radius * (1 - edge_margin(query.dtype))
    inner = inner[0] if (inner == inner[0]).all() else inner[found.owners()]
    if not len(doubtful := (found.distances > inner).nonzero()[:, 0]):
        return found
    owners = torch.searchsorted(found.counts.flatten().cumsum(0), doubtful, right=True)
    wide, step = widest_float(query.device), max(1, _REMEASURED_ELEMENTS // query.shape[2])
    for pairs, owner in zip(doubtful.split(step), owners.split(step), strict=True):
        points = data[owner // query.shape[1], found.rows[pairs]].to(wide)
        again = _plain_distance(metric, query.flatten(0, 1)[owner].to(wide), points)
        found.distances[pairs] = again.to(query.dtype)
    outside = doubtful[found.distances[doubtful] > radius[owners]]
    if not len(outside):
        return found
    return found.without(torch.zeros_like(found.rows, dtype=torch.bool).index_fill_(0, outside, 1))
