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

    @functools.cached_property
    def _normal(self) -> tuple[Tensor, Tensor]:
        return self.sample.standardised(put_back(self._spacings.normal_scores(), self._order))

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
            terms = terms - _log_local_weight(shares * sample.rows, free, spacings.windows)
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

    def entropy_taken(self, mix: Tensor | None) -> Tensor:
        """(B, 1, 1): by how much the map to ``scores(mix)`` lowers the entropy."""
        taken = self._linear[1]
        if mix is not None:
            relative = (
                self._spacings.slopes()
                * torch.where(self.varies, taken - self._normal[1], 0.0).exp()
            )
            taken = taken - self._mean((1 - mix + mix * relative).log())
        if self._with_atoms is not None:
            whole = self._entropies(self._spacings) - self.varies * NORMAL_ENTROPY
            taken = torch.where(self._with_atoms, whole, taken)
        return (taken * self.varies).sum(1, keepdim=True)

    def scores(self, mix: Tensor | None) -> Tensor:
        """Standardised columns (B, D, N), each moved ``mix`` (B, D, 1) of the way to being normal."""
        return self._linear[0] if mix is None else self._linear[0].lerp(self._normal[0], mix)

    def mix(
        self,
        volume: Callable[[Tensor], Tensor] | None = None,
        allowed: Callable[[Tensor], Tensor] | None = None,
    ) -> Tensor | None:
        """How far to make each column normal: all the way if it has atoms or is clearly not normal.

        A map that is not needed would only blur linear relations between the columns.

        Args:
            volume: a Gaussian fit's entropy (B, 1, 1) for given scores, up to a constant. With it,
                the columns are mapped only if that makes the fit as a whole better.
            allowed: given the normal scores, how far (B, D, 1) each column may be mapped.
        """
        sample, log_deviation = self.sample, self._linear[1]
        count = sample.rows.to(log_deviation.dtype)
        if not sample.even:
            rows = sample._replace(shares=sample.real / count)
            log_deviation = rows.standardised(sample.columns)[1]
        entropies = sample.padded(self._spacings.terms, 0.0).sum(2, keepdim=True) / count
        gains, noise = log_deviation + NORMAL_ENTROPY - entropies, count**-0.8
        need, forced = ramp(gains / (2 * noise) - 1), None
        if self._with_atoms is not None:
            need, forced = need * ~self._with_atoms, (self._with_atoms & self.varies).to(need.dtype)
        if not may_hold(need > 0):
            return forced
        if allowed is not None:
            need = need * allowed(self._normal[0])
        if volume is not None:
            mapped = self.scores(need if forced is None else need + forced)
            gain = (
                (need * gains).sum(1, keepdim=True) + volume(self.scores(forced)) - volume(mapped)
            )
            need = need * ramp(gain / (4 * noise))
        return need if forced is None else need + forced

    def only_for_tails(self, mix: Tensor | None) -> Tensor | None:
        """``mix`` for the columns with heavy tails or atoms, and nothing for the others."""
        if mix is None:
            return None
        kurtosis = self.sample.mean(self._linear[0].square().square())
        heavy = mix * ramp(kurtosis / _NORMAL_KURTOSIS - 1.5)
        return heavy if self._with_atoms is None else torch.where(self._with_atoms, mix, heavy)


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
