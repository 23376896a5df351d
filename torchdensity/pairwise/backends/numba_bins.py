"""Binning points with Numba: a block's cells are found in vector registers, then counted."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchdensity.binning.axes import Axis, EvenAxis
from torchdensity.pairwise.backends.numba_cache import entry, inner, specialise
from torchdensity.pairwise.backends.numba_lanes import choose, pointer, prefetch
from torchdensity.pairwise.threads import run_each, run_in_chunks
from torchdensity.tensors import as_array

_BLOCK = 128
_SECONDS_PER_VALUE = 1e-9
# Up to here each dimension gets a loop of its own, since only a known stride loads as vectors.
_UNROLLED_DIMENSIONS = 4
_DIM = 0
_COUNTING = False


def _step_even(values: Any, stride: int, rows: int, axis: Any, cells: Any) -> None:
    count, origin, width, first = axis[0], axis[1], axis[2], axis[3]
    closed_at, closed_above, per_unit = axis[4], axis[5], 1 / width
    for row in range(rows):
        value = np.float64(values[row * stride])
        # The nearest edge is never in doubt, so one comparison with it settles the bin. It must
        # round as EvenAxis.thresholds does: no fast-math flags here.
        step = np.rint((value - origin) * per_unit)
        edge = choose(step == closed_at, closed_above, step * width + origin)
        found = step - first - choose(value < edge, 1.0, 0.0)
        inside = (found >= 0) & (found < count)
        cells[row] = choose(inside, cells[row] * count + found, -np.inf)


def _step_listed(values: Any, stride: int, rows: int, count: int, edges: Any, cells: Any) -> None:
    for row in range(rows):
        value, found, left = np.float64(values[row * stride]), 0, count
        while left > 1:
            half = left >> 1
            found += half * (edges[found + half] <= value)
            left -= half
        inside = (value >= edges[0]) & (value <= edges[count])
        cells[row] = choose(inside, cells[row] * count + found, -np.inf)


_even, _listed = inner(_step_even, forceinline=True), inner(_step_listed)


def _bin_rows(
    points: Any, axes: Any, edges: Any, weights: Any, scratch: Any, out: Any, first: int, last: int
) -> None:
    dim, cells = _DIM if _DIM else points.shape[1], pointer(scratch, 0)
    for start in range(first, last, _BLOCK):
        rows, block = min(_BLOCK, last - start), pointer(points, start * dim)
        for ahead in range(0, _BLOCK * dim, 64 // points.itemsize):
            prefetch(block, 4 * _BLOCK * dim + ahead)
        for row in range(_BLOCK):
            cells[row] = 0.0
        for index in range(dim):
            axis, values = pointer(axes, index * axes.shape[1]), pointer(block, index)
            if axis[2] > 0:
                _even(values, dim, rows, axis, cells)
            else:
                _listed(values, dim, rows, int(axis[0]), pointer(edges, int(axis[1])), cells)
        target = pointer(out, 1 if _COUNTING else start)
        for row in range(rows):
            cell = int(max(cells[row], -1.0))
            if not _COUNTING:
                target[row] = cell
            elif len(weights):
                target[cell] += weights[start + row]
            else:
                target[cell] += 1


@functools.cache
def _loop(dim: int, counting: bool) -> Any:
    function = specialise(_bin_rows, _DIM=dim, _COUNTING=counting)
    return entry(function, f"{dim}_{counting}")


def _runner(points: Tensor, axes: Sequence[Axis], weights: Any, counting: bool) -> Any:
    """A function of (out, first row, last row)."""
    table, listed, used = np.zeros((len(axes), 6)), [np.empty(0)], 0
    for row, axis in zip(table, axes, strict=True):
        if isinstance(axis, EvenAxis):
            above = math.nextafter(axis.closed_edge, math.inf)
            row[:] = axis.count, axis.origin, axis.width, axis.first, axis.closed_at, above
        else:
            row[:2] = axis.count, used
            listed.append(axis.edges)
            used += len(axis.edges)
    loop = _loop(len(axes) if len(axes) <= _UNROLLED_DIMENSIONS else 0, counting)
    inputs = (as_array(points), table, np.concatenate(listed), weights)
    return lambda out, first, last: loop(*inputs, np.empty(_BLOCK), out, first, last)


def locate(points: Tensor, axes: Sequence[Axis]) -> Tensor:
    """Each point's row-major cell, or -1."""
    run, cells = (
        _runner(points, axes, np.empty(0, np.int64), False),
        np.empty(len(points), np.int64),
    )
    run_in_chunks(functools.partial(run, cells), len(points), points.numel() * _SECONDS_PER_VALUE)
    return torch.from_numpy(cells)


def count(points: Tensor, weights: Tensor | None, axes: Sequence[Axis]) -> Tensor:
    """The total outside the grid, then in each cell."""
    # One call has fewer than 2^31 rows, and narrow counters stay in cache.
    amounts = np.empty(0, np.int32) if weights is None else as_array(weights)
    run, rows = _runner(points, axes, amounts, True), len(points)
    size = 1 + math.prod(axis.count for axis in axes)
    # Fixed shares make weighted sums repeatable; together their totals never outgrow the data.
    shares = max(1, min(torch.get_num_threads(), 2 * rows // size))

    def count_share(share: int) -> Any:
        totals = np.zeros(size, amounts.dtype)
        run(totals, rows * share // shares, rows * (share + 1) // shares)
        return totals

    jobs = [functools.partial(count_share, share) for share in range(shares)]
    totals, *others = run_each(jobs, points.numel() * _SECONDS_PER_VALUE)
    for other in others:
        totals += other
    return torch.from_numpy(totals.astype(np.int64) if weights is None else totals)
