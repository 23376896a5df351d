"""What a query's mirror images add to its Gaussian terms, as a factor for each pair.

An image q' multiplies the term of x by exp((q' - q)(x - (q + q') / 2)), in bandwidths. That is at
most 1. These add up along an axis, and the axes' totals multiply.
"""

import functools
import math

import numpy as np

from torchdensity._engine.numba.lanes import (
    any_above,
    exp,
    lane_count,
    load,
    maximum,
    minimum,
    pointer,
    spread,
    store,
)
from torchdensity._engine.numba.tree import LEAF
from torchdensity._engine.problem import IMAGE_BITS
from torchdensity._runtime.compiling import Jit, inner

# (q + q') / 2 is FOLLOWS * q + ANCHOR + REST, of which the last is small enough to lose no digits.
AXIS, FOLLOWS, ANCHOR, REST = range(4)
# Only a query beyond a wall comes here, or a point that rounding has put there.
_LARGEST_LOG_FACTOR = 3.0


def as_table(mirrors: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """From float64 rows of (axis, sign, shift)."""
    axis, sign, shift = mirrors.T
    anchor = np.where(sign < 0, shift / 2, 0).astype(dtype)
    return np.stack([axis, sign > 0, anchor, shift / 2 - anchor], 1).astype(dtype)


@functools.partial(inner, forceinline=True)
def _image(block: Jit, mirrors: Jit, m: int) -> Jit:
    """Its axis, q' - q in bandwidths, and the two parts of (q + q') / 2."""
    d, rest = int(mirrors[m, AXIS]), mirrors[m, REST]
    q = load(block.coords, d * lane_count(block.r2))
    anchor = q * mirrors[m, FOLLOWS] + mirrors[m, ANCHOR]
    return d, ((anchor - q) + rest) * 2.0 * block.scale[d], anchor, rest


@inner
def list_mirrors(
    block: Jit, mirrors: Jit, tree: Jit, values: Jit, node: int, settings: Jit, listed: Jit
) -> int:
    """Those whose factor can matter within a node of the only tree; returns how many."""
    low, high = pointer(tree.low, node * block.dim), pointer(tree.high, node * block.dim)
    count, stretch, least = 0, values.node_stretch[0, node], settings.faintest_mirror
    for m in range(len(mirrors)):
        d, step, anchor, rest = _image(block, mirrors, m)
        most = maximum(step * ((low[d] - anchor) - rest), step * ((high[d] - anchor) - rest))
        listed[count] = m
        count += any_above(most * block.scale[d] * stretch, spread(block.r2, least))
    return count


@inner
def mirrored_total(
    block: Jit, mirrors: Jit, listed: Jit, count: int, x: Jit, stretch: Jit, terms: Jit,
    points: int, allowance: Jit,
) -> Jit:  # fmt: skip
    """The sum of a leaf's ``terms`` times their factors, and the most that it leaves out.

    That is within the ``allowance``. The terms and ``block.r2`` are spent.
    """
    width, partial, rows, zero = lane_count(terms), block.r2, block.rows, spread(terms, 0)
    most, kept, total = largest_factor(count), 0, zero
    negligible = allowance * (1 / (LEAF * most))
    for j in range(points):
        rows[kept] = j
        matters = any_above(load(terms, j * width), negligible)
        total += load(terms, j * width) * (0.0 if matters else 1.0)
        kept += matters
    begun, left_out = False, total * most
    for k in range(count if kept else 0):
        d, step, anchor, rest = _image(block, mirrors, listed[k])
        ends = k + 1 == count or mirrors[listed[k + 1], AXIS] != d
        column, scale = pointer(x, d * LEAF), block.scale[d]
        for place in range(kept):
            j = rows[place]
            log_factor = ((column[j] - anchor) - rest) * (scale * stretch[j]) * step
            factor = exp(minimum(log_factor, _LARGEST_LOG_FACTOR))
            factor += load(partial, place * width) if begun else zero + 1.0
            if ends:
                store(terms, j * width, load(terms, j * width) * factor)
            else:
                store(partial, place * width, factor)
        begun = not ends
    for place in range(kept):
        total += load(terms, rows[place] * width)
    return total, left_out


@functools.partial(inner, forceinline=True)
def largest_factor(count: int) -> float:
    """Each mirror at most doubles a term."""
    return math.ldexp(1.0, min(count, IMAGE_BITS))
