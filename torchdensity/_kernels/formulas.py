"""Each kernel once, as data.

With r2 the squared distance in bandwidths, a kernel is three formulas::

    k(r2)         = exp(exponent(r2)) * shape(r2)     peak 1, zero beyond ``reach``
    -2 dk / d r2  = exp(exponent(r2)) * slope(r2)

``exp(exponent)`` must bound k from r2 outwards: pruning relies on it. Every back end runs these
same functions with its own ``xp``, so they avoid ``**``, ``if`` on values and calls to each other.
"""

import math
import types
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from torchdensity._kernels.radial import RadialMass, log_ball_volume, radial_mass
from torchdensity._runtime.noise import normal_like

Formula = Callable[[Any], Any]


def _sqrt(r2: Tensor) -> Tensor:
    """A square root whose derivative at zero is zero, not infinite."""
    zero = r2 == 0
    return r2.masked_fill(zero, 1.0).sqrt().masked_fill(zero, 0.0)


xp: Any = types.SimpleNamespace(
    exp=torch.exp,
    sqrt=_sqrt,
    where=torch.where,
    minimum=torch.clamp_max,
    maximum=torch.clamp_min,
    static_range=range,
)


def rebind(formula: Callable[..., Any], namespace: Any) -> Callable[..., Any]:
    """The same formula over another back end's ``xp``."""
    scope = {"xp": namespace, "__name__": __name__}
    return types.FunctionType(formula.__code__, scope, formula.__name__)


def zero(r2: Any) -> Any:
    return 0.0


def one(r2: Any) -> Any:
    return 1.0


def _two(r2: Any) -> Any:
    return 2.0


def _gaussian_exponent(r2: Any) -> Any:
    return -0.5 * r2


def _exponential_exponent(r2: Any) -> Any:
    return -xp.sqrt(r2)


def _cone_slope(r2: Any) -> Any:
    return xp.where(r2 > 0.0, 1.0 / xp.sqrt(xp.where(r2 > 0.0, r2, 1.0)), 0.0)


def _linear_shape(r2: Any) -> Any:
    return xp.maximum(1.0 - xp.sqrt(r2), 0.0)


def _epanechnikov_shape(r2: Any) -> Any:
    return xp.maximum(1.0 - r2, 0.0)


def _biweight_shape(r2: Any) -> Any:
    rest = xp.maximum(1.0 - r2, 0.0)
    return rest * rest


def _biweight_slope(r2: Any) -> Any:
    return 4.0 * xp.maximum(1.0 - r2, 0.0)


def _triweight_shape(r2: Any) -> Any:
    rest = xp.maximum(1.0 - r2, 0.0)
    return rest * rest * rest


def _triweight_slope(r2: Any) -> Any:
    rest = xp.maximum(1.0 - r2, 0.0)
    return 6.0 * rest * rest


def _tricube_shape(r2: Any) -> Any:
    rest = xp.maximum(1.0 - r2 * xp.sqrt(r2), 0.0)
    return rest * rest * rest


def _tricube_slope(r2: Any) -> Any:
    r = xp.sqrt(r2)
    rest = xp.maximum(1.0 - r2 * r, 0.0)
    return 9.0 * r * rest * rest


def _cosine_shape(r2: Any) -> Any:
    # cos(pi r / 2) as its series in r2: no square root, and smooth at the centre.
    angle2 = 2.4674011002723395 * r2
    series = 1.0 - angle2 * (1.0 / 380.0)
    for n in xp.static_range(9, 0, -1):
        series = 1.0 - angle2 * (1.0 / (2 * n * (2 * n - 1))) * series
    return xp.where(r2 < 1.0, xp.maximum(series, 0.0), 0.0)


def _cosine_slope(r2: Any) -> Any:
    angle2 = 2.4674011002723395 * r2
    series = 1.0 - angle2 * (1.0 / 420.0)
    for n in xp.static_range(9, 0, -1):
        series = 1.0 - angle2 * (1.0 / (2 * n * (2 * n + 1))) * series
    return 2.4674011002723395 * series


# The logistic kernel is sech(r / 2)^2. Its closed form cancels near the centre, so series take over.
def _logistic_exponent(r2: Any) -> Any:
    return xp.where(r2 < 0.01, 0.0, 1.3862943611198906 - xp.sqrt(r2))


def _logistic_shape(r2: Any) -> Any:
    z = xp.where(r2 < 0.01, r2, 0.0)
    series = 1.0 - z * (0.25 - z * (1.0 / 24.0 - z * (17.0 / 2880.0 - z * (31.0 / 40320.0))))
    base = 1.0 + xp.exp(-xp.sqrt(r2))
    return xp.where(r2 < 0.01, series, 1.0 / (base * base))


def _logistic_slope(r2: Any) -> Any:
    z = xp.where(r2 < 0.01, r2, 0.0)
    series = 0.5 - z * (1.0 / 6.0 - z * (17.0 / 480.0 - z * (31.0 / 5040.0)))
    r = xp.sqrt(xp.maximum(r2, 0.01))
    base = 1.0 + xp.exp(-r)
    return xp.where(r2 < 0.01, series, (2.0 - base) / (base * base * base * r))


@dataclass(frozen=True, eq=False)
class Kernel:
    """A radial kernel; its normaliser, variance and sampler follow from the formulas."""

    name: str
    exponent: Formula = zero
    shape: Formula = one
    slope: Formula = zero
    reach: float = math.inf
    max_norm: bool = False
    tail: Formula | None = None  # in one dimension, the share of the mass beyond r; torch only
    _masses: dict[int, RadialMass] = field(default_factory=dict, init=False, repr=False)

    @property
    def compact(self) -> bool:
        return self.reach < math.inf

    @property
    def built_in(self) -> bool:
        return KERNELS.get(self.name) is self

    def edge(self, dtype: torch.dtype) -> float:
        """The largest r2 inside the support; the slack keeps a point exactly on the edge inside."""
        return self.reach**2 * (1 + 4 * torch.finfo(dtype).eps)

    def log_profile(self, r2: Tensor) -> Tensor:
        """log k(r2), for r2 within reach."""
        return self.exponent(r2) + (torch.zeros_like(r2) + self.shape(r2)).log()

    def log_mass(self, dim: int) -> float:
        """Log of the integral of k over ``dim`` dimensions."""
        return log_ball_volume(dim) + math.log(dim) + self._radial(dim).log_total

    def deviation(self, dim: int) -> float:
        """Standard deviation along one axis, at bandwidth 1."""
        log_ratio = self._radial(dim + 2).log_total - self._radial(dim).log_total
        return math.sqrt(math.exp(log_ratio) / dim)

    def draw(self, like: Tensor, generator: torch.Generator | None) -> Tensor:
        """Samples at bandwidth 1, with the shape (count, D), dtype and device of ``like``."""
        direction = normal_like(like, generator)
        direction[:, 0] += (direction == 0).all(1)
        share = like.new_empty(len(like)).uniform_(generator=generator)
        radius = self._radial(like.shape[1]).quantile(share.cpu().double()).to(like)
        return direction * (radius / direction.norm(dim=1))[:, None]

    def mass_above(self, x: Tensor) -> Tensor:
        """In one dimension, at bandwidth 1."""
        below = x < 0
        r = torch.where(below, -x, x)
        if self.tail is None:
            beyond = (1 - self._radial(1).share_within(r)) / 2
        else:
            beyond = self.tail(r.clamp_max(self.reach) if self.compact else r)
        return torch.where(below, 1 - beyond, beyond)

    def mass_between(self, low: Tensor, high: Tensor) -> Tensor:
        """In one dimension, at bandwidth 1, to full relative accuracy in either tail."""
        # By symmetry, the interval may as well lean to the upper side.
        near, far = torch.maximum(low, -high), torch.maximum(high, -low)
        return (self.mass_above(near) - self.mass_above(far)).clamp_min(0)

    def _radial(self, dim: int) -> RadialMass:
        if dim not in self._masses:
            self._masses[dim] = radial_mass(self.log_profile, dim, self.reach)
        return self._masses[dim]


class _Gaussian(Kernel):
    def log_mass(self, dim: int) -> float:
        return dim / 2 * math.log(2 * math.pi)

    def deviation(self, dim: int) -> float:
        return 1.0

    def mass_above(self, x: Tensor) -> Tensor:
        # erfc is many times slower where it underflows.
        return torch.threshold(torch.erfc((x * 0.5**0.5).clamp_max(26)), 1e-295, 0.0) / 2

    def draw(self, like: Tensor, generator: torch.Generator | None) -> Tensor:
        return normal_like(like, generator)


class _Cube(Kernel):
    def log_mass(self, dim: int) -> float:
        return 0.0

    def deviation(self, dim: int) -> float:
        return math.sqrt(1 / 12)

    def draw(self, like: Tensor, generator: torch.Generator | None) -> Tensor:
        return torch.empty_like(like).uniform_(-0.5, 0.5, generator=generator)


GAUSSIAN = _Gaussian("gaussian", _gaussian_exponent, slope=one)


def _compact(name: str, shape: Formula, slope: Formula, tail: Formula) -> Kernel:
    return Kernel(name, shape=shape, slope=slope, reach=1.0, tail=tail)


KERNELS: dict[str, Kernel] = {
    kernel.name: kernel
    for kernel in (
        GAUSSIAN,
        _Cube("parzen", reach=0.5, max_norm=True, tail=lambda r: 0.5 - r),
        _compact("tophat", one, zero, lambda r: (1 - r) / 2),
        _compact("epanechnikov", _epanechnikov_shape, _two, lambda r: (1 - r) ** 2 * (2 + r) / 4),
        _compact("linear", _linear_shape, _cone_slope, lambda r: (1 - r) ** 2 / 2),
        _compact(
            "biweight",
            _biweight_shape,
            _biweight_slope,
            lambda r: (1 - r) ** 3 * (8 + r * (9 + 3 * r)) / 16,
        ),
        _compact(
            "triweight",
            _triweight_shape,
            _triweight_slope,
            lambda r: (1 - r) ** 4 * (16 + r * (29 + r * (20 + 5 * r))) / 32,
        ),
        _compact(
            "tricube",
            _tricube_shape,
            _tricube_slope,
            lambda r: (81 - r * (140 - r**3 * (105 - r**3 * (60 - 14 * r**3)))) / 162,
        ),
        _compact(
            "cosine", _cosine_shape, _cosine_slope, lambda r: torch.sin((1 - r) * math.pi / 4) ** 2
        ),
        Kernel(
            "exponential",
            _exponential_exponent,
            slope=_cone_slope,
            tail=lambda r: torch.exp(-r) / 2,
        ),
        Kernel(
            "logistic",
            _logistic_exponent,
            _logistic_shape,
            _logistic_slope,
            tail=lambda r: torch.sigmoid(-r),
        ),
    )
}

ALIASES = {"uniform": "tophat", "triangular": "linear"}
