"""Mean-shift steps that gradients pass through."""

import torch
from torch import Tensor

from torchdensity._engine.mean import kernel_means
from torchdensity._engine.mean_job import Terms
from torchdensity._model.mixture import Mixture
from torchdensity._model.smoothing import OwnAxes, relative_log_weights
from torchdensity._runtime.tensors import cast

# Climbing each of these is taking the mean under the kernel beside it.
_SHADOWS = {
    "gaussian": "gaussian",
    "epanechnikov": "tophat",
    "biweight": "epanechnikov",
    "triweight": "biweight",
}


def take_steps(mixture: Mixture, points: Tensor, count: int) -> Tensor:
    """From (B, M, D) points.

    The weighted mean has fused gradients, but its value is only accurate beside the data's whole
    extent. So it gives the gradients, and the value comes from sums of differences.
    """
    bandwidth, data, weights = mixture.bandwidth, mixture.centres, mixture.weights
    inputs = (points, data, bandwidth.factor, weights)
    training = torch.is_grad_enabled() and any(v is not None and v.requires_grad for v in inputs)
    if not training or mixture.kernel not in _SHADOWS:
        for _ in range(count):
            points = points + bandwidth.unwhiten(mixture.shift(points))
        return points
    axes = OwnAxes(data, bandwidth)
    dtype = axes.data.dtype
    values = cast(data - data.detach().mean(1, keepdim=True), dtype)
    log_weights = None if weights is None else relative_log_weights(weights, dtype)
    for _ in range(count):
        finite = points.isfinite().all(2, keepdim=True)
        query = axes(torch.where(finite, points, data[:, :1].detach()))
        terms = Terms(query, axes.data, axes.widths, values=values, log_weights=log_weights)
        log_sums, means = kernel_means(terms, _SHADOWS[mixture.kernel])
        with torch.no_grad():
            moved = (points + bandwidth.unwhiten(mixture.shift(points))).detach()
        moved = moved + cast(means - means.detach(), moved.dtype)
        points = torch.where(finite & (log_sums != -torch.inf), moved, points)
    return points
