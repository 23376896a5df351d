"""Moving batches of points uphill until they stop, through the engine's sums on any device."""

from collections.abc import Callable
from types import ModuleType

import torch
from torch import Tensor

from torchdensity._engine.dispatch import choose_backend, forced_backend, report
from torchdensity._kernels.formulas import GAUSSIAN
from torchdensity.modes.landscape import STEP_TOLERANCE, Climb, Landscape
from torchdensity.modes.polishing import (
    GOING,
    HEIGHT,
    LONGEST_POLISH_STEP,
    POLISH_STEPS,
    POLISH_TOLERANCE,
    VECTORS,
    nudge,
)

# An accelerator takes this many steps before the host looks at which points have stopped.
_STEPS_UNSEEN = 8
# In pairs times (D + 6). Below it, calling the engine for a step costs more than the step.
_SMALL_STEP = 4e6


def _whole_climbs(landscape: Landscape, count: int) -> ModuleType | None:
    """Compiled loops that take so few points all the way, if there are any for this density."""
    rows, dim = landscape.data.shape
    if (
        count * rows * (dim + 6) > _SMALL_STEP
        or not (landscape.flat or landscape.kernel is GAUSSIAN)
        or landscape.space.axes
        or landscape.bandwidth.is_matrix
        or not landscape.data.is_cpu
        or forced_backend() not in (None, "numba")
    ):
        return None
    backend = choose_backend("modes.{}_small", landscape.bandwidth.factor, 0)
    if backend.name != "numba":
        return None
    report(backend.name, "pairs", count, rows)
    return backend.loops


def climb(
    landscape: Landscape,
    seeds: Tensor,
    limit: int,
    done: Callable[[int], object] | None = None,
    path: list[Tensor] | None = None,
) -> Climb:
    """Plain mean shift. ``done`` hears how many more have stopped; ``path`` gets every step's ends."""
    if path is None and (loops := _whole_climbs(landscape, len(seeds))):
        return loops.climb(landscape, seeds, limit)
    ends, strength = seeds.clone(), seeds.new_empty(len(seeds), dtype=landscape.wide)
    settled = torch.zeros_like(strength, dtype=torch.bool)
    active, here, taken = torch.arange(len(seeds), device=seeds.device), seeds, 0
    unseen = 1 if seeds.is_cpu or path is not None else _STEPS_UNSEEN
    while len(active) and taken < limit:
        if path is None and (loops := _whole_climbs(landscape, len(active))):
            rest = loops.climb(landscape, here, limit - taken)
            ends[active], strength[active], settled[active] = rest[:3]
            return Climb(ends, strength, settled, taken + rest.iterations)
        for _ in range(min(unseen, limit - taken)):
            shift, before, taken = landscape.shift(here), here, taken + 1
            here = landscape.moved(here, shift.step)
        # Far from the origin, a step can be too small for the float type to take.
        stopped = (shift.step.norm(dim=1) <= STEP_TOLERANCE) | (here == before).all(1)
        ends[active], strength[active], settled[active] = here, shift.strength.to(strength), stopped
        if path is not None:
            path.append(ends.clone())
        if taken < limit:
            moving = (~stopped).nonzero()[:, 0]
            if done is not None:
                done(len(active) - len(moving))
            active, here = active[moving], here[moving]
    return Climb(ends, strength, settled, taken)


def polish(landscape: Landscape, candidates: Tensor) -> Climb:
    """From wide points where mean shift stalled to true maxima; see ``polishing``."""
    here = landscape.moved(candidates, nudge(candidates.shape[1]).to(candidates))
    if loops := _whole_climbs(landscape, len(here)):
        return loops.polish(landscape, here)
    shift = landscape.shift(here, precise=True)
    gradient, height = shift.step, shift.strength[:, None]
    tolerance = max(POLISH_TOLERANCE, 100 * torch.finfo(here.dtype).eps)
    one, dim = torch.ones_like(height), here.shape[1]
    state = torch.cat([height, one, one * LONGEST_POLISH_STEP, one, here, gradient, gradient], 1)
    loops = choose_backend("modes.{}_polish", here, 0).loops
    last, active, taken = state.clone(), torch.arange(len(here), device=here.device), 0
    while len(active) and taken < POLISH_STEPS:
        for _ in range(1 if here.is_cpu else _STEPS_UNSEEN):
            trial = landscape.moved(state[:, VECTORS : VECTORS + dim], state[:, -dim:])
            state = loops.advance(state, trial, landscape.shift(trial, precise=True), tolerance)
            taken += 1
        last[active] = state
        if len(rest := state[:, GOING].nonzero()[:, 0]) < len(active):
            active, state = active[rest], state[rest]
    ends = last[:, VECTORS : VECTORS + dim].contiguous()
    return Climb(ends, last[:, HEIGHT].contiguous(), last[:, GOING] == 0, 0)
