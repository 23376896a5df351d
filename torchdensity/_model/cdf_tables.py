"""Tables from which a one-dimensional density's distribution function is read in linear time."""

import functools
import math
from collections.abc import Callable
from types import ModuleType

import numpy as np
import torch
from numpy.polynomial import Chebyshev, Polynomial
from torch import Tensor

from torchdensity._engine.dispatch import choose_backend
from torchdensity._engine.torch import cdf as in_torch
from torchdensity._kernels.formulas import Kernel
from torchdensity._kernels.lookup import named_kernel
from torchdensity._model.mixture import Mixture
from torchdensity._model.probability import WideParts, effective_reach
from torchdensity._runtime.tensors import as_array, ascending, in_ascending_order
from torchdensity._runtime.upstream import is_followed

_MOST_NODES = 14
# Fewer points than this to a cell are summed more cheaply as they are.
_CROWDED_CELL = 100


@functools.cache
def _chebyshev(count: int) -> tuple[np.ndarray, np.ndarray]:
    """Nodes in (-1, 1), and the matrix that turns values there into a Chebyshev series."""
    nodes = np.cos(np.pi * (np.arange(count) + 0.5) / count)
    return nodes, np.linalg.inv(np.polynomial.chebyshev.chebvander(nodes, count - 1))


_NODES, _VALUES_TO_SERIES = _chebyshev(_MOST_NODES)


@functools.cache
def _integrals() -> np.ndarray:
    """For each term of a series, the powers of its integral from -1, highest first."""
    table = np.zeros((_MOST_NODES, _MOST_NODES + 1))
    for k, row in enumerate(table):
        row[-k - 2 :] = Chebyshev.basis(k).integ(lbnd=-1).convert(kind=Polynomial).coef[::-1]
    return table


def _loops(values: Tensor, *others: Tensor) -> ModuleType:
    if is_followed(values, *others):
        return in_torch
    return choose_backend("cdf", others[0], 100 * len(values)).loops


def _panel_edges(mixture: Mixture, parts: WideParts, low: float, high: float) -> Tensor:
    """Such that no panel is wider than any kernel that reaches it."""
    centres = as_array(parts.centres).ravel()
    widths = as_array(mixture.bandwidth.deviations(1)).ravel()
    reach, unit, origin = effective_reach(named_kernel(mixture.kernel)), widths.min(), centres.min()
    levels, edges = np.log2(widths / unit).astype(np.intp), []
    for level in np.flatnonzero(np.bincount(levels)):
        size, own = unit * 2.0**level, levels == level if levels.any() else slice(None)
        span = int(reach * widths[own].max() / size) + 1
        cells = np.flatnonzero(np.bincount(((centres[own] - origin) / size).astype(np.intp)))
        edges.append(np.unique(cells[:, None] + np.arange(-span, span + 2)) * 2.0**level)
    found = np.unique((origin + unit * np.concatenate(edges)).clip(low, high))
    return torch.from_numpy(found).to(mixture.centres.device, mixture.wide)


def _density_at(mixture: Mixture, parts: WideParts, x: Tensor) -> Tensor:
    """Accurate in absolute terms. In a cell one bandwidth wide, points act like weights on its nodes."""
    (centres, shares, widths), kernel = parts, named_kernel(mixture.kernel)
    width, (least, most) = widths[0, 0], map(float, centres.detach().aminmax())
    size, reach = width.item(), math.ceil(effective_reach(kernel))
    cells, shared = int((most - least) / size) + 1, len(mixture.bandwidth.deviations(1)) == 1
    if not shared or cells * _CROWDED_CELL > len(centres) or mixture.inside is not None:
        return mixture.log_prob(x[None, :, None])[0].exp()
    places = ((centres[:, 0] - least) / size).clamp_max(math.nextafter(cells, 0))
    moments = _loops(places, shares).cell_moments(places, shares, cells, _MOST_NODES)
    weights = torch.nn.functional.pad(moments @ x.new_tensor(_VALUES_TO_SERIES), (0, 0, 1, 1))
    signs, shifts = x.new_tensor(mixture.axes[0].maps(reach * size)).T
    at = (torch.addcmul(shifts, signs, x[:, None]) - least) / size
    owners, images = ((at > -reach) & (at < cells + reach)).nonzero(as_tuple=True)
    at = at[owners, images, None]
    near = at.floor() + torch.arange(-reach, reach + 1, device=x.device)
    r2 = (((near - at)[..., None] + x.new_tensor((_NODES + 1) / 2)) * (size / width)).square()
    terms = kernel.exponent(r2).exp() * kernel.shape(r2) * weights[near.clamp(-1, cells).long() + 1]
    volume = width * math.exp(kernel.log_mass(1))
    return torch.zeros_like(x).index_add(0, owners, terms.sum((1, 2))) / volume


class PanelTable:
    """A smooth density's integral from ``low``, as a polynomial on each panel."""

    def __init__(self, mixture: Mixture, parts: WideParts, low: float, high: float) -> None:
        edges = _panel_edges(mixture, parts, low, high)
        halves = edges.diff()[:, None] / 2
        points = torch.addcmul(edges[:-1, None], halves, edges.new_tensor(_NODES + 1))
        density = _density_at(mixture, parts, points.flatten()).reshape(points.shape)
        powers = (
            (density * halves)
            @ edges.new_tensor(_VALUES_TO_SERIES).T
            @ edges.new_tensor(_integrals())
        )
        self._table = edges, powers, torch.nn.functional.pad(powers.sum(1).cumsum(0), (1, 0))

    def cdf(self, x: Tensor) -> Tensor:
        return _loops(x, *self._table).panel_values(*self._table, x)

    @torch.no_grad()
    def solve(self, shares: Tensor) -> tuple[Tensor, Tensor]:
        """Where the integral reaches ``shares``, and which of them Newton's method settled."""
        return _loops(shares, *self._table).panel_roots(*self._table, shares)


@functools.cache
def _tails(kernel: Kernel) -> np.ndarray:
    """As ``compact_values`` takes them, with no more terms than the kernel's tail needs."""

    def tail(r: np.ndarray) -> np.ndarray:
        assert kernel.tail is not None
        return kernel.tail(torch.from_numpy(r * kernel.reach)).numpy()

    t = np.linspace(-1, 1, 41)
    for count in range(2, _MOST_NODES + 1):
        nodes, to_series = _chebyshev(count)
        fitted = np.polynomial.chebyshev.chebval(t, to_series @ tail((nodes + 1) / 2))
        if np.abs(fitted - tail((t + 1) / 2)).max() < 1e-14:
            break
    runs = zip((-1, 0, 0, 1), (-1, -1, 1, 1), strict=True)
    values = [side * tail(side * (cell + (nodes[:, None] - nodes) / 2)) for cell, side in runs]
    return to_series @ np.array(values) @ to_series.T


def piecewise_cdf(mixture: Mixture, parts: WideParts) -> Callable[[Tensor], Tensor]:
    """For a compact kernel, whose tail is a polynomial (or as good as one) on each side.

    Running moments of the sorted points then give the mass of any run of them at once.
    """
    (axis,), kernel, shares = mixture.axes, named_kernel(mixture.kernel), parts.shares
    data, span = parts.centres[:, 0], parts.widths[0, 0] * kernel.reach
    if mixture.weights is None and not data.requires_grad:
        ordered = in_ascending_order(data)
    else:
        ordered, shares = data[order := ascending(data)], shares[order]
    places, tails = (ordered - ordered[0]) / span, data.new_tensor(_tails(kernel))
    far = 2 * span.item()

    def cdf(x: Tensor) -> Tensor:
        signs, shifts = x.new_tensor(axis.maps(span.item()), dtype=data.dtype).T[..., None]
        ends = torch.cat([x.to(data.dtype), data.new_tensor([axis.low])]).clamp(axis.low, axis.high)
        images = torch.addcmul(shifts, signs, ends).clamp(ordered[0] - far, ordered[-1] + far)
        at = ((images - ordered[0]) / span).flatten()
        values = (
            _loops(at, places, shares).compact_values(places, shares, at, tails).view_as(images)
        )
        return signs[:, 0] @ (values[:, :-1] - values[:, -1:])

    return cdf
