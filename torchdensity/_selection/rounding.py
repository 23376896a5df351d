"""What data rounded to a lattice does to the leave-one-out likelihood of a bandwidth's factor."""

import math

import numpy as np
import torch
from torch import Tensor

from torchdensity._kernels.formulas import Kernel
from torchdensity._runtime.tensors import moved, widest_float

# A kernel at the floor of half a step has this share of its mass in its own cell, along one axis.
_LARGEST_CELL_SHARE = 0.8


class Rounding:
    """``steps`` is zero for a continuous axis. If ``hollow``, a row's whole cell is held out with it."""

    def __init__(
        self, steps: np.ndarray, kernel: Kernel, hollow: bool, device: torch.device
    ) -> None:
        self.hollow, self._kernel, self._any = hollow, kernel, bool(steps.any())
        inverse = np.divide(1, steps, out=np.zeros_like(steps), where=steps > 0)
        both = moved(torch.from_numpy(np.stack([steps, inverse])), device, widest_float(device))
        self._steps, self._per_step = both[0], both[1] * kernel.deviation(len(steps))

    @property
    def floor(self) -> Tensor:
        """(D,): the narrowest useful widths."""
        return self._steps / (2 * self._kernel.deviation(len(self._steps)))

    def cell_share(self, factor: Tensor) -> Tensor:
        """The share of a kernel's mass that falls in the lattice cell it is centred on."""
        peak = math.exp(-self._kernel.log_mass(len(self._steps)) / len(self._steps))
        return (self._steps * peak / widths_of(factor)).clamp_max(_LARGEST_CELL_SHARE).prod()

    def whole(self, factor: Tensor) -> Tensor:
        """A kernel without its centre is wider; this is the whole kernel of the same variance."""
        return factor * (1 - self.cell_share(factor)) ** -0.5 if self.hollow else factor

    def corrected(self, likelihood: Tensor, factor: Tensor) -> Tensor:
        if not self._any:
            return likelihood
        # On a lattice a narrow kernel sums to more than 1, which would reward narrowness itself.
        excess = (-2 * math.pi**2 * (widths_of(factor) * self._per_step).square()).exp()
        likelihood = likelihood - (2 * excess * (self._steps > 0)).log1p().sum()
        # Holding a whole cell out takes the kernel's centre away, so the rest is renormalised.
        return likelihood - torch.log1p(-self.cell_share(factor)) if self.hollow else likelihood


def widths_of(factor: Tensor) -> Tensor:
    return factor.diagonal() if factor.ndim == 2 else factor
