"""Sorting each column, and telling apart the reasons why values repeat.

A column of a few values is discrete. In any other, a value that is far more common than those
beside it, such as the zero of a ReLU, is an atom. Other ties come from rounding or from copied rows.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from torchdensity._information.evidence import is_readable, may_hold
from torchdensity._information.sample import Sample, pick, put_back
from torchdensity._information.tables import scrambled, uniform
from torchdensity._runtime.tensors import as_array

_MOST_LEVELS = 12
_ATOM_EXCESS = 4
# Among random values, one gap in ten is this close to the next; on a lattice most are.
_ALIKE, _LATTICE_SHARE = 0.2, 0.4
# A column with atoms takes no steeper gradient than one of this share of the usual range would.
_LEAST_SPREAD = 0.1


class Runs(NamedTuple):
    """For each place in sorted columns (B, D, N), the places that hold the same value."""

    start: Tensor
    stop: Tensor

    @staticmethod
    def of(ordered: Tensor, sample: Sample) -> "Runs":
        """Each row of padding is a run of its own."""
        places, differs = sample.places, ordered[..., 1:] != ordered[..., :-1]
        if not sample.even:
            differs = differs | ~sample.real[..., 1:]
        start = torch.where(pad(differs, (1, 0), value=True), places, 0).cummax(2).values
        stop = torch.where(pad(differs, (0, 1), value=True), places + 1, len(places))
        return Runs(start, stop.flip(2).cummin(2).values.flip(2))

    @property
    def lengths(self) -> Tensor:
        return self.stop - self.start

    def distinct(self, sample: Sample) -> Tensor:
        return ((self.start == sample.places) & sample.real).sum(2, keepdim=True)

    def totals(self, values: Tensor) -> Tensor:
        running = pad(values.cumsum(2), (1, 0))
        return (pick(running, self.stop) - pick(running, self.start)).maximum(values)


class Ties(NamedTuple):
    """In sorted order, but for ``discrete``, which is (B, D, 1)."""

    runs: Runs
    atoms: Tensor  # all the values of a discrete column are atoms
    discrete: Tensor
    cells: Tensor  # the width over which a rounded value is spread
    chance: Tensor  # rows may share this value without being copies


class Sorted(NamedTuple):
    values: Tensor  # (B, D, N), without gradients; the padding repeats the largest
    order: Tensor
    ties: Ties | None  # None if it is known that there are none

    def along(self, axes: slice) -> "Sorted":
        ties = self.ties
        if ties is not None:
            runs = Runs(ties.runs.start[:, axes], ties.runs.stop[:, axes])
            parts = (part[:, axes] for part in ties[1:])
            ties = Ties(runs, *parts) if may_hold(runs.lengths > 1) else None
        return Sorted(self.values[:, axes], self.order[:, axes], ties)


def _ascending(values: Tensor) -> Tensor:
    if is_readable(values):
        return torch.from_numpy(np.argsort(as_array(values)))
    return values.argsort(2)


def sort_columns(sample: Sample) -> Sorted:
    columns, last = sample.columns.detach(), sample.rows - 1
    order = _ascending(sample.padded(columns))
    values = columns.gather(2, order)
    if not sample.even:
        values = pick(values, sample.places.minimum(last))
    gaps = values.diff(dim=2)
    if not may_hold(gaps == 0 if sample.even else (gaps == 0) & sample.real[..., 1:]):
        return Sorted(values, order, None)

    runs = Runs.of(values, sample)
    lengths, distinct = runs.lengths, runs.distinct(sample)
    before, after = (runs.start - 1).clamp_min(0), runs.stop.minimum(last)
    lowest, highest = runs.start == 0, runs.stop > last
    beside = torch.maximum(lengths.gather(2, before) * ~lowest, lengths.gather(2, after) * ~highest)
    discrete = (distinct <= _MOST_LEVELS) & (2 * distinct <= sample.rows)
    atoms = discrete | (lengths > _ATOM_EXCESS * (beside + 1))

    below, above = values - values.gather(2, before), values.gather(2, after) - values
    narrower = torch.where(lowest, above, torch.where(highest, below, below.minimum(above)))
    alike = ((below - above).abs() < _ALIKE * narrower) & sample.real
    lattice = alike.sum(2, keepdim=True) > _LATTICE_SHARE * sample.rows
    cells = narrower * (~atoms & (lengths > 1))
    return Sorted(values, order, Ties(runs, atoms, discrete, cells, atoms | lattice))


def spread_ties(sample: Sample, columns: Sorted) -> tuple[Tensor, Tensor]:
    """Sorted values that carry gradients, and their rows.

    Equal values come in a scrambled order, and rounded ones are spread over their cells.
    """
    order, ties, (_, dim, rows) = columns.order, columns.ties, sample.columns.shape
    if ties is None:
        values = sample.columns.gather(2, order)
    else:
        keys = pick(scrambled(dim, rows, order.device)[None], order)
        order = order.gather(2, _ascending(ties.runs.start * 2**31 + keys))
        offsets = pick(uniform(dim, rows, order.device)[None], order) - 0.5
        values = sample.columns.gather(2, order) + ties.cells * offsets
    return values if sample.even else pick(values, sample.places.minimum(sample.rows - 1)), order


class Groups(NamedTuple):
    """The rows that agree in every column. Each is (B, 1, N) in the rows' order, but the last."""

    first: Tensor  # the group's first row
    number: Tensor  # from 0
    share: Tensor  # of the whole weight
    distinct: Tensor  # (B, 1, 1)


def group_rows(sample: Sample, columns: Sorted) -> Groups:
    assert columns.ties is not None
    starts = put_back(columns.ties.runs.start, columns.order)
    factors = scrambled(starts.shape[1], 2, starts.device)
    # A sum of products that wrap round: two different rows share a key once in about 2^40.
    keys = (starts * (factors[:, :1] * 2**31 + (factors[:, 1:] | 1))).sum(1, keepdim=True)
    if not sample.even:
        keys = torch.where(sample.real, keys, torch.iinfo(torch.long).max)
    keys, order = keys.sort(dim=2, stable=True)
    runs = Runs.of(keys, sample)
    numbers = (runs.start == sample.places).cumsum(2) - 1
    parts = order.gather(2, runs.start), numbers, runs.totals(sample.shares.gather(2, order))
    first, number, share = (put_back(part, order) for part in parts)
    return Groups(first, number, share, runs.distinct(sample))


def first_copies(sample: Sample, columns: Sorted) -> Tensor | None:
    """For each row (B, 1, N), the first that it is a copy of; None if all are known to be their own."""
    ties = columns.ties
    if ties is None:
        return None
    tied = ties.runs.lengths > 1
    if not may_hold(tied & ~ties.chance):
        return None
    telling = ~put_back(ties.chance, columns.order).all(1, keepdim=True)
    first = torch.where(telling, group_rows(sample, columns).first, sample.places)
    return first if may_hold(first != sample.places) else None


def _calmed(sample: Sample, columns: Sorted) -> Sample:
    """The same values. A nearly dead unit's true gradient grows without limit as it dies."""
    if columns.ties is None or torch.is_inference_mode_enabled():
        return sample
    if not may_hold(with_atoms := columns.ties.atoms.any(2, keepdim=True)):
        return sample
    spread = columns.values[..., -1:] - columns.values[..., :1]
    typical = spread.square().mean(1, keepdim=True).sqrt()
    share = (spread / (_LEAST_SPREAD * typical)).nan_to_num(0.0).clamp_max(1)
    share = torch.where(with_atoms, share * ~columns.ties.discrete, 1.0)
    fixed = sample.columns.detach()
    return sample._replace(columns=fixed + (sample.columns - fixed) * share)


def prepared(sample: Sample) -> tuple[Sample, Sorted]:
    """Copies of a row become one row of their total weight; else each would seem a sharp peak."""
    columns = sort_columns(sample)
    sample = _calmed(sample, columns)
    if (first := first_copies(sample, columns)) is None:
        return sample, columns
    weights = torch.zeros_like(sample.shares).scatter_add(2, first, sample.shares)
    totals = torch.zeros_like(sample.columns).scatter_add(
        2,
        first.expand_as(sample.columns),
        (sample.columns - sample.columns.detach()) * sample.shares,
    )
    # The copies share the gradient in proportion to their weights.
    merged = sample.columns.detach() + totals / torch.where(weights > 0, weights, 1.0)
    sample = sample._replace(columns=merged).reweighted(weights)[0]
    return sample, sort_columns(sample)
