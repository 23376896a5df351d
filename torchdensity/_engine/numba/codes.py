"""Rows as 8-bit codes, each with bounds on what it adds to a squared distance.

A centred, scaled row y is step * code + r, with |r| = e. For two rows, Cauchy-Schwarz gives

    |y.z - step_y step_z code_y.code_z| <= e_y |z| + e_z |y| + e_y e_z,

and 2ab <= a^2 / t + t b^2 splits twice that into a part for each row, whatever t > 0 is:

    margin_y = e_y^2 (1 / t_y + 1) + t_z |y|^2.

So |y - z|^2 lies within margin_y + margin_z of |y|^2 + |z|^2 - 2 step_y step_z code_y.code_z.
The bound always holds, and is tight when t is the usual e / |y| of each side.
"""

from typing import NamedTuple

import numpy as np

from torchdensity._engine.numba.distances import INF
from torchdensity._engine.numba.int8 import (
    POINT_LEVELS,
    QUERY_LEVELS,
    QUERY_OFFSET,
    ROW_BYTES,
    TILE_ROWS,
    store_bytes,
)
from torchdensity._engine.numba.lanes import (
    lane_count,
    lane_sum,
    largest,
    load,
    maximum,
    pointer,
    spread,
)
from torchdensity._engine.numba.single import Rows
from torchdensity._engine.numba.tree import Array, aligned
from torchdensity._runtime.compiling import Jit, entry, inner
from torchdensity._runtime.threads import run_in_chunks

# Covers float32's rounding of the rows, of sums over 65,536 axes, and of the bounds themselves.
_ROUNDING, _UNDERFLOW = 2e-4, 1e-30
# A longer row, squared, has no bounds, and is measured against every query.
_LONGEST = 1e18
_ROUNDER = 1.5 * 2.0**23


class Codes(NamedTuple):
    """Of (row - centre) * scale. Rows are padded to a whole number of tiles."""

    centre: Array  # (D,)
    scale: Array  # (D,)
    error: float  # the usual e / |y|
    bytes: Array  # (N, stride)
    starts: Array  # (N,): what cancels the offset of the queries' codes in a product
    bounds: Array  # (N, 3): step, |y|^2 - margin, and twice the margin


@inner
def encode(row: Jit, factor: Jit, codes: Jit, is_query: bool, y: Jit, out: Jit) -> Jit:
    """Returns the three bounds, and the sum of the codes. ``y`` is float32 room, zero past the row."""
    centre, scale, stride = pointer(codes.centre, 0), pointer(codes.scale, 0), codes.bytes.shape[1]
    for d in range(len(codes.centre)):
        y[d] = (row[d] * factor - centre[d]) * scale[d]
    width, zero = lane_count(y), spread(y, 0)
    peak = squares = errors = sums = zero
    for d in range(0, stride, width):
        u = load(y, d)
        peak, squares = maximum(peak, u * u), squares + u * u
    length2 = lane_sum(squares)
    if not length2 < _LONGEST:
        for d in range(stride):
            out[d] = 0
        return 0.0, -INF, INF, 0.0
    levels, offset = (QUERY_LEVELS, QUERY_OFFSET) if is_query else (POINT_LEVELS, 0)
    step = np.float32(np.sqrt(max(largest(peak), _UNDERFLOW)) / levels)
    for d in range(0, stride, width):
        u = load(y, d)
        code = (u * (1 / step) + _ROUNDER) - _ROUNDER
        store_bytes(out, d, code + offset)
        rest = u - code * step
        errors, sums = errors + rest * rest, sums + code
    of_queries = codes.error * POINT_LEVELS / QUERY_LEVELS
    own, other = (of_queries, codes.error) if is_query else (codes.error, of_queries)
    margin = lane_sum(errors) * (1 / own + 1) + other * length2
    margin += _ROUNDING * (length2 + margin) + _UNDERFLOW
    return np.float64(step), length2 - margin, 2 * margin, np.float64(lane_sum(sums))


@entry
def _encode_rows(points: Jit, codes: Jit, y: Jit, first: int, last: int) -> None:
    dim, stride, one = (
        points.coords.shape[1],
        codes.bytes.shape[1],
        points.scale[0] / points.scale[0],
    )
    for row in range(first, last):
        factor = points.factors[row] if points.factors.size else one
        source, target = pointer(points.coords, row * dim), pointer(codes.bytes, row * stride)
        step, low, gap, total = encode(source, factor, codes, dim < 0, pointer(y, 0), target)
        codes.bounds[row, 0], codes.bounds[row, 1], codes.bounds[row, 2] = step, low, gap
        codes.starts[row] = -QUERY_OFFSET * int(total)


def encode_points(points: Rows, centre: Array, scale: Array, error: float) -> Codes:
    count, dim = points.coords.shape
    padded, stride = count + -count % TILE_ROWS, dim + -dim % ROW_BYTES
    starts, bounds = np.zeros(padded, np.int32), np.zeros((padded, 3), np.float32)
    codes = Codes(centre, scale.copy(), error, aligned((padded, stride), np.int8), starts, bounds)
    codes.bytes[count:] = 0

    def work(first: int, last: int) -> None:
        _encode_rows(points, codes, np.zeros(stride, np.float32), first, last)

    run_in_chunks(work, count, count * (20 + dim / 4) * 1e-9)
    return codes
