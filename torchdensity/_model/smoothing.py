"""From a model's parts to the weighted mean's terms."""

import math

import torch
from torch import Tensor

from torchdensity._engine.problem import TOLERANCE, safe_range
from torchdensity._model.bandwidth import Bandwidth
from torchdensity._runtime.medians import median_along
from torchdensity._runtime.tensors import cast
from torchdensity._runtime.upstream import is_transformed


def relative_log_weights(weights: Tensor, dtype: torch.dtype) -> Tensor:
    """Logs of the weights over the largest, so that their unit costs no digits.

    A row of weight zero is absent: it gets no gradient.
    """
    absent = weights == 0
    logs = weights.masked_fill(absent, 1.0).log().masked_fill(absent, -math.inf)
    return cast(logs - logs.detach().amax(-1, keepdim=True).nan_to_num(0.0, 0.0, 0.0), dtype)


class OwnAxes:
    """The axes along which a kernel lies: ``data`` on them, its ``widths``, and the map for queries.

    Turning rounds positions, so points stay in the widest type unless that is seen to be harmless.
    """

    def __init__(self, data: Tensor, bandwidth: Bandwidth) -> None:
        self.bandwidth, self.data, self.widths = bandwidth, data, bandwidth.factor
        if bandwidth.is_matrix:
            self.centre = median_along(data.detach(), 1, keepdim=True).to(bandwidth.factor)
            self.data, self.widths = (
                bandwidth.whiten(data - self.centre),
                data.new_ones(len(data), 1),
            )
            limit = safe_range(TOLERANCE[data.dtype], data.dtype)
            if (
                data.is_cpu
                and not is_transformed()
                and self.data.detach().norm(dim=2).max() < limit
            ):
                self.data = cast(self.data, data.dtype)

    def __call__(self, query: Tensor) -> Tensor:
        if not self.bandwidth.is_matrix:
            return query
        return cast(self.bandwidth.whiten(query - self.centre), self.data.dtype)


def row_numbers(data: Tensor) -> Tensor:
    """(B, N) ids, under which ``exclude`` finds its rows."""
    return torch.arange(data.shape[1], device=data.device).expand(len(data), -1)


def log_posterior(log_joint: Tensor, log_priors: Tensor, noise: float = 0.0) -> Tensor:
    """Bayes' rule over the last axis; where no class reaches a query, the priors answer.

    A share ``noise`` of all labels is taken to be drawn from the priors, whatever the query.
    """
    unreached = log_joint.detach().amax(-1, keepdim=True) == -math.inf
    if not unreached.is_cpu or is_transformed() or unreached.any():
        log_joint = torch.where(unreached, log_priors, log_joint)
    if not noise:
        return log_joint.log_softmax(-1)
    floor = noise * log_priors.exp()
    # A class of no weight is kept clear of log(0), whose gradient would be NaN.
    mixed = torch.add(floor + (floor == 0), log_joint.softmax(-1), alpha=1 - noise)
    return mixed.log_().masked_fill_(floor == 0, -math.inf)
