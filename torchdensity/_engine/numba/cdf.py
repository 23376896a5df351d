"""The polynomials that a distribution function is read from; ``torch/cdf.py`` says what each gives."""

import math

import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.numba.lanes import (
    Traced,
    any_above,
    choose,
    lanewise,
    load_some,
    maximum,
    pointer,
    store,
    xp,
)
from torchdensity._engine.torch.cdf import NEWTON_STEPS, SETTLED_STEP
from torchdensity._runtime.compiling import Jit, entry, inner
from torchdensity._runtime.tensors import as_array
from torchdensity._runtime.threads import run_in_chunks

VARIANTS = [()]
_BLOCK = 32
_ROW = 16  # holds any polynomial's coefficients


@inner
def _add_moments(sums: Jit, count: int, place: float, term: float) -> None:
    t = 2 * (place - np.floor(place)) - 1
    before = term * t
    for k in range(count):
        sums[k] += term
        before, term = term, 2 * t * term - before


@entry
def _fill_cells(places: Jit, shares: Jit, sums: Jit) -> None:
    count = sums.shape[1]
    for i in range(len(places)):
        _add_moments(pointer(sums, int(places[i]) * count), count, places[i], shares[i])


def cell_moments(places: Tensor, shares: Tensor, cells: int, count: int) -> Tensor:
    sums = np.zeros((cells, count))
    _fill_cells(as_array(places), as_array(shares), sums)
    return torch.from_numpy(sums)


@lanewise
def _within_panel(t: Traced) -> Traced:
    return xp.minimum(xp.maximum(t, t.like(-1.0)), t.like(1.0))


@lanewise
def _quotient(one: Traced, other: Traced) -> Traced:
    return one / other


@entry
def _read_panels(
    keys: Jit, powers: Jit, others: Jit, given: Jit, settled: Jit, work: Jit, panels: Jit,
    out: Jit, first: int, last: int,
) -> None:  # fmt: skip
    """From edges as ``keys`` to totals as ``others``; or back, if there is room for ``settled``."""
    count, lanes = powers.shape[1], pointer(work, 0)
    offsets, sizes = pointer(lanes, _ROW * _BLOCK), pointer(lanes, (_ROW + 1) * _BLOCK)
    starts, lengths = pointer(lanes, (_ROW + 2) * _BLOCK), pointer(lanes, (_ROW + 3) * _BLOCK)
    for block in range(first, last, _BLOCK):
        for lane in range(_BLOCK):
            offsets[lane], panels[lane] = given[min(block + lane, last - 1)], 0
        # All lanes bisect together, so that no search waits on its own last comparison.
        left = len(powers)
        while left > 1:
            half = left >> 1
            for lane in range(_BLOCK):
                panels[lane] += half & -np.int64(keys[panels[lane] + half] <= offsets[lane])
            left -= half
        for lane in range(_BLOCK):
            value, at = offsets[lane], panels[lane]
            offsets[lane], sizes[lane] = value - keys[at], keys[at + 1] - keys[at]
            starts[lane], lengths[lane] = others[at], others[at + 1] - others[at]
            for k in range(count):
                lanes[k * _BLOCK + lane] = powers[at, k]
        offset = load_some(offsets, 0, _BLOCK)
        t = _within_panel(_quotient(offset, load_some(sizes, 0, _BLOCK)) * 2.0 - 1.0)
        total = step = zero = t * 0.0
        for _ in range(NEWTON_STEPS):
            total = slope = zero
            for k in range(count):
                slope, total = slope * t + total, total * t + load_some(lanes, k * _BLOCK, _BLOCK)
            if not settled.size:
                break
            step = _quotient(total - offset, slope)
            t, step = _within_panel(t - step), maximum(step, 0.0 - step)
            if not any_above(step, zero + SETTLED_STEP):
                break
        if settled.size:
            total = (t + 1.0) * 0.5 * load_some(lengths, 0, _BLOCK)
        store(offsets, 0, total + load_some(starts, 0, _BLOCK))
        store(sizes, 0, step)
        for lane in range(min(_BLOCK, last - block)):
            value = given[block + lane]
            out[block + lane] = choose(value == value, offsets[lane], value)
            if settled.size:
                settled[block + lane] = sizes[lane] < SETTLED_STEP


def _read(keys: Tensor, powers: Tensor, others: Tensor, given: Tensor, settled: Jit) -> Tensor:
    table, values = [as_array(part) for part in (keys, powers, others)], as_array(given.double())
    out = np.empty(len(values))

    def run(first: int, last: int) -> None:
        own = np.empty((_ROW + 4) * _BLOCK), np.empty(_BLOCK, np.int64)
        _read_panels(*table, values, settled, *own, out, first, last)

    run_in_chunks(run, len(out), len(out) * 2e-8)
    return torch.from_numpy(out)


def panel_values(edges: Tensor, powers: Tensor, totals: Tensor, x: Tensor) -> Tensor:
    return _read(edges, powers, totals, x, np.empty(0, np.bool_))


def panel_roots(
    edges: Tensor, powers: Tensor, totals: Tensor, shares: Tensor
) -> tuple[Tensor, Tensor]:
    settled = np.empty(len(shares), np.bool_)
    return _read(totals, powers, edges, shares, settled), torch.from_numpy(settled)


@entry
def _sweep(
    places: Jit, shares: Jit, at: Jit, order: Jit, tails: Jit, cells: Jit, below: Jit, work: Jit,
    cursors: Jit, out: Jit, first: int, last: int,
) -> None:  # fmt: skip
    """Three cursors, a cell apart, keep the moments of what they have passed in their cells.

    ``cells`` has two empty ones at each end, and ``below`` the weight before each.
    """
    count, sums, cell = tails.shape[1], pointer(work, 0), -9
    for turn in range(first, last):
        here = at[order[turn]]
        if cell != math.floor(here):
            cell = math.floor(here)
            for side in range(3):
                low, high = 0, len(places)
                while low < high:
                    middle = (low + high) // 2
                    early = places[middle] < cell + side - 1
                    low, high = (middle + 1, high) if early else (low, middle)
                cursors[side] = low
            for k in range(3 * _ROW):
                sums[k] = 0
        for side in range(3):
            i, limit = cursors[side], here + (side - 1)
            while i < len(places) and places[i] < limit:
                _add_moments(pointer(sums, side * _ROW), count, places[i], shares[i])
                i += 1
            cursors[side] = i
        table = pointer(tails, 0)
        total = load_some(table, 0, _ROW) * 0.0
        for k in range(count):
            passed = sums[_ROW + k]
            total += (
                load_some(table, k * _ROW, _ROW) * (cells[cell + 1, k] - sums[k])
                + load_some(table, (count + k) * _ROW, _ROW) * passed
            ) + (
                load_some(table, (2 * count + k) * _ROW, _ROW) * (cells[cell + 2, k] - passed)
                + load_some(table, (3 * count + k) * _ROW, _ROW) * sums[2 * _ROW + k]
            )
        store(sums, 3 * _ROW, total)
        t, value, later = 2 * (here - cell) - 1, 0.0, 0.0
        for k in range(count - 1, -1, -1):
            later, value = value, 2 * t * value - later + sums[3 * _ROW + k]
        value -= t * later
        out[order[turn]] = value + (below[cell + 2] + sums[_ROW])


def compact_values(places: Tensor, shares: Tensor, at: Tensor, tails: Tensor) -> Tensor:
    points, weights, queries, count = *map(as_array, (places, shares, at)), tails.shape[1]
    cells, table = np.zeros((int(points[-1]) + 5, count)), np.zeros((4, count, _ROW))
    _fill_cells(points, weights, cells[2:])
    table[..., :count], below = as_array(tails), np.append(0.0, cells[:, 0].cumsum())
    # NaN passes through.
    out = (queries > 0) * below[-1] + 0 * queries
    order = np.flatnonzero((queries > -1) & (queries < points[-1] + 1))
    order = order[queries[order].argsort()]

    def run(first: int, last: int) -> None:
        own = np.empty(4 * _ROW), np.empty(3, np.intp)
        _sweep(points, weights, queries, order, table, cells, below, *own, out, first, last)

    run_in_chunks(run, len(order), len(order) * 4e-8)
    return torch.from_numpy(out)


def rehearse(dtype: torch.dtype) -> None:
    ends = torch.arange(2, dtype=torch.float64)
    panel_values(ends, ends[None], ends, ends)
    compact_values(ends, ends, ends, ends.expand(4, 2, 2))
