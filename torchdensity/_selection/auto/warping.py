"""Choosing each column's warp from a grid, so that the columns together are as normal as can be."""

import math

import torch
from torch import Tensor

from torchdensity._model.space import Axis
from torchdensity._model.warp import LOGARITHM, Warp

_ROWS, _FEWEST_ROWS, _ELEMENTS = 1500, 400, 2500  # the last is rows times columns
_POWERS = (LOGARITHM, 0.25, 0.5)
_DISTANCES = 6
_LEVEL_ERRORS = 2.7
_NODES, _REACH, _NEWTON_STEPS, _FLATTEST = 200, 10.0, 10, -0.014
_SWEEPS, _MOST_JOINT_COLUMNS = 3, 64
# What a column's warp must gain, in nats over all rows, to pay for its three numbers.
_COST = 3.0


def _level_at(gaps: Tensor) -> bool:
    """Whether rows at these ascending distances from a wall neither pile up nor thin out there."""
    few = math.ceil(math.sqrt(len(gaps)) / 2)
    if 6 * few > len(gaps) or not 0 < gaps[6 * few - 1] < math.inf:
        return False
    ratio = 6 * gaps[few - 1] / gaps[6 * few - 1]
    return bool(ratio.log().abs() < _LEVEL_ERRORS / math.sqrt(few))


def _candidates(column: Tensor, axis: Axis) -> Warp:
    """Warps of one column, side by side; the first leaves it alone."""
    ordered, count = column.sort().values, len(column)
    low, lower, middle, upper, high = (
        float(ordered[round(share * (count - 1))]) for share in (0, 0.25, 0.5, 0.75, 1)
    )
    spread = upper - lower or high - low or 1.0
    bends = [
        (centre, spread * size) for centre in (lower, middle, upper) for size in (0.15, 0.5, 1.5)
    ]
    third = min(2, count - 1)
    # A sharp bend would spoil a level density at a wall, on too few rows for the score to notice.
    level = {-1: _level_at(ordered - axis.low), 1: _level_at(axis.high - ordered.flip(0))}
    for end, inner, side in ((low, ordered[third], -1), (high, ordered[-1 - third], 1)):
        # Fresh rows fall about this far past the last one, and must not meet the bend.
        nearest = (
            spread if level[side] else min(max(abs(float(inner) - end), 1e-9 * spread), spread)
        )
        for step in range(_DISTANCES):
            distance = nearest * (2 * spread / nearest) ** (step / (_DISTANCES - 1))
            bends.append((end + side * distance, distance / 2))
    if (low > 0 and not level[-1]) or (high < 0 and not level[1]):
        bends.append((0.0, min(abs(low), abs(high)) / 4))
    grid = [(0.0, 1.0, 1.0), *((*bend, power) for bend in bends for power in _POWERS)]
    shift, scale, power = column.new_tensor(grid).T
    return Warp.about(torch.full_like(shift, middle), shift, scale, power)


def _gain_from_walls(walls: Tensor) -> Tensor:
    """The nats a row by which a normal cut at the (2, C) ``walls`` beats a whole one, on rows of
    mean 0 and variance 1. Newton's method on the natural parameters, with a midpoint rule."""
    low, high = walls.clamp(-_REACH, _REACH)
    levels = (torch.arange(_NODES, dtype=walls.dtype) + 0.5) / _NODES
    nodes = low[:, None].lerp(high[:, None], levels)
    terms = torch.stack([nodes, nodes.square() - 1], 2)
    natural = walls.new_tensor([0.0, -0.3]).repeat(len(nodes), 1)
    for _ in range(_NEWTON_STEPS):
        shares = (terms @ natural[..., None]).softmax(1)
        mean = (shares * terms).sum(1, keepdim=True)
        curvature = (terms - mean).mT @ (shares * (terms - mean)) + 1e-3 * torch.eye(2)
        step = torch.linalg.solve(curvature, mean[:, 0])
        # A normal's logarithm is concave; at that limit only the slope is still free.
        held = natural[:, 1] - step[:, 1] > _FLATTEST
        step[:, 1] = torch.where(held, natural[:, 1] - _FLATTEST, step[:, 1])
        step[:, 0] = (mean[:, 0, 0] - curvature[:, 0, 1] * step[:, 1]) / curvature[:, 0, 0]
        natural = natural - step.clamp(-0.5, 0.5)
    total = (terms @ natural[..., None])[..., 0].logsumexp(1) + ((high - low) / _NODES).log()
    return ((math.log(2 * math.pi) + 1) / 2 - total).clamp_min(0)


def _ascend(
    columns: list[Tensor], gains: list[Tensor], picks: list[int]
) -> tuple[float, list[int]]:
    """Improve one column's pick at a time, by what the others leave unexplained of it."""
    chosen = torch.stack(
        [options[:, pick] for options, pick in zip(columns, picks, strict=True)], 1
    )
    count, dim = chosen.shape
    ridge = 1e-9 + (dim / count) ** 2
    correlation = chosen.T @ chosen + ridge * torch.eye(dim, dtype=chosen.dtype)
    for _ in range(_SWEEPS):
        before, precision = list(picks), torch.linalg.inv(correlation)
        for axis, (options, gain) in enumerate(zip(columns, gains, strict=True)):
            others = precision - precision[axis].outer(precision[axis]) / precision[axis, axis]
            shared = chosen.T @ options
            shared[axis] = 0
            slopes = others @ shared
            unexplained = (1 + ridge - (slopes * shared).sum(0)).clamp_min(ridge)
            picks[axis] = pick = int((gain - unexplained.log() / 2).argmax())
            chosen[:, axis] = options[:, pick]
            correlation[axis] = correlation[:, axis] = shared[:, pick]
            correlation[axis, axis] = 1 + ridge
            slope = slopes[:, pick].clone()
            slope[axis] = -1
            precision = others + slope.outer(slope) / unexplained[pick]
        if picks == before:
            break
    total = sum(float(gain[pick]) for gain, pick in zip(gains, picks, strict=True))
    return total - float(correlation.slogdet()[1]) / 2, picks


def fit_warp(values: Tensor, weights: Tensor, axes: list[Axis]) -> Warp | None:
    """The warp of (N, D) varying columns that a Gaussian likes best; None if it is no warp at all."""
    count = min(len(values), _ROWS, max(_FEWEST_ROWS, _ELEMENTS // len(axes), len(values) // 2))
    count = count if len(axes) <= _MOST_JOINT_COLUMNS else min(count, _FEWEST_ROWS)
    rows = torch.linspace(0, len(values) - 1, count).long()
    shares = weights[rows] / weights[rows].sum()
    cost = _COST * float(shares @ shares)
    grids, columns, gains = [], [], []
    for column, axis in zip(values.T, axes, strict=True):
        grid = _candidates(column, axis)
        grid = grid if axis.period is None else grid.select([0])
        warped = grid.forward(column[rows, None])
        means = shares @ warped
        warped = (warped - means) * shares.sqrt()[:, None]
        deviations = warped.square().sum(0).sqrt().clamp_min(1e-300)
        gain = shares @ grid.log_slope(column[rows, None]) - deviations.log()
        if math.isfinite(axis.low) or math.isfinite(axis.high):
            walls = grid.forward(column.new_tensor(axis[:2])[:, None])
            gain += _gain_from_walls((walls - means) / deviations)
        gains.append((gain - cost * grid.bent).nan_to_num(-math.inf))
        grids.append(grid)
        columns.append(warped / deviations)
    # A product of columns straightens only if all are warped at once, and a sum only if none is.
    starts = [[0] * len(grids), [int(gain.argmax()) for gain in gains]]
    picks = starts[1]
    if len(axes) <= _MOST_JOINT_COLUMNS:
        picks = max(_ascend(columns, gains, start) for start in starts)[1]
    if not any(picks):
        return None
    chosen = [grid.select([pick]) for grid, pick in zip(grids, picks, strict=True)]
    return Warp(*(torch.cat(field) for field in zip(*chosen, strict=True)))
