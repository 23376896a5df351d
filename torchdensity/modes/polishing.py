"""Carrying stalled points on to true maxima, with step lengths from the curvature just seen.

Mean shift also stalls on saddles and gentle ridges. A nudge takes a point off a saddle, and uphill
steps of any length can only carry it further away.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from torchdensity._kernels.formulas import xp

POLISH_TOLERANCE = 1e-8
POLISH_STEPS = 2000
LONGEST_POLISH_STEP = 0.1
# Ground this flat, in nats per bandwidth, is a ridge: following it would only find rounding noise.
LEVEL_SLOPE = 1e-4
_NUDGE = 0.02


# A point's state is a row: these columns, then D each for its place, its gradient and its next step.
HEIGHT, GAIN, LONGEST, GOING, VECTORS = range(5)


def stride(gain: Any, longest: Any, slope: Any) -> Any:
    """The multiple of the gradient to try next. Every back end runs this, with its own ``xp``."""
    return xp.minimum(gain, xp.maximum(longest / slope, 1.0))


def verdict(factor: Any, slope: Any, product: Any, rise: Any, gain: Any, longest: Any) -> Any:
    """Whether to keep a step, the next gain and longest step, and whether the ground is level.

    ``product`` is that of the gradients before and after the step.
    """
    bend = (1.0 - product / (slope * slope)) / factor
    gain = xp.minimum(xp.maximum(xp.where(bend > 0, 1.0 / bend, 4.0 * gain), 1.0), 1e9)
    # A plain step always climbs; a longer one that falls noticeably is taken back.
    kept = (rise >= -1e-6) | (factor <= 1.01)
    longest = xp.minimum(xp.where(kept, longest * 1.2, slope * factor / 2), LONGEST_POLISH_STEP)
    return kept, gain, longest, (bend < 10 * LEVEL_SLOPE) & (bend > -10 * LEVEL_SLOPE)


@functools.lru_cache(maxsize=16)
def nudge(dim: int) -> Tensor:
    """(1, D) on the CPU, in bandwidths: the same on every device, and along no axis."""
    generator = torch.Generator("cpu").manual_seed(0)
    direction = torch.randn(1, dim, generator=generator, dtype=torch.float64, device="cpu")
    return direction * (_NUDGE / direction.norm())
