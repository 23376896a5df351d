"""Differentiable sample estimates of entropy, divergence and mutual information, in nats."""

from typing import Any

from torch import Tensor

from torchdensity._information.fixed import (
    given_bandwidth,
    kernel_divergence,
    kernel_entropy,
    kernel_information,
)
from torchdensity._information.methods import estimate
from torchdensity._information.rows import Rows, side_by_side
from torchdensity._runtime.arguments import point_set, point_sets


def entropy(
    x: Any,
    bandwidth: Any = None,
    *,
    bandwidth_type: str | None = None,
    weights: Any = None,
    mask: Any = None,
) -> Tensor:
    """The entropy of the law that drew the rows of ``x``.

    H = -E log p(x), where p is a probability for discrete columns and a density for the others.

    Args:
        x: (..., N, D).
        bandwidth: if given, p is the Gaussian kernel density of the other rows, at this bandwidth.
        bandwidth_type: "scalar", "diagonal" or "full"; needed when ``bandwidth`` has batch axes.
        weights: (..., N), each row's importance.
        mask: (..., N), True for the real rows of a padded batch.

    Returns:
        (...). NaN, with NaN gradients, for a sample that holds NaN or infinity.

    >>> import torch
    >>> x = torch.randn(4000, 1, generator=torch.Generator().manual_seed(0))
    >>> round(entropy(x).item(), 1)  # log(2 pi e) / 2 = 1.42
    1.4
    """
    rows = Rows.read(point_set(x, "x"), weights, mask)
    if given := given_bandwidth(bandwidth, bandwidth_type, rows, x):
        return kernel_entropy(rows, *given)
    return estimate("entropy", rows)


def kl_divergence(
    p: Any,
    q: Any,
    bandwidth: Any = None,
    *,
    bandwidth_type: str | None = None,
    p_weights: Any = None,
    q_weights: Any = None,
    p_mask: Any = None,
    q_mask: Any = None,
) -> Tensor:
    """The Kullback-Leibler divergence of the law that drew ``p`` from the one that drew ``q``.

    KL(P || Q) = E log(P(x) / Q(x)), for x drawn from P.

    Args:
        p: (..., N, D).
        q: (..., M, D).
        bandwidth: if given, P and Q are Gaussian kernel densities at this bandwidth, each row of
            ``p`` is left out of P, and the samples must not share rows.
        bandwidth_type: "scalar", "diagonal" or "full"; needed when ``bandwidth`` has batch axes.
        p_weights, q_weights: (..., N) and (..., M), each row's importance.
        p_mask, q_mask: (..., N) and (..., M), True for the real rows of a padded batch.

    Returns:
        (...). NaN, with NaN gradients, for samples that hold NaN or infinity.

    >>> import torch
    >>> p, q = torch.randn(2, 4000, 1, generator=torch.Generator().manual_seed(0))
    >>> round(kl_divergence(p + 1, q).item(), 1)  # 1 / 2
    0.5
    """
    first, second = point_sets(p, q, ("p", "q"))
    of_p = Rows.read(first, p_weights, p_mask, "p_")
    of_q = Rows.read(second, q_weights, q_mask, "q_")
    if given := given_bandwidth(bandwidth, bandwidth_type, of_q, q):
        return kernel_divergence(of_p, of_q, *given)
    return estimate("divergence", of_p, of_q)


def mutual_information(
    x: Any,
    y: Any,
    bandwidth: Any = None,
    *,
    bandwidth_type: str | None = None,
    weights: Any = None,
    mask: Any = None,
) -> Tensor:
    """How much paired rows of ``x`` and ``y`` say about each other. Either may hold labels.

    I = E log(p(x, y) / (p(x) p(y)))

    Args:
        x: (..., N, Dx).
        y: (..., N, Dy).
        bandwidth: if given, the densities are Gaussian kernel densities of the other rows, and this
            is the joint one's, over the Dx + Dy columns.
        bandwidth_type: "scalar", "diagonal" or "full"; needed when ``bandwidth`` has batch axes.
        weights: (..., N), each pair's importance.
        mask: (..., N), True for the real pairs of a padded batch.

    Returns:
        (...). NaN, with NaN gradients, for a sample that holds NaN or infinity.

    >>> import torch
    >>> x = torch.randn(4000, 1, generator=torch.Generator().manual_seed(0))
    >>> round(mutual_information(x, x > 0).item(), 2)  # log 2
    0.69
    """
    joint, split = side_by_side(x, y)
    rows = Rows.read(joint, weights, mask)
    if given := given_bandwidth(bandwidth, bandwidth_type, rows, x, y):
        return kernel_information(rows, split, *given)
    return estimate("information", rows, split=split)
