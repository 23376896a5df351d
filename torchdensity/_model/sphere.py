"""The von Mises-Fisher kernel density. On unit vectors its kernel is the Gaussian of the chord."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.metric import unit_vectors
from torchdensity._kernels.radial import log_sphere_area
from torchdensity._model.mixture import Mixture
from torchdensity._runtime.noise import normal_like
from torchdensity._runtime.upstream import trace_time_constant


@trace_time_constant
def _quadrature() -> list[list[float]]:
    return _gauss_legendre()


@functools.cache
def _gauss_legendre() -> list[list[float]]:
    nodes, weights = np.polynomial.legendre.leggauss(128)
    return [((nodes + 1) / 2).tolist(), (weights / 2).tolist()]


def _angle_profile(width: Tensor, dim: int, fractions: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Angles across the span that holds the kernel's mass, its log mass per angle there, and the span."""
    concentration, rings = width.detach() ** -2, dim - 2
    cosine = 2 * concentration / (rings + (rings**2 + 4 * concentration**2).sqrt())
    peak = torch.atan2((rings * cosine / concentration).sqrt(), cosine)
    margin = 15 * (concentration * (cosine + 1 / cosine)).rsqrt()
    low, high = (peak - margin).clamp_min(0), (peak + margin).clamp_max(math.pi)
    angles = low + (high - low) * fractions
    log_mass = rings * angles.sin().log() - 2 * ((angles / 2).sin() / width).square()
    return angles, log_mass, high - low


class SphereMixture(Mixture):
    """Data and queries are unit vectors, and the factor is (B, 1)."""

    def log_kernel_volume(self) -> Tensor:
        dim = self.centres.shape[2]
        nodes, weights = self.bandwidth.factor.new_tensor(_quadrature())
        _, log_mass, span = _angle_profile(self.bandwidth.factor, dim, nodes)
        return (
            (log_mass + weights.log()).logsumexp(1, keepdim=True)
            + span.log()
            + log_sphere_area(dim - 1)
        )

    def draw(self, count: int, generator: torch.Generator | None) -> Tensor:
        centres, bins = self.draw_rows(count, generator), 8192
        centres = self.centres[0, centres].to(self.wide)
        middles = (torch.arange(bins, device=centres.device, dtype=centres.dtype) + 0.5) / bins
        angles, log_mass, span = _angle_profile(self.bandwidth.factor[0], centres.shape[1], middles)
        masses = log_mass.softmax(0)
        cumulative, share = masses.cumsum(0), centres.new_empty(count).uniform_(generator=generator)
        at = torch.searchsorted(cumulative.detach(), share).clamp_max(bins - 1)
        angle = (angles[at] + (0.5 - (cumulative[at] - share) / masses[at]) * span / bins)[:, None]
        noise = normal_like(centres, generator)
        sideways = unit_vectors(noise - (noise * centres).sum(1, keepdim=True) * centres)
        return (angle.cos() * centres + angle.sin() * sideways).to(self.centres.dtype)


def from_degrees(coordinates: Tensor) -> Tensor:
    """(latitude, longitude) rows as unit vectors."""
    latitude, longitude = coordinates.deg2rad().unbind(-1)
    return torch.stack(
        [latitude.cos() * longitude.cos(), latitude.cos() * longitude.sin(), latitude.sin()], -1
    )


def to_degrees(vectors: Tensor) -> Tensor:
    x, y, z = vectors.unbind(-1)
    return torch.stack([torch.atan2(z, torch.hypot(x, y)), torch.atan2(y, x)], -1).rad2deg()
