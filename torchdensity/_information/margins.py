"""Each column alone: its entropy, and a monotone map that makes it nearly normal.

Both come from spacings, the distances between sorted values some rows apart. Unlike ranks, these
have gradients.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchdensity._information.evidence import beyond_noise, may_hold, ramp
from torchdensity._information.sample import Sample, pick, put_back
from torchdensity._information.tables import tabulated
from torchdensity._information.ties import Sorted, spread_ties
from torchdensity._runtime.tensors import widest_float

NORMAL_ENTROPY = math.log(2 * math.pi * math.e) / 2
_NARROW = 3
# E log of a sum of three unit exponentials, and of the smaller of two such sums.
_LOG_SINGLE = 1.5 - np.euler_gamma
_LOG_SMALLER = _LOG_SINGLE - math.log(2) + 11 / 32
# A column with atoms takes no steeper gradient than one this much narrower than the others would.
_LEAST_SPREAD = 0.01


class Windows(NamedTuple):
    """The sorted places round each place, (1 or B, 1, N): about 2 sqrt(N), and fewer in the tails."""

    low: Tensor
    high: Tensor
    steps: Tensor  # how far the normal score rises from the place before
    span: Tensor  # and across the window
    shortfall: Tensor  # by how much the log of its width falls short on average
    log_normal: Tensor  # minus the log of the normal density at the score


def _shortfall(gaps: Tensor) -> Tensor:
    return gaps.log() - gaps.digamma()


def _windows(count: Tensor, rows: int) -> Windows:
    wide, last = widest_float(count.device), (count - 1).clamp_min(1)
    every = torch.arange(rows, device=count.device)
    places, size = every.minimum(last), last.to(wide) + 1
    half = (places.minimum(last - places) // 2).minimum(size.sqrt().long()).clamp_min(_NARROW)
    low, high = (places - half).clamp_min(0), (places + half).minimum(last)
    scores = torch.special.ndtri((places.to(wide) + 0.625) / (size + 0.25))
    squares = scores * scores
    squares = squares - (squares * (every <= last)).sum(2, keepdim=True) / size
    return Windows(
        low,
        high,
        scores.diff(dim=2, prepend=scores[..., :1]),
        scores.gather(2, high) - scores.gather(2, low),
        _shortfall((high - low).to(wide)),
        squares / 2 + NORMAL_ENTROPY,
    )


@tabulated
def _even_windows(_: int, rows: int, device: torch.device) -> Windows:
    return _windows(torch.full((1, 1, 1), rows, device=device), rows)


class Margins:
    """The columns of a sample, sorted. Atoms count as categories, and take up no width."""

    def __init__(self, sample: Sample, columns: Sorted) -> None:
        rows, ties = sample.columns.shape[2], columns.ties
        self.atoms = ties.atoms if ties is not None and may_hold(ties.atoms) else None
        self.ties, self.with_atoms = ties, None
        self.varies = columns.values[..., -1:] > columns.values[..., :1]
        self.dim = self.varies.sum(1, keepdim=True).to(columns.values.dtype)
        if self.atoms is not None:
            self.with_atoms = self.atoms.any(2, keepdim=True)
            sample = sample._replace(columns=self._calmed(sample.columns, columns.values))
        self.values, self.order = spread_ties(sample, columns)
        if ties is not None:
            sample = sample._replace(columns=put_back(self.values, self.order))
        self.sample = sample
        self.windows = (
            _even_windows(1, rows, self.order.device)
            if sample.even
            else _windows(sample.count, rows)
        )
        self.gaps = pad(self.values.diff(dim=2), (1, 0))
        self.open = self.gaps > 0
        span, self.shortfall = self.windows.span, self.windows.shortfall
        if self.atoms is not None and ties is not None:
            self.open = self.open & ~ties.discrete
            span = self._across((self.windows.steps * self.open).cumsum(2))
            self.shortfall = _shortfall(
                self._across(self.open.cumsum(2)).clamp_min(1).to(span.dtype)
            )
        self.span, self.width = span, self._across(self.values)
        width = self.width
        usable = (width > 0) & (span > 0)
        # How far the column moves for each unit of normal score.
        self.stretch = torch.where(usable, width / torch.where(usable, span, 1.0), 1.0)
        # Minus the log density of the rows, whatever their weights, at each sorted place.
        self.terms = self.stretch.log() + (self.shortfall + self.windows.log_normal)

    def _across(self, running: Tensor) -> Tensor:
        return pick(running, self.windows.high) - pick(running, self.windows.low)

    def _calmed(self, columns: Tensor, ordered: Tensor) -> Tensor:
        """The same values. A nearly dead unit's true gradient grows without limit as it dies."""
        assert self.with_atoms is not None and self.ties is not None
        spread = ordered[..., -1:] - ordered[..., :1]
        typical = spread.square().mean(1, keepdim=True).sqrt()
        share = (spread / (_LEAST_SPREAD * typical)).nan_to_num(0.0).clamp_max(1)
        share = torch.where(self.with_atoms, share * ~self.ties.discrete, 1.0)
        fixed = columns.detach()
        return fixed + (columns - fixed) * share

    def _sharp_terms(self, smooth: Tensor) -> Tensor:
        """The same from the narrower of two short spacings, which a gap between clusters cannot widen."""
        values, size = self.values, self.sample.count.to(smooth.dtype)
        if values.shape[2] <= _NARROW:
            return smooth
        opened = self.open.cumsum(2)
        whole = opened[..., _NARROW:] - opened[..., :-_NARROW] == _NARROW
        spacings = torch.where(whole, values[..., _NARROW:] - values[..., :-_NARROW], math.inf)
        left, right = (pad(spacings, ends, value=math.inf) for ends in ((_NARROW, 0), (0, _NARROW)))
        narrower = left.minimum(right)
        found, both = narrower < math.inf, left.maximum(right) < math.inf
        terms = torch.where(found, narrower, 1.0).log() + (size + 1).digamma()
        return torch.where(found, terms - _LOG_SINGLE + both * (_LOG_SINGLE - _LOG_SMALLER), smooth)

    def _weighted(self, terms: Tensor) -> Tensor:
        sample = self.sample
        return sample.mean(terms) if sample.even else sample.mean(put_back(terms, self.order))

    def entropies(self, sharp: bool) -> Tensor:
        """(B, D, 1); ``sharp`` also looks for detail that is finer than the windows."""
        sample = self.sample
        shares = sample.shares if sample.even else pick(sample.shares, self.order)
        terms, free = self.terms, sample.real if self.atoms is None else sample.real & ~self.atoms
        if not sample.even:
            terms = terms - _log_local_weight(shares * sample.count, free, self.windows)
        if self.atoms is not None and self.ties is not None:
            mass = torch.where(sample.real, self.ties.runs.totals(shares), 1.0)
            # Miller and Madow's correction: half a row's worth for each category but one.
            missed = (1 - mass) / (2 * mass * sample.size).clamp_min(2)
            terms = torch.where(self.atoms, missed - mass.log(), terms)
        if not sharp:
            return self._weighted(terms)
        extra = self._weighted((self._sharp_terms(self.terms) - self.terms) * free)
        return self._weighted(terms) + beyond_noise(extra, (0.4 / sample.size).sqrt())

    def entropy_taken(self, scores: Tensor) -> Tensor:
        """(B, 1, 1): by how much the map to ``scores`` lowers the entropy."""
        sample, ordered = self.sample, pick(scores, self.order)
        if not sample.even:
            ordered = pick(ordered, sample.places.minimum(sample.count - 1))
        # The mean log slope over a few rows, which follows the map even beside a gap.
        low, high = (sample.places - 1).clamp_min(0), (sample.places + 1).minimum(sample.count - 1)
        before, after = (pick(v, high) - pick(v, low.minimum(high)) for v in (self.values, ordered))
        usable = (before > 0) & (after > 0)
        slopes = torch.where(usable, before / torch.where(usable, after, 1.0), self.stretch)
        taken = self._weighted(slopes.log())
        if self.with_atoms is not None:
            exact = self.entropies(sharp=False) - self.varies * NORMAL_ENTROPY
            taken = torch.where(self.with_atoms, exact, taken)
        return taken.sum(1, keepdim=True)

    def levels(self) -> Tensor:
        """(B, D, N): the share of the column that lies below each value, smoothed."""
        mapped = put_back(self._rises().cumsum(2), self.order)
        return torch.special.ndtr(self.sample.standardised(mapped)[0])

    def _rises(self) -> Tensor:
        # A gap between clusters counts for little, or it would squeeze the rows beside it together.
        excess = (self.gaps - (self.width - self.gaps) / 2).clamp_min(0)
        gaps = self.gaps.minimum((self.width - self.gaps) / 2)
        width = (self.width - self._across(excess.cumsum(2))).maximum(gaps)
        usable = self.open & (width > 0)
        return torch.where(
            usable, self.span * gaps / torch.where(usable, width, 1.0), self.windows.steps
        )

    def scores(
        self, volume: Callable[[Tensor], Tensor] | None = None, allowed: Tensor | float = 1.0
    ) -> Tensor:
        """Standardised columns (B, D, N), each made normal if that helps a Gaussian to fit.

        A map that is not needed would only blur linear relations between the columns.

        Args:
            volume: the Gaussian fit's entropy (B, 1, 1), up to a constant, for such columns.
            allowed: (B, D, 1), how far a column without atoms may be mapped.
        """
        sample = self.sample
        linear, log_deviation = sample.standardised(sample.columns)
        terms = self.terms
        mean = sample.padded(terms, 0.0).sum(2, keepdim=True) / sample.count
        if not sample.even:
            rows = sample._replace(shares=sample.real.to(terms.dtype) / sample.count)
            log_deviation = rows.standardised(sample.columns)[1]
        gains = log_deviation + NORMAL_ENTROPY - mean
        noise = sample.count.to(terms.dtype) ** -0.8
        need = ramp(gains / (2 * noise) - 1) * allowed
        if self.with_atoms is None and not may_hold(need > 0):
            return linear

        mapped = sample.standardised(put_back(self._rises().cumsum(2), self.order))[0]
        if self.with_atoms is not None:
            linear = torch.where(self.with_atoms, mapped * self.varies, linear)
            need = need * ~self.with_atoms
            if not may_hold(need > 0):
                return linear
        mapped = linear.lerp(mapped, need)
        if volume is None:
            return mapped
        gain = (need * gains).sum(1, keepdim=True) + volume(linear) - volume(mapped)
        return linear.lerp(mapped, ramp(gain / (4 * noise)))


def _log_local_weight(weights: Tensor, free: Tensor, windows: Windows) -> Tensor:
    """The log of the mean weight near each sorted place.

    Leaving a row's own weight out would err as far one way as counting it does the other.
    """
    counted = free.to(weights.dtype).expand_as(weights)
    weights = weights * counted
    total, number = (
        pick(running, windows.high + 1) - pick(running, windows.low) - own / 2
        for own in (weights, counted)
        for running in [pad(own.cumsum(2), (1, 0))]
    )
    return torch.where(free, total.maximum(weights / 2) / number.clamp_min(0.5), 1.0).log()
