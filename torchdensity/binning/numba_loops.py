"""Binning points with Numba: a block's cells are found in vector registers, then counted."""

import functools

import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.numba.lanes import choose, pointer, prefetch
from torchdensity._runtime.compiling import Jit, entry, inner, specialise
from torchdensity._runtime.tensors import as_array
from torchdensity._runtime.threads import run_each, run_in_chunks
from torchdensity.binning.axes import Axes, ListedAxis

_BLOCK = 128
_SECONDS_PER_VALUE = 1e-9
# Up to here each dimension gets a loop of its own, since only a known stride loads as vectors.
_UNROLLED_DIMENSIONS = 4
_FEW_VALUES = 2**12
_VALUES_WORTH_SHARING = 2**17
_SHARED_SECONDS = 1e-3  # what a job must claim to be given threads
# One call has fewer than 2^31 rows, and narrow counters stay in cache.
# With no weights, one block of ones serves every block of rows.
_ONES = np.ones(_BLOCK, np.int32)
_NO_WEIGHTS = np.empty(0, np.int64)
_DIM = 0
_COUNTING = False


def _step_even(values: Jit, rows: int, axis: Jit, cells: Jit) -> None:
    count, origin, width, first = axis[0], axis[1], axis[2], axis[3]
    closed_at, closed_above, per_unit = axis[4], axis[5], 1 / width
    for row in range(rows):
        value = values[row]
        # The nearest edge is never in doubt, so one comparison with it settles the bin. It must
        # round as EvenAxis.thresholds does: no fast-math flags here.
        step = np.rint((value - origin) * per_unit)
        edge = choose(step == closed_at, closed_above, step * width + origin)
        found = step - first - choose(value < edge, 1.0, 0.0)
        inside = (found >= 0) & (found < count)
        cells[row] = choose(inside, cells[row] * count + found, -np.inf)


def _step_listed(values: Jit, rows: int, count: int, edges: Jit, found: Jit, cells: Jit) -> None:
    for row in range(rows):
        found[row] = 0
    # All the rows bisect together, so that no search waits on its own last comparison.
    left = count
    while left > 1:
        half = left >> 1
        for row in range(rows):
            found[row] += half & -np.int64(edges[found[row] + half] <= values[row])
        left -= half
    low, high = edges[0], edges[count]
    for row in range(rows):
        inside = (values[row] >= low) & (values[row] <= high)
        cells[row] = choose(inside, cells[row] * count + found[row], -np.inf)


_even, _listed = inner(_step_even), inner(_step_listed)


def _bin_rows(
    points: Jit, axes: Jit, edges: Jit, weights: Jit,
    scratch: Jit, found: Jit, out: Jit, first: int, last: int,
) -> None:  # fmt: skip
    dim = _DIM if _DIM else points.shape[1]
    cells, values = pointer(scratch, 0), pointer(scratch, _BLOCK)
    for start in range(first, last, _BLOCK):
        rows, block = (
            choose(last - start < _BLOCK, last - start, _BLOCK),
            pointer(points, start * dim),
        )
        for ahead in range(0, _BLOCK * dim, 64 // points.itemsize):
            prefetch(block, 4 * _BLOCK * dim + ahead)
        for row in range(_BLOCK):
            cells[row] = 0.0
        for index in range(dim):
            axis, column = pointer(axes, index * axes.shape[1]), pointer(block, index)
            for row in range(rows):
                values[row] = column[row * dim]
            if axis[2] > 0:
                _even(values, rows, axis, cells)
            else:
                own_edges = pointer(edges, int(axis[1]))
                _listed(values, rows, int(axis[0]), own_edges, pointer(found, 0), cells)
        numbers = pointer(found, 0) if _COUNTING else pointer(out, start)
        for row in range(rows):
            numbers[row] = int(choose(cells[row] < 0, -1.0, cells[row]))
        if _COUNTING:
            amounts = pointer(weights, start if len(weights) == len(points) else 0)
            totals = pointer(out, 1)
            for ahead in range(0, _BLOCK if len(weights) == len(points) else 0, 8):
                prefetch(amounts, 4 * _BLOCK + ahead)
            for row in range(rows):
                totals[numbers[row]] += amounts[row]


def _widen(values: Jit, low: Jit, high: Jit) -> None:
    """Take the values as rows as long as ``low``, and keep each column's extremes; NaN sticks."""
    lows, highs = pointer(low, 0), pointer(high, 0)
    for start in range(0, len(values), len(low)):
        row, left = pointer(values, start), len(values) - start
        for column in range(choose(left < len(low), left, len(low))):
            value = row[column]
            lows[column] = choose((value < lows[column]) | (value != value), value, lows[column])
            highs[column] = choose(value > highs[column], value, highs[column])


_widen_extremes = entry(_widen)


@functools.cache
def _loop(dim: int, counting: bool) -> Jit:
    function = specialise(_bin_rows, _DIM=dim, _COUNTING=counting)
    return entry(function, f"{dim}_{counting}")


def _bin(points: Jit, axes: Axes, weights: Jit, out: Jit, first: int, last: int) -> None:
    """With weights, add them to ``out``; with none, write each row's cell there."""
    loop = _loop(len(axes) if len(axes) <= _UNROLLED_DIMENSIONS else 0, len(weights) > 0)
    loop(
        points,
        *axes.table,
        weights,
        np.empty(2 * _BLOCK),
        np.empty(_BLOCK, np.int64),
        out,
        first,
        last,
    )


def extent(points: Tensor) -> list[list[float]]:
    """Each column's least and greatest value. The least is NaN if any is."""
    rows, dim = as_array(points), points.shape[1]
    # Many rows go side by side, to fill the vectors; joining them is not worth it for a few.
    abreast = 1 if rows.size < _FEW_VALUES else -(-_BLOCK // dim)
    lows, highs = [], []

    def run(first: int, last: int) -> None:
        low = np.full((abreast, dim), np.inf, rows.dtype)
        high = -low
        _widen_extremes(rows[first:last].ravel(), low.ravel(), high.ravel())
        lows.append(low)
        highs.append(high)

    run_in_chunks(run, len(rows), rows.size * _SECONDS_PER_VALUE / 2)
    if len(lows) == abreast == 1:
        return lows[0].tolist() + highs[0].tolist()
    return [np.concatenate(lows).min(0).tolist(), np.concatenate(highs).max(0).tolist()]


def locate(points: Tensor, axes: Axes) -> Tensor:
    """Each point's row-major cell, or -1."""
    rows = as_array(points)
    cells = np.empty(len(rows), np.int64)
    run = functools.partial(_bin, rows, axes, _NO_WEIGHTS, cells)
    run_in_chunks(run, len(rows), rows.size * _SECONDS_PER_VALUE)
    return torch.from_numpy(cells)


def count(points: Tensor, weights: Tensor | None, axes: Axes) -> tuple[Tensor, np.generic]:
    """The total in each cell, and outside the grid."""
    rows, amounts = as_array(points), _ONES if weights is None else as_array(weights)
    # Fixed shares make weighted sums repeatable; together their totals never outgrow the data.
    shares = 1
    if rows.size > _VALUES_WORTH_SHARING:
        shares = max(1, min(torch.get_num_threads(), 2 * len(rows) // axes.size))

    def count_share(share: int) -> Jit:
        totals = np.zeros(1 + axes.size, amounts.dtype)
        first, last = len(rows) * share // shares, len(rows) * (share + 1) // shares
        _bin(rows, axes, amounts, totals, first, last)
        return totals

    if shares == 1:
        totals = count_share(0)
    else:
        jobs = [functools.partial(count_share, share) for share in range(shares)]
        totals, *others = run_each(jobs, max(rows.size * _SECONDS_PER_VALUE, _SHARED_SECONDS))
        for other in others:
            totals += other
    inside = totals[1:].astype(np.int64) if weights is None else totals[1:]
    return torch.from_numpy(inside), totals[0]


VARIANTS = [(dim,) for dim in range(1, _UNROLLED_DIMENSIONS + 2)]


def rehearse(dtype: torch.dtype, dim: int) -> None:
    points, axes = torch.zeros(1, dim, dtype=dtype), Axes([ListedAxis(np.arange(2.0))] * dim)
    extent(points), locate(points, axes)
    for weights in (None, torch.ones(1, dtype=torch.float64)):
        count(points, weights, axes)
