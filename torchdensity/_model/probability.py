"""The mass of one kernel density in boxes, summed kernel by kernel."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchdensity._kernels.formulas import GAUSSIAN, Kernel
from torchdensity._kernels.lookup import named_kernel
from torchdensity._model.mixture import Mixture
from torchdensity._model.space import Axis
from torchdensity._runtime.upstream import in_func_transform

_CHUNK_ELEMENTS = 2**17
_SOBOL_POINTS = 2**12


def effective_reach(kernel: Kernel) -> float:
    """In bandwidths, beyond which the mass is under 1e-18."""
    return (
        kernel.reach
        if kernel.compact
        else 9.0
        if kernel is GAUSSIAN
        else 44.0
        if kernel.built_in
        else 1e26
    )


def _between(kernel: Kernel, low: Tensor, high: Tensor) -> Tensor:
    """The unit kernel's mass on [low, high], to full relative accuracy in either tail."""
    # By symmetry, the interval may as well lean to the upper side.
    near, far = torch.maximum(low, -high), torch.maximum(high, -low)
    return (kernel.mass_above(near) - kernel.mass_above(far)).clamp_min(0)


def _standardised(edge: Tensor, centres: Tensor, widths: Tensor) -> Tensor:
    """Infinite edges stay out of the arithmetic, where they would turn gradients into NaN."""
    infinite = edge.isinf()
    beyond = torch.where(infinite, edge.detach().sign() * 1e30, 0.0)
    return torch.addcdiv(beyond, edge.masked_fill(infinite, 0.0) - centres, widths)


def _axis_mass(
    axis: Axis, kernel: Kernel, low: Tensor, high: Tensor, centres: Tensor, widths: Tensor
) -> Tensor:
    """(M, N): each kernel's mass between the edges (M, 1), with its images."""
    low, high = low.clamp(axis.low, axis.high), high.clamp(axis.low, axis.high)
    reach = effective_reach(kernel) * float(widths.detach().max())
    if axis.period is not None:
        length = (high - low).clamp_max(axis.period)
        low = axis.fold(low.nan_to_num(math.nan, 0.0, 0.0), centres.detach().min())
        high, reach = low + length, reach + axis.period
    masses = []
    for sign, shift in axis.maps(reach):
        images = sign * centres + shift
        masses.append(
            _between(kernel, *(_standardised(edge, images, widths) for edge in (low, high)))
        )
    return masses[0] if len(masses) == 1 else torch.stack(masses).sum(0)


def _correlated_mass(low: Tensor, high: Tensor, factor: Tensor) -> Tensor:
    """A centred Gaussian's mass in boxes (..., D), by Genz's conditioning on fixed Sobol points."""
    dim = low.shape[-1]
    engine = torch.quasirandom.SobolEngine(dim - 1, scramble=dim > 2, seed=0)
    shares = (
        engine.draw(_SOBOL_POINTS, dtype=torch.float64).to(low) + (dim == 2) * 0.5 / _SOBOL_POINTS
    )
    mass, drawn = low.new_ones(()), list[Tensor]()
    for d in range(dim):
        mean = sum(factor[d, e] * value for e, value in enumerate(drawn))
        ends = [(edge[..., d, None] - mean) / factor[d, d] for edge in (low, high)]
        step = _between(GAUSSIAN, *ends)
        mass = mass * step
        if d < dim - 1:
            flipped = ends[0] > 0
            below = torch.special.ndtr(torch.where(flipped, -ends[1], ends[0]))
            value = torch.special.ndtri((below + step * shares[:, d]).clamp(1e-300, 1 - 1e-16))
            drawn.append(torch.where(flipped, -value, value))
    return mass.mean(-1)


def wide_parts(mixture: Mixture) -> tuple[Tensor, Tensor, Tensor]:
    """Centres (N, D), shares (N,) and scales (N,), in the widest float type."""
    data = mixture.centres[0].to(mixture.wide)
    weights, scales = (
        torch.ones_like(data[:, 0]) if v is None else v[0].to(data)
        for v in (mixture.weights, mixture.bandwidth.scales)
    )
    return data, weights / weights.sum(), scales


def _recomputed(function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
    """Recompute in the backward pass, so that the pairs are never all stored."""
    if not (torch.is_grad_enabled() and any(a.requires_grad for a in arguments)):
        return function(*arguments)
    if in_func_transform():
        return function(*arguments)
    from torch.utils.checkpoint import checkpoint

    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)


def box_probability(mixture: Mixture, low: Tensor, high: Tensor) -> Tensor:
    """The mass in each of the boxes (M, D), summed kernel by kernel."""
    (data, shares, scales), kernel, axes = (
        wide_parts(mixture),
        named_kernel(mixture.kernel),
        mixture.axes,
    )
    factor, dim = mixture.bandwidth.factor[0], data.shape[1]
    correlated = factor.ndim == 2 and dim > 1
    if correlated and not all(axis.free for axis in axes):
        raise ValueError("box_probability with a period needs a scalar or diagonal bandwidth")

    def block(low: Tensor, high: Tensor, factor: Tensor, centres: Tensor, own: Tensor) -> Tensor:
        if correlated:
            edges = (_standardised(edge[:, None], centres, own[:, None]) for edge in (low, high))
            return _correlated_mass(next(edges), next(edges), factor)
        widths, mass = factor.flatten().expand(dim), low.new_ones(())
        for d, axis in enumerate(axes):
            mass = mass * _axis_mass(
                axis, kernel, low[:, d, None], high[:, d, None], centres[:, d], widths[d] * own
            )
        return mass

    pairs = _CHUNK_ELEMENTS // (_SOBOL_POINTS if correlated else 1)
    columns, totals = min(len(data), pairs), []
    for lows, highs in zip(low.split(pairs // columns), high.split(pairs // columns), strict=True):
        total = low.new_zeros(len(lows))
        for centres, own, share in zip(
            *(v.split(columns) for v in (data, scales, shares)), strict=True
        ):
            total = total + _recomputed(
                lambda *a, w=share: block(*a) @ w, lows, highs, factor, centres, own
            )
        totals.append(total)
    return torch.cat(totals).clamp_max(1)
