"""Distances from one float64 product, for a job in which no pair could lose too many digits by it.

A query q is lifted to (q, |q|^2, 1) and a point x to (-2x, 1, |x|^2), about one centre for all.
That takes a tile few launches, and no check that would stall an accelerator.
"""

import dataclasses
import math

import torch
from torch import Tensor

from torchdensity._engine.problem import Cloud, Problem
from torchdensity._engine.torch.distances import moments_by_product, product_roundoff, tile_size
from torchdensity._runtime.tensors import cast, widest_float


def safe_centre(problem: Problem) -> Tensor | None:
    """(B, 1, D), if lifting pays and every pair's product may be trusted. The host reads that, once."""
    (batch, count, points, dim), tile = problem.shape, tile_size(problem.scale)
    # Differences are quicker for one tile or a few queries, and lifted copies must stay small.
    if math.prod(problem.shape) <= tile or count < 8 or batch * (count + points) * dim > 2 * tile:
        return None
    trust = problem.trust(product_roundoff(dim, torch.float64))
    if trust is None or not trust.slack or widest_float(problem.scale.device) != torch.float64:
        return None
    clouds = problem.queries, problem.points
    ends = torch.stack([end for cloud in clouds for end in cloud.coords.aminmax(dim=1)]).double()
    low, high = ends.aminmax(dim=0)
    diagonal = torch.linalg.vector_norm((high - low) * problem.scale, dim=1).max()
    safe = float(diagonal) < (2 * trust.slack / trust.share) ** 0.5
    return low.lerp(high, 0.5)[:, None] if safe else None


def lifted(problem: Problem, centre: Tensor) -> Problem:
    """Whose coordinates only ``LiftedPairs`` can read."""

    def lift(cloud: Cloud, of_queries: bool) -> Cloud:
        u = cloud.coords - centre
        u = (u if cloud.residual is None else u.add_(cloud.residual)).mul_(problem.scale[:, None])
        square = torch.linalg.vector_norm(u, dim=2, keepdim=True).square_()
        one = torch.ones_like(square)
        columns = [u, square, one] if of_queries else [u.mul_(-2), one, square]
        return dataclasses.replace(cloud, coords=torch.cat(columns, 2), residual=None)

    queries, points = lift(problem.queries, True), lift(problem.points, False)
    return dataclasses.replace(problem, queries=queries, points=points)


class LiftedPairs:
    """As ``TilePairs``. Only the Gaussian comes here, which does not mind an r2 just under zero."""

    def __init__(self, queries: Cloud, points: Cloud, scale: Tensor) -> None:
        self._q, self._x = queries.coords, points.coords
        self.r2 = cast(self._q @ self._x.mT, scale.dtype)

    def moments(self, weight: Tensor, second: bool) -> list[Tensor]:
        q, x = self._q[..., :-2], self._x[..., :-2] / -2
        found = moments_by_product(weight.double(), q, x, second)
        return [cast(moment, weight.dtype) for moment in found]
