"""Scott's and Silverman's rules, from moments that can be accumulated batch by batch."""

import math
import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from torchdensity._runtime.tensors import widest_float

_CHUNK_ELEMENTS = 2**19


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


def measure_spread(
    data: Tensor, weights: Tensor | None, full: bool, before: Spread | None = None
) -> Spread:
    """The moments of (N, D) data, together with those measured ``before``."""
    if before is not None and len(data) == 0:
        return before
    wide, spread = widest_float(data.device), before
    origin = data[0 if weights is None else weights.argmax()].to(wide)
    step = max(256, _CHUNK_ELEMENTS // data.shape[1])
    for start in range(0, len(data), step):
        offsets = data[start : start + step] - origin
        if weights is None:
            weight, concentration = float(len(offsets)), 1 / len(offsets)
            shares = offsets.new_full((len(offsets),), concentration)
        else:
            shares = weights[start : start + step].to(wide)
            if not (weight := float(shares.sum())):
                continue
            shares = shares / weight
            concentration = float(shares @ shares)
        mean = shares @ offsets
        offsets -= mean
        scatter = (offsets.mT * shares) @ offsets if full else shares @ offsets.square_()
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


def is_constant(means: Tensor, variances: Tensor, dtype: torch.dtype) -> Tensor:
    """Which columns vary by no more than arithmetic in ``dtype`` would make a constant vary."""
    return variances.sqrt() <= max(2 * torch.finfo(dtype).eps, 1e-13) * means.abs()


def constant_widths(means: Tensor) -> Tensor:
    """So narrow that any other value is an outlier, yet wider than float32's rounding."""
    return 1e-6 * means.abs().masked_fill(means == 0, 1.0)


def no_spread() -> ValueError:
    return ValueError(
        "bandwidth: a rule needs spread, but X has only 1 sample or all its (weighted) rows "
        "are equal; give the bandwidth as a number"
    )


def usable_covariance(spread: Spread, dtype: torch.dtype) -> tuple[Tensor, list[int]]:
    """The covariance (or variances) made positive definite, and the axes that needed it."""
    covariance = spread.covariance
    variance = covariance.diagonal() if covariance.ndim == 2 else covariance
    least, most = map(float, variance.aminmax())
    if not most < math.inf:
        raise ValueError("bandwidth: the variance of X overflows; rescale X")
    if least > 0 and covariance.ndim == 1:
        return variance, []
    constant = variance == 0
    if constant.all():
        raise ValueError(
            "bandwidth: a rule needs spread, but X has only 1 sample or all its (weighted) rows "
            "are equal; give the bandwidth as a number"
        )
    degenerate = constant
    variance = variance.masked_fill(constant, float(variance[~constant].log().mean().exp()))
    if covariance.ndim == 1:
        return variance, degenerate.nonzero().flatten().tolist()
    correlation = (covariance / variance.sqrt() / variance.sqrt()[:, None]).fill_diagonal_(1)
    values, vectors = torch.linalg.eigh(correlation.cpu())
    flat = values < max(8 * torch.finfo(dtype).eps * len(values) ** 0.5, 1e-13)
    covariance = covariance.diagonal_scatter(variance)
    if flat.any():
        degenerate = degenerate | (vectors[:, flat].square().sum(1) > 1e-4).to(constant.device)
        covariance = torch.diag(variance)
    return covariance, degenerate.nonzero().flatten().tolist()


def warn_if_degenerate(axes: list[int]) -> None:
    if axes:
        listed = ", ".join(map(str, axes[:20])) + (", ..." if len(axes) > 20 else "")
        warnings.warn(
            f"X is degenerate along axes {listed}: they are constant or linearly dependent. "
            "Constant axes take the other axes' typical bandwidth, and a singular matrix keeps "
            "its diagonal. Drop such columns, or give the bandwidth as a number.",
            DegenerateDataWarning,
            stacklevel=5,
        )


def rule_bandwidth(rule: str, size: float, covariance: Tensor, kind: str) -> Tensor:
    """The Gaussian bandwidth (), (D,) or (D, D) for an effective ``size``."""
    dim = len(covariance)
    shrink = (size if rule == "scott" else size * (dim + 2) / 4) ** (-2 / (dim + 4))
    if kind == "full":
        return covariance * shrink
    return ((covariance.mean() if kind == "scalar" else covariance) * shrink).sqrt()
