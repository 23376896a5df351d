"""A site's lattices: turning what they hold into the engine's columns, and certifying those."""

import dataclasses
import math
from types import ModuleType

import torch
from torch import Tensor

from torchdensity._engine.columns import FIRST, LOG_UNIT, MASS, RADIAL, SLOPE, TOTAL, column_count
from torchdensity._engine.lattice.design import DEPTH
from torchdensity._engine.lattice.exclusion import Exact, excluded_terms, row_sums
from torchdensity._engine.lattice.lattice import Lattice
from torchdensity._engine.lattice.siting import Site
from torchdensity._engine.lattice.source import Source
from torchdensity._engine.problem import Cloud, Problem, merge_sums
from torchdensity._runtime.tensors import large_empty

# Taking an excluded term back out may magnify the error by up to this much.
_EXCLUSION_GAIN = 4.0


class Lattices:
    """The lattices of one site. Each set of them is built when it is first read."""

    def __init__(self, loops: ModuleType, source: Source, site: Site, points: Cloud) -> None:
        self.loops, self.source, self.site = loops, source, site
        weights, aside = source.weights, source.heavy
        if site.left_out and source.order is not None:
            rows = torch.cat([source.order[band.rows] for band in site.left_out])
            aside = torch.zeros_like(source.order, dtype=torch.bool) if aside is None else aside
            aside = aside.index_fill(0, rows, True)
            weights = ~aside * (points.coords.new_ones(1) if weights is None else weights)
        self.aside = None if aside is None else aside.nonzero()[:, 0]
        self.others: dict[bool, Cloud] = {}  # the points that are set aside, with ids and without
        total = points.coords.shape[1] if weights is None else float(weights.sum())
        self.least_total = max(total, 1.0) * math.exp(-DEPTH)
        self.channels = [(1.0, weights)]
        if points.sign is not None and weights is not None:
            signed = [(sign, weights * (points.sign[0] == sign)) for sign in (1.0, -1.0)]
            self.channels = [*((s, w) for s, w in signed if w.any())] or self.channels
        self.built: dict[tuple[int, int], list[Lattice]] = {}

    def _gather(self, queries: Cloud, channel: int, power: int, moments: bool) -> Tensor:
        """With each weight multiplied by this power of its stretch."""
        source, sums = self.source, None
        if (channel, power) not in self.built:
            weights = self.channels[channel][1]
            if weights is not None and source.order is not None:
                weights = weights.index_select(0, source.order)
            if power and (stretch := source.points.stretch) is not None:
                weights = (stretch[0] / self._unit(power)) ** power * (
                    1 if weights is None else weights
                )
            plots = self.site.plots
            self.built[channel, power] = [Lattice(self.loops, source, p, weights) for p in plots]
        for lattice in self.built[channel, power]:
            sums = lattice.sums(queries, moments, sums)
        assert sums is not None
        return sums.mul_(self._unit(power) ** power) if power else sums

    def _unit(self, power: int) -> float:
        """A stretch that, divided out, makes no weight smaller: faint values are dropped."""
        return self.source.bands[-1].widest ** -2 if power > 0 else self.source.bands[0].unit ** -2

    def _sums(self, problem: Problem, channel: int) -> Tensor:
        """TOTAL and, with moments, the first and second ones and SLOPE. NaN outside the site."""
        queries, dim = problem.queries, problem.shape[3]
        sums = self._gather(queries, channel, 0, bool(problem.moments))
        if not problem.moments:
            return sums
        # A kernel's second derivative is stretch * (stretch * u^2 - 1) times itself.
        total = slope = sums[:, :1]
        second = sums[:, 1 + dim :]
        if problem.points.stretch is not None:
            second = self._gather(queries, channel, -1, True)[:, 1 + dim :]
            slope = self._gather(queries, channel, 1, False)
        return torch.cat([sums[:, : 1 + dim], second + total, slope], 1)

    def read(self, problem: Problem, exact: Exact) -> tuple[Tensor, Tensor]:
        """The engine's columns, and which queries they certify."""
        dim, queries, log_unit = problem.shape[3], problem.queries, self.source.log_unit
        excluding = queries.ids is not None and problem.points.ids is not None
        signed = whole = kept = None
        for channel, (sign, weights) in enumerate(self.channels):
            part = self._sums(problem, channel)
            whole = part[:, 0] if whole is None else whole + part[:, 0]
            if excluding:
                part = part - excluded_terms(problem, weights, part, exact)
            kept = part if kept is None else kept + part
            signed = (part if sign > 0 else -part) if signed is None else signed + sign * part
        assert signed is not None and whole is not None and kept is not None
        beside = kept[:, 0]
        if queries.baseline is not None:
            beside = beside + (queries.baseline[0] - log_unit).clamp_max(60).exp()
        certified = beside > self.least_total
        if excluding:
            certified &= beside * _EXCLUSION_GAIN >= whole
        out = large_empty(problem.scale, len(signed), column_count(problem.moments, dim))
        out[:, LOG_UNIT], out[:, TOTAL] = log_unit, signed[:, 0]
        if problem.points.sign is None and (excluding or queries.baseline is not None):
            out[:, TOTAL].clamp_min_(0)
        if problem.moments:
            out[:, MASS], out[:, SLOPE] = kept[:, 0], signed[:, -1]
            out[:, RADIAL] = radial = row_sums(signed[:, 1 + dim : -1])
            out[:, FIRST:] = signed[:, 1 : 1 + out.shape[1] - FIRST]
            # Beside a coincident point, the moments are too small a part of the sum to read off.
            spread = radial if kept is signed else row_sums(kept[:, 1 + dim : -1])
            certified &= (spread >= 0.05 * whole) | (beside > 20 * whole)
        if self.aside is not None:
            if excluding not in self.others:
                self.others[excluding] = problem.points[:, self.aside]
            rest = dataclasses.replace(problem, points=self.others[excluding])
            out = merge_sums(torch.stack([out, exact(rest)[0]]))
        return out, certified
