"""A set of weighted kernels in a frame's coordinates, and what walls do to it."""

from typing import NamedTuple

import torch
from torch import Tensor

from torchdensity._kernels.formulas import GAUSSIAN
from torchdensity._model.local import DenseCovariances, LocalCovariances
from torchdensity._selection.auto.gaussians import Box, truncate

# Few rows each get several kernels and ghosts, lest chance decide their components.
ENOUGH_KERNELS, _MOST_DRAWS = 2048, 8
_MOST_JOINT_WALLS = 12


class Kernels(NamedTuple):
    centres: Tensor  # (K, D)
    weights: Tensor  # (K,)
    rows: Tensor  # (K,): the row that made each
    shared: Tensor  # (D, D): their covariance, or the typical one
    scales: Tensor | None = None
    local: LocalCovariances | None = None

    def at(self, index: Tensor) -> "Kernels":
        return Kernels(
            self.centres[index],
            self.weights[index],
            self.rows[index],
            self.shared,
            None if self.scales is None else self.scales[index],
            None if self.local is None else self.local[index],
        )

    def joined(self, other: "Kernels") -> "Kernels":
        def both(first: Tensor, second: Tensor | None) -> Tensor:
            assert second is not None
            return torch.cat([first, second])

        local = None
        if isinstance(self.local, DenseCovariances) and isinstance(other.local, DenseCovariances):
            local = DenseCovariances(both(self.local.factors, other.local.factors))
        scales = None if self.scales is None else both(self.scales, other.scales)
        centres, weights, rows = map(both, self[:3], other[:3])
        return Kernels(centres, weights, rows, self.shared, scales, local)

    def deviations(self) -> Tensor:
        """(K, D) or (D,)."""
        if self.local is not None:
            return self.local.variances().sqrt()
        widths = self.shared.diagonal().sqrt()
        return widths if self.scales is None else widths * self.scales[:, None]

    def near(self, box: Box) -> Tensor:
        """Those that the walls take something from."""
        gaps = torch.minimum(self.centres - box.low, box.high - self.centres)
        return (gaps < 4.5 * self.deviations()).any(1).nonzero()[:, 0]

    def inside(self, box: Box) -> Tensor:
        """(K,): about how much of each lies in the box."""
        index, axes = self.near(box), box.walled
        near, masses = self.at(index), torch.ones_like(self.weights)
        centres, low, high = near.centres[:, axes], box.low[axes], box.high[axes]
        aligned = near.local is None and torch.equal(self.shared, self.shared.diagonal().diag())
        low_rank = not isinstance(near.local, DenseCovariances | None)
        if aligned or low_rank or not 1 < len(axes) <= _MOST_JOINT_WALLS:
            deviations = near.deviations()[..., axes]
            each = GAUSSIAN.mass_between(
                (low - centres) / deviations, (high - centres) / deviations
            )
            return masses.index_put_((index,), each.prod(1))
        if near.local is None:
            sizes = masses[index] if near.scales is None else near.scales.square()
            covariances = self.shared[axes][:, axes] * sizes[:, None, None]
        else:
            covariances = near.local.covariances()[:, axes][..., axes]
        return masses.index_put_((index,), truncate(centres, covariances, Box(low, high))[0].exp())


def draws_each(count: int) -> int:
    return max(1, min(_MOST_DRAWS, ENOUGH_KERNELS // count))


def ghosts_of(kernels: Kernels, box: Box) -> tuple[Kernels, Tensor]:
    """Stand-ins for the rows that the walls hide: the kernels' own draws that fall outside.

    Returns them, with their parents' shapes and weights, and their parents.
    """
    near, dim = kernels.near(box), kernels.centres.shape[1]
    draws = draws_each(max(len(near), 1) // 2 + 1)
    parents = near.repeat_interleave(draws)
    ghosts = kernels.at(parents)
    levels = torch.quasirandom.SobolEngine(dim).draw(len(parents) + 1, dtype=torch.float64)[1:]
    noise = torch.special.ndtri(levels)
    if isinstance(ghosts.local, DenseCovariances):
        steps = (ghosts.local.factors * noise[:, None]).sum(2)
    else:
        steps = noise @ torch.linalg.cholesky(ghosts.shared).T
        steps = steps if ghosts.scales is None else steps * ghosts.scales[:, None]
    ghosts = ghosts._replace(centres=ghosts.centres + steps, weights=ghosts.weights / draws)
    beyond = box.outside(ghosts.centres).nonzero()[:, 0]
    return ghosts.at(beyond), parents[beyond]


def weighed(ghosts: Kernels, box: Box) -> Kernels:
    """Each ghost brings back inside the mass that its parent lost to it."""
    return ghosts._replace(weights=ghosts.weights / ghosts.inside(box).clamp_min(1e-25))
