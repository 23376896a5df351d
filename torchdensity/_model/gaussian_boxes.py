"""The mass of correlated Gaussians in boxes, by conditioning on one axis after another (Genz, 1992).

Edges are in standard deviations from each Gaussian's centre. The narrowest axis goes first, so that a
small probability is found to the same relative accuracy as a large one.
"""

import math
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from torchdensity._kernels.formulas import GAUSSIAN

# The correlation matrices (n or 1, d, d) of the Gaussians with these numbers.
Correlations = Callable[[Tensor], Tensor]

_NEGLIGIBLE = 1e-11
_CHUNK_ELEMENTS = 2**17
_FEWEST_NODES, _MOST_NODES = 8, 2**14


def _double_exponential(sharpest: float, like: Tensor) -> tuple[Tensor, Tensor]:
    """Tanh-sinh nodes in (0, 1) and weights, for features so many standard deviations wide."""
    half = min(math.ceil(max(18, 9 / sharpest)), 400)
    t = torch.linspace(-3, 3, 2 * half + 1, dtype=like.dtype, device=like.device)
    angle = math.pi * t.sinh()
    weights = t.cosh() * angle.sigmoid() * (-angle).sigmoid()
    return angle.sigmoid()[None, :, None], weights / weights.sum()


def _shifted_sobol(count: int, size: int, dim: int, like: Tensor) -> Callable[[slice], Tensor]:
    """Each Gaussian gets its own shift of the points, so that errors cancel across a mixture."""
    points = torch.quasirandom.SobolEngine(dim, scramble=True, seed=0).draw(
        size, dtype=torch.float64
    )
    shifts = torch.rand(count, 1, dim, generator=torch.Generator().manual_seed(0), device="cpu")
    points, shifts = points.to(like), shifts.to(like)
    return lambda rows: 1 - (2 * (points + shifts[rows]).frac() - 1).abs()


def axis_by_axis(
    low: Tensor, high: Tensor, factor: Tensor, shares: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """From ``shares`` (n, nodes, axes) of the unit cube to points in the boxes (n, d).

    Returns each point's importance, whose mean is the box's mass, and its whitened coordinates.
    """
    mass, drawn, limits = torch.ones_like(shares[..., 0]), list[Tensor](), torch.finfo(low.dtype)
    for d in range(low.shape[1]):
        row = factor[:, d, :, None]
        mean = sum(row[:, e] * value for e, value in enumerate(drawn))
        near, far = ((edge[:, d, None] - mean) / row[:, d] for edge in (low, high))
        part = GAUSSIAN.mass_between(near, far)
        mass = mass * part
        if d < shares.shape[2]:
            flipped = near > -far
            below = GAUSSIAN.mass_above(torch.where(flipped, far, -near))
            share = (below + part * shares[..., d]).clamp(limits.tiny, 1 - limits.eps)
            drawn.append(torch.where(flipped, -1.0, 1.0) * torch.special.ndtri(share))
    return mass, drawn


def conditioned(
    low: Tensor, high: Tensor, factor: Tensor, drawn_axes: int, sharpest: float, budget: int
) -> Iterator[tuple[slice, Tensor, list[Tensor]]]:
    """A quadrature of n Gaussians with Cholesky ``factor`` (n, d, d), over boxes (n, d).

    Yields, by chunks: rows, the nodes' masses (rows, nodes), and their whitened coordinates along
    each of the first ``drawn_axes``. Several axes share about ``budget`` nodes among the Gaussians.
    """
    count = len(low)
    if drawn_axes == 1:
        line, weights = _double_exponential(sharpest, low)
    else:
        size = min(max(1 << (budget // count).bit_length() >> 1, _FEWEST_NODES), _MOST_NODES)
        cube, weights = (
            _shifted_sobol(count, size, drawn_axes, low),
            low.new_full((size,), 1 / size),
        )
    step = max(1, _CHUNK_ELEMENTS // len(weights))
    for start in range(0, count, step):
        rows = slice(start, start + step)
        shares = line if drawn_axes == 1 else cube(rows)
        mass, drawn = axis_by_axis(low[rows], high[rows], factor[rows], shares)
        yield rows, mass * weights, drawn


def _integrated(
    low: Tensor, high: Tensor, order: Tensor, correlation: Tensor, budget: int
) -> Tensor:
    """Over the axes that ``order`` (n, d) lists for each Gaussian."""
    sets = torch.arange(len(order), device=order.device).clamp_max(len(correlation) - 1)
    factor = torch.linalg.cholesky(
        correlation[sets[:, None, None], order[..., None], order[:, None]]
    )
    sharpest = float(factor.detach()[:, -1, -1].min())
    edges = low.gather(1, order), high.gather(1, order)
    chunks = conditioned(*edges, factor, order.shape[1] - 1, sharpest, budget)
    return torch.cat([mass.sum(1) for _, mass, _ in chunks])


def box_masses(
    low: Tensor, high: Tensor, correlations: Correlations, weights: Tensor, budget: int = 2**18
) -> Tensor:
    """(K,) from edges (K, d), accurate as terms of their sum with these ``weights`` (K,)."""
    each = GAUSSIAN.mass_between(low, high)
    masses = each.prod(1)
    with torch.no_grad():
        outside = GAUSSIAN.mass_above(high) + GAUSSIAN.mass_above(-low)
        least = each.amin(1, keepdim=True)
        binding = outside > _NEGLIGIBLE * least
        order = (each - outside).argsort(1)
        axes = binding.sum(1)
        bounds = torch.where(axes > 1, least[:, 0] * weights, 0.0)
        total = (least[:, 0] * weights).sum()
    # The first round can show the sum to be far under its bound, and more Gaussians to matter.
    while (due := bounds > _NEGLIGIBLE * total / len(bounds)).any():
        for rows in ((due & kind).nonzero()[:, 0] for kind in (axes == 2, axes > 2)):
            if len(rows):
                used = order[rows, : int(axes[rows].max())]
                found = _integrated(low[rows], high[rows], used, correlations(rows), budget)
                masses = masses.index_put((rows,), found)
        bounds = bounds.masked_fill(due, 0.0)
        total = torch.where(bounds > 0, 0.0, masses.detach() * weights).sum()
    return masses
