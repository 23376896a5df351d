"""A group of queries, split into quarters and those into blocks, each with a box.

A point near the edge for the whole group is, for most of its parts, plainly inside or outside. So
each part sifts its parent's points, totals the powers of those inside, and hands on the doubtful.
Positions are in kernel reaches from the group's first query.
"""

import math

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from torchdensity._engine.lattice.strips import QUERIES_IN_BLOCK as BLOCK
from torchdensity._engine.numba.lanes import (
    LANE_BYTES,
    largest,
    load_some,
    pointer,
    store,
)
from torchdensity._engine.numba.strip_points import RUN, X_RESIDUAL, X
from torchdensity._engine.numba.tree import select
from torchdensity._runtime.compiling import Jit, cgutils, inner

# Without AVX-512, closing up a vector's lanes costs more than the pairs that it saves.
SIFTS = LANE_BYTES == 256
BLOCKS, QUARTER = 16, 4
# Parts are numbered: the blocks, then the quarters.
PARTS = BLOCKS + BLOCKS // QUARTER
LISTED_RUNS = 128
LIST = RUN * (LISTED_RUNS + 16) + 48  # with room to store whole vectors past the end

# A group's work space. Each block has the rows of a run of points, and then its positions.
U, V, ROWS = range(5, 8)
X_SCALE, Y_SCALE, EDGE, SURE, USED_BLOCKS, BOXES = range(at := BLOCKS * ROWS * BLOCK, at + 6)
LISTS = BOXES + 4 * PARTS + 11
SPACE = LISTS + 5 * 3 * LIST


@intrinsic
def store_where_negative(context: Jit, target: Jit, offset: Jit, lanes: Jit, keys: Jit) -> Jit:
    """Store those lanes side by side, and return how many. Up to a whole vector is written."""

    def generate(context: Jit, builder: Jit, signature: Jit, values: Jit) -> Jit:
        target, offset, data, keys = values
        mask, kind = builder.fcmp_ordered("<", keys, keys.type(None)), data.type
        name = f"llvm.experimental.vector.compress.v{lanes.count}f{lanes.dtype.bitwidth}"
        compress = cgutils.get_or_insert_function(
            builder.module, ir.FunctionType(kind, [kind, mask.type, kind]), name
        )
        address = builder.gep(target, [offset], source_etype=kind.element)
        packed = builder.call(compress, [data, mask, kind(ir.Undefined)])
        builder.store(packed, builder.bitcast(address, kind.as_pointer()), align=4)
        bits = builder.zext(builder.bitcast(mask, ir.IntType(lanes.count)), cgutils.intp_t)
        return builder.ctpop(bits)

    return types.intp(target, types.intp, lanes, keys), generate


@inner
def arrange(x: Jit, ruling: Jit, rows: Jit, count: int, keys: Jit) -> None:
    """Order the queries' ``rows`` so that each block, and each quarter, is compact."""
    half = BLOCKS * BLOCK // 2
    while half >= BLOCK:
        for start in range(0, count - half, 2 * half):
            own, size = pointer(rows, start), min(2 * half, count - start)
            left = right = x[own[0], 0]
            bottom = top = x[own[0], 1]
            for i in range(0, size, size // 16):
                left, right = min(left, x[own[i], 0]), max(right, x[own[i], 0])
                bottom, top = min(bottom, x[own[i], 1]), max(top, x[own[i], 1])
            axis = int((top - bottom) * ruling.y_scale > (right - left) * ruling.x_scale)
            for i in range(size):
                keys[i] = x[own[i], axis]
            low, high = (bottom, top) if axis else (left, right)
            keys[size] = low + (high - low) * half / size
            select(keys, own, size, keys[size], half)
        half //= 2


@inner
def measure_boxes(group: Jit) -> None:
    """Fill in the positions, and each part's least and greatest along both axes."""
    boxes = pointer(group, BOXES)
    for k in range(4 * BLOCKS, 4 * PARTS):
        boxes[k] = -math.inf if k % 2 else math.inf
    for b in range(int(group[USED_BLOCKS])):
        block = pointer(group, b * ROWS * BLOCK)
        for d in range(2):
            given = load_some(block, (X + d) * BLOCK, BLOCK) - group[(X + d) * BLOCK]
            u = (given + load_some(block, (X_RESIDUAL + d) * BLOCK, BLOCK)) * group[X_SCALE + d]
            store(block, (U + d) * BLOCK, u)
            low, high = -largest(0.0 - u), largest(u)
            boxes[4 * b + 2 * d], boxes[4 * b + 2 * d + 1] = low, high
            at = 4 * (BLOCKS + b // QUARTER) + 2 * d
            boxes[at], boxes[at + 1] = min(boxes[at], low), max(boxes[at + 1], high)
