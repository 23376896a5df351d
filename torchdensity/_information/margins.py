"""Each column alone: its entropy, and a monotone map that makes it nearly normal."""

import functools
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from torchdensity._information.evidence import larger, may_hold, ramp
from torchdensity._information.sample import Sample, pick, put_back
from torchdensity._information.spacings import NORMAL_ENTROPY, Spacings, Windows
from torchdensity._information.ties import Sorted, spread_ties

# A rise in standardised scores that is smaller than this many roundings says nothing.
_LEAST_RISE = 1e4
_NORMAL_KURTOSIS = 3


class Margins:
    """The columns of a sample, sorted. Atoms count as categories, and take up no width."""

    def __init__(self, sample: Sample, columns: Sorted) -> None:
        ties = columns.ties
        self.varies = columns.values[..., -1:] > columns.values[..., :1]
        self.dim = self.varies.sum(1, keepdim=True).to(columns.values.dtype)
        self._values, self._order = spread_ties(sample, columns)
        if ties is not None:
            sample = sample._replace(columns=put_back(self._values, self._order))
        self.sample, self._gaps = sample, pad(self._values.diff(dim=2), (1, 0))
        # Only ties that may hold atoms are of any further use.
        self._ties = ties if ties is not None and may_hold(ties.atoms) else None
        self._with_atoms = None if self._ties is None else self._ties.atoms.any(2, keepdim=True)
        self._spacings = self._measured(narrow=False)

    @functools.cached_property
    def _linear(self) -> tuple[Tensor, Tensor]:
        return self.sample.standardised(self.sample.columns)

    def _measured(self, narrow: bool) -> Spacings:
        counted = None if self._ties is None else (self._gaps > 0) & ~self._ties.discrete
        return Spacings(self.sample, self._values, self._gaps, counted, narrow)

    def _mean(self, ordered: Tensor) -> Tensor:
        return self.sample.mean(ordered if self.sample.even else put_back(ordered, self._order))

    def _entropies(self, spacings: Spacings) -> Tensor:
        sample, ties, terms = self.sample, self._ties, spacings.terms
        shares = sample.shares if sample.even else pick(sample.shares, self._order)
        if not sample.even:
            free = sample.real if ties is None else sample.real & ~ties.atoms
            terms = terms - _log_local_weight(shares * sample.count, free, spacings.windows)
        if ties is not None:
            mass = torch.where(sample.real, ties.runs.totals(shares), 1.0)
            # Miller and Madow's correction: half a row's worth for each category but one.
            missed = (1 - mass) / (2 * mass * sample.size).clamp_min(2)
            terms = torch.where(ties.atoms, missed - mass.log(), terms)
        return self._mean(terms)

    def entropies(self) -> Tensor:
        """(B, D, 1). Narrow windows see finer detail, but their gradients are far noisier."""
        wide, narrow = (self._entropies(s) for s in (self._spacings, self._measured(narrow=True)))
        return -larger(-wide, -narrow, (0.2 / self.sample.size).sqrt())

    def entropy_taken(self, scores: Tensor) -> Tensor:
        """(B, 1, 1): by how much the map to ``scores`` lowers the entropy."""
        if scores is self._linear[0]:
            return (self._linear[1] * self.varies).sum(1, keepdim=True)
        rises = pad(pick(scores, self._order).diff(dim=2), (1, 0))
        usable = (self._gaps > 0) & (rises > _LEAST_RISE * torch.finfo(rises.dtype).eps)
        slopes = torch.where(
            usable, self._gaps / torch.where(usable, rises, 1.0), self._spacings.stretch
        )
        # Each row has the gap below it, but the lowest, which shares its neighbour's.
        logs = slopes.log() * self.varies
        taken = self._mean(torch.cat([logs[..., 1:2], logs[..., 1:]], 2))
        if self._with_atoms is not None:
            whole = self._entropies(self._spacings) - self.varies * NORMAL_ENTROPY
            taken = torch.where(self._with_atoms, whole, taken)
        return taken.sum(1, keepdim=True)

    def normal(self) -> Tensor:
        """(B, D, N): standardised columns, all made nearly normal."""
        return self.sample.standardised(put_back(self._spacings.normal_scores(), self._order))[0]

    def scores(
        self,
        volume: Callable[[Tensor], Tensor] | None = None,
        allowed: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor:
        """Standardised columns (B, D, N), each made normal if it is clearly not.

        A map that is not needed would only blur linear relations between the columns.

        Args:
            volume: a Gaussian fit's entropy (B, 1, 1) for such columns, up to a constant. If it is
                given, the columns are mapped only if that makes the fit as a whole better.
            allowed: for the normal columns, how far (B, D, 1) one without atoms may be mapped.
        """
        sample, with_atoms = self.sample, self._with_atoms
        linear, log_deviation = self._linear
        terms, count = self._spacings.terms, sample.count.to(linear.dtype)
        if not sample.even:
            rows = sample._replace(shares=sample.real / count)
            log_deviation = rows.standardised(sample.columns)[1]
        entropies = sample.padded(terms, 0.0).sum(2, keepdim=True) / count
        gains, noise = log_deviation + NORMAL_ENTROPY - entropies, count**-0.8
        need = ramp(gains / (2 * noise) - 1)
        if with_atoms is None and not may_hold(need > 0):
            return linear

        normal = self.normal()
        if with_atoms is not None:
            linear, need = torch.where(with_atoms, normal * self.varies, linear), need * ~with_atoms
            if not may_hold(need > 0):
                return linear
        need = need if allowed is None else need * allowed(normal)
        mapped = linear.lerp(normal, need)
        if volume is None:
            return mapped
        gain = (need * gains).sum(1, keepdim=True) + volume(linear) - volume(mapped)
        return linear.lerp(mapped, ramp(gain / (4 * noise)))

    def tamed(self, scores: Tensor) -> Tensor:
        """``scores`` for columns with atoms or heavy tails, and the others only standardised."""
        linear = self._linear[0]
        if scores is linear:
            return linear
        heavy = ramp(self.sample.mean(linear.square().square()) / _NORMAL_KURTOSIS - 1.5)
        if self._with_atoms is not None:
            heavy = torch.where(self._with_atoms, 1.0, heavy)
        return linear.lerp(scores, heavy)


def _log_local_weight(weights: Tensor, free: Tensor, windows: Windows) -> Tensor:
    """The log of the mean weight near each sorted place.

    Leaving a row's own weight out would err as far one way as counting it does the other.
    """

    def within(values: Tensor) -> Tensor:
        return windows.across(values.cumsum(2)) + pick(values, windows.low) - values / 2

    counted = free.to(weights.dtype).expand_as(weights)
    weights = weights * counted
    mean = within(weights).maximum(weights / 2) / within(counted).clamp_min(0.5)
    return torch.where(free, mean, 1.0).log()
