"""The compiled kernel sum: each block of queries walks the tree of points, nearest nodes first."""

import math
from typing import NamedTuple

import numpy as np

from torchdensity._engine.columns import FIRST, LOG_UNIT, MASS, RADIAL, SLOPE, TOTAL
from torchdensity._engine.numba import gaussian_leaf
from torchdensity._engine.numba import sum_stages as stages
from torchdensity._engine.numba.distances import (
    exclude_pairs,
    gap_to_node,
    gather,
    measure_leaf,
    open_block,
    push_children,
    query_row,
)
from torchdensity._engine.numba.lanes import (
    accumulate,
    any_above,
    cache_line,
    call,
    exp,
    lane_count,
    load,
    log_floor,
    maximum,
    minimum,
    pointer,
    spread,
    store,
)
from torchdensity._engine.numba.mirrors import largest_factor, list_mirrors, mirrored_total
from torchdensity._engine.numba.tree import LEAF, MAX_DEPTH, Array
from torchdensity._runtime.compiling import Jit, entry

# A sum changes its unit only when a term outgrows it by this many nats, which is rare.
_HEADROOM = 16.0
# A node, or a leaf's worth of rows, may use this share of what a query can still drop.
_BUDGET_SHARE = 1 / 8
# Gradients are held to a looser tolerance than values, so their rows may be dropped sooner.
_MOMENT_SLACK = 16
# The fused Gaussian's exponential is too coarse for a float32 sum that may drop less than this.
_FUSED_FROM_SHARE = 2.9e-5


class Values(NamedTuple):
    """Per-point inputs in tree order; an empty array means none."""

    residual: Array
    ids: Array
    stretch: Array
    log_weight: Array
    sign: Array
    node_log_weight: Array  # of all the points under each node
    node_stretch: Array  # the least under each node


class Settings(NamedTuple):
    term_stage: int
    moment_stage: int  # 0 for none
    points: int
    queries: int
    prunable_share: float
    edge: float
    empty_unit: float
    stretched: bool
    max_norm: bool
    product: bool
    share: float
    slack: float
    floor: float
    gaussian: bool = False
    keeping_stage: int = 0  # the term stage for a leaf that has mirrors
    faintest_mirror: float = 0.0


@entry
def bound_weights(tree: Jit, values: Jit, count: int) -> None:
    for b in range(len(tree.leaves)):
        for node in range(tree.leaves.shape[1] - 1, -1, -1):
            if tree.leaves[b, node] == 1:
                start = tree.first_leaf[b, node] * LEAF
                heaviest, least = values.log_weight[b, start], values.stretch[b, start]
                for slot in range(start, start + LEAF):
                    heaviest = max(heaviest, values.log_weight[b, slot])
                    least = min(least, values.stretch[b, slot])
                total = heaviest + math.log(min(LEAF, count - start))
            else:
                left, right = node + 1, node + 2 * tree.leaves[b, node + 1]
                one, other = values.node_log_weight[b, left], values.node_log_weight[b, right]
                total = max(one, other)
                if total > -math.inf:
                    total += math.log(1 + math.exp(-abs(one - other)))
                least = min(values.node_stretch[b, left], values.node_stretch[b, right])
            values.node_log_weight[b, node], values.node_stretch[b, node] = total, least


@entry
def sum_blocks(
    queries: Jit,
    tree: Jit,
    values: Jit,
    scale: Jit,
    mirrors: Jit,
    settings: Jit,
    out: Jit,
    scratch: Jit,
    indices: Jit,
    id_space: Jit,
    wide: Jit,
    first: int,
    last: int,
) -> None:
    slopes, sums = cache_line(pointer(scratch, 0)), cache_line(pointer(wide, 0))
    width, columns, dim = lane_count(slopes), out.shape[2], scale.shape[1]
    exchange = pointer(slopes, LEAF * width)
    own_stretch, own_ids = pointer(exchange, stages.EXCHANGE_ROWS * width), pointer(id_space, 0)
    block_space = pointer(own_stretch, width)
    rows, stack = pointer(indices, 0), pointer(indices, LEAF + 4)
    listed = pointer(stack, MAX_DEPTH)
    blocks, zero = (settings.queries + width - 1) // width, spread(slopes, 0)
    store(exchange, stages.EDGE * width, spread(slopes, settings.edge))
    fused = settings.gaussian and settings.product and dim <= gaussian_leaf.MOST_DIMENSIONS
    fused &= not (settings.stretched or values.ids.size or columns > MASS)
    fused &= scale.itemsize == 8 or settings.prunable_share >= _FUSED_FROM_SHARE
    for task in range(first, last):
        b, start = task // blocks, task % blocks * width
        block = open_block(queries, scale, b, start, settings, block_space, rows)
        store(own_stretch, 0, zero + 1.0)
        if queries.stretch.size:
            gather(queries, pointer(queries.stretch, 0), np.intp(1), b, start, own_stretch)
        if queries.ids.size:
            gather(queries, pointer(queries.ids, 0), np.intp(1), b, start, own_ids)
        for i in range(columns * width):
            sums[i] = 0
        unit, mass, dropped, skipped = spread(slopes, settings.empty_unit), zero, zero, zero
        store(exchange, stages.LOWEST_TERM * width, unit)
        if queries.baseline.size:
            gather(queries, pointer(queries.baseline, 0), np.intp(1), b, start, slopes)
            unit, mass = load(slopes, 0), zero + 1.0
        store(exchange, stages.UNIT * width, unit)
        exact_streak, unfused_streak, depth, stack[0] = 0, 0, 1, 0
        while depth:
            depth -= 1
            node = stack[depth]
            useful, gap2 = gap_to_node(block, tree, b, node)
            if useful and fused:
                # Most nodes matter to some lane, which shows without an exponential.
                height = gap2 * -0.5 + values.node_log_weight[b, node] - unit
                ceiling = log_floor(mass * (settings.prunable_share * _BUDGET_SHARE)) + 0.06
                useful = not any_above(height, ceiling)
            if useful:
                # The bound is the term of one point with the node's whole weight, at its nearest.
                at = b * tree.leaves.shape[1] + node
                weight, stretch = (
                    pointer(values.node_log_weight, at),
                    pointer(values.node_stretch, at),
                )
                store(block.r2, 0, gap2 * load(own_stretch, 0) * stretch[0])
                call(
                    settings.term_stage,
                    block.r2,
                    1,
                    weight,
                    stretch,
                    stretch,
                    exchange,
                    slopes,
                    rows,
                )
                bound = exp(minimum(load(exchange, stages.PEAK * width) - unit, 80.0))
                allowance = (mass * settings.prunable_share - dropped) * _BUDGET_SHARE
                if len(mirrors) and not any_above(bound, maximum(allowance, 0.0)):
                    images = list_mirrors(block, mirrors, tree, values, node, settings, listed)
                    bound *= largest_factor(images)
                if not any_above(bound, maximum(allowance, 0.0)):
                    dropped += bound
                    continue
            if tree.leaves[b, node] > 1:
                depth = push_children(block, tree, b, node, stack, depth)
                continue

            slot = tree.first_leaf[b, node] * LEAF
            count = min(LEAF, settings.points - slot)
            slot += b * tree.order.shape[1]
            x, x_residual = pointer(tree.tiles, slot * dim), pointer(values.residual, slot * dim)
            weight, stretch = pointer(values.log_weight, slot), pointer(values.stretch, slot)
            unfused_streak -= 1
            images = 0
            if len(mirrors):
                images = list_mirrors(block, mirrors, tree, values, node, settings, listed)
            # A term 70 nats above its unit would overflow.
            least_unit = zero + (values.node_log_weight[b, node] - 70.0)
            whole = count == LEAF and not images
            if fused and whole and unfused_streak < 0 and not any_above(least_unit, unit):
                trusted, total = gaussian_leaf.sum_leaf(
                    block, x, x_residual, weight, unit, settings
                )
                if trusted and not any_above(total, zero + math.exp(_HEADROOM)):
                    mass += total
                    accumulate(sums, TOTAL * width, total)
                    continue
                unfused_streak = 1
            # After a leaf that the product could not serve, its neighbours are unlikely to differ.
            product = settings.product and exact_streak == 0
            exact = measure_leaf(block, x, x_residual, count, settings, product)
            exact_streak = 4 if product and 2 * exact > count else max(exact_streak - 1, 0)
            if settings.stretched:
                for j in range(count):
                    r2 = load(block.r2, j * width) * load(own_stretch, 0)
                    store(block.r2, j * width, r2 * stretch[j])
            if values.ids.size:
                exclude_pairs(block, own_ids, pointer(values.ids, slot), count)

            while True:
                allowance = (mass * (settings.prunable_share * _MOMENT_SLACK) - skipped) * (
                    _BUDGET_SHARE / LEAF
                )
                store(exchange, stages.NEGLIGIBLE * width, maximum(allowance, 0.0))
                sign = pointer(values.sign, slot)
                kept = call(
                    settings.keeping_stage if images else settings.term_stage,
                    block.r2,
                    count,
                    weight,
                    sign,
                    stretch,
                    exchange,
                    slopes,
                    rows,
                )
                peak = maximum(unit, load(exchange, stages.PEAK * width))
                if not any_above(peak - unit, spread(slopes, _HEADROOM)):
                    break
                shrink = exp(unit - peak)
                unit, mass, dropped, skipped = (
                    peak,
                    mass * shrink,
                    dropped * shrink,
                    skipped * shrink,
                )
                store(exchange, stages.UNIT * width, unit)
                store(slopes, 0, shrink)
                for column in range(columns):
                    for lane in range(width):
                        sums[column * width + lane] *= slopes[lane]
            if images:
                known = mass + load(exchange, stages.LEAF_TOTAL * width)
                allowance = maximum(known * settings.prunable_share - dropped, 0.0) * _BUDGET_SHARE
                total, left_out = mirrored_total(
                    block, mirrors, listed, images, x, stretch, slopes, count, allowance
                )
                dropped += left_out
                store(exchange, stages.LEAF_TOTAL * width, total)
                store(exchange, stages.LEAF_MASS * width, total)
            mass += load(exchange, stages.LEAF_MASS * width)
            # Were every point's term this low, together they would still not matter.
            lowest = log_floor(mass * (settings.prunable_share / (2 * settings.points)))
            store(exchange, stages.LOWEST_TERM * width, unit + lowest)
            accumulate(sums, TOTAL * width, load(exchange, stages.LEAF_TOTAL * width))
            if columns > MASS:
                accumulate(sums, SLOPE * width, load(exchange, stages.LEAF_SLOPE * width))
                accumulate(sums, RADIAL * width, load(exchange, stages.LEAF_RADIAL * width))
                skipped += load(exchange, stages.SKIPPED * width)
            if kept and settings.moment_stage:
                call(
                    settings.moment_stage, block.coords, block.residual, x, x_residual, block.scale,
                    dim, values.residual.size, slopes, rows, kept, pointer(sums, FIRST * width),
                )  # fmt: skip

        accumulate(sums, LOG_UNIT * width, unit)
        if columns > MASS:
            accumulate(sums, MASS * width, mass)
        for lane in range(min(width, settings.queries - start)):
            row = pointer(out, query_row(queries, b, start + lane) * columns)
            for column in range(columns):
                value = sums[column * width + lane]
                row[column] = (
                    value * own_stretch[lane] if column == SLOPE or column >= FIRST else value
                )
