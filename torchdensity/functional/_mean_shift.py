"""Differentiable mean-shift steps, for use inside a network."""

from typing import Any

from torch import Tensor

from torchdensity._kernels.lookup import KernelLike
from torchdensity._model.mixture import batched_mixture
from torchdensity._runtime.arguments import check_count, point_sets
from torchdensity.modes.steps import climbable_kernel


def mean_shift(
    seeds: Any,
    data: Any,
    bandwidth: Any,
    kernel: KernelLike = "gaussian",
    weights: Any = None,
    *,
    steps: int = 10,
    bandwidth_type: str | None = None,
) -> Tensor:
    """The seeds (..., M, D) after a fixed number of mean-shift steps over ``data`` (..., N, D).

    Differentiable in the seeds, data, bandwidth and weights, without storing the pairs. A seed with
    no data in its window stays where it is.

    >>> import torch
    >>> mean_shift(torch.tensor([[0.5]]), torch.tensor([[0.0], [0.2], [5.0]]), 1.0, "flat")
    tensor([[0.1000]])
    """
    seeds, data = point_sets(seeds, data, ("seeds", "data"))
    mixture, batch = batched_mixture(
        seeds, data, bandwidth, climbable_kernel(kernel), weights, bandwidth_type
    )
    points = batch.fold_queries(seeds, 1)
    for _ in range(check_count(steps, "steps", least=0) if points.numel() else 0):
        points = points + mixture.bandwidth.unwhiten(mixture.shift(points))
    return batch.unfold(points)
