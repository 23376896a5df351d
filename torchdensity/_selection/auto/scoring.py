"""Scoring held-out rows, and telling a gain from noise."""

import math

import torch
from torch import Tensor

from torchdensity._model.bandwidth import Bandwidth
from torchdensity._model.local import DenseCovariances
from torchdensity._model.local_sum import LocalSum
from torchdensity._model.making import make_mixture
from torchdensity._model.space import FREE, Space
from torchdensity._selection.auto.gaussians import Box, coefficients, monomials
from torchdensity._selection.auto.kernels import Kernels

_RTOL = 1e-3
_BLEND_STEPS = 30


def log_density(kernels: Kernels, queries: Tensor, space: Space, box: Box | None) -> Tensor:
    """At (M, D) queries. Kernels are cut by ``box`` if there is one, or else folded into ``space``."""
    centres, weights = kernels.centres, kernels.weights
    total = weights.sum() if box is None else weights @ kernels.inside(box)
    if isinstance(kernels.local, DenseCovariances):
        each = coefficients(weights.log(), centres, kernels.local.factors)
        out = []
        for part in queries.split(max(96, 2**17 // len(each))):
            logs = monomials(part).T @ each.T
            peak = logs.amax(1, keepdim=True)
            out.append(logs.sub_(peak).float().clamp_min_(-60).exp_().sum(1).log() + peak[:, 0])
        return torch.cat(out) - total.log()
    if kernels.local is not None:
        summed = LocalSum(centres, kernels.local, weights.log(), rtol=_RTOL)
        return summed.log_sum(queries) - total.log()
    widths = kernels.shared.diagonal()
    value = widths.sqrt() if torch.equal(kernels.shared, widths.diag()) else kernels.shared
    bandwidth, space = Bandwidth.of(value, kernels.scales), space if box is None else FREE
    mixture = make_mixture(centres[None], bandwidth, "gaussian", weights[None], space, _RTOL, True)
    return mixture.log_prob(queries[None])[0] + (weights.sum() / total).log()


class Judge:
    """Compares log densities of the same held-out rows.

    Each is first raised to about its ``floor``, so that a few rows in the tails decide nothing.
    """

    def __init__(self, weights: Tensor, families: Tensor, floor: Tensor) -> None:
        self.shares, self.floor = weights / weights.sum(), floor
        self.families = families.unique(return_inverse=True)[1]

    def mean(self, scores: Tensor) -> float:
        value = float(self.shares @ scores.logaddexp(self.floor))
        return -math.inf if math.isnan(value) else value

    def gain(self, scores: Tensor, rival: Tensor) -> tuple[float, float]:
        """In nats a row, and its standard error."""
        gains = scores.logaddexp(self.floor) - rival.logaddexp(self.floor)
        mean = self.shares @ gains
        return float(mean), float(self.families.bincount((gains - mean) * self.shares).norm())

    def wins(self, scores: Tensor, rival: Tensor, errors: float = 1.0, nats: float = 0.0) -> bool:
        """Whether the gain exceeds so many standard errors, and so many ``nats`` over all rows."""
        gain, error = self.gain(scores, rival)
        return gain > max(errors * error, nats / len(scores)) + 1e-9

    def blend(self, scores: Tensor, least: float) -> tuple[list[float], Tensor]:
        """The best shares, each 0 or at least ``least``, for a blend of (L, M) densities; its scores."""
        floored = scores.nan_to_num(-math.inf).logaddexp(self.floor)
        densities, rows = (floored - floored.amax(0)).exp().numpy() + 1e-30, self.shares.numpy()
        shares = torch.full((len(scores),), 1 / len(scores), dtype=scores.dtype).numpy()
        while True:
            for _ in range(_BLEND_STEPS):
                shares = shares * (densities @ (rows / (shares @ densities)))
            smallest = shares[shares > 0].min()
            if smallest >= least:
                break
            shares[shares <= max(smallest, least / 2)] = 0
        shares /= shares.sum()
        return shares.tolist(), (scores + torch.from_numpy(shares).log()[:, None]).logsumexp(0)
