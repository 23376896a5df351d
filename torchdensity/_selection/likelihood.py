"""The leave-one-out log-likelihood, guarded against strays, repeats, atoms and rounding."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchdensity._kernels.formulas import GAUSSIAN, Kernel
from torchdensity._model.bandwidth import Bandwidth
from torchdensity._model.making import make_mixture
from torchdensity._model.mixture import Mixture, sum_of_others
from torchdensity._model.space import Space
from torchdensity._model.sphere import to_degrees
from torchdensity._runtime.tensors import as_array, widest_float
from torchdensity._selection.guards import OUTER_SHARE, Guarded, find_rounding, guard
from torchdensity._selection.request import Request
from torchdensity._selection.rules import is_constant, measure_spread, no_spread

# A kernel at the floor of half a step has this share of its mass in its own cell, along one axis.
_LARGEST_CELL_SHARE = 0.8
# At a maximum, a stray's sum over the other rows is this many nats below one kernel's peak.
_STRAY_DEPTH, _STRAY_DEPTH_PER_AXIS = 100.0, 3.0


class Sample(NamedTuple):
    data: Tensor  # the distinct rows that ``guarded`` describes, along the axes that vary
    scales: Tensor | None
    guarded: Guarded
    kernel: Kernel
    space: Space
    widest: list[float]  # the largest useful deviation along each axis
    groups: Tensor | None = None  # numbered from 0; a group is held out together


def _on_sphere(guarded: Guarded, vectors: Tensor) -> Guarded:
    """Directions are rounded, if at all, in latitude and longitude."""
    if vectors.shape[1] != 3:
        return guarded._replace(steps=0 * guarded.steps)
    degrees = as_array(to_degrees(vectors.cpu().double())).round(9)
    steps, tied = find_rounding(degrees, guarded.counts)
    arcs = np.radians(steps) * [1, np.cos(np.radians(degrees[:, 0])).mean()]
    return guarded._replace(steps=arcs, tied=tied)


def guarded_sample(request: Request) -> tuple[Sample, Tensor]:
    """What to cross-validate, from rows of positive weight, and the axes that it keeps."""
    data, kernel, scales = request.data, request.kernel, request.scales
    given = (c if c is None else as_array(c) for c in (request.weights, request.counts))
    guarded = guard(as_array(data), *given)
    if guarded.acted:
        rows = torch.from_numpy(guarded.rows).to(data.device)
        data, scales = data[rows], None if scales is None else scales[rows]
    groups = request.groups
    if groups is not None:
        groups = groups[torch.from_numpy(guarded.rows).to(groups.device)].unique(
            return_inverse=True
        )[1]
        if not groups.any():
            raise ValueError("groups must name at least two groups, so that one can be held out")
    if request.space.spherical:
        axes, guarded = torch.arange(data.shape[1], device=data.device), _on_sphere(guarded, data)
    else:
        weights = guarded.counted[0]
        spread = measure_spread(
            data, None if weights is None else torch.from_numpy(weights).to(data), False
        )
        constant = is_constant(spread.origin + spread.mean, spread.covariance, data.dtype)
        if constant.all():
            raise no_spread()
        axes = (~constant).nonzero().flatten()
        guarded = guarded._replace(steps=guarded.steps[axes.cpu().numpy()])
    space = request.space.select(axes.tolist())
    return Sample(
        data if len(axes) == data.shape[1] else data[:, axes],
        scales,
        guarded,
        # A compact kernel's own likelihood is -inf below the widest gap in the data.
        kernel if kernel.built_in and not kernel.compact else GAUSSIAN,
        space,
        # Past the length of its axis a kernel is flat, and the likelihood has nowhere left to go.
        [30.0 if space.spherical else axis.length for axis in space.each_axis(len(axes))],
        groups,
    ), axes


class GuardedLikelihood:
    """The mean held-out log density of distinct rows, as a function of the bandwidth's factor."""

    def __init__(self, sample: Sample, keep_ties: bool) -> None:
        data, scales, guarded, kernel, self.space, self.widest, self.groups = sample
        self.data, self.kernel = data[None], kernel
        self.scales = None if scales is None else scales[None]
        self.steps = torch.from_numpy(guarded.steps).to(data.device, widest_float(data.device))
        self.hollow = guarded.tied and not keep_ties
        weights, counts = guarded._replace(tied=guarded.tied or keep_ties).counted
        self.weights = None if weights is None else torch.from_numpy(weights).to(data)[None]
        self.own = None
        if keep_ties and self.weights is not None:
            self.own = self.weights / torch.from_numpy(counts).to(data)
        self.targets = torch.tensor(guarded.targets, device=data.device)
        self.strays = 0
        self._mixture: Mixture | None = None

    def drop_strays(self) -> bool:
        """Stop holding out the rows that the last call found far from all others, if they are few."""
        rows, depth = self._last
        _, count, dim = self.data.shape
        limit = _STRAY_DEPTH * max(1, count / 1000) ** 0.2 + _STRAY_DEPTH_PER_AXIS * dim
        found = rows[(depth > limit) & self.targets[rows]]
        if not 0 < len(found) <= math.ceil(OUTER_SHARE * count) - self.strays:
            return False
        self.targets[found], self.strays = False, self.strays + len(found)
        return True

    def cell_share(self, factor: Tensor) -> Tensor:
        """The share of a kernel's mass that falls in the lattice cell it is centred on."""
        widths = factor.diagonal() if factor.ndim == 2 else factor
        peak = math.exp(-self.kernel.log_mass(len(self.steps)) / len(self.steps))
        return (self.steps * peak / widths).clamp_max(_LARGEST_CELL_SHARE).prod()

    def whole(self, factor: Tensor) -> Tensor:
        """A kernel without its centre is wider; this is the whole kernel of the same variance."""
        return factor * (1 - self.cell_share(factor)) ** -0.5 if self.hollow else factor

    def __call__(self, bandwidth: Bandwidth, rows: Tensor | None) -> Tensor:
        data, weights, factor = self.data, self.weights, bandwidth.factor[0]
        held_out = data if rows is None else data[:, rows]
        rows = torch.arange(data.shape[1], device=data.device) if rows is None else rows
        bandwidth = bandwidth._replace(scales=self.scales)
        if self._mixture is None:
            name = self.kernel.name
            mixture = make_mixture(data, bandwidth, name, weights, self.space, None, True, True)
            if self.groups is not None:
                mixture = mixture.owned_by(self.groups, data.shape[1])
        else:
            mixture = self._mixture.with_bandwidth(bandwidth)
        self._mixture = mixture
        if self.own is None or weights is None:
            owners = rows if self.groups is None else self.groups[rows]
            values = mixture.log_prob(held_out, owners[None]).to(factor.dtype)
        else:
            ties = (weights - self.own)[:, rows].to(factor.dtype)
            log_ties = ties.log()
            if self.scales is not None:
                log_ties = log_ties - data.shape[2] * self.scales[:, rows].log()
            others = sum_of_others(weights.to(factor.dtype))[:, rows] + ties
            values = mixture.log_sum(held_out, rows[None]).logaddexp(log_ties)
            values = values - mixture.log_normaliser_for(others.log())
        shares = torch.ones_like(values) if weights is None else weights[:, rows]
        # A light row pulls on the bandwidth only in proportion to its weight.
        depth = -(values + mixture.log_normaliser_for(math.log(data.shape[1]))).detach()
        self._last = rows, (depth * (shares / shares.mean()).clamp_max(1))[0]
        shares = shares * self.targets[rows]
        mean = (values * shares).sum() / shares.sum()
        # On a lattice a narrow kernel sums to more than 1, which would reward narrowness itself.
        rounded = self.steps > 0
        widths = factor.diagonal() if factor.ndim == 2 else factor.expand_as(self.steps)
        in_steps = widths[rounded] * self.kernel.deviation(len(rounded)) / self.steps[rounded]
        mean = mean - (2 * (-2 * math.pi**2 * in_steps.square()).exp()).log1p().sum()
        # Holding a whole cell out takes the kernel's centre away, so the rest is renormalised.
        return mean - torch.log1p(-self.cell_share(factor)) if self.hollow else mean
