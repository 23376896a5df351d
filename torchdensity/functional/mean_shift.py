"""Mean-shift steps: the exact fused one, and a differentiable one for use inside a network."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdensity.functional.arguments import check_count, point_sets
from torchdensity.functional.density import Mixture, batched_mixture
from torchdensity.kernel_lookup import KernelLike, kernel_name
from torchdensity.pairwise.planner import Options, local_sums
from torchdensity.pairwise.problem import FIRST, LOG_UNIT, SLOPE, TOTAL
from torchdensity.pairwise.recompute import differentiable_by
from torchdensity.pairwise.reference import plain_shift

_NO_GRADIENT = {
    "tophat": "flat",
    "parzen": "flat",
    "linear": "epanechnikov",
    "exponential": "logistic",
}


def climbable_kernel(kernel: KernelLike) -> KernelLike:
    """The kernel whose density is climbed; the flat window climbs the Epanechnikov's."""
    if isinstance(kernel, str) and kernel == "flat":
        return "epanechnikov"
    if (name := kernel_name(kernel)) in _NO_GRADIENT:
        raise ValueError(
            f"kernel: {kernel!r} has no usable gradient to climb; use {_NO_GRADIENT[name]!r}"
        )
    return kernel


def in_data_units(steps: Tensor, factor: Tensor) -> Tensor:
    """(B, M, D) steps in bandwidths, as displacements."""
    if factor.ndim == 3:
        return (steps.to(factor.dtype) @ factor.mT).to(steps.dtype)
    return steps * factor[:, None].to(steps.dtype)


class Shift(NamedTuple):
    step: Tensor  # (M, D), in bandwidths
    log_density: Tensor  # (M,), up to a constant
    log_window: Tensor  # (M,): for the flat window, twice the weight inside it


def shift_at(mixture: Mixture, points: Tensor) -> Shift:
    sums = mixture.local_sums(points[None])[0]
    unit, slope = sums[:, LOG_UNIT], sums[:, SLOPE]
    step = sums[:, FIRST:] * slope.reciprocal().nan_to_num_(posinf=0.0)[:, None]
    return Shift(
        *(v.to(points.dtype) for v in (step, sums[:, TOTAL].log() + unit, slope.log() + unit))
    )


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

    >>> mean_shift(torch.tensor([[0.5]]), torch.tensor([[0.0], [0.2], [5.0]]), 1.0, "flat")
    tensor([[0.1000]])
    """
    seeds, data = point_sets(seeds, data, ("seeds", "data"))
    mixture, batch = batched_mixture(
        seeds, data, bandwidth, climbable_kernel(kernel), weights, bandwidth_type
    )
    options = Options(mixture.kernel, cache={})

    def fused(operands: Any) -> Tensor:
        finite = operands.query.isfinite().all(2, keepdim=True)
        sums = local_sums(
            operands._replace(query=torch.where(finite, operands.query, 0.0)), options
        )
        return sums[..., FIRST:] * sums[..., SLOPE, None].reciprocal().nan_to_num_(posinf=0.0)

    points = batch.fold_queries(seeds, 1)
    for _ in range(check_count(steps, "steps", least=0) if points.numel() else 0):
        step = differentiable_by(fused, plain_shift, mixture.operands(points), mixture.kernel)
        points = points + in_data_units(step, mixture.factor)
    return batch.unfold(points)
