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
from torchdensity._runtime.tensors import as_array, cast, widest_float
from torchdensity._selection.guards import Guarded, find_rounding, guard
from torchdensity._selection.request import Request
from torchdensity._selection.rounding import Rounding
from torchdensity._selection.rules import is_constant, measure_spread, no_spread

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


class HeldOut(NamedTuple):
    rows: Tensor
    values: Tensor  # their log densities
    mixture: Mixture


class GuardedLikelihood:
    """The mean held-out log density of distinct rows, as a function of the bandwidth.

    None of it stalls a device. Its ``rounding`` is for bandwidths on the device ``beside``.
    """

    def __init__(self, sample: Sample, keep_ties: bool, beside: torch.device) -> None:
        data, scales, guarded, kernel, self.space, self.widest, self.groups = sample
        self.data, self.kernel = data[None], kernel
        self.scales = None if scales is None else scales[None]
        self.rounding = Rounding(guarded.steps, kernel, guarded.tied and not keep_ties, beside)
        weights, counts = guarded._replace(tied=guarded.tied or keep_ties).counted
        self.weights = None if weights is None else torch.from_numpy(weights).to(data)[None]
        self._ties = None
        if keep_ties and self.weights is not None:
            wide = self.weights.to(widest_float(data.device))
            ties = (self.weights - self.weights / torch.from_numpy(counts).to(data)).to(wide)
            volumes = 0 if self.scales is None else data.shape[1] * self.scales.log()
            self._ties = ties.log() - volumes, (sum_of_others(wide) + ties).log()
        # What each row counts for in the mean; nothing, if it is not to be held out.
        self.shares = torch.tensor(guarded.targets, device=data.device).to(
            widest_float(data.device)
        )
        self.shares *= 1 if self.weights is None else self.weights[0]
        self._every = torch.arange(len(data), device=data.device)
        self._mixture: Mixture | None = None

    def hold_out(self, bandwidth: Bandwidth, rows: Tensor | None) -> HeldOut:
        data = self.data
        points, rows = (data, self._every) if rows is None else (data[:, rows], rows)
        bandwidth = bandwidth._replace(scales=self.scales)
        if self._mixture is None:
            name = self.kernel.name
            mixture = make_mixture(
                data, bandwidth, name, self.weights, self.space, None, True, True
            )
            if self.groups is not None:
                mixture = mixture.owned_by(self.groups, data.shape[1])
        else:
            mixture = self._mixture.with_bandwidth(bandwidth)
        self._mixture = mixture
        if self._ties is None:
            owners = rows if self.groups is None else self.groups[rows]
            values = mixture.log_prob(points, owners[None])
        else:
            log_ties, log_total = (each[:, rows] for each in self._ties)
            values = mixture.log_sum(points, rows[None]).logaddexp(log_ties)
            values = values - mixture.log_normaliser_for(log_total)
        return HeldOut(rows, cast(values[0], mixture.wide), mixture)

    @torch.no_grad()
    def strays(self, held: HeldOut, most: int) -> Tensor:
        """Which of those rows lie far from all others; none, if more than ``most`` do."""
        (_, count, dim), rows = self.data.shape, held.rows
        depth = -(held.values + held.mixture.log_normaliser_for(math.log(count))[0])
        if self.weights is not None:
            # A light row pulls on the bandwidth only in proportion to its weight.
            weights = self.weights[0, rows]
            depth *= (weights / weights.mean()).clamp_max(1)
        limit = _STRAY_DEPTH * max(1, count / 1000) ** 0.2 + _STRAY_DEPTH_PER_AXIS * dim
        found = (depth > limit) & (self.shares[rows] > 0)
        return found & (found.sum() <= most)

    def mean(self, held: HeldOut, without: Tensor | None = None) -> Tensor:
        shares = self.shares[held.rows]
        shares = shares if without is None else shares.masked_fill_(without, 0.0)
        return held.values.dot(shares.div_(shares.sum()))
