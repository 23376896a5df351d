"""Scott's and Silverman's rules, from moments that can be accumulated batch by batch."""

import warnings
from typing import NamedTuple

import torch
from torch import Tensor

from torchdensity.tensors import widest_float

_CHUNK_ELEMENTS = 2**19


class DegenerateDataWarning(UserWarning):
    """The data has no spread along some direction, so a rule had to make one up."""


class Spread(NamedTuple):
    """Weighted moments. Offsets from a real point keep a constant column's variance exactly zero."""

    origin: Tensor
    weight: Tensor
    squared_weight: Tensor
    mean: Tensor  # of the offsets
    scatter: Tensor  # (D,) or (D, D)

    @property
    def effective_size(self) -> Tensor:
        """Kish's: the number of equal weights that would be as informative."""
        return self.weight.square() / self.squared_weight

    @property
    def covariance(self) -> Tensor:
        spare = self.weight - self.squared_weight / self.weight
        return self.scatter / spare.clamp_min(self.weight * torch.finfo(spare.dtype).eps)


def measure_spread(
    data: Tensor, weights: Tensor | None, full: bool, before: Spread | None = None
) -> Spread:
    """The moments of (N, D) data, together with those measured ``before``."""
    wide, spread = widest_float(data.device), before
    origin = (
        data[0 if weights is None else weights.argmax()].to(wide)
        if before is None
        else before.origin
    )
    step = max(256, _CHUNK_ELEMENTS // data.shape[1])
    for start in range(0, len(data), step):
        offsets = data[start : start + step] - origin
        w = (
            offsets.new_ones(len(offsets))
            if weights is None
            else weights[start : start + step].to(wide)
        )
        weight = w.sum()
        mean = w @ offsets / weight.clamp_min(torch.finfo(wide).tiny)
        offsets -= mean
        scatter = (offsets.mT * w) @ offsets if full else w @ offsets.square_()
        part = Spread(origin, weight, w @ w, mean, scatter)
        spread = part if spread is None else _merge(spread, part)
    assert spread is not None
    return spread


def _merge(one: Spread, other: Spread) -> Spread:
    weight, gap = one.weight + other.weight, other.mean - one.mean
    share = other.weight / weight.clamp_min(torch.finfo(weight.dtype).tiny)
    between = (gap.outer(gap) if one.scatter.ndim == 2 else gap.square()) * one.weight * share
    squared_weight = one.squared_weight + other.squared_weight
    scatter = one.scatter + other.scatter + between
    return Spread(one.origin, weight, squared_weight, one.mean + gap * share, scatter)


def usable_covariance(spread: Spread, dtype: torch.dtype) -> tuple[Tensor, list[int]]:
    """The covariance (or variances) made positive definite, and the axes that needed it."""
    covariance = spread.covariance
    variance = covariance.diagonal() if covariance.ndim == 2 else covariance
    if not variance.isfinite().all():
        raise ValueError("bandwidth: the variance of X overflows; rescale X or sample_weight")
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


def rule_bandwidth(rule: str, size: Tensor, covariance: Tensor, kind: str) -> Tensor:
    """The Gaussian bandwidth (), (D,) or (D, D) for an effective ``size``."""
    dim = len(covariance)
    shrink = (size if rule == "scott" else size * (dim + 2) / 4) ** (-2 / (dim + 4))
    if kind == "full":
        return covariance * shrink
    return ((covariance.mean() if kind == "scalar" else covariance) * shrink).sqrt()
