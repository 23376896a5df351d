"""The compiled loops for compact kernels on strips; ``lattice/strips.py`` has the idea.

Sorted points come in runs of eight. A key is a strip's number, then a cell's along it.
"""

import functools
import math
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from torchdensity._engine.lattice.design import Array
from torchdensity._engine.lattice.strips import QUERIES_IN_BLOCK as BLOCK
from torchdensity._engine.numba.lanes import (
    accumulate,
    call,
    lane_sum,
    load_some,
    pointer,
    prefetch,
    store,
    widened,
)
from torchdensity._runtime.compiling import Jit, entry, inner

RUN = 8
# The rows of a run of points, and of a block of queries; a cloud without residuals has three.
X, Y, WEIGHT, X_RESIDUAL, Y_RESIDUAL = range(5)
LISTED_RUNS = 64
# After a block's rows come the two scales and the edge, and then room for the listed runs.
CONSTANTS, PACKED = 5 * BLOCK, 6 * BLOCK
BLOCK_SIZE = PACKED + 4 * RUN * (LISTED_RUNS + 16)
MOST_TILES, MOST_STRIPS = 32, 256  # more than one block can reach
LOOK_AHEAD = 16
_WIDEST_BLOCK = 0.5
# Covers the rounding of positions, and the slack that keeps a point on the edge inside.
_MARGIN = 1e-5
# Replaced in each variant.
_term: Jit = None
_square: Jit = None
_RESIDUALS = False


class Strips(NamedTuple):
    runs: Array  # (runs, rows, RUN); padding has no weight
    firsts: Array  # each run's first key, then LOOK_AHEAD + 1 that are greater than any
    totals: Array  # (runs + 1, monomials): of the earlier runs in the same tile and strip
    stops: Array  # the first run from here on that leaves its tile or strip


@intrinsic
def _count_below(context: Jit, lanes: Jit, limit: Jit) -> Jit:
    def generate(context: Jit, builder: Jit, signature: Jit, values: Jit) -> Jit:
        limits = ir.Constant(values[0].type, ir.Undefined)
        for lane in range(lanes.count):
            limits = builder.insert_element(limits, values[1], ir.IntType(32)(lane))
        mask = builder.bitcast(builder.icmp_signed("<", values[0], limits), ir.IntType(lanes.count))
        return builder.zext(builder.ctpop(mask), values[1].type)

    return types.int64(lanes, types.int64), generate


def add_by_differences(queries: Jit, runs: Jit, listed: Jit, count: int, sums: Jit) -> int:
    """Subtracting first keeps a point that lies exactly on the edge inside, as the exact path does."""
    x, y = load_some(queries, X * BLOCK, BLOCK), load_some(queries, Y * BLOCK, BLOCK)
    x_scale, y_scale, edge = queries[CONSTANTS], queries[CONSTANTS + 1], queries[CONSTANTS + 2]
    total = load_some(queries, WEIGHT * BLOCK, BLOCK)
    for k in range(count):
        run = pointer(runs, listed[k] * (5 if _RESIDUALS else 3) * RUN)
        for j in range(RUN):
            u, v = x - run[X * RUN + j], y - run[Y * RUN + j]
            if _RESIDUALS:
                u += load_some(queries, X_RESIDUAL * BLOCK, BLOCK) - run[X_RESIDUAL * RUN + j]
                v += load_some(queries, Y_RESIDUAL * BLOCK, BLOCK) - run[Y_RESIDUAL * RUN + j]
            u, v = u * x_scale, v * y_scale
            total += _term(_square(u, v), edge) * run[WEIGHT * RUN + j]
    accumulate(sums, 0, total)
    return 0


def add_by_products(queries: Jit, runs: Jit, listed: Jit, count: int, sums: Jit) -> int:
    """About the block's first query, where everything is so near that products lose nothing."""
    x_scale, y_scale, edge = queries[CONSTANTS], queries[CONSTANTS + 1], queries[CONSTANTS + 2]
    x_centre, y_centre, packed = queries[X * BLOCK], queries[Y * BLOCK], pointer(queries, PACKED)
    for k in range(count):
        run = pointer(runs, listed[k] * (5 if _RESIDUALS else 3) * RUN)
        u, v = load_some(run, X * RUN, RUN) - x_centre, load_some(run, Y * RUN, RUN) - y_centre
        if _RESIDUALS:
            u, v = (
                u + load_some(run, X_RESIDUAL * RUN, RUN),
                v + load_some(run, Y_RESIDUAL * RUN, RUN),
            )
        u, v = u * x_scale, v * y_scale
        store(packed, 4 * k * RUN, u * -2.0)
        store(packed, (4 * k + 1) * RUN, v * -2.0)
        store(packed, (4 * k + 2) * RUN, u * u + v * v)
        store(packed, (4 * k + 3) * RUN, load_some(run, WEIGHT * RUN, RUN))
    x = (
        load_some(queries, X * BLOCK, BLOCK)
        - x_centre
        + load_some(queries, X_RESIDUAL * BLOCK, BLOCK)
    )
    y = (
        load_some(queries, Y * BLOCK, BLOCK)
        - y_centre
        + load_some(queries, Y_RESIDUAL * BLOCK, BLOCK)
    )
    x, y = x * x_scale, y * y_scale
    even = odd = load_some(queries, WEIGHT * BLOCK, BLOCK)
    own = x * x + y * y
    for k in range(count):
        run = pointer(packed, 4 * k * RUN)
        for j in range(RUN):
            r2 = (own + run[2 * RUN + j]) + x * run[j] + y * run[RUN + j]
            even, odd = odd, even + _term(r2, edge) * run[3 * RUN + j]
    accumulate(sums, 0, even + odd)
    return 0


@functools.partial(inner, forceinline=True)
def _place(position: float, step: float, bits: int) -> int:
    return int(min(max(position * (1 / step), 0.0), (1 << bits) - 1.0))


@entry
def make_keys(x: Jit, residual: Jit, ruling: Jit, row_bits: int, keys: Jit) -> None:
    """Each followed by its row number, so that sorting the keys sorts the rows."""
    last = x.shape[1] - 1
    for i in range(len(x)):
        u, v = x[i, 0] - ruling.x, x[i, last] - ruling.y
        if residual.size:
            u, v = u + residual[i, 0], v + residual[i, last]
        strip = _place(v * ruling.y_scale, ruling.strip, ruling.strip_bits)
        cell = _place(u * ruling.x_scale, ruling.cell, ruling.cell_bits)
        keys[i] = (((strip << ruling.cell_bits) + cell) << row_bits) + i


@functools.partial(inner, forceinline=True)
def _copy_row(x: Jit, residual: Jit, row: int, target: Jit, stride: int) -> None:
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
            _copy_row(x, residual, row, pointer(run, j), RUN)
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


@functools.partial(inner, forceinline=True)
def _seek(firsts: Jit, count: int, cursor: Jit, key: int) -> int:
    """How many runs start before the key; blocks move on little, so try from the last answer."""
    low = max(cursor[0] - LOOK_AHEAD // 4, 0)
    before = _count_below(load_some(firsts, low, LOOK_AHEAD), key)
    if before == LOOK_AHEAD or (before == 0 and low):
        high, step = low + LOOK_AHEAD - 1, LOOK_AHEAD
        while low and firsts[low] >= key:
            low, high, step = max(low - step, 0), low, 2 * step
        while firsts[high] < key:
            low, high, step = high, min(high + step, count), 2 * step
        while high - low >= LOOK_AHEAD:
            middle = (low + high) // 2
            low, high = (middle, high) if firsts[middle] < key else (low, middle)
        before = _count_below(load_some(firsts, low, LOOK_AHEAD), key)
    cursor[0] = low + before
    return low + before


@inner
def _add_tile(block: Jit, ruling: Jit, expansion: Jit, tile: Jit, space: Jit, sums: Jit) -> None:
    """``tile`` holds its centre, its side of the queries, and the powers of its points."""
    powers, terms, side = expansion.powers, expansion.terms, int(tile[2])
    for m in range(len(powers)):
        space[m] = 0
    for k in range(len(terms)):
        space[terms[k, 0]] += expansion.factors[side, k] * tile[3 + terms[k, 1]]
    u = widened(load_some(block, X * BLOCK, BLOCK)) - tile[0]
    v = widened(load_some(block, Y * BLOCK, BLOCK)) - tile[1]
    u = (u + widened(load_some(block, X_RESIDUAL * BLOCK, BLOCK))) * ruling.x_scale
    v = (v + widened(load_some(block, Y_RESIDUAL * BLOCK, BLOCK))) * ruling.y_scale
    total = line = zero = u * 0.0
    for m in range(len(powers) - 1, -1, -1):
        line = line * u + space[m]
        if powers[m, 0] == 0:
            total, line = total * v + line, zero
    accumulate(sums, 0, total)


class Space(NamedTuple):
    """One thread's work space."""

    block: Array
    sums: Array  # BLOCK of them, then a polynomial's coefficients
    tiles: Array  # (MOST_TILES, 3 + monomials)
    listed: Array
    cursors: Array


class Settings(NamedTuple):
    add_pairs: int  # the address of that stage
    square: bool
    tolerance: float
    log_unit: float
    row_bits: int


@functools.partial(inner, forceinline=True)
def _list_runs(space: Jit, runs: Jit, stage: int, count: int, first: int, last: int) -> int:
    """Returns how many are listed, after measuring them if the list grows long."""
    while first < last:
        for k in range(16):
            space[count + k] = first + k
        count, first = count + min(last - first, 16), first + 16
        if count >= LISTED_RUNS:
            count = call(stage, runs[0], runs[1], space, count, runs[2])
    return count


@inner
def _sum_block(
    strips: Jit,
    tiles: Jit,
    ruling: Jit,
    expansion: Jit,
    settings: Jit,
    space: Jit,
    box: Jit,
    by_powers: bool,
) -> float:
    """Fill ``space.sums``; returns the weight of the running totals that were used."""
    (left, right, bottom, top), count, size = box, len(strips.runs), len(expansion.powers)
    block, sums, firsts = pointer(space.block, 0), pointer(space.sums, 0), pointer(strips.firsts, 0)
    pairs, listed = (block, pointer(strips.runs, 0), sums), pointer(space.listed, 0)
    for lane in range(BLOCK):
        sums[lane] = 0
    lowest = _place(bottom - 1 - _MARGIN, ruling.strip, ruling.strip_bits)
    highest = _place(top + 1 + _MARGIN, ruling.strip, ruling.strip_bits)
    done, waiting, used, weight, stage = 0, 0, 0, 0.0, settings.add_pairs
    for strip in range(lowest, highest + 1):
        near = far = 0.0
        if ruling.strip_bits:
            low, high = strip * ruling.strip - _MARGIN, (strip + 1) * ruling.strip + _MARGIN
            # The first and last strips, and cells, also hold all that lies beyond them.
            low = low if strip else -math.inf
            high = high if strip + 1 < 1 << ruling.strip_bits else math.inf
            near, far = max(low - top, bottom - high, 0.0), max(high - bottom, top - low)
        outer = 1.0 if settings.square else math.sqrt(max(1 + _MARGIN - near * near, 0.0))
        sure = 1.0 if settings.square else math.sqrt(max(1 - far * far, 0.0))
        base, cursors = strip << ruling.cell_bits, pointer(space.cursors, strip % MOST_STRIPS * 6)
        key = base + _place(left - outer - _MARGIN, ruling.cell, ruling.cell_bits)
        done = max(_seek(firsts, count, cursors, key) - 1, done)
        for side in range(1 + expansion.two_sided if by_powers and far < 1 else 0):
            start = right if side else right - sure
            stop = left if expansion.two_sided and not side else left + sure
            key = base + _place(start + _MARGIN, ruling.cell, ruling.cell_bits) + 1
            r = max(_seek(firsts, count, pointer(cursors, 1 + 2 * side), key), done)
            key = base + _place(stop - _MARGIN, ruling.cell, ruling.cell_bits)
            last = _seek(firsts, count, pointer(cursors, 2 + 2 * side), key) - 1
            while r < last:
                end = min(strips.stops[r], last)
                if end > r:
                    waiting, done = _list_runs(listed, pairs, stage, waiting, done, r), end
                    slot = used - 1
                    while slot >= 0 and not (
                        (space.tiles[slot, 0] == tiles[r, 0])
                        & (space.tiles[slot, 1] == tiles[r, 1])
                        & (space.tiles[slot, 2] == side)
                    ):
                        slot -= 1
                    if slot < 0:
                        slot, used = used, used + 1
                        for m in range(size):
                            space.tiles[slot, 3 + m] = 0
                        space.tiles[slot, 0], space.tiles[slot, 1] = tiles[r, 0], tiles[r, 1]
                        space.tiles[slot, 2] = side
                    for m in range(size):
                        space.tiles[slot, 3 + m] += strips.totals[end, m] - strips.totals[r, m]
                    weight += strips.totals[end, 0]
                    # The next blocks will want what lies a little farther along.
                    for at in (r, end):
                        prefetch(pointer(strips.totals, 0), (at + 4) * size)
                        prefetch(pointer(strips.runs, 0), (at + 4) * strips.runs.shape[1] * RUN)
                r = end + 1
        key = base + _place(right + outer + _MARGIN, ruling.cell, ruling.cell_bits) + 1
        end = max(_seek(firsts, count, pointer(cursors, 5), key), done)
        waiting, done = _list_runs(listed, pairs, stage, waiting, done, end), end
    call(stage, block, pairs[1], listed, waiting, sums)
    for slot in range(used):
        tile = pointer(space.tiles, slot * space.tiles.shape[1])
        _add_tile(block, ruling, expansion, tile, pointer(sums, BLOCK), sums)
    return weight


@entry
def sum_queries(
    x: Jit,
    residual: Jit,
    keys: Jit,
    strips: Jit,
    tiles: Jit,
    ruling: Jit,
    expansion: Jit,
    settings: Jit,
    space: Jit,
    out: Jit,
    first: int,
    last: int,
) -> None:
    block, mask = pointer(space.block, 0), (1 << settings.row_bits) - 1
    while first < last:
        # A block ends early where its queries would spread too far.
        count, left, right, bottom, top = 0, math.inf, -math.inf, math.inf, -math.inf
        while count < min(BLOCK, last - first):
            coming = keys[min(first + count + BLOCK, last - 1)] & mask
            prefetch(pointer(x, 0), coming * x.shape[1])
            prefetch(pointer(out, 0), 2 * coming)
            own = pointer(block, count)
            _copy_row(x, residual, keys[first + count] & mask, own, BLOCK)
            u = (own[X * BLOCK] - ruling.x + own[X_RESIDUAL * BLOCK]) * ruling.x_scale
            v = (own[Y * BLOCK] - ruling.y + own[Y_RESIDUAL * BLOCK]) * ruling.y_scale
            wide = max(max(right, u) - min(left, u), max(top, v) - min(bottom, v))
            if count and not wide <= _WIDEST_BLOCK:
                break
            left, right, bottom, top = min(left, u), max(right, u), min(bottom, v), max(top, v)
            count += 1
        for by_powers in (True, False):
            box, least = (left, right, bottom, top), math.inf
            weight = _sum_block(strips, tiles, ruling, expansion, settings, space, box, by_powers)
            for lane in range(count):
                least = min(least, space.sums[lane])
            if weight * ruling.rounding <= settings.tolerance * least:
                break
        for lane in range(count):
            row = keys[first + lane] & mask
            out[row, 0], out[row, 1] = settings.log_unit, space.sums[lane]
        first += count
