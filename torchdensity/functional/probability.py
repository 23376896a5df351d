"""Integrals of one kernel density: distribution functions, quantiles and boxes."""

import math
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchdensity.functional.density import Mixture
from torchdensity.functional.support import Axis, Support
from torchdensity.kernel_lookup import named_kernel
from torchdensity.kernels import GAUSSIAN, Kernel

_CHUNK_ELEMENTS = 2**19
_TABLE_FROM_PAIRS = 2**20
_TABLE_NODES = 14
_FAINTEST_IN_TABLE = 1e-7
_SOBOL_POINTS = 2**12


def axes_of(mixture: Mixture) -> tuple[Axis, ...]:
    support: Support | None = getattr(mixture, "support", None)
    return (Axis(),) * mixture.data.shape[2] if support is None else support.axes


def _reach(kernel: Kernel) -> float:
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
    flipped = low > 0
    low, high = torch.where(flipped, -high, low), torch.where(flipped, -low, high)
    above = high > 0
    upper = kernel.mass_beyond(torch.where(above, high, -high))
    return (torch.where(above, 1 - upper, upper) - kernel.mass_beyond(-low)).clamp_min(0)


def _standardised(edge: Tensor, centres: Tensor, widths: Tensor) -> Tensor:
    """Infinite edges stay out of the arithmetic, where they would turn gradients into NaN."""
    finite = ~edge.isinf()
    return torch.where(
        finite, (torch.where(finite, edge, 0.0) - centres) / widths, edge.sign() * 1e30
    )


def _axis_mass(
    axis: Axis, kernel: Kernel, low: Tensor, high: Tensor, centres: Tensor, widths: Tensor
) -> Tensor:
    """(M, N): each kernel's mass between the edges (M, 1), with its images."""
    low, high = low.clamp(axis.low, axis.high), high.clamp(axis.low, axis.high)
    reach = _reach(kernel) * float(widths.detach().max())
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


def _parts(mixture: Mixture) -> tuple[Tensor, Tensor, Tensor]:
    """Centres (N, D), shares (N,) and scales (N,), in the widest float type."""
    data = mixture.data[0].to(mixture.factor.dtype)
    weights, scales = (
        torch.ones_like(data[:, 0]) if v is None else v[0].to(data)
        for v in (mixture.weights, mixture.scales)
    )
    return data, weights / weights.sum(), scales


def _in_chunks(function: Callable[..., Tensor], *arguments: Tensor) -> Tensor:
    """Recompute in the backward pass, so that the pairs are never all stored."""
    if not (torch.is_grad_enabled() and any(a.requires_grad for a in arguments)):
        return function(*arguments)
    if torch._C._are_functorch_transforms_active():
        return function(*arguments)
    from torch.utils.checkpoint import checkpoint

    return checkpoint(function, *arguments, use_reentrant=False, preserve_rng_state=False)


def box_probability(mixture: Mixture, low: Tensor, high: Tensor) -> Tensor:
    """The mass in each of the boxes (M, D), summed kernel by kernel."""
    (data, shares, scales), kernel, axes = (
        _parts(mixture),
        named_kernel(mixture.kernel),
        axes_of(mixture),
    )
    factor, dim = mixture.factor[0], data.shape[1]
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
            total = total + _in_chunks(
                lambda *a, w=share: block(*a) @ w, lows, highs, factor, centres, own
            )
        totals.append(total)
    return torch.cat(totals).clamp_max(1)


def _summed_cdf(mixture: Mixture, x: Tensor) -> Tensor:
    return box_probability(mixture, torch.full_like(x, -math.inf)[:, None], x[:, None])


def _tabulated_cdf(mixture: Mixture) -> Callable[[Tensor], Tensor]:
    """Integrate a smooth density itself, over panels about a bandwidth wide, in linear time."""
    (axis,), data = axes_of(mixture), mixture.data[0, :, 0].detach().to(mixture.factor.dtype)
    width = mixture.factor.item()
    width = axis.length / math.ceil(axis.length / width) if axis.length < math.inf else width
    origin = next(v for v in (axis.low, axis.high, data[0].item()) if math.isfinite(v))
    reach = math.ceil(_reach(named_kernel(mixture.kernel)) * mixture.factor.item() / width)
    occupied = torch.from_numpy(np.unique(((data - origin) / width).floor_().numpy(force=True))).to(
        data
    )
    cells = (occupied[:, None] + torch.arange(-reach, reach + 1, device=data.device)).unique()
    middles = origin + (cells + 0.5) * width
    middles = middles[(middles > axis.low) & (middles < axis.high)]
    nodes = np.cos(np.pi * (np.arange(_TABLE_NODES) + 0.5) / _TABLE_NODES)
    integrate = np.polynomial.polynomial.polyint(
        np.linalg.inv(np.vander(nodes, increasing=True)), lbnd=-1
    )
    points = middles[:, None] + data.new_tensor(nodes) * (width / 2)
    density = mixture.log_prob(points.reshape(1, -1, 1)).exp().reshape(points.shape)
    powers = data.new_tensor(integrate) @ density.T * (width / 2)
    masses = powers.sum(0)
    before = torch.nn.functional.pad(masses.cumsum(0), (1, -1))

    def cdf(x: Tensor) -> Tensor:
        at = (
            torch.searchsorted(middles - width / 2, x.detach().contiguous(), right=True) - 1
        ).clamp_min(0)
        t = ((x - middles[at]) * (2 / width)).clamp(-1, 1)
        value = powers[-1, at]
        for row in powers.flip(0)[1:]:
            value = torch.addcmul(row[at], value, t)
        value = (value + before[at]).clamp_max(1)
        faint = (value < _FAINTEST_IN_TABLE).nonzero()[:, 0]
        return value.index_put((faint,), _summed_cdf(mixture, x[faint])) if len(faint) else value

    return cdf


def distribution_function(mixture: Mixture, calls: int) -> Callable[[Tensor], Tensor]:
    """The cdf of a one-dimensional mixture of the widest float type, for about so many arguments."""
    smooth = mixture.kernel in ("gaussian", "logistic") and mixture.scales is None
    # Panels are placed by position, which must resolve the bandwidth finely.
    resolved = float(mixture.data.detach().abs().max()) < 1e5 * mixture.factor.item()
    if smooth and resolved and calls * mixture.data.shape[1] > _TABLE_FROM_PAIRS:
        return _tabulated_cdf(mixture)
    return lambda x: _summed_cdf(mixture, x)


def quantiles(mixture: Mixture, shares: Tensor) -> Tensor:
    """The least x with cdf(x) >= share, by Newton steps kept inside a shrinking bracket."""
    (data, weights, scales), (axis,), kernel = (
        _parts(mixture),
        axes_of(mixture),
        named_kernel(mixture.kernel),
    )
    cdf, width = distribution_function(mixture, 8 * len(shares)), mixture.factor.item()

    def density(x: Tensor) -> Tensor:
        return mixture.log_prob(x[None, :, None])[0].exp()

    with torch.no_grad():
        ordered, order = data[:, 0].sort()
        reach = scales * width * (kernel.reach if kernel.compact else 20 * _reach(kernel))
        ends = [
            max(float((data[:, 0] - reach)[weights > 0].min()), axis.low),
            min(float((data[:, 0] + reach)[weights > 0].max()), axis.high),
        ]
        x = ordered[
            torch.searchsorted(weights[order].cumsum(0), shares.contiguous()).clamp_max(
                len(data) - 1
            )
        ]
        low, high = (torch.full_like(x, end) for end in ends)
        active = ((shares > 0) & (shares < 1)).nonzero()[:, 0]
        for _ in range(300):
            if not len(active):
                break
            here, wanted = x[active], shares[active]
            value = cdf(here)
            low[active] = a = torch.where(value < wanted, here, low[active])
            high[active] = b = torch.where(value < wanted, high[active], here)
            # Newton on the logarithm, which stays quick far out in the lower tail.
            newton = here - (value / wanted).log() * value / density(here)
            x[active] = step = torch.where((newton >= a) & (newton <= b), newton, (a + b) / 2)
            settled = (step - here).abs() <= 1e-9 * width + 2 * torch.finfo(
                x.dtype
            ).eps * here.abs()
            active = active[~settled]
    if torch.is_grad_enabled() and (shares.requires_grad or mixture.factor.requires_grad):
        miss = (cdf(x) - shares) / density(x).detach().clamp_min(1e-300)
        x = x - (miss - miss.detach())
    ends = ends if kernel.compact else [axis.low, axis.high]
    x = torch.where(shares == 0, ends[0], torch.where(shares == 1, ends[1], x))
    return torch.where(shares.isnan(), math.nan, x)
