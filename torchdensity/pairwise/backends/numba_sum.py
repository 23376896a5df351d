"""Launching the Numba kernel sum."""

import functools

import numpy as np
import torch
from torch import Tensor

from torchdensity.pairwise.backends.numba_distances import (
    PRODUCT_DIMENSIONS,
    PRODUCT_ROUNDINGS,
    scratch_size,
)
from torchdensity.pairwise.backends.numba_lanes import LANE_BYTES
from torchdensity.pairwise.backends.numba_sum_loop import (
    Settings,
    Values,
    bound_weights,
    sum_blocks,
)
from torchdensity.pairwise.backends.numba_sum_stages import EXCHANGE_ROWS, moment_stage, term_stage
from torchdensity.pairwise.backends.numba_tree import (
    LEAF,
    MAX_DEPTH,
    Array,
    Tree,
    build_tree,
    widen,
)
from torchdensity.pairwise.problem import Cloud, Moments, Problem, Trust, column_count, empty_unit
from torchdensity.pairwise.threads import run_each, run_in_chunks
from torchdensity.tensors import as_array

# Sorting a point costs about as much as pairing it with this many others.
_SORT_COST_IN_PAIRS = 600
_SPARSE_DIMENSIONS = 12


def _lay_out(cloud: Cloud, scale: Array, sort: bool, as_points: bool) -> tuple[Tree, Values]:
    known = cloud.layouts.get("numba")
    if known is not None and (known[0] or not sort):
        return known[1], known[2]
    x = as_array(cloud.coords)
    tree = build_tree(x, scale, sort)
    batch, count, dim = x.shape

    def in_order(values: Tensor) -> Array:
        array = as_array(values)
        if batch == 1:
            return array[0].take(tree.order, 0)
        return array[np.arange(batch)[:, None], tree.order]

    ones = np.ones(tree.order.shape, x.dtype)
    residual = np.empty((0, 0, 0, 0), x.dtype)
    if cloud.residual is not None:
        residual = in_order(cloud.residual).reshape(batch, -1, LEAF, dim).swapaxes(2, 3).copy()
        widen(tree, scale)
    id_type = np.int32 if x.itemsize == 4 else np.int64
    values = Values(
        residual,
        np.empty((0, 0), id_type) if cloud.ids is None else in_order(cloud.ids).astype(id_type),
        ones if cloud.stretch is None else in_order(cloud.stretch),
        np.zeros_like(ones) if cloud.log_weight is None else in_order(cloud.log_weight),
        ones if cloud.sign is None else in_order(cloud.sign),
        np.empty_like(tree.radius),
        np.empty_like(tree.radius),
    )
    if as_points:
        bound_weights(tree, values, count)
        cloud.layouts["numba"] = (sort, tree, values)
    return tree, values


def kernel_sum(problem: Problem) -> Tensor:
    batch, queries, points, dim = problem.shape
    kernel, scale, dtype = problem.kernel, as_array(problem.scale), problem.dtype
    width = LANE_BYTES // scale.itemsize
    sort_points = max(queries, problem.points.expected_queries) > _SORT_COST_IN_PAIRS < points
    (query_tree, query_values), (tree, values) = run_each(
        [
            functools.partial(
                _lay_out, problem.queries, scale, sort_points and queries > LEAF, False
            ),
            functools.partial(_lay_out, problem.points, scale, sort_points, True),
        ],
        seconds=min(queries, points) * batch * (60 * sort_points + 2 * dim) * 1e-9,
    )
    trust = problem.trust(PRODUCT_ROUNDINGS * torch.finfo(dtype).eps / 2)
    moments = 0
    if problem.moments >= Moments.FIRST:
        careful = values.residual.size > 0 or not 1e-8 < scale.min() <= scale.max() < 1e8
        moments = moment_stage(problem.moments == Moments.SECOND, careful, scale.dtype).address
    settings = Settings(
        term_stage(
            kernel.name, problem.moments != Moments.NONE, dim >= _SPARSE_DIMENSIONS, scale.dtype
        ).address,
        moments,
        points,
        queries,
        problem.prunable_share,
        min(kernel.edge(dtype), torch.finfo(dtype).max),
        empty_unit(dtype),
        problem.stretched,
        kernel.max_norm,
        trust is not None and dim >= PRODUCT_DIMENSIONS,
        *(trust or Trust(0.0, 0.0, 0.0)),
    )
    out = np.empty((batch, queries, column_count(problem.moments, dim)), scale.dtype)

    def run(first: int, last: int) -> None:
        scratch = np.empty(
            scratch_size(dim, width) + (LEAF + EXCHANGE_ROWS + 1) * width, scale.dtype
        )
        indices = np.empty(LEAF + 4 + MAX_DEPTH, np.int32)
        wide = np.empty((out.shape[2] + 1) * width, np.float64)
        sum_blocks(
            query_tree, query_values, tree, values, scale, settings, out,
            scratch, indices, wide, first, last,
        )  # fmt: skip

    blocks = batch * -(-queries // width)
    run_in_chunks(run, blocks, seconds=blocks * points * (dim + 10) * (2 + problem.moments) * 4e-10)
    return torch.from_numpy(out)
