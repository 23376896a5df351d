"""The distances that neighbours are measured in."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Metric(NamedTuple):
    """The ``order``-norm of the difference; or, with ``cosine``, one minus the angle's cosine."""

    order: float = 2.0
    cosine: bool = False

    def between(self, left: Tensor, right: Tensor) -> Tensor:
        """Along the last axis, differentiably, and clear of overflow."""
        if self.cosine:
            return (unit_vectors(left) - unit_vectors(right)).square().sum(-1) / 2
        difference = left - right
        if self.order in (1, math.inf):
            return torch.linalg.vector_norm(difference, self.order, dim=-1)
        unit = difference.detach().abs().amax(-1).clamp_min(torch.finfo(difference.dtype).tiny)
        return torch.linalg.vector_norm(difference / unit[..., None], self.order, dim=-1) * unit


EUCLIDEAN, COSINE = Metric(), Metric(cosine=True)


def unit_vectors(points: Tensor) -> Tensor:
    """A zero vector has no direction, and becomes NaN."""
    points = points / points.detach().abs().amax(-1, keepdim=True)
    return points / points.norm(dim=-1, keepdim=True)


def same_direction(dtype: torch.dtype) -> float:
    """The cosine distance within which multiples of one vector lie, rounded and normalised."""
    return 8 * torch.finfo(dtype).eps ** 2


def check_directions(points: Tensor, name: str) -> None:
    # Only a row that starts with zero can be all zeros.
    suspects = (points[..., 0] == 0).nonzero(as_tuple=True)
    if len(zero := suspects[-1][~points[suspects].any(-1)]):
        raise ValueError(
            f"{name} is zero in row {int(zero[0])}, which has no direction; drop such rows"
        )
