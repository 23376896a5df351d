"""From a model's parts to the weighted mean's terms."""

import math

import torch
from torch import Tensor

from torchdensity._engine.problem import TOLERANCE, safe_range
from torchdensity._model.bandwidth import Bandwidth
from torchdensity._runtime.tensors import cast
from torchdensity._runtime.upstream import is_transformed


def relative_log_weights(weights: Tensor, dtype: torch.dtype) -> Tensor:
    """Logs of the weights over the largest, so that their unit costs no digits.

    A row of weight zero is absent: it gets no gradient.
    """
    absent = weights == 0
    logs = weights.masked_fill(absent, 1.0).log().masked_fill(absent, -math.inf)
    return cast(logs - logs.detach().amax(-1, keepdim=True).nan_to_num(0.0, 0.0, 0.0), dtype)


def on_own_axes(query: Tensor, data: Tensor, bandwidth: Bandwidth) -> tuple[Tensor, Tensor, Tensor]:
    """Both sets of points and the widths (B, 1) or (B, D), on axes along which the kernel lies.

    Turning rounds positions, so the points stay in the widest type unless that is seen to be harmless.
    """
    if not bandwidth.is_matrix:
        return query, data, bandwidth.factor
    dtype, centre = data.dtype, data.detach().median(1, keepdim=True).values.to(bandwidth.factor)
    query, data = bandwidth.whiten(query - centre), bandwidth.whiten(data - centre)
    readable = data.is_cpu and not is_transformed()
    if readable and data.detach().norm(dim=2).max() < safe_range(TOLERANCE[dtype], dtype):
        query, data = cast(query, dtype), cast(data, dtype)
    return query, data, data.new_ones(len(data), 1)


def row_numbers(data: Tensor) -> Tensor:
    """(B, N) ids, under which ``exclude`` finds its rows."""
    return torch.arange(data.shape[1], device=data.device).expand(len(data), -1)


def log_posterior(log_joint: Tensor, log_priors: Tensor) -> Tensor:
    """Bayes' rule over the last axis; where no class reaches a query, the priors answer."""
    return torch.where(
        (log_joint == -math.inf).all(-1, keepdim=True), log_priors, log_joint
    ).log_softmax(-1)
