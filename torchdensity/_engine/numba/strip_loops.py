"""Each group of queries visits the strips within its reach, and adds up their points."""

import functools
import math
from typing import NamedTuple

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from torchdensity._engine.lattice.design import Array
from torchdensity._engine.lattice.strips import QUERIES_IN_BLOCK as BLOCK
from torchdensity._engine.numba import strip_groups as layout
from torchdensity._engine.numba.lanes import (
    accumulate,
    call,
    largest,
    load_some,
    pointer,
    prefetch,
    widened,
)
from torchdensity._engine.numba.strip_groups import LISTED_RUNS, arrange, measure_boxes
from torchdensity._engine.numba.strip_pairs import MARGIN, MOST_POWERS, POWERS, SUMS_SIZE
from torchdensity._engine.numba.strip_points import (
    LOOK_AHEAD,
    RUN,
    X_RESIDUAL,
    Y_RESIDUAL,
    X,
    Y,
    copy_row,
    place_of,
    position,
)
from torchdensity._runtime.compiling import Jit, entry, inner

MOST_TILES, MOST_STRIPS = 32, 256  # more than one group can reach
_WIDEST_GROUP = 0.5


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
    sums: Array  # as the stages fill them, then a polynomial's coefficients
    tiles: Array  # (MOST_TILES, 3 + monomials)
    listed: Array
    rows: Array  # of the group's queries
    cursors: Array


class Settings(NamedTuple):
    add_pairs: int  # the address of that stage
    square: bool
    tolerance: float
    log_unit: float
    row_bits: int
    blocks: int  # in a group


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
def _visit(
    strips: Jit,
    tiles: Jit,
    ruling: Jit,
    expansion: Jit,
    settings: Jit,
    space: Jit,
    box: Jit,
    by_powers: bool,
) -> tuple[int, float]:
    """Measure the pairs and fill the tiles; returns how many, and the weight of the totals used."""
    (left, right, bottom, top), count, size = box, len(strips.runs), len(expansion.powers)
    block, sums, firsts = pointer(space.block, 0), pointer(space.sums, 0), pointer(strips.firsts, 0)
    pairs, listed = (block, pointer(strips.runs, 0), sums), pointer(space.listed, 0)
    for k in range(SUMS_SIZE if settings.blocks > 1 else BLOCK):
        sums[k] = 0
    lowest = place_of(bottom - 1 - MARGIN, ruling.strip, ruling.strip_bits)
    highest = place_of(top + 1 + MARGIN, ruling.strip, ruling.strip_bits)
    done, waiting, used, weight, stage = 0, 0, 0, 0.0, settings.add_pairs
    for strip in range(lowest, highest + 1):
        near = far = 0.0
        if ruling.strip_bits:
            low, high = strip * ruling.strip - MARGIN, (strip + 1) * ruling.strip + MARGIN
            # The first and last strips, and cells, also hold all that lies beyond them.
            low = low if strip else -math.inf
            high = high if strip + 1 < 1 << ruling.strip_bits else math.inf
            near, far = max(low - top, bottom - high, 0.0), max(high - bottom, top - low)
        outer = 1.0 if settings.square else math.sqrt(max(1 + MARGIN - near * near, 0.0))
        sure = 1.0 if settings.square else math.sqrt(max(1 - far * far, 0.0))
        base, cursors = strip << ruling.cell_bits, pointer(space.cursors, strip % MOST_STRIPS * 6)
        key = base + place_of(left - outer - MARGIN, ruling.cell, ruling.cell_bits)
        done = max(_seek(firsts, count, cursors, key) - 1, done)
        for side in range(1 + expansion.two_sided if by_powers and far < 1 else 0):
            start = right if side else right - sure
            stop = left if expansion.two_sided and not side else left + sure
            key = base + place_of(start + MARGIN, ruling.cell, ruling.cell_bits) + 1
            r = max(_seek(firsts, count, pointer(cursors, 1 + 2 * side), key), done)
            key = base + place_of(stop - MARGIN, ruling.cell, ruling.cell_bits)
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
        key = base + place_of(right + outer + MARGIN, ruling.cell, ruling.cell_bits) + 1
        end = max(_seek(firsts, count, pointer(cursors, 5), key), done)
        waiting, done = _list_runs(listed, pairs, stage, waiting, done, end), end
    call(stage, block, pairs[1], listed, waiting, sums)
    return used, weight


@inner
def _add_powers(
    ruling: Jit, expansion: Jit, settings: Jit, space: Jit, used: int, weight: float
) -> bool:
    """Add what the tiles and the sifting have totalled; returns whether its rounding is harmless."""
    group, size, harmless = pointer(space.block, 0), len(expansion.powers), True
    sifted, spare = (
        pointer(space.tiles, used * space.tiles.shape[1]),
        pointer(space.sums, SUMS_SIZE),
    )
    sifted[0], sifted[1], sifted[2] = group[X * BLOCK], group[Y * BLOCK], 0
    for b in range(int(group[layout.USED_BLOCKS])):
        block, sums = pointer(group, b * layout.ROWS * BLOCK), pointer(space.sums, b * BLOCK)
        own = pointer(space.sums, POWERS + b * MOST_POWERS)
        above = pointer(space.sums, POWERS + (layout.BLOCKS + b // layout.QUARTER) * MOST_POWERS)
        inside = own[0] + above[0] if settings.blocks > 1 else 0.0
        for m in range(size if inside else 0):
            sifted[3 + m] = own[m] + above[m]
        for slot in range(used + (inside > 0)):
            tile = pointer(space.tiles, slot * space.tiles.shape[1])
            _add_tile(block, ruling, expansion, tile, spare, sums)
        least = -largest(0.0 - load_some(sums, 0, BLOCK))
        harmless &= (weight + inside) * ruling.rounding <= settings.tolerance * least
    return harmless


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
    group, rows, mask = (
        pointer(space.block, 0),
        pointer(space.rows, 0),
        (1 << settings.row_bits) - 1,
    )
    while first < last:
        # A group ends early where its queries would spread too far.
        count, left, right, bottom, top = 0, math.inf, -math.inf, math.inf, -math.inf
        while count < min(settings.blocks * BLOCK, last - first):
            coming = keys[min(first + count + BLOCK, last - 1)] & mask
            prefetch(pointer(x, 0), coming * x.shape[1])
            prefetch(pointer(out, 0), 2 * coming)
            rows[count] = keys[first + count] & mask
            u, v = position(x, residual, rows[count], ruling)
            wide = max(max(right, u) - min(left, u), max(top, v) - min(bottom, v))
            if count and not wide <= _WIDEST_GROUP:
                break
            left, right, bottom, top = min(left, u), max(right, u), min(bottom, v), max(top, v)
            count += 1
        if count > BLOCK:
            arrange(x, ruling, rows, count, pointer(group, layout.LISTS))
        blocks = (count + BLOCK - 1) // BLOCK
        for place in range(blocks * BLOCK):
            own = pointer(group, place // BLOCK * layout.ROWS * BLOCK + place % BLOCK)
            copy_row(x, residual, rows[min(place, count - 1)], own, BLOCK)
        group[layout.USED_BLOCKS] = blocks
        measure_boxes(group)
        for by_powers in (True, False):
            box, group[layout.SURE] = (left, right, bottom, top), (1 - MARGIN) * by_powers
            used, weight = _visit(strips, tiles, ruling, expansion, settings, space, box, by_powers)
            if _add_powers(ruling, expansion, settings, space, used, weight):
                break
        for place in range(count):
            out[rows[place], 0], out[rows[place], 1] = settings.log_unit, space.sums[place]
        first += count
