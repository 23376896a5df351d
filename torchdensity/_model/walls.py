"""Walls that cut a Gaussian mixture: what lies beyond them is dropped, and the rest renormalised."""

import math

import torch
from torch import Tensor

from torchdensity._kernels.formulas import GAUSSIAN
from torchdensity._model.bandwidth import Bandwidth
from torchdensity._model.gaussian_boxes import axis_by_axis, box_masses
from torchdensity._model.mixture import Mixture, draw_weighted
from torchdensity._model.probability import standardised

_NORMALISER_NODES = 2**19
_CHUNK_ELEMENTS = 2**22
# Below this share of the mass within the walls, rejection is the slower way to sample.
_LEAST_ACCEPTANCE = 0.05
_CANDIDATES = 64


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


def _truncated(
    mixture: Mixture, walls: Tensor, rows: Tensor, generator: torch.Generator | None
) -> Tensor:
    """One draw within the walls from each of these kernels: the walled axes by resampling among
    candidates, of which one is exact for independent axes, and the others by regression on them."""
    centres, axes, count = mixture.centres[0, rows].to(mixture.wide), walled_axes(walls), len(rows)
    covariances = mixture.bandwidth.covariances(rows, centres.shape[1])[:, :, axes]
    deviations = covariances[:, axes].diagonal(dim1=1, dim2=2).sqrt()
    low, high = (standardised(wall[axes], centres[:, axes], deviations) for wall in walls)
    order = GAUSSIAN.mass_between(low, high).argsort(1)
    low, high, deviations = (values.gather(1, order) for values in (low, high, deviations))
    ordered, each = order.new_tensor(axes)[order], torch.arange(count, device=rows.device)
    covariances = covariances.take_along_dim(order[:, None], 2)
    factor = torch.linalg.cholesky(covariances[each[:, None], ordered])
    candidates = _CANDIDATES if mixture.bandwidth.correlated and len(axes) > 1 else 1
    shares = low.new_empty(count, candidates, len(axes)).uniform_(generator=generator)
    importance, drawn = axis_by_axis(low, high, factor / deviations[..., None], shares)
    race = importance / torch.empty_like(importance).exponential_(generator=generator)
    wanted = factor @ torch.stack(drawn, 2)[each, race.argmax(1), :, None]
    free = mixture.displacements(rows, generator)
    change = torch.cholesky_solve(wanted - free.gather(1, ordered)[..., None], factor)
    return (centres + free + (covariances @ change)[..., 0]).clamp(walls[0], walls[1])


@torch.no_grad()
def draw_inside(
    mixture: Mixture, walls: Tensor, count: int, generator: torch.Generator | None
) -> Tensor:
    """(count, D) in the widest type."""
    assert mixture.inside is not None
    inside, (_, _, dim) = mixture.inside[0], mixture.centres.shape
    weights = torch.ones_like(inside) if mixture.weights is None else mixture.weights[0].to(inside)
    acceptance, kept = float(inside @ weights / weights.sum()), [inside.new_empty(0, dim)]
    if acceptance < _LEAST_ACCEPTANCE and count:
        step = max(1, _CHUNK_ELEMENTS // (dim * max(dim, _CANDIDATES)))
        rows = draw_weighted(inside * weights, count, generator).split(step)
        kept = [_truncated(mixture, walls, some, generator) for some in rows]
    while (missing := count - sum(map(len, kept))) > 0:
        size = min(math.ceil(1.1 * missing / acceptance) + 16, _CHUNK_ELEMENTS // dim)
        rows = draw_weighted(weights, size, generator)
        points = mixture.centres[0, rows] + mixture.displacements(rows, generator)
        kept.append(points[((points >= walls[0]) & (points <= walls[1])).all(1)])
    return mixture.fold(torch.cat(kept)[:count])
