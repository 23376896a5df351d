"""Launching the Numba weighted mean and its gradients."""

import functools
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.columns import Moments
from torchdensity._engine.mean_job import Job, Pulls, Sums, Terms, Upstream, Wanted
from torchdensity._engine.numba import mean_backward, mean_forward
from torchdensity._engine.numba.distances import (
    PRODUCT_DIMENSIONS,
    PRODUCT_ROUNDINGS,
    scratch_size,
)
from torchdensity._engine.numba.lanes import LANE_BYTES
from torchdensity._engine.numba.layout import Layout, Queries, absent, lay_out_both
from torchdensity._engine.numba.mean_backward import Found, Given
from torchdensity._engine.numba.mean_walk import Rows, Settings, profile_stage
from torchdensity._engine.numba.tree import LEAF, MAX_DEPTH, Array, Tree, aligned, build_tree
from torchdensity._engine.problem import Cloud, Problem, Trust, empty_unit
from torchdensity._kernels.formulas import GAUSSIAN, KERNELS
from torchdensity._runtime.tensors import as_array, large_empty
from torchdensity._runtime.threads import run_in_chunks

VARIANTS = [(name,) for name in KERNELS]
# Threads beyond the second get their own copy of the points' gradients only within this many bytes.
_COPIES_BYTES = 2**30
# The backward pass returns to Python this often, so that Ctrl-C is heard.
_ROUND_SECONDS = 0.1
_WORTH_A_PART_SECONDS = 5e-4


class _Launch(NamedTuple):
    """The leading arguments of both loops."""

    queries: Queries
    codes: Array
    tree: Tree
    rows: Rows
    scale: Array
    penalties: Array
    settings: Settings


def _in_class_order(layout: Layout, labels: Tensor, cloud: Cloud, scale: Array) -> Layout:
    """The same points class by class, each class keeping the order that made the leaves compact."""
    x, order = as_array(cloud.coords), layout.tree.order[:, : cloud.coords.shape[1]]
    sets = np.arange(len(x))[:, None]
    order = order[sets, np.argsort(as_array(labels)[sets, order], 1, kind="stable")]
    tree = build_tree(x[sets, order], scale, False)
    return layout._replace(tree=tree._replace(order=order[sets, tree.order]))


def _rows(job: Job, layout: Layout, scale: Array) -> tuple[Tree, Rows]:
    terms, cloud = job.terms, job.problem.points
    if (known := cloud.layouts.get("numba mean")) and known[0] is layout:
        return known[1], known[2]
    own = layout if terms.labels is None else _in_class_order(layout, terms.labels, cloud, scale)
    shape, whole = own.tree.order.shape, np.dtype(f"i{scale.itemsize}")

    def in_order(values: Tensor | None, dtype: np.dtype, *columns: int) -> Array:
        if values is None:
            return np.zeros((*shape, *columns), dtype)
        return own.in_order(values).astype(dtype, copy=False)

    log_weight = in_order(terms.log_weights, scale.dtype)
    rows = Rows(
        log_weight,
        log_weight.max(1),
        in_order(terms.labels, np.dtype(np.int64)),
        own.ids(terms.data_ids),
        in_order(terms.data_codes, whole, 0),
        in_order(terms.values, scale.dtype, 0),
        absent(2, scale.dtype) if job.class_scales is None else as_array(job.class_scales),
    )
    cloud.layouts["numba mean"] = (layout, own.tree, rows)
    return own.tree, rows


def _launch(job: Job) -> _Launch:
    problem, terms = job.problem, job.terms
    known: _Launch | None = problem.queries.layouts.get("numba mean")
    if known is not None:
        return known
    (batch, count, points, dim), kernel, dtype = problem.shape, problem.kernel, problem.dtype
    scale = as_array(problem.scale)
    queries, layout = lay_out_both(problem.queries, problem.points, scale)
    trust = problem.trust(PRODUCT_ROUNDINGS * torch.finfo(dtype).eps / 2)
    settings = Settings(
        0 if kernel is GAUSSIAN else profile_stage(kernel.name, scale.dtype).address,
        points,
        count,
        job.classes,
        problem.prunable_share,
        min(kernel.edge(dtype), torch.finfo(dtype).max),
        empty_unit(dtype),
        kernel.max_norm,
        trust is not None and dim >= PRODUCT_DIMENSIONS,
        *(trust or Trust(0.0, 0.0, 0.0)),
    )
    launch = problem.queries.layouts["numba mean"] = _Launch(
        queries,
        absent(3, np.int64) if terms.query_codes is None else as_array(terms.query_codes),
        *_rows(job, layout, scale),
        scale,
        np.empty((batch, 0), scale.dtype) if terms.penalties is None else as_array(terms.penalties),
        settings,
    )
    return launch


def _scratch(launch: _Launch, rows: int) -> tuple[Array, Array, Array]:
    scale, width = launch.scale, LANE_BYTES // launch.scale.itemsize
    return (
        np.empty(scratch_size(scale.shape[1], width) + rows * width, scale.dtype),
        np.empty(LEAF + 4 + MAX_DEPTH, np.int32),
        np.empty((1 + launch.penalties.shape[1]) * width, launch.rows.codes.dtype),
    )


def _blocks(job: Job) -> tuple[int, float]:
    """How many blocks of queries there are, and the seconds that one core takes forward."""
    batch, count, points, dim = job.problem.shape
    blocks = batch * -(-count // (LANE_BYTES // job.problem.scale.element_size()))
    return blocks, blocks * (points + 30 + 4 * job.classes) * (dim + job.value_count + 16) * 7e-10


def means(job: Job, training: bool) -> Sums:
    launch, query = _launch(job), job.terms.query
    columns = (job.classes, job.value_count, job.classes * training)
    sums = Sums(*(large_empty(query, *query.shape[:2], width) for width in columns))
    arrays = [result.numpy() for result in sums]
    rows = mean_forward.scratch_rows(job.classes, job.value_count)

    def run(first: int, last: int) -> None:
        mean_forward.mean_blocks(*launch, *arrays, *_scratch(launch, rows), first, last)

    run_in_chunks(run, *_blocks(job))
    return sums


def _zeros(shape: tuple[int, ...], dtype: np.dtype) -> Array:
    array = aligned(shape, dtype)
    array.fill(0)
    return array


def gradients(job: Job, sums: Sums, upstream: Upstream, wanted: Wanted) -> Pulls:
    launch, terms, (batch, count, points, dim) = _launch(job), job.terms, job.problem.shape
    dtype, order, codes = launch.scale.dtype, launch.tree.order, launch.penalties.shape[1]
    by_means = absent(3, dtype) if upstream.by_means is None else as_array(upstream.by_means)
    given = Given(
        as_array(sums.log_sums), as_array(sums.excess), as_array(upstream.offsets), by_means
    )
    columns = (dim * wanted.data, job.value_count * wanted.values, int(wanted.log_weights))
    blocks, seconds = _blocks(job)
    seconds *= 2.5
    affordable = max(2, _COPIES_BYTES // max(1, order.size * sum(columns) * dtype.itemsize))
    parts = min(
        torch.get_num_threads(), blocks, affordable, int(seconds / _WORTH_A_PART_SECONDS) or 1
    )
    tiled = [
        _zeros((parts, batch, order.shape[1] // LEAF, width, LEAF), dtype) for width in columns
    ]
    found = Found(
        np.empty((batch, count, dim * wanted.query), dtype),
        tiled[0],
        np.zeros((parts, batch, terms.widths.shape[1] * wanted.widths)),
        tiled[1],
        tiled[2],
        np.zeros((parts, batch, codes * wanted.penalties)),
    )
    width = LANE_BYTES // dtype.itemsize
    rows = mean_backward.scratch_rows(job.classes, job.value_count, dim, codes, width)

    # Each part takes fixed blocks, so that the same call always adds in the same order.
    def run(first: int, last: int, first_part: int, last_part: int) -> None:
        for part in range(first_part, last_part):
            mean_backward.gradient_blocks(
                *launch, given, found, *_scratch(launch, rows), part, first + part, last, parts
            )

    size = parts * max(8, int(blocks * _ROUND_SECONDS / seconds))
    for first in range(0, blocks, size):
        last = min(first + size, blocks)
        run_in_chunks(functools.partial(run, first, last), parts, seconds * (last - first) / blocks)

    def by_rows(tiled: Array) -> Array:
        out = np.empty((batch, points, tiled.shape[3]), dtype)
        mean_backward.untile(tiled, order, out)
        return out

    def summed(array: Array) -> Tensor:
        return torch.from_numpy(array.sum(0).astype(dtype))

    return Pulls(
        torch.from_numpy(found.query) if wanted.query else None,
        torch.from_numpy(by_rows(found.data)) if wanted.data else None,
        summed(found.widths) if wanted.widths else None,
        torch.from_numpy(by_rows(found.values)) if wanted.values else None,
        torch.from_numpy(by_rows(found.log_weights)[..., 0]) if wanted.log_weights else None,
        summed(found.penalties) if wanted.penalties else None,
    )


def rehearse(dtype: torch.dtype, kernel: str) -> None:
    x, scale = torch.zeros(1, 1, 1, dtype=dtype), torch.ones(1, 1, dtype=dtype)
    problem = Problem(Cloud(x), Cloud(x), scale, KERNELS[kernel], Moments.FIRST, 1e-4)
    job = Job(Terms(x, x, scale, x), problem, 1)
    gradients(job, means(job, True), Upstream(x, x), Wanted(data=True))
