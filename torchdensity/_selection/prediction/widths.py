"""Leave-one-out widths for a regression, a conditional density, and a density's categories.

Widths are those of the numeric columns, then each categorical column's penalty to the -1/2, then
those of any targets. In ``fixed``, NaN marks the ones to learn.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchdensity._model.categories import Rows, log_kept
from torchdensity._model.conditional import CENTRING_RIDGE, Conditional
from torchdensity._model.regression import (
    EXACT_RIDGE,
    MAX_MOMENTS,
    Regression,
    design_for,
    moment_count,
)
from torchdensity._runtime.tensors import as_array
from torchdensity._selection.guards import find_atoms, find_strays
from torchdensity._selection.prediction.holding_out import (
    Climbed,
    Sample,
    learn_widths,
    make_sample,
    spread_of,
    wins,
)

# With more numeric columns than this, the fit that centres a conditional density is local constant.
_MOST_SLOPES = 12
_FEWEST_TO_CENTRE = 20


def _units(sample: Sample, *more: Tensor) -> Tensor:
    return torch.cat([sample.units, sample.units.new_ones(len(sample.sizes)), *more])


def _numeric(sample: Sample, more: int = 0) -> np.ndarray:
    return np.array([True] * len(sample.spreads) + [False] * len(sample.sizes) + [True] * more)


def _standard_targets(sample: Sample) -> Tensor:
    centre, spreads = spread_of(sample.targets, sample.weights)
    return (sample.targets - centre) / spreads.masked_fill(spreads == 0, 1.0)


def _regression_at(
    sample: Sample, y: Tensor, degree: int, ridge: float
) -> Callable[[Tensor], Regression]:
    dtype = y.dtype if degree else torch.float32
    design = design_for(sample.rows.numbers.to(dtype), y.to(dtype), degree)
    return lambda widths: Regression(sample.smoother(widths, dtype), design, ridge)


def regression_widths(
    sample: Sample, degree: int, fixed: Tensor, ridge: float = EXACT_RIDGE
) -> Climbed:
    """Those with the least squared error; several outputs count by the logs of their own."""
    y, units = _standard_targets(sample), _units(sample)
    start, (rows, shares) = sample.rule_widths(), sample.held_out()
    if len(y) < 3:
        return Climbed(torch.where(fixed.isnan(), units * units.new_tensor(start), fixed), math.nan)
    regression = _regression_at(sample, y, degree, ridge)
    query = sample.rows.take(rows).to(y.dtype if degree else torch.float32)

    def objective(widths: Tensor) -> Tensor:
        errors = shares @ (regression(widths)(query, rows) - y[rows]).square()
        return -(errors + 1e-12).log().mean() / 2

    best = learn_widths(objective, start, sample.width_limits(), fixed / units, _numeric(sample))
    return best._replace(widths=torch.where(fixed.isnan(), best.widths * units, fixed))


class _Fit(NamedTuple):
    best: Climbed
    scores: Tensor  # of the held-out rows, in data units


def _conditional_widths(sample: Sample, residuals: Tensor, ordinary: Tensor, fixed: Tensor) -> _Fit:
    outputs, (rows, shares) = residuals.shape[1], sample.held_out(ordinary)
    centre, spreads = spread_of(residuals[ordinary], sample.weights[ordinary])
    whole = spread_of(sample.targets, sample.weights)[1]
    spreads = torch.maximum(spreads, 1e-6 * whole).masked_fill(whole == 0, 1e-3)
    units, y = _units(sample, spreads), ((residuals - centre) / spreads).float()
    query = sample.rows.take(rows).to(torch.float32)

    def scores(widths: Tensor) -> Tensor:
        model = Conditional(sample.smoother(widths[:-outputs]), y, widths[-outputs:])
        return model.log_prob(y[rows], query, exclude=rows).to(shares.dtype)

    # On rounded values the likelihood grows without limit as the kernels narrow.
    finest = np.maximum(sample.steps[-outputs:] / 2 / as_array(spreads.cpu()), 1e-4)
    least, most = sample.width_limits()
    limits = np.append(least, finest), np.append(most, np.maximum(finest, 10))
    start = sample.rule_widths(outputs)
    start = np.append(start, np.maximum(start[0], finest))
    if len(y) < 3:
        best = Climbed(units.new_tensor(start), math.nan)
    else:
        numeric = _numeric(sample, outputs)
        best = learn_widths(lambda w: shares @ scores(w), start, limits, fixed / units, numeric)
    widths = torch.where(fixed.isnan(), best.widths * units, fixed)
    return _Fit(best._replace(widths=widths), scores(best.widths) - spreads.log().sum())


class ConditionalChoice(NamedTuple):
    best: Climbed
    trend_widths: Tensor | None = None  # None for plain kernels
    degree: int = 1


def choose_conditional(sample: Sample, fixed: Tensor, may_centre: bool) -> ConditionalChoice:
    """The widths of greatest conditional likelihood; centred kernels, unless plain ones beat them."""
    y, (count, dim) = as_array(sample.targets), sample.rows.numbers.shape
    ordinary = torch.from_numpy(~find_strays(y) & ~find_atoms(y)).to(sample.usual.device)
    ordinary = ordinary if ordinary.sum() > 2 else torch.ones_like(ordinary)
    plain = _conditional_widths(sample, sample.targets, ordinary, fixed)
    if not may_centre or count < _FEWEST_TO_CENTRE:
        return ConditionalChoice(plain.best)
    degree = int(dim <= _MOST_SLOPES and count * moment_count(dim, y.shape[1]) <= MAX_MOMENTS // 4)
    free = torch.full_like(fixed[: -y.shape[1]], math.nan)
    trend = regression_widths(sample, degree, free, CENTRING_RIDGE)
    regression = _regression_at(sample, sample.targets, degree, CENTRING_RIDGE)
    fitted = regression(trend.widths / _units(sample))
    everyone = torch.arange(count, device=ordinary.device)
    residuals = sample.targets - fitted(sample.rows.to(fitted.smoother.dtype), everyone)
    centred = _conditional_widths(sample, residuals, ordinary, fixed)
    if wins(plain.scores - centred.scores, sample.held_out(ordinary)[1]):
        return ConditionalChoice(plain.best)
    return ConditionalChoice(centred.best, trend.widths, degree)


def density_widths(
    rows: Rows, weights: Tensor | None, groups: Tensor | None, sizes: list[int], fixed: Tensor
) -> tuple[Tensor, Tensor]:
    """Gaussian widths for the numeric columns, and penalties, of greatest joint likelihood."""
    numbers = torch.zeros_like(rows.numbers[:, 0]) if groups is None else groups.to(fixed.dtype)
    sample, fixed = make_sample(rows, numbers[:, None], weights, sizes), fixed.clone()
    ids = None if groups is None or (groups == groups[0]).all() else sample.targets[:, 0].long()
    units, dim = _units(sample), len(sample.spreads)
    # A constant column's width is negligible, so that any other value is as good as impossible.
    constant = (sample.spreads == 0) & fixed[:dim].isnan()
    fixed[:dim] = torch.where(constant, 1e-6 * sample.centre.abs().clamp_min(1), fixed[:dim])
    (held, shares), (least, most) = sample.held_out(sample.usual), sample.width_limits()
    least[:dim] = np.maximum(sample.steps[:dim] / 2 / as_array(sample.units.cpu()), 1e-3)
    query, start = sample.rows.take(held).to(torch.float32), sample.rule_widths().clip(least, most)

    def objective(widths: Tensor) -> Tensor:
        smoother = sample.smoother(widths)
        smoother.ids = ids
        log_sums = smoother(query, held if ids is None else ids[held])[0].to(shares.dtype)
        return (
            shares @ log_sums - widths[:dim].log().sum() + log_kept(widths[dim:] ** -2, sizes).sum()
        )

    widths = units.new_tensor(start)
    if len(sample.weights) > 2:
        widths = learn_widths(
            objective, start, (least, most), fixed / units, _numeric(sample)
        ).widths
    widths = torch.where(fixed.isnan(), widths * units, fixed)
    return widths[:dim], widths[dim:] ** -2
