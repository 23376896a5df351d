"""A monotone map of each column, which straightens skew and draws in heavy tails."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from torchdensity._kernels.warping import bend

# Stands for a power of zero, which the formulas reach only as a limit.
LOGARITHM = 2.0**-10
# Up to here the number of operations costs more than their speed.
_FEW_ELEMENTS = 2**12


def _asinh(u: Tensor) -> Tensor:
    """torch's own is not vectorised, and takes five times as long."""
    sign = torch.ones_like(u).copysign(u.detach())
    size = u * sign
    near = size.clamp_max(1e9)
    return sign * torch.where(
        size < 1e9,
        (near + near.square() / (1 + (1 + near.square()).sqrt())).log1p(),
        size.clamp_min(1e9).log() + math.log(2),
    )


def _log_cosh(t: Tensor) -> Tensor:
    return t.logaddexp(-t) - math.log(2)


class Warp(NamedTuple):
    """z = gain * (sinh(power * asinh((x - shift) / scale)) / power - origin), onto the real line.

    Far from ``shift`` this is a power of the distance, or its logarithm; near it, it is straight.
    Every field is (D,). A column of power 1 is left exactly as it is. Results have the wider of
    the two types, and infinite walls stay infinite.
    """

    shift: Tensor
    scale: Tensor
    power: Tensor
    gain: Tensor
    origin: Tensor

    @staticmethod
    def about(centre: Tensor, shift: Tensor, scale: Tensor, power: Tensor) -> "Warp":
        """Sends ``centre`` to 0 with slope 1, so that widths there are in the data's units."""
        raw = Warp(shift, scale, power, torch.ones_like(scale), torch.zeros_like(scale))
        return raw._replace(gain=(-raw.log_slope(centre)).exp(), origin=raw.forward(centre))

    @property
    def bent(self) -> Tensor:
        """(D,): which columns it changes."""
        return self.power != 1

    def forward(self, x: Tensor) -> Tensor:
        angle = _asinh((x - self.shift) / self.scale)
        z = self.gain * ((self.power * angle).sinh() / self.power - self.origin)
        return torch.where(self.bent, z, x)

    def inverse(self, z: Tensor) -> Tensor:
        angle = _asinh((z / self.gain + self.origin) * self.power) / self.power
        return torch.where(self.bent, self.shift + self.scale * angle.sinh(), z)

    def log_slope(self, x: Tensor) -> Tensor:
        """log dz/dx, for each column. It is finite at infinity, where the density is zero anyway."""
        largest = torch.finfo(x.dtype).max
        angle = _asinh(((x - self.shift) / self.scale).clamp(-largest, largest))
        logs = _log_cosh(self.power * angle) - _log_cosh(angle) + (self.gain / self.scale).log()
        return torch.where(self.bent, logs, 0.0)

    def enter(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """``forward(x)``, and the sum of ``log_slope(x)`` over the last axis, in few operations.

        NaN and infinity pass through to the first; the second stays finite.
        """
        if x.requires_grad or (x.is_cpu and x.numel() > _FEW_ELEMENTS):
            return self.forward(x), self.log_slope(x.nan_to_num()).sum(-1)
        z, logs = bend(x, *self)
        return z, logs.nan_to_num(0.0, 0.0, 0.0).sum(-1)

    def select(self, axes: Sequence[int]) -> "Warp":
        return Warp(*(values[list(axes)] for values in self))

    def to(self, device: torch.device | None = None, dtype: torch.dtype | None = None) -> "Warp":
        return Warp(*(values.to(device, dtype) for values in self))

    def tensors(self) -> dict[str, Tensor]:
        """``Warp(**tensors)`` is the inverse."""
        return self._asdict()
