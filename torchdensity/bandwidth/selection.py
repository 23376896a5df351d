"""From an estimator's ``bandwidth`` argument to a tensor."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdensity.bandwidth.rules import (
    Spread,
    measure_spread,
    rule_bandwidth,
    usable_covariance,
    warn_if_degenerate,
)
from torchdensity.functional.arguments import (
    BANDWIDTH_TYPES,
    bandwidth_factor,
    check_choice,
    read_bandwidth,
)
from torchdensity.kernels import Kernel

RULES = ("scott", "silverman")


class Selection(NamedTuple):
    bandwidth: Tensor  # (), (D,) or (D, D), in the widest float type
    degenerate_axes: list[int]
    spread: Spread | None = None


def for_kernel(gaussian: Tensor, kernel: Kernel, dim: int) -> Tensor:
    """The bandwidth at which ``kernel`` has the variance that the Gaussian has at ``gaussian``."""
    deviation = kernel.deviation(dim)
    if not math.isfinite(deviation):
        raise ValueError("bandwidth: rules need a kernel of finite variance; give a number instead")
    return gaussian / (deviation**2 if gaussian.ndim == 2 else deviation)


def check_usable(bandwidth: Tensor, dtype: torch.dtype) -> None:
    factor = bandwidth_factor(bandwidth, BANDWIDTH_TYPES[bandwidth.ndim])
    if factor.ndim == 2 and not factor.isfinite().all():
        raise ValueError("bandwidth: a matrix must be finite, symmetric and positive definite")
    widths = factor.diagonal() if factor.ndim == 2 else factor
    if not widths.reciprocal().to(dtype).log().isfinite().all():
        raise ValueError(
            f"bandwidth must be positive and finite in {dtype}, got {bandwidth.tolist()}"
        )


def select_bandwidth(
    bandwidth: Any,
    bandwidth_type: str | None,
    kernel: Kernel,
    data: Tensor,
    weights: Tensor | None,
    earlier: tuple[Spread, int] | None = None,
) -> Selection:
    """Resolve a number or a rule; ``earlier`` holds the moments of the first so many rows."""
    if isinstance(bandwidth, torch.nn.Parameter):
        raise TypeError(
            "bandwidth: a fitted model copies its bandwidth, so a Parameter would never train; "
            "use trainable=True or functional.kde_log_prob"
        )
    if not isinstance(bandwidth, str):
        value, kind = read_bandwidth(bandwidth, bandwidth_type, data)
        if value.ndim != BANDWIDTH_TYPES.index(kind):
            raise ValueError(f"bandwidth of shape {tuple(value.shape)} is not of type {kind!r}")
        value = value.detach().clone(memory_format=torch.contiguous_format)
        check_usable(value, data.dtype)
        return Selection(value, [])

    check_choice(bandwidth, RULES, "bandwidth, as a rule,")
    check_choice(bandwidth_type, (None, *BANDWIDTH_TYPES), "bandwidth_type")
    kind = bandwidth_type or "diagonal"
    before, known = None, 0
    if earlier is not None and (earlier[0].scatter.ndim == 2) == (kind == "full"):
        before, known = earlier
    new_weights = None if weights is None else weights[known:]
    spread = measure_spread(data[known:], new_weights, kind == "full", before)
    covariance, degenerate = usable_covariance(spread, data.dtype)
    warn_if_degenerate(degenerate)
    value = rule_bandwidth(bandwidth, spread.effective_size, covariance, kind)
    value = for_kernel(value, kernel, data.shape[1])
    # Rounded, so that the bandwidth_ a user reads is exactly the one in use.
    value = value.to(data.dtype).to(value.dtype)
    check_usable(value, data.dtype)
    return Selection(value, degenerate, spread)
