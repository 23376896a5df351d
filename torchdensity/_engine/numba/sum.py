"""Launching the Numba kernel sum."""

import math
import operator

import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.columns import Moments, column_count
from torchdensity._engine.numba import rows as numba_rows
from torchdensity._engine.numba.distances import (
    PRODUCT_DIMENSIONS,
    PRODUCT_ROUNDINGS,
    scratch_size,
)
from torchdensity._engine.numba.lanes import LANE_BYTES
from torchdensity._engine.numba.layout import Layout, absent, lay_out_both
from torchdensity._engine.numba.mirrors import as_table
from torchdensity._engine.numba.sum_loop import (
    Settings,
    Values,
    bound_weights,
    sum_blocks,
)
from torchdensity._engine.numba.sum_stages import EXCHANGE_ROWS, moment_stage, term_stage
from torchdensity._engine.numba.tree import (
    LEAF,
    MAX_DEPTH,
)
from torchdensity._engine.problem import DROPPED_IMAGES, Cloud, Problem, Trust, empty_unit
from torchdensity._engine.torch import sum as torch_sum
from torchdensity._kernels.formulas import KERNELS
from torchdensity._runtime.tensors import as_array
from torchdensity._runtime.threads import run_in_chunks

_SPARSE_DIMENSIONS = 12
VARIANTS = [(name,) for name in KERNELS]


def _values(cloud: Cloud, layout: Layout) -> Values:
    tree, key = layout.tree, ("numba values", cloud.ids is None)
    sources = (tree.tiles, cloud.log_weight, cloud.sign, cloud.stretch, cloud.ids)
    if (known := cloud.geometry.get(key)) and all(map(operator.is_, known[0], sources)):
        return known[1]
    zeros = np.zeros(tree.order.shape, tree.radius.dtype)
    ones = zeros + 1
    values = Values(
        layout.residual,
        layout.ids(cloud.ids),
        ones if cloud.stretch is None else layout.in_order(cloud.stretch),
        zeros if cloud.log_weight is None else layout.in_order(cloud.log_weight),
        ones if cloud.sign is None else layout.in_order(cloud.sign),
        np.empty_like(tree.radius),
        np.empty_like(tree.radius),
    )
    bound_weights(tree, values, cloud.coords.shape[1])
    cloud.geometry[key] = (sources, values)
    return values


def kernel_sum(problem: Problem) -> Tensor:
    plain = not (problem.moments or problem.kernel.max_norm) and problem.mirrors is None
    if plain and numba_rows.rows_are_quicker(problem.queries, problem.points):
        return torch_sum.dense_sum(problem, numba_rows.distances)
    batch, queries, points, dim = problem.shape
    kernel, scale, dtype = problem.kernel, as_array(problem.scale), problem.dtype
    width = LANE_BYTES // scale.itemsize
    own, layout = lay_out_both(problem.queries, problem.points, scale)
    tree, values = layout.tree, _values(problem.points, layout)
    trust = problem.trust(PRODUCT_ROUNDINGS * torch.finfo(dtype).eps / 2)
    moments = 0
    if problem.moments >= Moments.FIRST:
        careful = values.residual.size > 0 or not 1e-8 < scale.min() <= scale.max() < 1e8
        moments = moment_stage(problem.moments == Moments.SECOND, careful, scale.dtype).address
    mirrors, keeping, faintest = absent(2, scale.dtype), 0, 0.0
    if problem.mirrors is not None:
        mirrors = as_table(as_array(problem.mirrors), scale.dtype)
        keeping = term_stage(kernel.name, False, False, scale.dtype, True).address
        faintest = math.log(DROPPED_IMAGES * min(problem.tolerance, 1e-4) / len(mirrors))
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
        gaussian=kernel is KERNELS["gaussian"],
        keeping_stage=keeping,
        faintest_mirror=faintest,
    )
    out = np.empty((batch, queries, column_count(problem.moments, dim)), scale.dtype)

    def run(first: int, last: int) -> None:
        scratch = np.empty(
            scratch_size(dim, width) + (LEAF + EXCHANGE_ROWS + 2) * width, scale.dtype
        )
        indices = np.empty(LEAF + 4 + MAX_DEPTH + len(mirrors), np.int32)
        wide = np.empty((out.shape[2] + 1) * width, np.float64)
        sum_blocks(
            own, tree, values, scale, mirrors, settings, out,
            scratch, indices, np.empty(width, values.ids.dtype), wide, first, last,
        )  # fmt: skip

    blocks = batch * -(-queries // width)
    run_in_chunks(
        run,
        blocks,
        seconds=blocks
        * (points + 150)
        * (dim + 10 + 2 * len(mirrors))
        * (2 + problem.moments)
        * 4e-10,
    )
    return torch.from_numpy(out)


def rehearse(dtype: torch.dtype, kernel: str) -> None:
    for dim in (1, _SPARSE_DIMENSIONS):
        cloud, scale = Cloud(torch.zeros(1, 1, dim, dtype=dtype)), torch.ones(1, dim, dtype=dtype)
        numba_rows.distances(cloud, cloud, scale)
        for moments in Moments:
            kernel_sum(Problem(cloud, cloud, scale, KERNELS[kernel], moments, 1e-4))
    if kernel == "gaussian":
        term_stage(kernel, False, False, as_array(scale).dtype, True)
