"""What the weighted mean's two passes share: a block of queries walking the tree, leaf by leaf.

The points are in class order. Every kernel is brought to the Gaussian's form: after
``measure_terms`` a pair's log term is its log weight - r2 / 2.
"""

import functools
import math
from typing import NamedTuple

import numba
import numpy as np

from torchdensity._engine.numba.distances import (
    INF,
    exclude_pairs,
    gap_to_node,
    gather,
    measure_leaf,
    push_children,
)
from torchdensity._engine.numba.lanes import (
    any_above,
    call,
    exp,
    lane_count,
    lanewise,
    load,
    maximum,
    minimum,
    pointer,
    spread,
    store,
    xp,
)
from torchdensity._engine.numba.tile_algebra import traced_log
from torchdensity._engine.numba.tree import LEAF, Array
from torchdensity._kernels.formulas import KERNELS, rebind
from torchdensity._runtime.compiling import Jit, inner, stage

# Rows of lanes that each class keeps: its sum is exp(UNIT) * TOTAL, of which DROPPED was pruned.
UNIT, TOTAL, DROPPED, SPARE, CLASS_ROWS = range(5)
# A node may use this share of what a query can still drop.
_BUDGET_SHARE = 1 / 8

_as_gaussian: Jit = None  # Replaced in each variant.


class Rows(NamedTuple):
    """Per-point inputs in tree order; an empty array means none."""

    log_weight: Array  # (B, slots)
    heaviest: Array  # (B,)
    labels: Array  # (B, slots), ascending
    ids: Array  # (B, slots)
    codes: Array  # (B, slots, K)
    values: Array  # (B, slots, V)
    class_scales: Array  # (classes, D), if each class has its own inverse widths


class Settings(NamedTuple):
    profile_stage: int  # 0 for the Gaussian
    points: int
    queries: int
    classes: int
    prunable_share: float
    edge: float
    empty_unit: float
    max_norm: bool
    product: bool
    share: float
    slack: float
    floor: float


class Walk(NamedTuple):
    """Pointers to a block's scratch space."""

    classes: Jit  # (classes, CLASS_ROWS, lanes)
    ratios: Jit  # (LEAF + 1, lanes): the kernel's slope over its value; then its edge
    ids: Jit  # (1 + K, lanes): the queries' ids, then their codes
    penalties: Jit  # (K,)
    stack: Jit


def _apply_profile(r2: Jit, count: int, ratios: Jit) -> int:
    width = lane_count(r2)
    edge = load(ratios, LEAF * width)
    for j in range(count):
        depth, ratio = _as_gaussian(load(r2, j * width), edge)
        store(r2, j * width, depth)
        store(ratios, j * width, ratio)
    return 0


@functools.cache
def profile_stage(name: str, dtype: Jit) -> Jit:
    kernel = KERNELS[name]
    exponent, shape, slope = (rebind(f, xp) for f in (kernel.exponent, kernel.shape, kernel.slope))

    def as_gaussian(r2: Jit, edge: Jit) -> Jit:
        inside = xp.minimum(r2, edge)
        value = xp.where(r2 > edge, 0.0, r2.like(shape(inside)))
        ratio = xp.where(value > 0.0, slope(inside) / value, 0.0)
        return (traced_log(value) + exponent(inside)) * -2.0, ratio

    floats = numba.types.CPointer(numba.from_dtype(dtype))
    arguments = (floats, numba.types.intp, floats)
    return stage(_apply_profile, name, arguments, _as_gaussian=lanewise(as_gaussian, results=2))


@lanewise
def where_differs(value: Jit, left: Jit, right: Jit) -> Jit:
    return xp.where(left.compare("!=", right), value, 0.0)


@functools.partial(inner, inline="always")
def start_walk(queries: Jit, codes: Jit, settings: Jit, walk: Jit, b: int, start: int) -> None:
    width = lane_count(walk.ratios)
    if queries.ids.size:
        gather(queries, pointer(queries.ids, 0), np.intp(1), b, start, walk.ids)
    if codes.size:
        gather(queries, pointer(codes, 0), codes.shape[2], b, start, pointer(walk.ids, width))
    store(walk.ratios, LEAF * width, spread(walk.ratios, settings.edge))
    walk.stack[0] = 0


@inner
def next_leaf(
    block: Jit, tree: Jit, rows: Jit, settings: Jit, walk: Jit, b: int, depth: int
) -> tuple[int, int]:
    """The first slot of the next leaf that matters, or -1, and the stack's new depth.

    Only a node of a single class is pruned, and against that class's own sum.
    """
    width = lane_count(block.r2)
    while depth:
        depth -= 1
        node = walk.stack[depth]
        first, size = tree.first_leaf[b, node] * LEAF, tree.leaves[b, node] * LEAF
        label = rows.labels[b, first]
        if label == rows.labels[b, first + size - 1]:
            useful, gap2 = gap_to_node(block, tree, b, node)
            if useful:
                store(block.r2, 0, gap2)
                if settings.profile_stage:
                    call(settings.profile_stage, block.r2, 1, walk.ratios)
                own = pointer(walk.classes, label * CLASS_ROWS * width)
                bound = load(block.r2, 0) * -0.5 + (rows.heaviest[b] + math.log(size))
                bound = exp(minimum(bound - load(own, UNIT * width), 80.0))
                dropped = load(own, DROPPED * width)
                allowance = load(own, TOTAL * width) * settings.prunable_share - dropped
                if not any_above(bound, maximum(allowance * _BUDGET_SHARE, 0.0)):
                    store(own, DROPPED * width, dropped + bound)
                    continue
        if size == LEAF:
            return first, depth
        depth = push_children(block, tree, b, node, walk.stack, depth)
    return -1, 0


@inner
def _measure_by_class(block: Jit, x: Jit, labels: Jit, scales: Jit, count: int) -> None:
    width = lane_count(x)
    for i in range(0, count, 2):
        j, sum_i, sum_j = i + 1, spread(x, 0), spread(x, 0)
        scale_i, scale_j = (
            pointer(scales, labels[i] * block.dim),
            pointer(scales, labels[j] * block.dim),
        )
        for d in range(block.dim):
            q = load(block.coords, d * width)
            u, v = (q - x[d * LEAF + i]) * scale_i[d], (q - x[d * LEAF + j]) * scale_j[d]
            sum_i, sum_j = sum_i + u * u, sum_j + v * v
        store(block.r2, i * width, sum_i)
        store(block.r2, j * width, sum_j)


@inner
def measure_terms(
    block: Jit, tree: Jit, rows: Jit, settings: Jit, walk: Jit, slot: int, count: int
) -> None:
    """Fill ``block.r2`` for a leaf; both passes get the same bits, which far queries rely on."""
    width, x = lane_count(block.r2), pointer(tree.tiles, slot * block.dim)
    if rows.class_scales.size:
        _measure_by_class(
            block, x, pointer(rows.labels, slot), pointer(rows.class_scales, 0), count
        )
    else:
        measure_leaf(block, x, x, count, settings, settings.product)
    if rows.ids.size:
        exclude_pairs(block, walk.ids, pointer(rows.ids, slot), count)
    if settings.profile_stage:
        call(settings.profile_stage, block.r2, count, walk.ratios)
    columns = rows.codes.shape[2]
    for k in range(columns):
        own, codes = load(walk.ids, (1 + k) * width), pointer(rows.codes, slot * columns + k)
        cost = spread(block.r2, walk.penalties[k]) * 2.0
        for j in range(count):
            extra = where_differs(cost, own, spread(codes, codes[j * columns]))
            store(block.r2, j * width, load(block.r2, j * width) + extra)


@functools.partial(inner, inline="always")
def end_of_class(labels: Jit, start: int, count: int) -> int:
    """Where the run of equal labels that begins at ``start`` ends."""
    if labels[start] == labels[count - 1]:
        return count
    stop = start + 1
    while labels[stop] == labels[start]:
        stop += 1
    return stop


@functools.partial(inner, inline="always")
def largest_term(r2: Jit, log_weight: Jit, start: int, stop: int) -> Jit:
    peak = spread(r2, -INF)
    for j in range(start, stop):
        peak = maximum(load(r2, j * lane_count(r2)) * -0.5 + log_weight[j], peak)
    return peak
