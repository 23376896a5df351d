"""The kernel density of given points."""

from typing import Any

from torch import Tensor

from torchdensity._kernels.lookup import KernelLike
from torchdensity._model.mixture import batched_mixture
from torchdensity._runtime.arguments import (
    ARRAYS,
    nan_if_no_such_row,
    per_point,
    point_sets,
    query_rows,
)
from torchdensity._runtime.masks import fill_masked, masked_weights, read_mask, without_padding
from torchdensity._runtime.tables import labels_of, per_column


def kde_log_prob(
    query: Any,
    data: Any,
    bandwidth: Any,
    kernel: KernelLike = "gaussian",
    weights: Any = None,
    *,
    bandwidth_type: str | None = None,
    scales: Any = None,
    exclude: Any = None,
    rtol: float | None = None,
    mask: Any = None,
    query_mask: Any = None,
) -> Tensor:
    """Log kernel density of ``data`` at ``query``, differentiable in every float argument.

    p(x) = sum_n w_n k((x - x_n) / h) / (h^D sum_n w_n)

    Args:
        query: (..., M, D). A row with NaN scores NaN.
        data: (..., N, D). NaN or infinity in it makes its scores and their gradients NaN.
        bandwidth: a number, a (D,) vector, or a (D, D) matrix on the scale of a covariance.
        kernel: a name, or a function from radii to the unnormalised kernel.
        weights: (..., N), non-negative.
        bandwidth_type: "scalar", "diagonal" or "full"; needed when ``bandwidth`` has batch axes.
        scales: (..., N), each point's multiple of the bandwidth.
        exclude: (..., M), the row of ``data`` to leave out for each query.
        rtol: the allowed error in log density near the data.
        mask: (..., N), True for the real rows of padded data. The others may hold anything.
        query_mask: (..., M), likewise; a masked query scores 0.

    Returns:
        (..., M) log densities.

    >>> import torch
    >>> kde_log_prob(torch.tensor([[2.0]]), torch.tensor([[0.0], [1.0], [3.0]]), 1.0)
    tensor([-1.7186])
    """
    if not isinstance(data, ARRAYS):
        bandwidth = per_column(bandwidth, labels_of(data), "bandwidth")
    query, data = point_sets(query, data)
    mask, query_mask = read_mask(mask, data), read_mask(query_mask, query, "query_mask")
    if mask is not None:
        weights = masked_weights(per_point(weights, "weights", data), mask, data.dtype)
        # An element of the batch that is all padding has no density; it scores 0.
        empty = ~mask.any(-1, keepdim=True)
        weights, query_mask = weights + empty, ~empty if query_mask is None else query_mask & ~empty
        if (scales := per_point(scales, "scales", data)) is not None:
            scales = fill_masked(scales, mask, fill=1)
        data, query_mask = (
            without_padding(data, mask),
            query_mask.expand(*query_mask.shape[:-1], query.shape[-2]),
        )
    query = without_padding(query, query_mask)
    mixture, batch = batched_mixture(
        query, data, bandwidth, kernel, weights, bandwidth_type, scales, rtol
    )
    rows = query_rows(exclude, query, data, batch)
    value = batch.unfold(mixture.log_prob(batch.fold_queries(query, 1), rows))
    return fill_masked(nan_if_no_such_row(value, exclude, data.shape[-2]), query_mask)
