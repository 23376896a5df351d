"""The polynomials that a distribution function is read from, in plain, differentiable torch.

A place is a position in cells. Within its cell it is t = 2 frac(place) - 1, and so within a panel.
"""

import torch
from torch import Tensor

NEWTON_STEPS, SETTLED_STEP = 12, 1e-6  # The error after a step is about its square.
_CHUNK = 2**14


def _chebyshev(places: Tensor, count: int) -> Tensor:
    t = 2 * (places - places.detach().floor()) - 1
    values = [torch.ones_like(t), t]
    while len(values) < count:
        values.append(2 * t * values[-1] - values[-2])
    return torch.stack(values, 1)


def cell_moments(places: Tensor, shares: Tensor, cells: int, count: int) -> Tensor:
    """(cells, count): in each cell, the sums of share * T_k(t), for Chebyshev's polynomials."""
    sums = places.new_zeros(cells, count)
    for some, own in zip(places.split(8 * _CHUNK), shares.split(8 * _CHUNK), strict=True):
        sums = sums.index_add(0, some.detach().long(), _chebyshev(some, count) * own[:, None])
    return sums


def _panels(edges: Tensor, x: Tensor) -> Tensor:
    return torch.searchsorted(edges[1:-1].detach(), x.detach().contiguous(), right=True)


def panel_values(edges: Tensor, powers: Tensor, totals: Tensor, x: Tensor) -> Tensor:
    """A panel's total plus its polynomial, whose ``powers`` (panels, count) come highest first."""
    at = _panels(edges, x)
    t = (2 * (x - edges[at]) / edges.diff()[at] - 1).clamp(-1, 1)
    value, *rest = (row.take(at) for row in powers.T)
    for row in rest:
        value = torch.addcmul(row, value, t)
    return value + totals.take(at)


def panel_roots(
    edges: Tensor, powers: Tensor, totals: Tensor, shares: Tensor
) -> tuple[Tensor, Tensor]:
    """Where ``panel_values`` reaches the shares, and which of them Newton's method settled."""
    at = _panels(totals, shares)
    rows, wanted = [row.take(at) for row in powers.T], shares - totals.take(at)
    t = (2 * wanted / totals.diff().take(at) - 1).nan_to_num_(0.0).clamp_(-1, 1)
    for _ in range(NEWTON_STEPS):
        value, slope = rows[0].clone(), torch.zeros_like(t)
        for row in rows[1:]:
            torch.addcmul(value, slope, t, out=slope)
            torch.addcmul(row, value, t, out=value)
        step = value.sub_(wanted).div_(slope)
        t.sub_(step).clamp_(-1, 1)
        if (settled := step.abs() < SETTLED_STEP).all():
            break
    return torch.addcmul(edges.take(at), edges.diff().take(at), (t + 1) / 2), settled


def compact_values(places: Tensor, shares: Tensor, at: Tensor, tails: Tensor) -> Tensor:
    """The mass below ``at`` of kernels one cell in reach, on ascending ``places``.

    Cell edges and the query cut the kernels in reach into four runs. ``tails`` (4, count, count)
    turns a run's moments into a Chebyshev series in the query's own t.
    """
    count = tails.shape[1]
    running = (_chebyshev(places, count) * shares[:, None]).cumsum(0)
    running, parts = torch.nn.functional.pad(running, (0, 0, 1, 0)), []
    for some in at.split(_CHUNK):
        cell = some.detach().floor()
        cuts = torch.stack([some - 1, cell, some, cell + 1, some + 1], 1).detach()
        totals = running[torch.searchsorted(places.detach(), cuts)]
        polynomials = totals.diff(dim=1).flatten(1) @ tails.flatten(0, 1)
        parts.append(totals[:, 2, 0] + (polynomials * _chebyshev(some, count)).sum(1))
    return torch.cat(parts)
