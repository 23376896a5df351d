"""Tables from which a one-dimensional density's distribution function is read in linear time."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchdensity._kernels.lookup import named_kernel
from torchdensity._model.mixture import Mixture
from torchdensity._model.probability import effective_reach, wide_parts
from torchdensity._runtime.tensors import as_array

_NODES = np.cos(np.pi * (np.arange(14) + 0.5) / 14)
_VALUES_TO_POWERS = np.linalg.inv(np.vander(_NODES, increasing=True))
_INTEGRATE = np.polynomial.polynomial.polyint(_VALUES_TO_POWERS, lbnd=-1)


def _panel_edges(mixture: Mixture, low: float, high: float) -> Tensor:
    """Such that no panel is wider than any kernel that reaches it."""
    centres, _, widths = (as_array(v).ravel() for v in wide_parts(mixture))
    reach, unit, origin = effective_reach(named_kernel(mixture.kernel)), widths.min(), centres[0]
    levels, edges = np.log2(widths / unit).astype(np.intp), []
    for level in np.flatnonzero(np.bincount(levels)):
        size, own = unit * 2.0**level, levels == level
        span = int(reach * widths[own].max() / size) + 1
        cells = np.unique(np.floor((centres[own] - origin) / size))
        edges.append(np.unique(cells[:, None] + np.arange(-span, span + 2)) * 2.0**level)
    found = np.unique((origin + unit * np.concatenate(edges)).clip(low, high))
    return torch.from_numpy(found).to(mixture.centres.device, mixture.wide)


class PanelTable:
    """A smooth density's integral from ``low``, as a polynomial on each panel."""

    def __init__(self, mixture: Mixture, low: float, high: float) -> None:
        self.edges = edges = _panel_edges(mixture, low, high)
        self.middles, self.halves = (edges[1:] + edges[:-1]) / 2, edges.diff() / 2
        points = self.middles[:, None] + edges.new_tensor(_NODES) * self.halves[:, None]
        density = mixture.log_prob(points.reshape(1, -1, 1)).exp().reshape(points.shape)
        self.powers = edges.new_tensor(_INTEGRATE) @ density.T * self.halves
        self.totals = torch.nn.functional.pad(self.powers.sum(0).cumsum(0), (1, 0))

    def _panels(self, sorted_values: Tensor, x: Tensor) -> Tensor:
        return torch.searchsorted(sorted_values[1:-1].detach(), x.detach().contiguous(), right=True)

    def cdf(self, x: Tensor) -> Tensor:
        at = self._panels(self.edges, x)
        t = ((x - self.middles[at]) / self.halves[at]).clamp(-1, 1)
        value = self.powers[-1].take(at)
        for row in self.powers.flip(0)[1:]:
            value = torch.addcmul(row.take(at), value, t)
        return value + self.totals.take(at)

    @torch.no_grad()
    def solve(self, shares: Tensor) -> tuple[Tensor, Tensor]:
        """Where the integral reaches ``shares``, and which of them Newton's method settled."""
        at = self._panels(self.totals, shares)
        rows, wanted = [row.take(at) for row in self.powers.flip(0)], shares - self.totals.take(at)
        t = (2 * wanted / self.totals.diff().take(at) - 1).nan_to_num_(0.0).clamp_(-1, 1)
        for _ in range(12):
            value, slope = rows[0].clone(), torch.zeros_like(t)
            for row in rows[1:]:
                torch.addcmul(value, slope, t, out=slope)
                torch.addcmul(row, value, t, out=value)
            step = value.sub_(wanted).div_(slope)
            t.sub_(step).clamp_(-1, 1)
            # The error after a step is about its square.
            if (settled := step.abs() < 1e-6).all():
                break
        return torch.addcmul(self.middles.take(at), self.halves.take(at), t), settled


def piecewise_cdf(mixture: Mixture) -> Callable[[Tensor], Tensor]:
    """For a compact kernel, whose tail is a polynomial (or as good as one) on each side.

    Within a cell one reach wide, any run of sorted points then acts like weights on a few nodes,
    and running totals give those weights for every run at once.
    """
    (data, shares, _), (axis,), kernel = (
        wide_parts(mixture),
        mixture.axes,
        named_kernel(mixture.kernel),
    )
    ordered, order = data[:, 0].detach().sort()
    width, span = (
        mixture.bandwidth.factor.reshape(()),
        mixture.bandwidth.factor.item() * kernel.reach,
    )
    places = (ordered - ordered[0]) / span
    on_nodes = torch.linalg.vander(2 * places.frac() - 1, N=len(_NODES)) @ data.new_tensor(
        _VALUES_TO_POWERS
    )
    running = torch.nn.functional.pad((on_nodes * shares[order, None]).cumsum(0), (0, 0, 1, 0))
    nodes = data.new_tensor((_NODES + 1) / 2)

    def plain(x: Tensor) -> Tensor:
        assert kernel.tail is not None
        at = ((x - ordered[0]) / span).clamp(-2, float(places[-1]) + 2)[:, None]
        cell = at.detach().floor()
        edges = torch.cat([at - 1, cell, at, cell + 1, at + 1], 1).detach()
        totals = running[torch.searchsorted(places, edges)]
        offsets = (cell + x.new_tensor([-1, 0, 0, 1]) - at)[..., None] + nodes
        sides = x.new_tensor([-1, -1, 1, 1])[:, None]
        tails = kernel.tail(offsets * (sides * span / width))
        return totals[:, 2].sum(1) + (totals.diff(dim=1) * tails * sides).sum((1, 2))

    def cdf(x: Tensor) -> Tensor:
        ends = torch.cat([x.clamp(axis.low, axis.high), x.new_tensor([axis.low])])
        total = torch.zeros_like(x)
        for sign, shift in axis.maps(span):
            values = torch.cat([plain(part) for part in (sign * ends + shift).split(2**12)])
            total = total + sign * (values[:-1] - values[-1])
        return total

    return cdf
