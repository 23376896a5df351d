"""The rows on which bandwidths are judged, and the climb that they all share."""

import contextlib
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchdensity._model.categories import Rows
from torchdensity._model.regression import Smoother
from torchdensity._runtime.tensors import as_array, widest_float
from torchdensity._selection.ascent import Ascent
from torchdensity._selection.guards import find_rounding, find_strays, group_equal_rows

Array = np.ndarray

# Pairs times (16 + D) in one evaluation; above it, only some of the rows are held out.
_WORK, _FEWEST_HELD_OUT = 2e9, 1500
# In spreads of the column: the widest is as good as leaving the column out.
_NARROWEST, _WIDEST = 1e-5, 1e3
# A smaller share of repeated rows is taken as chance, and barely moves the choice.
_HARMLESS_COPIES = 0.1
_STEP_TOLERANCE, _STEP_LIMIT = 4e-3, 80
# The climb also ends once so many steps have gained less than this, in nats a row.
_IDLE_STEPS, _IDLE_GAIN = 4, 2e-5


class Sample(NamedTuple):
    """Rows of positive weight, with copies merged, centred and in units of their spread."""

    rows: Rows
    targets: Tensor  # (N, Y), as given
    weights: Tensor  # (N,), at most 1
    usual: Tensor  # (N,): False for strays
    centre: Tensor  # of the numeric columns, in data units
    spreads: Tensor  # likewise; 0 for a constant one
    steps: Array  # to which the numeric columns, then the targets, were rounded; 0 if they were not
    sizes: list[int]  # of the categorical columns

    def take(self, rows: Tensor) -> "Sample":
        own = {name: getattr(self, name)[rows] for name in ("targets", "weights", "usual")}
        return self._replace(rows=self.rows.take(rows), **own)

    @property
    def log_weights(self) -> Tensor | None:
        return None if (self.weights == 1).all() else self.weights.log()

    @property
    def units(self) -> Tensor:
        """The spreads, with 1 for a constant column, whose width is then of no account."""
        return self.spreads.masked_fill(self.spreads == 0, 1.0)

    def held_out(self, allowed: Tensor | None = None, work: float = _WORK) -> tuple[Tensor, Tensor]:
        """The rows to leave out in turn, and their shares of the score."""
        count, dim = self.rows.numbers.shape
        rows = (self.weights > 0 if allowed is None else allowed).nonzero()[:, 0]
        most = max(_FEWEST_HELD_OUT, int(work / (count * (16 + dim))))
        if len(rows) > most:
            chosen = np.sort(np.random.default_rng(0).choice(len(rows), most, replace=False))
            rows = rows[torch.from_numpy(chosen).to(rows.device)]
        return rows, self.weights[rows] / self.weights[rows].sum()

    def smoother(self, widths: Tensor, dtype: torch.dtype = torch.float32) -> Smoother:
        """``widths`` are the numeric columns', then the categorical columns' penalties to the -1/2."""
        dim = self.rows.numbers.shape[1]
        return Smoother(self.rows.to(dtype), widths[:dim], widths[dim:] ** -2, self.log_weights)

    def width_limits(self) -> tuple[Array, Array]:
        """A category always keeps a hundredth of a row's mass for the others."""
        count, dim = self.rows.numbers.shape
        least = [math.log(100 * count * size) ** -0.5 for size in self.sizes]
        return np.array([_NARROWEST] * dim + least), np.full(dim + len(least), _WIDEST)

    def rule_widths(self, more: int = 0) -> Array:
        """Scott's rule, were there ``more`` columns; a category's penalty starts at 2 nats."""
        size = float(self.weights.sum() ** 2 / self.weights.square().sum())
        dim = self.rows.numbers.shape[1]
        return np.array([size ** (-1 / (dim + more + 4))] * dim + [0.7] * len(self.sizes))


def spread_of(values: Tensor, weights: Tensor) -> tuple[Tensor, Tensor]:
    """The weighted mean and standard deviation of each column; exactly 0 for a constant one."""
    shares, origin = weights / weights.sum(), values[weights.argmax()]
    offsets = values - origin
    unit = offsets.abs().amax(0).clamp_min(torch.finfo(values.dtype).tiny)
    mean = shares @ offsets
    return origin + mean, (shares @ ((offsets - mean) / unit).square()).sqrt() * unit


def make_sample(rows: Rows, targets: Tensor, weights: Tensor | None, sizes: list[int]) -> Sample:
    wide, device = widest_float(targets.device), targets.device
    codes = [] if rows.codes is None else [rows.codes.to(rows.numbers.dtype)]
    dim, outputs = rows.numbers.shape[1], targets.shape[1]
    table = as_array(torch.cat([rows.numbers, targets, *codes], 1).cpu())
    masses = np.ones(len(table)) if weights is None else as_array(weights.cpu().double())
    kept = np.flatnonzero(masses > 0)
    table, masses = table[kept], masses[kept] / masses.max()
    members, groups = group_equal_rows(table) or (np.arange(len(table)),) * 2
    steps, tied = find_rounding(table[members], np.bincount(groups))
    # A copy left behind would give its twin away. Rows that rounding made equal are not copies.
    if not tied and len(members) < (1 - _HARMLESS_COPIES) * len(table):
        kept, table, masses = kept[members], table[members], np.bincount(groups, masses)
    # In an order of their own, so that the order given changes nothing.
    order = np.lexsort(table[:, sorted({*range(min(dim, 3)), dim + outputs - 1})].T)
    index = torch.from_numpy(kept[order]).to(device)
    rows, own = rows.take(index), torch.from_numpy(masses[order] / masses.max()).to(device, wide)
    numbers = rows.numbers.to(wide)
    usual = torch.from_numpy(~find_strays(table[order, :dim])).to(device)
    centre, spreads = spread_of(numbers[usual], own[usual])
    if (spreads == 0).any():
        spreads = torch.where(spreads == 0, spread_of(numbers, own)[1], spreads)
    rows = rows._replace(numbers=(numbers - centre) / spreads.masked_fill(spreads == 0, 1.0))
    return Sample(
        rows, targets[index].to(wide), own, usual, centre, spreads, steps[: dim + outputs], sizes
    )


class Climbed(NamedTuple):
    widths: Tensor
    value: float
    converged: bool = True


class _Idle(Exception):
    pass


def best_multiple(
    objective: Callable[[Tensor], Tensor], start: Array, moved: Array, like: Tensor
) -> Array:
    """``start``, with its ``moved`` entries doubled or halved for as long as that gains."""

    def score(widths: Array) -> float:
        with torch.no_grad():
            return float(objective(like.new_tensor(widths)).nan_to_num(-math.inf))

    best = score(start)
    for factor in (0.5, 2.0):
        steps = 0
        while steps < 12 and (value := score(trial := start * factor**moved)) > best + 1e-4:
            start, best, steps = trial, value, steps + 1
        if steps:
            break
    return start


def climb(
    objective: Callable[[Tensor], Tensor],
    start: Array,
    least: Array,
    most: Array,
    like: Tensor,
    plain: int = 0,
) -> Climbed:
    """The widths within the limits at which ``objective`` is greatest.

    The climb is over asinh(1 / width): a logarithm where a column matters, yet with the infinite
    width at which it does not only a step or two away. The last ``plain`` entries are not widths.
    """
    count, values = len(start) - plain, list[float]()

    def place(entries: Array) -> Array:
        return np.append(np.arcsinh(1 / entries[:count]), entries[count:])

    def widths_at(position: Tensor) -> Tensor:
        return torch.cat([1 / position[:count].sinh(), position[count:]])

    ends = np.sort([place(least), place(most)], 0)
    ascent = Ascent(place(start), ends[0], 1e-7, ends[1])

    def evaluate(position: Array) -> tuple[float, Array]:
        with torch.enable_grad():
            leaf = like.new_tensor(position).requires_grad_()
            value = objective(widths_at(leaf))
            (gradient,) = torch.autograd.grad(value, leaf)
        return value.item(), as_array(gradient.nan_to_num(0.0, 0.0, 0.0).cpu().double())

    def note(value: float) -> None:
        values.append(value)
        if len(values) > _IDLE_STEPS and value - values[-1 - _IDLE_STEPS] < _IDLE_GAIN:
            raise _Idle

    converged = True
    with contextlib.suppress(_Idle):
        converged = ascent.climb(evaluate, _STEP_TOLERANCE, _STEP_LIMIT, note)
    return Climbed(widths_at(like.new_tensor(ascent.position)), values[-1], converged)


def learn_widths(
    objective: Callable[[Tensor], Tensor],
    start: Array,
    limits: tuple[Array, Array],
    fixed: Tensor,
    numeric: Array,
) -> Climbed:
    """Climb from the best common multiple of the ``numeric`` widths; ``fixed`` is NaN where free."""
    given = as_array(fixed.cpu().double())
    free = np.isnan(given)
    start, least, most = (np.where(free, widths, given) for widths in (start, *limits))
    if (free & numeric).any():
        low, high = fixed.new_tensor(least), fixed.new_tensor(most)
        start = best_multiple(lambda w: objective(w.clamp(low, high)), start, free & numeric, fixed)
    return climb(objective, start, least, most, fixed)


def wins(gains: Tensor, shares: Tensor, extra_parameters: float = 0) -> bool:
    """Whether a richer model's gains, by held-out row, are more than noise and tuning would give."""
    mean, concentration = shares @ gains, shares @ shares
    noise = (shares @ (gains - mean).square() * concentration).sqrt()
    return bool(mean > torch.maximum(noise, extra_parameters * concentration))
