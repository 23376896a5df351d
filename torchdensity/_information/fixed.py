"""The estimates under a given bandwidth: means of Gaussian kernel densities."""

from typing import Any

import torch
from torch import Tensor

from torchdensity._information.rows import Rows
from torchdensity._model.bandwidth import BANDWIDTH_TYPES, read_bandwidth
from torchdensity._model.mixture import batched_mixture
from torchdensity._runtime.arguments import ARRAYS
from torchdensity._runtime.tables import labels_of, per_column
from torchdensity._runtime.tensors import cast


def given_bandwidth(
    bandwidth: Any, kind: str | None, rows: Rows, *tables: Any
) -> tuple[Tensor, str] | None:
    """If it has labels, they are matched to those of the ``tables`` that ``rows`` was read from."""
    if bandwidth is not None:
        labels = [None if isinstance(table, ARRAYS) else labels_of(table) for table in tables]
        if all(labels):
            bandwidth = per_column(
                bandwidth, [v for part in labels for v in part or ()], "bandwidth"
            )
        return read_bandwidth(bandwidth, kind, rows.points)
    if kind is not None:
        raise ValueError("bandwidth_type describes a bandwidth; give one, or leave both out")
    return None


def _mean_log_density(query: Rows, data: Rows, bandwidth: Tensor, kind: str) -> Tensor:
    """Of a sample under itself, each row is left out of its own density."""
    mixture, batch = batched_mixture(
        query.points, data.points, bandwidth, "gaussian", data.weights, kind
    )
    own = None
    if query is data:
        own = batch.fold_queries(torch.arange(data.points.shape[-2], device=bandwidth.device), 0)
    values = batch.unfold(mixture.log_prob(batch.fold_queries(query.points, 1), own))
    if query.weights is None:
        return values.mean(-1)
    return cast((values * query.weights).sum(-1) / query.weights.sum(-1), values.dtype)


def kernel_entropy(rows: Rows, bandwidth: Tensor, kind: str) -> Tensor:
    return -_mean_log_density(rows, rows, bandwidth, kind)


def kernel_divergence(p: Rows, q: Rows, bandwidth: Tensor, kind: str) -> Tensor:
    return _mean_log_density(p, p, bandwidth, kind) - _mean_log_density(p, q, bandwidth, kind)


def kernel_information(joint: Rows, split: int, bandwidth: Tensor, kind: str) -> Tensor:
    """The marginals are those of the joint estimate, so most of the smoothing bias cancels."""
    total = _mean_log_density(joint, joint, bandwidth, kind)
    for axes in (slice(split), slice(split, None)):
        own = bandwidth[(..., *[axes] * BANDWIDTH_TYPES.index(kind))]
        side = joint._replace(points=joint.points[..., axes])
        total = total - _mean_log_density(side, side, own, kind)
    return total
