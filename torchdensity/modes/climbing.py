"""Moving batches of points uphill until they stop."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchdensity._model.mixture import Mixture
from torchdensity.modes.steps import shift_at

STEP_TOLERANCE = 1e-3  # in bandwidths, as in scikit-learn
_POLISH_TOLERANCE = 1e-8
# Ground this flat, in nats per bandwidth, is a ridge: following it would only find rounding noise.
LEVEL_SLOPE = 1e-4
_POLISH_STEPS = 2000
_LONGEST_POLISH_STEP = 0.1
_NUDGE = 0.02


class Climb(NamedTuple):
    ends: Tensor
    strength: Tensor  # log density, or log window weight for the flat kernel; -inf if out of reach
    settled: Tensor
    iterations: int

    @property
    def usable(self) -> Tensor:
        return self.settled & (self.strength > -torch.inf)


def _moved(mixture: Mixture, points: Tensor, steps: Tensor) -> Tensor:
    return mixture.fold(points + mixture.bandwidth.unwhiten(steps[None])[0])


def climb(
    mixture: Mixture,
    seeds: Tensor,
    limit: int,
    watch: Callable[[Tensor, int], object] | None = None,
) -> Climb:
    """Plain mean shift. ``watch`` sees all positions, and how many just finished, after each step."""
    ends, strength = seeds.clone(), torch.empty_like(seeds[:, 0])
    active, here, iterations = torch.arange(len(seeds), device=seeds.device), seeds, 0
    while len(active) and iterations < limit:
        shift, iterations = shift_at(mixture, here), iterations + 1
        there = _moved(mixture, here, shift.step)
        ends[active] = there
        strength[active] = (
            shift.log_window if mixture.kernel == "epanechnikov" else shift.log_density
        )
        # Far from the origin, a step can be too small for the float type to take.
        moving = ((shift.step.norm(dim=1) > STEP_TOLERANCE) & (there != here).any(1)).nonzero()[
            :, 0
        ]
        if watch is not None:
            watch(ends, len(active) - len(moving))
        active, here = active[moving], there[moving]
    return Climb(
        ends,
        strength,
        torch.ones_like(strength, dtype=torch.bool).index_fill_(0, active, False),
        iterations,
    )


def polish(mixture: Mixture, candidates: Tensor) -> Climb:
    """Carry slow points on to true maxima, with step lengths from the curvature just seen.

    Mean shift also stalls on saddles and gentle ridges. A nudge takes a point off a saddle, and
    uphill steps of any length can only carry it further away.
    """
    generator = torch.Generator(candidates.device).manual_seed(0)
    nudge = candidates.new_empty(1, candidates.shape[1]).normal_(generator=generator)
    ends = _moved(mixture, candidates, (nudge * (_NUDGE / nudge.norm())).expand_as(candidates))
    gradient, strength, _ = shift_at(mixture, ends)
    tolerance = max(_POLISH_TOLERANCE, 100 * torch.finfo(ends.dtype).eps)
    gain, longest = torch.ones_like(strength), torch.full_like(strength, _LONGEST_POLISH_STEP)
    active, iterations = torch.arange(len(ends), device=ends.device), 0
    while len(active) and iterations < _POLISH_STEPS:
        before, iterations = gradient[active], iterations + 1
        length = before.norm(dim=1).clamp_min(1e-30)
        step = (
            before * torch.minimum(gain[active], (longest[active] / length).clamp_min(1))[:, None]
        )
        trial = _moved(mixture, ends[active], step)
        after, height, _ = shift_at(mixture, trial)
        curvature = (step * (before - after)).sum(1)
        gain[active] = torch.where(
            curvature > 0, step.square().sum(1) / curvature, 4 * gain[active]
        ).clamp(1, 1e9)
        # A plain step always climbs; a longer one that falls noticeably is taken back.
        kept = (height >= strength[active] - 1e-6) | (step.norm(dim=1) <= 1.01 * length)
        longest[active] = torch.where(kept, longest[active] * 1.2, step.norm(dim=1) / 2).clamp_max(
            _LONGEST_POLISH_STEP
        )
        stuck, taken = (trial == ends[active]).all(1), active[kept]
        ends[taken], gradient[taken], strength[taken] = trial[kept], after[kept], height[kept]
        slope = gradient[active].norm(dim=1)
        level = (slope < LEVEL_SLOPE) & (curvature.abs() < 10 * LEVEL_SLOPE * step.square().sum(1))
        active = active[(slope > tolerance) & ~stuck & ~level]
    return Climb(
        ends,
        strength,
        torch.ones_like(strength, dtype=torch.bool).index_fill_(0, active, False),
        iterations,
    )
