"""Choices between estimates, made smoothly so that they can be differentiated."""

import torch
from torch import Tensor

from torchdensity._runtime.upstream import is_transformed


def is_readable(values: Tensor) -> bool:
    return values.is_cpu and not is_transformed()


def may_hold(flags: Tensor) -> bool:
    """False only if no flag is set and looking costs nothing."""
    return not is_readable(flags) or bool(flags.any())


def ramp(values: Tensor) -> Tensor:
    """From 0 at 0 to 1 at 1, and level at both."""
    share = values.clamp(0, 1)
    return share * share * (3 - 2 * share)


def beyond_noise(difference: Tensor, noise: Tensor) -> Tensor:
    """Nothing of a difference within one standard error, and all of it beyond three."""
    return difference * ramp(difference.abs() / (2 * noise) - 0.5)


def larger(steady: Tensor, other: Tensor, noise: Tensor) -> Tensor:
    """Of two estimates that both tend to fall short; ``other`` must win by more than its noise."""
    return steady + beyond_noise((other - steady).clamp_min(0), noise)


def non_negative(estimate: Tensor, noise: Tensor) -> Tensor:
    """Rounded off within the noise, so that a gradient can still lead away from zero."""
    scale = noise / 4
    return torch.nn.functional.softplus(estimate / scale, threshold=30) * scale
