"""Carrying stalled points on to true maxima, with step lengths from the curvature just seen.

Mean shift also stalls on saddles and gentle ridges. A nudge takes a point off a saddle, and uphill
steps of any length can only carry it further away.
"""

import functools

import torch
from torch import Tensor

POLISH_TOLERANCE = 1e-8
POLISH_STEPS = 2000
LONGEST_POLISH_STEP = 0.1
# Ground this flat, in nats per bandwidth, is a ridge: following it would only find rounding noise.
LEVEL_SLOPE = 1e-4
_NUDGE = 0.02


@functools.lru_cache(maxsize=16)
def nudge(dim: int) -> Tensor:
    """(1, D) on the CPU, in bandwidths: the same on every device, and along no axis."""
    generator = torch.Generator("cpu").manual_seed(0)
    direction = torch.randn(1, dim, generator=generator, dtype=torch.float64, device="cpu")
    return direction * (_NUDGE / direction.norm())
