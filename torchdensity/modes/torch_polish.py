"""The bookkeeping of one step of polishing, in plain torch."""

import torch
from torch import Tensor

from torchdensity.modes.landscape import Shift
from torchdensity.modes.polishing import LEVEL_SLOPE, VECTORS, stride, verdict


def advance(state: Tensor, trial: Tensor, shift: Shift, tolerance: float) -> Tensor:
    """The state once each point has tried its step, which led to ``trial`` and ``shift``."""
    height, gain, longest, going = state[:, :VECTORS].split(1, 1)
    here, gradient, _ = state[:, VECTORS:].chunk(3, 1)
    slope, reached = gradient.norm(dim=1, keepdim=True), shift.strength[:, None]
    product = (gradient * shift.step).sum(1, keepdim=True)
    factor = stride(gain, longest, slope)
    kept, gain, longest, level = verdict(factor, slope, product, reached - height, gain, longest)
    going = going > 0
    kept, going = kept & going, going & (trial != here).any(1, keepdim=True)
    here, gradient = torch.where(kept, trial, here), torch.where(kept, shift.step, gradient)
    height, slope = torch.where(kept, reached, height), gradient.norm(dim=1, keepdim=True)
    going &= slope > torch.where(level, LEVEL_SLOPE, tolerance)
    step = gradient * stride(gain, longest, slope)
    return torch.cat([height, gain, longest, going, here, gradient, step], 1)
