"""The kernel density of given points."""

from typing import Any

from torch import Tensor

from torchdensity._kernels.lookup import KernelLike
from torchdensity._model.mixture import batched_mixture
from torchdensity._runtime.arguments import point_sets, query_rows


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
) -> Tensor:
    """Log kernel density of ``data`` at ``query``, differentiable in every float argument.

    p(x) = sum_n w_n k((x - x_n) / h) / (h^D sum_n w_n)

    Args:
        query: (..., M, D). A row with NaN scores NaN.
        data: (..., N, D).
        bandwidth: a number, a (D,) vector, or a (D, D) matrix on the scale of a covariance.
        kernel: a name, or a function from radii to the unnormalised kernel.
        weights: (..., N), non-negative.
        bandwidth_type: "scalar", "diagonal" or "full"; needed when ``bandwidth`` has batch axes.
        scales: (..., N), each point's multiple of the bandwidth.
        exclude: (..., M), the row of ``data`` to leave out for each query.
        rtol: the allowed error in log density near the data.

    Returns:
        (..., M) log densities.

    >>> import torch
    >>> kde_log_prob(torch.tensor([[2.0]]), torch.tensor([[0.0], [1.0], [3.0]]), 1.0)
    tensor([-1.7186])
    """
    query, data = point_sets(query, data)
    mixture, batch = batched_mixture(
        query, data, bandwidth, kernel, weights, bandwidth_type, scales, rtol
    )
    exclude = query_rows(exclude, query, data, batch)
    return batch.unfold(mixture.log_prob(batch.fold_queries(query, 1), exclude))
