"""Each block of queries visits the strips within its reach, and adds up their points."""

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
    load_some,
    pointer,
    prefetch,
    widened,
)
from torchdensity._engine.numba.strip_pairs import LISTED_RUNS
from torchdensity._engine.numba.strip_points import (
    LOOK_AHEAD,
    RUN,
    X_RESIDUAL,
    Y_RESIDUAL,
    X,
    Y,
    copy_row,
    place_of,
)
from torchdensity._runtime.compiling import Jit, entry, inner

MOST_TILES, MOST_STRIPS = 32, 256  # more than one block can reach
_WIDEST_BLOCK = 0.5
# Covers the rounding of positions, and the slack that keeps a point on the edge inside.
_MARGIN = 1e-5


@intrinsic
def _count_below(context: Jit, lanes: Jit, limit: Jit) -> Jit:
    def generate(context: Jit, builder: Jit, signature: Jit, values: Jit) -> Jit:
        limits = ir.Constant(values[0].type, ir.Undefined)
        for lane in range(lanes.count):
            limits = builder.insert_element(limits, values[1], ir.IntType(32)(lane))
        mask = builder.bitcast(builder.icmp_signed("<", values[0], limits), ir.IntType(lanes.count))
        return builder.zext(builder.ctpop(mask), values[1].type)

    return types.int64(lanes, types.int64), generate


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
    lowest = place_of(bottom - 1 - _MARGIN, ruling.strip, ruling.strip_bits)
    highest = place_of(top + 1 + _MARGIN, ruling.strip, ruling.strip_bits)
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
        key = base + place_of(left - outer - _MARGIN, ruling.cell, ruling.cell_bits)
        done = max(_seek(firsts, count, cursors, key) - 1, done)
        for side in range(1 + expansion.two_sided if by_powers and far < 1 else 0):
            start = right if side else right - sure
            stop = left if expansion.two_sided and not side else left + sure
            key = base + place_of(start + _MARGIN, ruling.cell, ruling.cell_bits) + 1
            r = max(_seek(firsts, count, pointer(cursors, 1 + 2 * side), key), done)
            key = base + place_of(stop - _MARGIN, ruling.cell, ruling.cell_bits)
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
        key = base + place_of(right + outer + _MARGIN, ruling.cell, ruling.cell_bits) + 1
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
            copy_row(x, residual, keys[first + count] & mask, own, BLOCK)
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
