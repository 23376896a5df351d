"""Differentiable mean-shift steps, for use inside a network."""

from typing import Any

from torch import Tensor

from torchdensity._kernels.lookup import KernelLike
from torchdensity._model.mixture import batched_mixture
from torchdensity._runtime.arguments import ARRAYS, check_count, per_point, point_sets
from torchdensity._runtime.masks import fill_masked, masked_weights, read_mask, without_padding
from torchdensity._runtime.tables import labels_of, per_column
from torchdensity.modes.landscape import climbable_kernel
from torchdensity.modes.stepping import take_steps


def mean_shift(
    seeds: Any,
    data: Any,
    bandwidth: Any,
    kernel: KernelLike = "gaussian",
    weights: Any = None,
    *,
    steps: int = 10,
    bandwidth_type: str | None = None,
    mask: Any = None,
    query_mask: Any = None,
) -> Tensor:
    """The seeds (..., M, D) after a fixed number of mean-shift steps over ``data`` (..., N, D).

    Differentiable in the seeds, data, bandwidth and positive weights, without storing pairs. A seed with
    no data in its window stays where it is. For padded batches, ``mask`` (..., N) and ``query_mask``
    (..., M) are True for the real rows of the data and of the seeds; a masked seed's result is 0.

    >>> import torch
    >>> mean_shift(torch.tensor([[0.5]]), torch.tensor([[0.0], [0.2], [5.0]]), 1.0, "flat")
    tensor([[0.1000]])
    """
    if not isinstance(data, ARRAYS):
        bandwidth = per_column(bandwidth, labels_of(data), "bandwidth")
    seeds, data = point_sets(seeds, data, ("seeds", "data"))
    mask, query_mask = read_mask(mask, data), read_mask(query_mask, seeds, "query_mask")
    seeds, data = without_padding(seeds, query_mask), without_padding(data, mask)
    weights = masked_weights(per_point(weights, "weights", data), mask, data.dtype)
    if mask is not None and weights is not None:
        # A set that is all padding moves nothing, but must still have some weight.
        empty = ~mask.any(-1, keepdim=True)
        weights = weights + empty
    mixture, batch = batched_mixture(
        seeds, data, bandwidth, climbable_kernel(kernel), weights, bandwidth_type
    )
    points, steps = batch.fold_queries(seeds, 1), check_count(steps, "steps", least=0)
    points = batch.unfold(take_steps(mixture, points, steps) if points.numel() else points)
    return fill_masked(
        points if mask is None else seeds.where(empty[..., None], points), query_mask, 1
    )
