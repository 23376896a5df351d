"""Scott's and Silverman's rules, from moments that can be accumulated batch by batch."""

import math
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from torchdensity._kernels.formulas import Kernel
from torchdensity._runtime.progress import warn
from torchdensity._runtime.tensors import as_array, cast, widest_float

_CHUNK_ELEMENTS, _MANY_COLUMNS = 2**19, 16
_Values = TypeVar("_Values", Tensor, np.ndarray)


class DegenerateDataWarning(UserWarning):
    """The data has no spread along some direction, so a rule had to make one up."""


class Spread(NamedTuple):
    """Weighted moments. Offsets from a real point keep a constant column's variance exactly zero.

    All but ``weight`` are relative to it, so that the weights' unit cannot overflow them.
    """

    origin: Tensor
    weight: float
    concentration: float  # the sum of squared shares
    mean: Tensor  # of the offsets
    scatter: Tensor  # (D,) or (D, D)

    @property
    def effective_size(self) -> float:
        """Kish's: the number of equal weights that would be as informative."""
        return 1 / self.concentration

    @property
    def covariance(self) -> Tensor:
        return self.scatter / max(1 - self.concentration, torch.finfo(self.scatter.dtype).eps)


@dataclass
class Selection:
    bandwidth: Tensor  # (), (D,) or (D, D), in the widest float type
    degenerate_axes: list[int] = field(default_factory=list)
    guards: list[str] = field(default_factory=list)
    converged: bool = True
    objectives: list[float] = field(default_factory=list)
    steps: Tensor | None = None  # the bandwidth at each step of "loo"
    spread: Spread | None = None


def kernel_ratio(kernel: Kernel, dim: int, matrix: bool) -> float:
    """Multiplies a Gaussian bandwidth into the one at which ``kernel`` has the same variance."""
    deviation = kernel.deviation(dim)
    if not math.isfinite(deviation):
        raise ValueError("bandwidth: rules need a kernel of finite variance; give a number instead")
    return deviation ** (-2 if matrix else -1)


def measure_spread(
    data: Tensor,
    weights: Tensor | None,
    full: bool,
    before: Spread | None = None,
    counts: Tensor | None = None,
) -> Spread:
    """The moments of (N, D) data, each row seen ``counts`` times, with those measured ``before``."""
    if before is not None and len(data) == 0:
        return before
    wide, spread = widest_float(data.device), before
    if counts is not None:
        counts = counts.to(wide)
        weights = counts if weights is None else weights * counts
    origin = cast(data[0 if weights is None else weights.argmax()], wide)
    step = max(256, _CHUNK_ELEMENTS // data.shape[1])
    for start in range(0, len(data), step):
        # With the rows along the last axis, a few columns still fill the vectors.
        columns = data[start : start + step].T
        out = origin.new_empty(columns.shape) if len(columns) < _MANY_COLUMNS else None
        offsets = torch.sub(columns, origin[:, None], out=out)
        if weights is None:
            weight, mean = float(offsets.shape[1]), offsets.mean(1, keepdim=True)
            offsets, concentration = offsets.sub_(mean).mul_(weight**-0.5), 1 / weight
        else:
            shares = weights[start : start + step].to(wide)
            if not (weight := float(shares.sum())):
                continue
            shares = shares / weight
            each = shares if counts is None else shares / counts[start : start + step].clamp_min(1)
            concentration, mean = float(shares @ each), offsets @ shares[:, None]
            offsets.sub_(mean).mul_(shares.sqrt_())
        mean, scatter = mean[:, 0], offsets @ offsets.T if full else offsets.square_().sum(1)
        part = Spread(origin, weight, concentration, mean, scatter)
        spread = part if spread is None else merge_spreads(spread, part)
    assert spread is not None
    return spread


def merge_spreads(one: Spread, other: Spread) -> Spread:
    weight, gap = one.weight + other.weight, (other.origin - one.origin) + (other.mean - one.mean)
    kept, share = one.weight / weight, other.weight / weight
    between = gap.outer(gap) if one.scatter.ndim == 2 else gap.square()
    scatter = kept * one.scatter + share * other.scatter + kept * share * between
    concentration = kept**2 * one.concentration + share**2 * other.concentration
    return Spread(one.origin, weight, concentration, one.mean + gap * share, scatter)


def is_constant(means: _Values, variances: _Values, dtype: torch.dtype) -> _Values:
    """Which columns vary by no more than arithmetic in ``dtype`` would make a constant vary."""
    return variances**0.5 <= max(2 * torch.finfo(dtype).eps, 1e-13) * abs(means)


def constant_widths(means: _Values) -> _Values:
    """So narrow that any other value is an outlier, yet wider than float32's rounding."""
    return 1e-6 * (abs(means) + (means == 0))


def no_spread() -> ValueError:
    return ValueError(
        "bandwidth: a rule needs spread, but X has only 1 sample or all its (weighted) rows "
        "are equal; give the bandwidth as a number"
    )


def usable_covariance(
    spread: Spread, dtype: torch.dtype
) -> tuple[np.ndarray, np.ndarray, list[int]]:
    """The covariance (or variances) made positive definite, a mask of the constant axes, and all
    the axes that needed help. ``dtype`` is the data's."""
    covariance, means = as_array(spread.covariance), as_array(spread.origin + spread.mean)
    variance = covariance.diagonal() if covariance.ndim == 2 else covariance
    if not variance.max() < math.inf:
        raise ValueError("bandwidth: the variance of X overflows; rescale X")
    degenerate = constant = is_constant(means, variance, dtype)
    if constant.all():
        raise no_spread()
    if constant.any():
        variance = np.where(constant, constant_widths(means * constant) ** 2, variance)
        apart = constant | constant[:, None] if covariance.ndim == 2 else None
        covariance = variance if apart is None else np.where(apart, np.diag(variance), covariance)
    if covariance.ndim == 2:
        deviations = np.sqrt(variance)
        correlations = torch.from_numpy(covariance / deviations / deviations[:, None])
        values, vectors = (part.numpy() for part in torch.linalg.eigh(correlations))
        # A direction is flat if it holds no more than the rounding of the data, or of these sums.
        rounding = torch.finfo(dtype).eps * (np.abs(means) / deviations + 1) * ~constant
        summing = 200 * np.finfo(values.dtype).eps * len(values) ** 0.5
        flat = values < np.maximum(4 * rounding**2 @ vectors**2, summing)
        if flat.any():
            degenerate = constant | ((vectors[:, flat] ** 2).sum(1) > 1e-4)
            covariance = np.diag(variance)
    return covariance, constant, degenerate.nonzero()[0].tolist()


def warn_if_degenerate(axes: list[int]) -> None:
    if axes:
        listed = ", ".join(map(str, axes[:20])) + (", ..." if len(axes) > 20 else "")
        warn(
            f"X is degenerate along axes {listed}: they are constant or linearly dependent. "
            "Constant axes get a very narrow bandwidth, and a rule's singular matrix keeps "
            "its diagonal. Drop such columns, or give the bandwidth as a number.",
            DegenerateDataWarning,
        )


def rule_of_thumb(rule: str, kind: str, spread: Spread, dtype: torch.dtype) -> Selection:
    """The Gaussian bandwidth by Scott's or Silverman's rule."""
    covariance, constant, degenerate = usable_covariance(spread, dtype)
    size, dim = spread.effective_size, len(covariance)
    if size < 1.1:
        message = "one row has nearly all of sample_weight, so a rule's bandwidth means little"
        warn(message, DegenerateDataWarning)
    shrink = (size if rule == "scott" else size * (dim + 2) / 4) ** (-2 / (dim + 4))
    if kind == "scalar":
        covariance = covariance[~constant].mean()
    value = np.asarray(covariance * shrink if kind == "full" else (covariance * shrink) ** 0.5)
    return Selection(torch.from_numpy(value).to(spread.scatter), degenerate, spread=spread)
