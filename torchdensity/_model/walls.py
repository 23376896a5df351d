"""Walls that cut a Gaussian mixture: what lies beyond them is dropped, and the rest renormalised."""

import math

import torch
from torch import Tensor

from torchdensity._kernels.formulas import GAUSSIAN
from torchdensity._model.bandwidth import Bandwidth
from torchdensity._model.gaussian_boxes import box_masses
from torchdensity._model.mixture import Mixture, draw_weighted
from torchdensity._model.probability import standardised

_NORMALISER_NODES = 2**19
_MOST_DRAWS, _MOST_ROUNDS = 2**22, 200


def walled_axes(walls: Tensor) -> list[int]:
    """``walls`` is (2, D): the low and the high end of each axis."""
    return walls.isfinite().any(0).nonzero()[:, 0].tolist()


def edges_from(
    centres: Tensor, bandwidth: Bandwidth, walls: Tensor, axes: list[int]
) -> tuple[Tensor, Tensor]:
    """(K, axes): the walls, in standard deviations from each of the (K, D) centres."""
    deviations = bandwidth.deviations(centres.shape[1])[:, axes]
    at = centres[:, axes].to(deviations.dtype)
    return standardised(walls[0, axes], at, deviations), standardised(
        walls[1, axes], at, deviations
    )


def mass_inside(
    centres: Tensor, bandwidth: Bandwidth, weights: Tensor | None, walls: Tensor
) -> Tensor:
    """(K,): each kernel's share within the walls."""
    axes = walled_axes(walls)
    low, high = edges_from(centres, bandwidth, walls, axes)
    if len(axes) < 2 or not bandwidth.correlated:
        return GAUSSIAN.mass_between(low, high).prod(1)
    weights = torch.ones_like(low[:, 0]) if weights is None else weights.to(low)
    correlations = bandwidth.correlations(axes)
    return box_masses(low, high, correlations, weights, _NORMALISER_NODES)


@torch.no_grad()
def draw_inside(
    mixture: Mixture, walls: Tensor, count: int, generator: torch.Generator | None
) -> Tensor:
    """(count, D) in the widest type. Each draw meets its kernel's tightest wall by construction, and
    the other walls by rejection."""
    centres, bandwidth, axes = mixture.centres[0], mixture.bandwidth, walled_axes(walls)
    low, high = edges_from(centres, bandwidth, walls, axes)
    mass, tightest = GAUSSIAN.mass_between(low, high).min(1)
    low, high = (edge.gather(1, tightest[:, None])[:, 0] for edge in (low, high))
    tightest = tightest.new_tensor(axes)[tightest]
    chances = mass if mixture.weights is None else mass * mixture.weights[0]
    deviations = bandwidth.deviations(centres.shape[1]).expand_as(centres)
    kept, missing, size = [low.new_empty(0, centres.shape[1])], count, count
    for _ in range(_MOST_ROUNDS):
        if missing <= 0:
            return mixture.fold(torch.cat(kept)[:count])
        rows = draw_weighted(chances, size, generator)
        axis, free = tightest[rows], mixture.displacements(rows, generator)
        flipped = low[rows] > -high[rows]
        below = GAUSSIAN.mass_above(torch.where(flipped, high[rows], -low[rows]))
        share = below + mass[rows] * mass.new_empty(size).uniform_(generator=generator)
        limits = torch.finfo(share.dtype)
        along = torch.special.ndtri(share.clamp(limits.tiny, 1 - limits.eps))
        along = torch.where(flipped, -along, along) * deviations[rows, axis]
        # Moving one coordinate moves the others by their regression on it.
        change = along[:, None] - free.gather(1, axis[:, None])
        points = centres[rows] + free + change * bandwidth.regression(rows, axis, centres.shape[1])
        kept.append(points[((points >= walls[0]) & (points <= walls[1])).all(1)])
        missing -= len(kept[-1])
        needed = 1.1 * missing * size / max(len(kept[-1]), 0.5) + 16
        size = min(math.ceil(needed), max(count, _MOST_DRAWS // centres.shape[1]))
    raise ValueError(
        "bounds: almost none of this density's kernels lies within them; cannot sample"
    )
