"""The mass of a radial profile by distance from its centre: normalisers, variances and samplers."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_LOG_RADIUS_LIMIT = 60.0
_PANELS_PER_UNIT = 32
_PANEL_TOLERANCE = 1e-14
_MAX_PANELS = 1_000_000


class RadialMass(NamedTuple):
    """The integral of k(r) r^(D-1) dr, and how it accumulates over log r."""

    log_total: float
    log_radii: Tensor
    cumulative: Tensor

    def quantile(self, share: Tensor) -> Tensor:
        """Radii that enclose the given shares, in [0, 1), of the mass."""
        right = torch.searchsorted(self.cumulative, share, right=True)
        below, above = self.cumulative[right - 1], self.cumulative[right]
        inner, outer = self.log_radii[right - 1], self.log_radii[right]
        return torch.lerp(inner, outer, (share - below) / (above - below)).exp()

    def share_within(self, radius: Tensor) -> Tensor:
        """The inverse of ``quantile``."""
        log_radii, cumulative = self.log_radii.to(radius), self.cumulative.to(radius)
        at = radius.clamp_min(1e-30).log().clamp(log_radii[0], log_radii[-1])
        right = torch.searchsorted(log_radii, at.detach().contiguous()).clamp_min(1)
        inner, outer = log_radii[right - 1], log_radii[right]
        return torch.lerp(cumulative[right - 1], cumulative[right], (at - inner) / (outer - inner))


def radial_mass(log_profile: Callable[[Tensor], Tensor], dim: int, reach: float) -> RadialMass:
    """Integrate by adaptive Simpson panels in log r; ``log_total`` is inf if the integral diverges.

    The rule touches both ends of every panel, so a jump in a user's profile cannot hide from it.
    """
    top = min(math.log(reach), _LOG_RADIUS_LIMIT)
    count = round((top + _LOG_RADIUS_LIMIT) * _PANELS_PER_UNIT)
    edges = torch.linspace(-_LOG_RADIUS_LIMIT, top, count + 1, dtype=torch.float64, device="cpu")
    quarters = edges.new_tensor([0.0, 0.25, 0.5, 0.75, 1.0])
    coarse_rule = edges.new_tensor([1.0, 0.0, 4.0, 0.0, 1.0]) / 6
    boole_rule = edges.new_tensor([7.0, 32.0, 12.0, 32.0, 7.0]) / 90

    def log_integrand(start: Tensor, width: float) -> Tensor:
        log_radius = start[:, None] + width * quarters
        return log_profile((2 * log_radius).exp()) + dim * log_radius

    start, width = edges[:-1], (top + _LOG_RADIUS_LIMIT) / count
    first = log_integrand(start, width)
    peak = float(first.max())
    if peak == -math.inf:
        return RadialMass(peak, edges, edges)
    if reach == math.inf and float(first[-_PANELS_PER_UNIT:].max()) > peak - 20:
        return RadialMass(math.inf, edges, edges)

    rough_total = float(((first - peak).exp() * boole_rule).sum()) * width
    starts, masses = [], []
    while len(start):
        values = (log_integrand(start, width) - peak).exp() * width
        mass = (values * boole_rule).sum(1)
        error = (mass - (values * coarse_rule).sum(1)).abs()
        rough = error > _PANEL_TOLERANCE * rough_total
        if width < 1e-14 or len(start) > _MAX_PANELS:
            rough = torch.zeros_like(rough)
        starts.append(start[~rough])
        masses.append(mass[~rough])
        width /= 2
        start = torch.cat([start[rough], start[rough] + width])

    log_radii, order = torch.cat(starts).sort()
    cumulative = torch.cat([edges.new_zeros(1), torch.cat(masses)[order].cumsum(0)])
    total = float(cumulative[-1])
    return RadialMass(
        peak + math.log(total), torch.cat([log_radii, edges[-1:]]), cumulative / total
    )


def log_ball_volume(dim: int) -> float:
    """Log volume of the unit ball."""
    return dim / 2 * math.log(math.pi) - math.lgamma(dim / 2 + 1)


def log_sphere_area(dim: int) -> float:
    """Of the unit sphere in ``dim`` dimensions."""
    return math.log(dim) + log_ball_volume(dim)
