"""Spacings: the distances between sorted values some rows apart. Unlike ranks, they have gradients."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchdensity._information.sample import Sample, pick
from torchdensity._information.tables import tabulated
from torchdensity._runtime.tensors import widest_float

NORMAL_ENTROPY = math.log(2 * math.pi * math.e) / 2
# A gap counts as at most this multiple of all the others in its window.
_LARGEST_GAP = 1.0
# Places on each side; with fewer, two close values would make the gradient large.
_NARROWEST = 4


class Windows(NamedTuple):
    """The sorted places round each place, (1 or B, 1, N): about 2 sqrt(N), and fewer in the tails."""

    low: Tensor
    high: Tensor
    steps: Tensor  # how far the normal score rises from the place before
    span: Tensor  # and across the window
    shortfall: Tensor  # by how much the log of its width falls short on average
    log_normal: Tensor  # minus the log of the normal density at the score

    def across(self, running: Tensor) -> Tensor:
        return pick(running, self.high) - pick(running, self.low)


def _shortfall(gaps: Tensor) -> Tensor:
    return gaps.log() - gaps.digamma()


def _windows(count: Tensor, rows: int, narrow: bool) -> Windows:
    wide, last = widest_float(count.device), (count - 1).clamp_min(1)
    every = torch.arange(rows, device=count.device)
    places, size = every.minimum(last), last.to(wide) + 1
    half = (size**0.25 + 0.5).long().clamp_min(_NARROWEST)
    if not narrow:
        half = (places.minimum(last - places) // 2).minimum(size.sqrt().long()).maximum(half)
    low, high = (places - half).clamp_min(0), (places + half).minimum(last)
    scores = torch.special.ndtri((places.to(wide) + 0.625) / (size + 0.25))
    squares = scores * scores
    squares = squares - (squares * (every <= last)).sum(2, keepdim=True) / size
    steps = scores.diff(dim=2, prepend=scores[..., :1])
    span = scores.gather(2, high) - scores.gather(2, low)
    shortfall = _shortfall((high - low).to(wide))
    return Windows(low, high, steps, span, shortfall, squares / 2 + NORMAL_ENTROPY)


@tabulated
def _even_windows(narrow: int, rows: int, device: torch.device) -> Windows:
    return _windows(torch.full((1, 1, 1), rows, device=device), rows, bool(narrow))


class Spacings:
    """Of sorted ``values`` (B, D, N) with ``gaps`` below each, of which the ``counted`` have width."""

    def __init__(
        self, sample: Sample, values: Tensor, gaps: Tensor, counted: Tensor | None, narrow: bool
    ) -> None:
        rows = values.shape[2]
        self.windows = windows = (
            _even_windows(int(narrow), rows, values.device)
            if sample.even
            else _windows(sample.rows, rows, narrow)
        )
        span, shortfall = windows.span, windows.shortfall
        if counted is not None:
            span = windows.across((windows.steps * counted).cumsum(2))
            shortfall = _shortfall(windows.across(counted.cumsum(2)).clamp_min(1).to(span.dtype))
        # A gap between clusters counts for little, or the rows beside it would all seem sparse.
        width = windows.across(values)
        kept = gaps.minimum((width - gaps) * _LARGEST_GAP)
        width = (width - windows.across((gaps - kept).cumsum(2))).maximum(kept)
        usable = (width > 0) & (span > 0)
        # How far the column moves for each unit of normal score.
        self.stretch = torch.where(usable, width / torch.where(usable, span, 1.0), 1.0)
        # Minus the log density of the rows, whatever their weights.
        self.terms = self.stretch.log() + (shortfall + windows.log_normal)
        self._gaps, self._kept = gaps, kept
        self._open = usable if counted is None else usable & counted

    def slopes(self) -> Tensor:
        """Of ``normal_scores``, across the gap below each value."""
        capped = (self._kept < self._gaps) & (self._kept > 0)
        return (
            torch.where(capped, self._kept / torch.where(capped, self._gaps, 1.0), 1.0)
            / self.stretch
        )

    def normal_scores(self) -> Tensor:
        """Up to a constant. Through equal values they rise as the normal's own do."""
        return torch.where(self._open, self._kept / self.stretch, self.windows.steps).cumsum(2)
