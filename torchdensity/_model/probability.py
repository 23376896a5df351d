"""The mass of one kernel density in boxes, summed kernel by kernel."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchdensity._engine.dispatch import compiled_backend
from torchdensity._kernels.formulas import GAUSSIAN, Kernel
from torchdensity._kernels.lookup import named_kernel
from torchdensity._model.gaussian_boxes import box_masses
from torchdensity._model.mixture import Mixture
from torchdensity._model.space import Axis
from torchdensity._runtime.upstream import (
    in_func_transform,
    is_followed,
)

_CHUNK_ELEMENTS = 2**17


def effective_reach(kernel: Kernel) -> float:
    """In bandwidths, beyond which the mass is under 1e-18."""
    if kernel.compact:
        return kernel.reach
    return 9.0 if kernel is GAUSSIAN else 44.0 if kernel.built_in else 1e26


def standardised(edge: Tensor, centres: Tensor, widths: Tensor) -> Tensor:
    """Infinite edges stay out of the arithmetic, where they would turn gradients into NaN."""
    infinite = edge.isinf()
    beyond = torch.where(infinite, edge.detach().sign() * 1e30, 0.0)
    return torch.addcdiv(beyond, edge.masked_fill(infinite, 0.0) - centres, widths)


def _axis_mass(
    axis: Axis, kernel: Kernel, low: Tensor, high: Tensor, centres: Tensor, widths: Tensor
) -> Tensor:
    """(M, N): each kernel's mass between the edges (M, 1), with its images."""
    low, high = low.clamp(axis.low, axis.high), high.clamp(axis.low, axis.high)
    reach = 0.0 if axis.free else effective_reach(kernel) * float(widths.detach().max())
    if axis.period is not None:
        length = (high - low).clamp_max(axis.period)
        low = axis.fold(low.nan_to_num(torch.nan, 0.0, 0.0), centres.detach().min())
        high, reach = low + length, reach + axis.period
    images = (sign * centres + shift for sign, shift in axis.maps(reach))
    masses = (
        kernel.mass_between(standardised(low, at, widths), standardised(high, at, widths))
        for at in images
    )
    return functools.reduce(torch.add, masses)


class WideParts(NamedTuple):
    """In the widest float type."""

    centres: Tensor  # (N, D)
    shares: Tensor  # (N,)
    widths: Tensor  # (N, D)


def wide_parts(mixture: Mixture) -> WideParts:
    centres = mixture.centres[0].to(mixture.wide)
    weights = torch.ones_like(centres[:, 0]) if mixture.weights is None else mixture.weights[0]
    weights = weights.to(centres)
    widths = mixture.bandwidth.deviations(centres.shape[1]).expand_as(centres)
    return WideParts(centres, weights / weights.sum(), widths)


def _recomputed(function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
    """Recompute in the backward pass, so that the pairs are never all stored."""
    recording = torch.is_grad_enabled() and any(a.requires_grad for a in arguments)
    if not recording or in_func_transform():
        return function(*arguments)
    from torch.utils.checkpoint import checkpoint

    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)


def _correlated(mixture: Mixture, low: Tensor, high: Tensor) -> Tensor:
    if mixture.space.axes:
        raise ValueError("box_probability with a period needs a scalar or diagonal bandwidth")
    centres, shares, widths = wide_parts(mixture)

    def of_box(low: Tensor, high: Tensor, widths: Tensor) -> Tensor:
        axes = (~(low == -torch.inf) | ~(high == torch.inf)).nonzero()[:, 0].tolist() or [0]
        edges = (
            standardised(edge[axes], centres[:, axes], widths[:, axes]) for edge in (low, high)
        )
        correlations = mixture.bandwidth.correlations(axes)
        return box_masses(next(edges), next(edges), correlations, shares) @ shares

    boxes = [_recomputed(of_box, *box, widths) for box in zip(low, high, strict=True)]
    return torch.stack(boxes) if boxes else low[:, 0]


def box_probability(mixture: Mixture, low: Tensor, high: Tensor) -> Tensor:
    """The share of the kernels' mass in each of the boxes (M, D), before any cut."""
    if mixture.bandwidth.correlated and low.shape[1] > 1:
        return _correlated(mixture, low, high).clamp_max(1)
    kernel, (centres, shares, widths) = named_kernel(mixture.kernel), wide_parts(mixture)
    fusible = kernel is GAUSSIAN and centres.is_cpu and not mixture.space.axes
    if fusible and not is_followed(low, high, widths):
        fused = compiled_backend("boxes", centres, 100 * len(low) * centres.numel())
        if fused is not None:
            return fused.loops.box_sums(low, high, centres, widths, shares).clamp_max(1)

    def block(low: Tensor, high: Tensor, centres: Tensor, shares: Tensor, widths: Tensor) -> Tensor:
        masses = (
            _axis_mass(axis, kernel, low[:, d, None], high[:, d, None], centres[:, d], widths[:, d])
            for d, axis in enumerate(mixture.axes)
        )
        return functools.reduce(torch.mul, masses) @ shares

    columns = min(mixture.centres.shape[1], _CHUNK_ELEMENTS)
    kernels = list(
        zip(*(values.split(columns) for values in (centres, shares, widths)), strict=True)
    )
    boxes = zip(*(edge.split(_CHUNK_ELEMENTS // columns) for edge in (low, high)), strict=True)
    totals = [
        functools.reduce(torch.add, (_recomputed(block, *box, *some) for some in kernels))
        for box in boxes
    ]
    return torch.cat(totals).clamp_max(1)
