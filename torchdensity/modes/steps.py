"""One exact mean-shift step, and the kernels that can be climbed."""

from typing import NamedTuple

from torch import Tensor

from torchdensity._engine.columns import FIRST, LOG_UNIT, SLOPE, TOTAL
from torchdensity._kernels.lookup import KernelLike, kernel_name
from torchdensity._model.mixture import Mixture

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


class Shift(NamedTuple):
    step: Tensor  # (M, D), in bandwidths
    log_density: Tensor  # (M,), up to a constant
    log_window: Tensor  # (M,): for the flat window, twice the weight inside it


def shift_at(mixture: Mixture, points: Tensor) -> Shift:
    sums = mixture.local_sums(points[None])[0]
    unit, slope = sums[:, LOG_UNIT], sums[:, SLOPE]
    step = sums[:, FIRST:] * slope.reciprocal().nan_to_num_(posinf=0.0)[:, None]
    return Shift(
        *(v.to(points.dtype) for v in (step, sums[:, TOTAL].log() + unit, slope.log() + unit))
    )
