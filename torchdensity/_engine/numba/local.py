"""Launching the Numba sums over kernels with a matrix each. ``torch/local.py`` says what they return."""

import functools
import math
import threading
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.local.shapes import DenseShapes, Kernels, Queries
from torchdensity._engine.numba.lanes import PART_BYTES
from torchdensity._engine.numba.local_loop import (
    BY_KERNEL,
    LOG_SUMS,
    PRECISIONS,
    SLOPES,
    Packed,
    Task,
    pack,
    packed_size,
    walk_blocks,
)
from torchdensity._engine.numba.tree import MAX_DEPTH, Array, Tree, build_tree
from torchdensity._runtime.tensors import as_array
from torchdensity._runtime.threads import run_in_chunks

VARIANTS = [()]
_PRIVATE_BYTES = 2**29
# Beside a centre its own kernel has no slope, so far smaller terms make up the gradient.
_SLOPE_MARGIN = 1e-3
# A kernel's gradient may consist of tiny shares alone; below this they are as good as zero.
_LEAST_LOG_SHARE = -80.0
_SORTED_FROM_PAIRS = 2e5


class _Layout(NamedTuple):
    tree: Tree
    packed: Packed
    order: Array  # (K,)
    scale: Array  # (1, D): one over the typical widths


@functools.cache
def _absent(axes: int, dtype: type | np.dtype) -> Array:
    return np.empty((0,) * axes, dtype)


def _lay_out(kernels: Kernels, dtype: torch.dtype) -> _Layout:
    whitening, variances = map(as_array, kernels.shapes)
    centres, (count, dim) = as_array(kernels.centres.to(dtype)), variances.shape
    kind, id_kind = centres.dtype, f"i{centres.itemsize}"
    scale = np.exp(-0.5 * np.log(variances[:: 1 + count // 256]).mean(0, keepdims=True)).astype(
        kind
    )
    tree = build_tree(centres[None], scale, sort=True)
    order, nodes = tree.order[0, :count], tree.leaves.shape[1]
    packed = Packed(
        centres[order],
        np.zeros((count, packed_size(dim)), kind),
        as_array(kernels.heights.to(dtype))[order],
        _absent(1, id_kind)
        if kernels.ids is None
        else as_array(kernels.ids)[order].astype(id_kind),
        np.empty(nodes, kind),
        np.empty((nodes, dim), kind),
    )
    pack(whitening, variances, tree, packed)
    return _Layout(tree, packed, order, scale)


def _layout(kernels: Kernels, dtype: torch.dtype) -> _Layout:
    return kernels.keep(("numba", dtype), lambda: _lay_out(kernels, dtype))


def _precisions(kernels: Kernels, layout: _Layout) -> Array:
    whitening = kernels.shapes[0]
    rows, columns = np.tril_indices(whitening.shape[1])
    parts = [as_array(part.mT @ part)[:, rows, columns] for part in whitening.split(4096)]
    return np.ascontiguousarray(np.concatenate(parts)[layout.order], layout.scale.dtype)


def _walk(
    kind: int,
    kernels: Kernels,
    queries: Queries,
    dtype: torch.dtype,
    reference: Tensor | None,
    negligible: float,
    upstream: Tensor | None = None,
) -> Array:
    layout = tree, packed, _, scale = _layout(kernels, dtype)
    (count, dim), total, narrow = queries.coords.shape, len(packed.heights), scale.dtype
    coords = as_array(queries.coords).astype(narrow, copy=False)
    width = PART_BYTES // narrow.itemsize
    order, precisions = _absent(1, np.int32), _absent(2, narrow)
    if count > 2 * width and count * total > _SORTED_FROM_PAIRS:
        order = build_tree(coords[None], scale, sort=True).order[0]
    if kind == PRECISIONS:
        precisions = kernels.keep(("precisions", dtype), lambda: _precisions(kernels, layout))
    excluding = queries.ids is not None and kernels.ids is not None
    task = Task(
        kind,
        order,
        coords,
        as_array(queries.ids) if excluding else _absent(1, np.int64),  # type: ignore[arg-type]
        _absent(1, np.float64) if reference is None else as_array(reference),
        _absent(1, np.float64) if upstream is None else as_array(upstream),
        negligible,
        torch.finfo(dtype).min / 2,
        precisions,
    )
    triangle = dim * (dim + 1) // 2
    columns = (1, dim, dim + triangle, 1 + dim + triangle)[kind]
    shared, private = np.empty((count * (kind != BY_KERNEL), columns)), dict[int, Array]()

    def run(first: int, last: int) -> None:
        thread = threading.get_ident()
        if kind == BY_KERNEL and thread not in private:
            private[thread] = np.zeros((total, columns))
        walk_blocks(
            task, tree, packed, private.get(thread, shared),
            np.empty((3 * dim + columns + 8) * width + dim, narrow), np.empty((1 + columns) * width),
            np.empty(width, packed.ids.dtype), np.empty(MAX_DEPTH, np.int32), first, last,
        )  # fmt: skip

    blocks = -(-count // width)
    threads = max(1, _PRIVATE_BYTES // (8 * total * columns)) if kind == BY_KERNEL else 1024
    run_in_chunks(run, blocks, blocks * total * (triangle + 20) * 5e-10, threads)
    return functools.reduce(np.add, private.values()) if private else shared


def _unpacked(triangles: Array, dim: int) -> Tensor:
    """Symmetric matrices from their lower triangles."""
    rows, columns = np.tril_indices(dim)
    places = np.empty((dim, dim), np.intp)
    places[rows, columns] = places[columns, rows] = np.arange(len(rows))
    return torch.from_numpy(triangles.take(places, 1))


def log_sums(kernels: Kernels, queries: Queries, dtype: torch.dtype, share: float) -> Tensor:
    negligible = math.log(share / len(kernels.heights))
    return torch.from_numpy(
        _walk(LOG_SUMS, kernels, queries, dtype, queries.baseline, negligible)[:, 0]
    )


def query_moments(
    kernels: Kernels,
    queries: Queries,
    sums: Tensor,
    dtype: torch.dtype,
    share: float,
    with_precisions: bool,
) -> tuple[Tensor, Tensor]:
    kind, (count, dim) = PRECISIONS if with_precisions else SLOPES, kernels.centres.shape
    out = _walk(kind, kernels, queries, dtype, sums, math.log(share * _SLOPE_MARGIN / count))
    precisions = _unpacked(out[:, dim:], dim) if with_precisions else sums[:0]
    return torch.from_numpy(out[:, :dim]), precisions


def kernel_moments(
    kernels: Kernels, queries: Queries, sums: Tensor, dtype: torch.dtype, upstream: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    in_order = _walk(BY_KERNEL, kernels, queries, dtype, sums, _LEAST_LOG_SHARE, upstream)
    out, dim = np.empty_like(in_order), kernels.centres.shape[1]
    out[_layout(kernels, dtype).order] = in_order
    mass, steps = torch.from_numpy(out[:, 0]), torch.from_numpy(out[:, 1 : 1 + dim])
    return mass, steps, _unpacked(out[:, 1 + dim :], dim)


def rehearse(dtype: torch.dtype) -> None:
    ones = torch.ones(1, 1, 1, dtype=torch.float64)
    kernels = Kernels(ones[0], 0 * ones[0, 0], DenseShapes(ones, ones[0]))
    log_sums(kernels, Queries(ones[0]), dtype, 0.1)
