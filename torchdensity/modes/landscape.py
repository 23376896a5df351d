"""A fixed kernel density to climb, and one exact mean-shift step on it."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.columns import FIRST, LOG_UNIT, SLOPE, TOTAL
from torchdensity._kernels.formulas import Kernel
from torchdensity._kernels.lookup import KernelLike, kernel_name
from torchdensity._model.bandwidth import Bandwidth
from torchdensity._model.making import make_mixture
from torchdensity._model.mixture import Mixture
from torchdensity._model.space import FREE, Space
from torchdensity._runtime.tensors import cast

STEP_TOLERANCE = 1e-3  # in bandwidths, as in scikit-learn
_NO_GRADIENT = {
    "tophat": "flat",
    "parzen": "flat",
    "linear": "epanechnikov",
    "exponential": "logistic",
}


def climbable_kernel(kernel: KernelLike) -> KernelLike:
    """The kernel whose density is climbed; the flat window climbs the Epanechnikov's."""
    if isinstance(kernel, str) and kernel == "flat":
        return "epanechnikov"
    if (name := kernel_name(kernel)) in _NO_GRADIENT:
        raise ValueError(
            f"kernel: {kernel!r} has no usable gradient to climb; use {_NO_GRADIENT[name]!r}"
        )
    return kernel


class Climb(NamedTuple):
    ends: Tensor
    strength: Tensor  # see Shift.strength; -inf if out of reach of the data
    settled: Tensor
    iterations: int

    @property
    def usable(self) -> Tensor:
        return self.settled & (self.strength > -torch.inf)


class Shift(NamedTuple):
    step: Tensor  # (M, D), in bandwidths
    sums: Tensor
    flat: bool

    @property
    def strength(self) -> Tensor:
        """The log kernel sum; for the flat window, the log of twice the weight inside it."""
        return self.sums[:, SLOPE if self.flat else TOTAL].log() + self.sums[:, LOG_UNIT]


class Landscape:
    """The density of (N, D) ``data``, on which no climb takes more than ``limit`` steps."""

    def __init__(
        self,
        data: Tensor,
        bandwidth: Bandwidth,
        kernel: Kernel,
        weights: Tensor | None = None,
        space: Space = FREE,
        limit: int = 2000,
    ) -> None:
        self.data, self.bandwidth, self.kernel = data, bandwidth, kernel
        self.weights, self.space, self.limit = weights, space, limit
        self.flat, self.wide = kernel.name == "epanechnikov", bandwidth.factor.dtype
        self.packed: dict[str, np.ndarray] = {}  # for a back end's copies of the data

    def with_bandwidth(self, bandwidth: Bandwidth) -> "Landscape":
        """Sharing what was sorted and packed."""
        other = Landscape(self.data, bandwidth, self.kernel, self.weights, self.space, self.limit)
        for name in {"mixture", "precise"} & vars(self).keys():
            vars(other)[name] = vars(self)[name].with_bandwidth(bandwidth)
        other.packed = self.packed
        return other

    def _made(self, dtype: torch.dtype, rtol: float | None) -> Mixture:
        weights = None if self.weights is None else self.weights[None].to(self.wide)
        data, name = self.data[None].to(dtype), self.kernel.name
        return make_mixture(data, self.bandwidth, name, weights, self.space, rtol, True, True)

    @functools.cached_property
    def mixture(self) -> Mixture:
        return self._made(self.data.dtype, None if self.flat else 1e-4)

    @functools.cached_property
    def precise(self) -> Mixture:
        return self._made(self.wide, None)

    def fold(self, points: Tensor) -> Tensor:
        """Points brought back onto the density's support."""
        if self.space.spherical:
            return points / points.norm(dim=-1, keepdim=True)
        return self.mixture.fold(points) if self.space.axes else points

    def shift(self, points: Tensor, precise: bool = False) -> Shift:
        sums = (self.precise if precise else self.mixture).local_sums(points[None])[0]
        slope = sums[:, SLOPE, None].clamp_min(torch.finfo(sums.dtype).tiny)
        step = cast(sums[:, FIRST:] / slope, points.dtype)
        if self.space.spherical:
            # The mean lies inside the sphere, and only the way to its direction counts.
            width = cast(self.bandwidth.factor, points.dtype)
            step = ((self.moved(points, step) - points) / width).nan_to_num_(0.0)
        return Shift(step, sums, self.flat)

    @functools.cached_property
    def _widths(self) -> Tensor:
        return cast(self.bandwidth.factor, self.data.dtype)

    def moved(self, points: Tensor, steps: Tensor) -> Tensor:
        if self.bandwidth.is_matrix:
            return self.fold(points + self.bandwidth.unwhiten(steps[None])[0])
        widths = self.bandwidth.factor if points.dtype == self.wide else self._widths
        return self.fold(torch.addcmul(points, steps, widths))

    @functools.cached_property
    def _frame(self) -> tuple[Tensor, Tensor]:
        return cast(self.data[0], self.wide), self.bandwidth.metric[0]

    def scaled(self, points: Tensor) -> Tensor:
        """Wide coordinates whose distances are in bandwidths; a periodic axis becomes a circle."""
        origin, metric = self._frame
        if metric.ndim == 2:
            return (points - origin) @ metric.T
        scaled, circles = (points - origin).div_(metric), []
        for d, axis in enumerate(self.space.axes):
            if axis.period is not None:
                radius = axis.period / (2 * math.pi * metric.expand(points.shape[1])[d])
                angle = scaled[:, d] / radius
                scaled[:, d] = radius * angle.cos()
                circles.append(radius * angle.sin()[:, None])
        return torch.cat([scaled, *circles], 1) if circles else scaled
