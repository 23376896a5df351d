"""Sorting points along strips, and totalling their powers; ``lattice/strips.py`` has the idea.

Sorted points come in runs of eight. A key is a strip's number, then a cell's along it.
"""

import functools
from typing import NamedTuple

from torchdensity._engine.lattice.design import Array
from torchdensity._engine.numba.lanes import (
    lane_sum,
    load_some,
    pointer,
    prefetch,
    widened,
)
from torchdensity._runtime.compiling import Jit, entry, inner

RUN = 8
# The rows of a run of points, and of a block of queries; a cloud without residuals has three.
X, Y, WEIGHT, X_RESIDUAL, Y_RESIDUAL = range(5)
LOOK_AHEAD = 16


class Strips(NamedTuple):
    runs: Array  # (runs, rows, RUN); padding has no weight
    firsts: Array  # each run's first key, then LOOK_AHEAD + 1 that are greater than any
    totals: Array  # (runs + 1, monomials): of the earlier runs in the same tile and strip
    stops: Array  # the first run from here on that leaves its tile or strip


@functools.partial(inner, forceinline=True)
def place_of(position: float, step: float, bits: int) -> int:
    return int(min(max(position * (1 / step), 0.0), (1 << bits) - 1.0))


@functools.partial(inner, forceinline=True)
def position(x: Jit, residual: Jit, row: int, ruling: Jit) -> tuple[float, float]:
    last = x.shape[1] - 1
    u, v = x[row, 0] - ruling.x, x[row, last] - ruling.y
    if residual.size:
        u, v = u + residual[row, 0], v + residual[row, last]
    return u * ruling.x_scale, v * ruling.y_scale


@entry
def make_keys(x: Jit, residual: Jit, ruling: Jit, row_bits: int, keys: Jit) -> None:
    """Each followed by its row number, so that sorting the keys sorts the rows."""
    for i in range(len(x)):
        u, v = position(x, residual, i, ruling)
        strip, cell = (
            place_of(v, ruling.strip, ruling.strip_bits),
            place_of(u, ruling.cell, ruling.cell_bits),
        )
        keys[i] = (((strip << ruling.cell_bits) + cell) << row_bits) + i


@functools.partial(inner, forceinline=True)
def copy_row(x: Jit, residual: Jit, row: int, target: Jit, stride: int) -> None:
    last = x.shape[1] - 1
    target[X * stride], target[Y * stride] = x[row, 0], x[row, last]
    if residual.size:
        target[X_RESIDUAL * stride], target[Y_RESIDUAL * stride] = (
            residual[row, 0],
            residual[row, last],
        )


@inner
def _tile_centre(key: int, ruling: Jit) -> tuple[float, float]:
    """In the data's units, so that subtracting it is exact."""
    column = (key & ((1 << ruling.cell_bits) - 1)) // ruling.cells_in_tile
    row = (key >> ruling.cell_bits) // ruling.strips_in_tile
    x = (column + 0.5) * ruling.cells_in_tile * ruling.cell / ruling.x_scale
    y = (
        (row + 0.5) * ruling.strips_in_tile * ruling.strip / ruling.y_scale
        if ruling.y_scale
        else 0.0
    )
    return ruling.x + x, ruling.y + y


@entry
def fill_strips(
    x: Jit,
    residual: Jit,
    weights: Jit,
    keys: Jit,
    row_bits: int,
    ruling: Jit,
    powers: Jit,
    strips: Jit,
    tiles: Jit,
) -> None:
    """``tiles`` gets the centre of each run's."""
    count, mask, runs = len(keys), (1 << row_bits) - 1, len(strips.runs)
    for r in range(runs):
        strips.firsts[r] = keys[r * RUN] >> row_bits
        run = pointer(strips.runs, r * strips.runs.shape[1] * RUN)
        for j in range(RUN):
            prefetch(pointer(x, 0), (keys[min(r * RUN + j + 32, count - 1)] & mask) * x.shape[1])
            row = keys[min(r * RUN + j, count - 1)] & mask
            copy_row(x, residual, row, pointer(run, j), RUN)
            run[WEIGHT * RUN + j] = (weights[row] if weights.size else 1) * (r * RUN + j < count)
    cells, end, centre = (1 << ruling.cell_bits) - 1, -1, (0.0, 0.0)
    for r in range(runs):
        key = strips.firsts[r]
        if key >= end:
            centre, within = _tile_centre(key, ruling), (key & cells) % ruling.cells_in_tile
            end = min(key - within + ruling.cells_in_tile, key | cells)
            for m in range(len(powers)):
                strips.totals[r, m] = 0
        tiles[r, 0], tiles[r, 1] = centre
        strips.stops[r] = r if strips.firsts[r + 1] >= end else -1
        run = pointer(strips.runs, r * strips.runs.shape[1] * RUN)
        u, v = widened(load_some(run, X * RUN, RUN)), widened(load_some(run, Y * RUN, RUN))
        u, v = u - centre[0], v - centre[1]
        if residual.size:
            u += widened(load_some(run, X_RESIDUAL * RUN, RUN))
            v += widened(load_some(run, Y_RESIDUAL * RUN, RUN))
        u, v = u * ruling.x_scale, v * ruling.y_scale
        term = start = widened(load_some(run, WEIGHT * RUN, RUN))
        for m in range(len(powers)):
            if m and powers[m, 0] == 0:
                term = start = start * v
            strips.totals[r + 1, m] = strips.totals[r, m] + lane_sum(term)
            term *= u
    for r in range(runs - 2, -1, -1):
        strips.stops[r] = strips.stops[r + 1] if strips.stops[r] < 0 else r
