"""Squared distances in any p-norm, for the searches. The Euclidean ones are the kernel sums' own."""

import functools
import math
from typing import NamedTuple

import numpy as np
import torch
from llvmlite import ir

from torchdensity._engine.numba.distances import (
    AXIS_RUN,
    INF,
    PRODUCT_DIMENSIONS,
    PRODUCT_ROUNDINGS,
    gap_to_node,
    measure_leaf,
)
from torchdensity._engine.numba.lanes import (
    Traced,
    lane_count,
    lanewise,
    load,
    maximum,
    pointer,
    spread,
    store,
    xp,
)
from torchdensity._engine.numba.tree import LEAF
from torchdensity._engine.problem import Search
from torchdensity._engine.search import RadiusSearch
from torchdensity._runtime.compiling import REORDERABLE, Jit, inner

_ROUNDING_MARGIN = 1e-4


class Norm(NamedTuple):
    order: float
    max_norm: bool  # of the Euclidean loops, which the searches never ask for
    product: bool
    share: float
    slack: float
    floor: float


def norm_for(search: Search | RadiusSearch, order: float) -> Norm:
    trust = search.trust(PRODUCT_ROUNDINGS * torch.finfo(search.scale.dtype).eps / 2)
    return Norm(float(order), False, search.scale.shape[1] > 2 * PRODUCT_DIMENSIONS, *trust)


@lanewise
def _magnitude(x: Traced) -> Traced:
    width = 32 if x.single else 64
    bits = x.cast(ir.IntType(width))
    return bits.emit("and_", bits, (1 << width - 1) - 1).cast(x.value.type.element)


def _log(x: Traced) -> Traced:
    """Of finite x >= 0; zero and subnormals count as about the least normal."""
    width, mantissa, terms = (32, 23, 5) if x.single else (64, 52, 10)
    root_half = int(np.array(0.5**0.5, f"f{width // 8}").view(f"i{width // 8}"))
    bits = x.cast(ir.IntType(width))
    power = bits.emit("ashr", bits.emit("sub", bits, root_half), mantissa)
    rest = bits.emit("sub", bits, bits.emit("shl", power, mantissa)).cast(x.value.type.element)
    # log(rest) = 2 atanh(z), and rest is within a factor of root two of 1.
    z = (rest - 1.0) / (rest + 1.0)
    series = x.like(2 / (2 * terms - 1))
    for n in range(terms - 2, -1, -1):
        series = series * (z * z) + 2 / (2 * n + 1)
    return Traced(x.builder, x.builder.sitofp(power.value, x.value.type)) * math.log(2) + series * z


@lanewise
def _power(x: Traced, exponent: Traced) -> Traced:
    return xp.exp(_log(x) * exponent)


@lanewise
def _reciprocal(x: Traced) -> Traced:
    return 1.0 / xp.maximum(x, 1e-37 if x.single else 1e-307)


@inner
def lanes_to_point(lanes: Jit, point: Jit, step: int, scale: Jit, dim: int, order: float) -> Jit:
    """From (D, width) ``lanes`` to a point whose coordinates lie ``step`` apart."""
    width, zero = lane_count(lanes), spread(lanes, 0)
    total = largest = zero
    if order == 1:
        for start in range(0, dim, AXIS_RUN):
            part = zero
            for d in range(start, min(start + AXIS_RUN, dim)):
                part += _magnitude(load(lanes, d * width) - point[d * step])
            total += part
    else:
        for d in range(dim):
            largest = maximum(largest, _magnitude(load(lanes, d * width) - point[d * step]))
        if order == INF:
            total = largest
        else:
            # Shares of the largest difference have powers that neither overflow nor all vanish.
            unit = _reciprocal(largest)
            for d in range(dim):
                total += _power(_magnitude(load(lanes, d * width) - point[d * step]) * unit, order)
            total = largest * _power(maximum(total, 1.0), 1 / order)
    total *= scale
    return total * total


@functools.partial(inner, inline="always")
def bound_node(block: Jit, tree: Jit, b: int, node: int, norm: Jit) -> Jit:
    """Whether a bound was worth computing, and each lane's least squared distance to the node."""
    if norm.order == 2:
        return gap_to_node(block, tree, b, node)
    at, width = (b * tree.leaves.shape[1] + node) * block.dim, lane_count(block.r2)
    low, high, gaps, origin = pointer(tree.low, at), pointer(tree.high, at), block.centred, block.r2
    for d in range(block.dim):
        q = load(block.coords, d * width)
        store(gaps, d * width, maximum(maximum(low[d] - q, q - high[d]), 0.0))
    origin[0] = 0
    gap2 = lanes_to_point(gaps, origin, 0, block.scale[0], block.dim, norm.order)
    return True, gap2 * (1 - _ROUNDING_MARGIN)


@functools.partial(inner, inline="always")
def measure_points(block: Jit, x: Jit, count: int, norm: Jit) -> None:
    """Fill ``block.r2`` for a leaf."""
    if norm.order == 2:
        measure_leaf(block, x, x, count, norm, norm.product)
    else:
        for j in range(count):
            r2 = lanes_to_point(
                block.coords, pointer(x, j), LEAF, block.scale[0], block.dim, norm.order
            )
            store(block.r2, j * lane_count(block.r2), r2)


@functools.partial(inner, fastmath=REORDERABLE)
def row_to_row(query: Jit, point: Jit, factor: Jit, scale: Jit, dim: int, order: float) -> Jit:
    """From a query to ``factor`` times a point, for the orders 1, 2 and infinity."""
    total = scale - scale
    if order == 2:
        for d in range(dim):
            u = (point[d] * factor - query[d]) * scale
            total += u * u
        return total
    if order == 1:
        for d in range(dim):
            total += abs(point[d] - query[d])
    else:
        for d in range(dim):
            u = abs(point[d] - query[d])
            total = u if u > total else total
    total *= scale
    return total * total
