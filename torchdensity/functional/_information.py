"""Differentiable sample estimates of entropy, divergence and mutual information, in nats."""

from typing import Any

import torch
from torch import Tensor

from torchdensity._model.bandwidth import read_bandwidth
from torchdensity._runtime.arguments import point_sets
from torchdensity._runtime.tensors import widest_float
from torchdensity.functional._density import kde_log_prob

# Keeps the matrix of a nearly flat sample positive definite.
_RIDGE = 1e-6


def _bandwidth(points: Tensor, bandwidth: Any, bandwidth_type: str | None) -> tuple[Tensor, str]:
    """The given bandwidth, or Scott's, which follows the sample differentiably."""
    count, dim = points.shape[-2:]
    if count < 2:
        raise ValueError(f"a sample needs at least two rows, got {count}")
    if bandwidth is not None:
        return read_bandwidth(bandwidth, bandwidth_type, points)
    if bandwidth_type is not None:
        raise ValueError("bandwidth_type describes a bandwidth; give one, or leave both out")
    wide = points.to(widest_float(points.device))
    centred = wide - wide.mean(-2, keepdim=True)
    shrink = count ** (-2 / (dim + 4)) / (count - 1)
    variance = centred.square().sum(-2) * shrink
    # A constant column, such as a dead unit, takes a bandwidth from the others.
    variance = torch.where(variance > 0, variance, variance.mean(-1, keepdim=True))
    if count <= 4 * dim or dim == 1:
        return variance.sqrt(), "diagonal"
    matrix = centred.mT @ centred * shrink
    return matrix.diagonal_scatter(variance * (1 + _RIDGE), dim1=-2, dim2=-1), "full"


def _mean_held_out(points: Tensor, bandwidth: Tensor, kind: str) -> Tensor:
    rows = torch.arange(points.shape[-2], device=points.device)
    return kde_log_prob(points, points, bandwidth, bandwidth_type=kind, exclude=rows).mean(-1)


def entropy(x: Any, bandwidth: Any = None, *, bandwidth_type: str | None = None) -> Tensor:
    """-mean log p(x_n), with p a Gaussian kernel density of the other rows; (..., N, D) -> (...).

    >>> x = torch.randn(4000, 1, generator=torch.Generator().manual_seed(0))
    >>> round(entropy(x).item(), 1)  # log(2 pi e) / 2 = 1.42
    1.4
    """
    x, _ = point_sets(x, x, ("x", "x"))
    return -_mean_held_out(x, *_bandwidth(x, bandwidth, bandwidth_type))


def kl_divergence(
    p: Any, q: Any, bandwidth: Any = None, *, bandwidth_type: str | None = None
) -> Tensor:
    """KL(P || Q) from samples (..., N, D) and (..., M, D), which must not share rows."""
    p, q = point_sets(p, q, ("p", "q"))
    width, kind = _bandwidth(q, bandwidth, bandwidth_type)
    cross = kde_log_prob(p, q, width, bandwidth_type=kind).mean(-1)
    return -entropy(p, bandwidth, bandwidth_type=bandwidth_type) - cross


def mutual_information(
    x: Any, y: Any, bandwidth: Any = None, *, bandwidth_type: str | None = None
) -> Tensor:
    """I(X; Y) from paired rows (..., N, Dx) and (..., N, Dy); ``bandwidth`` is the joint one.

    The marginals are those of the joint estimate, so most of the smoothing bias cancels.
    """
    x, y = point_sets(x, x, ("x", "x"))[0], point_sets(y, y, ("y", "y"))[0]
    if x.shape[:-1] != y.shape[:-1]:
        raise ValueError(
            f"x and y must pair up row by row, got shapes {tuple(x.shape)} and {tuple(y.shape)}"
        )
    joint = torch.cat([x, y], -1)
    width, kind = _bandwidth(joint, bandwidth, bandwidth_type)
    total = _mean_held_out(joint, width, kind)
    for axes in (slice(x.shape[-1]), slice(x.shape[-1], None)):
        own = (
            width
            if kind == "scalar"
            else width[..., axes, axes]
            if kind == "full"
            else width[..., axes]
        )
        total = total - _mean_held_out(joint[..., axes], own, kind)
    return total
