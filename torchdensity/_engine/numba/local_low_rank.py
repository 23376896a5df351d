"""The terms of a low-rank sum from products, in Numba; queries sit in the lanes."""

import functools

import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.local.shapes import Kernels, LowRankShapes
from torchdensity._engine.numba.lanes import (
    PART_BYTES,
    cache_line,
    load_part,
    part_count,
    pointer,
    store,
)
from torchdensity._engine.numba.tree import Array, aligned
from torchdensity._engine.torch import local_low_rank as in_torch
from torchdensity._runtime.compiling import Jit, entry, inner
from torchdensity._runtime.tensors import as_array
from torchdensity._runtime.threads import run_in_chunks

VARIANTS = [()]


@functools.partial(inner, inline="always")
def _four_rows(matrix: Jit, stride: int, stop: int, columns: int, lanes: Jit, zero: Jit) -> Jit:
    """Products of the lanes with the four rows before ``stop``, last first; row 0 fills in."""
    a, b = pointer(matrix, (stop - 1) * stride), pointer(matrix, max(stop - 2, 0) * stride)
    c, d = pointer(matrix, max(stop - 3, 0) * stride), pointer(matrix, max(stop - 4, 0) * stride)
    p = q = r = s = zero
    for j in range(columns):
        u = load_part(lanes, j * part_count(lanes))
        p, q, r, s = p + u * a[j], q + u * b[j], r + u * c[j], s + u * d[j]
    return p, q, r, s


@entry
def _multiply(rows: Jit, blocks: Jit, out: Jit, first: int, last: int) -> None:
    """Rows (N, D) times blocks of queries (B, D, lanes), into (N, B * lanes)."""
    dim, width, stride = blocks.shape[1], blocks.shape[2], out.shape[1]
    zero = load_part(pointer(blocks, 0), 0) * 0.0
    for end in range(last, first, -64):
        for block in range(len(blocks)):
            lanes, own = pointer(blocks, block * dim * width), pointer(out, block * width)
            for stop in range(end - first, max(end - first - 64, 0), -4):
                p, q, r, s = _four_rows(pointer(rows, first * dim), dim, stop, dim, lanes, zero)
                store(own, (first + stop - 1) * stride, p)
                store(own, (first + max(stop - 2, 0)) * stride, q)
                store(own, (first + max(stop - 3, 0)) * stride, r)
                store(own, (first + max(stop - 4, 0)) * stride, s)


@entry
def _finish(
    shapes: Jit,
    heights: Jit,
    along: Jit,
    norms: Jit,
    own_norms: Jit,
    products: Jit,
    terms: Jit,
    scratch: Jit,
    first: int,
    last: int,
) -> None:
    """Turn the queries' products with the centres, in ``terms``, into log terms."""
    offsets, rank, queries = cache_line(pointer(scratch, 0)), along.shape[1], products.shape[1]
    width, zero = part_count(offsets), load_part(pointer(own_norms, 0), 0) * 0.0
    for k in range(first, last):
        matrix, own = pointer(shapes.projections, k * rank * rank), pointer(terms, k * queries)
        for start in range(0, queries, width):
            mean = total = zero
            for j in range(rank):
                product = load_part(pointer(products, shapes.neighbours[k, j] * queries), start)
                store(offsets, j * width, product)
                mean += product
            mean *= 1 / rank
            for j in range(rank):
                store(offsets, j * width, load_part(offsets, j * width) - mean - along[k, j])
            for stop in range(rank, 0, -4):
                p, q, r, s = _four_rows(matrix, rank, stop, stop, offsets, zero)
                total += p * p + q * q * (stop > 1) + r * r * (stop > 2) + s * s * (stop > 3)
            squares = (
                load_part(pointer(own_norms, 0), start) + norms[k] - load_part(own, start) * 2.0
            )
            store(own, start, (total - squares) * (0.5 * shapes.stretch[k]) + heights[k])


def _products(rows: Array, blocks: Array) -> Array:
    out = aligned((len(rows), len(blocks) * blocks.shape[2]), rows.dtype)
    work = functools.partial(_multiply, rows, blocks, out)
    run_in_chunks(work, len(rows), out.size * rows.shape[1] * 2e-11)
    return out


def log_terms(kernels: Kernels, along: Tensor, norms: Tensor, coords: Tensor) -> Tensor:
    (count, rank), (queries, dim) = along.shape, coords.shape
    width = PART_BYTES // coords.element_size()
    if queries <= width // 8:
        return in_torch.log_terms(kernels, along, norms, coords)
    # The loops make their zeros by multiplying, so the lanes must stay finite.
    padded = np.pad(as_array(coords).clip(-1e150, 1e150), ((0, -queries % width), (0, 0)))
    blocks = aligned((len(padded) // width, dim, width), padded.dtype)
    blocks[...] = padded.reshape(-1, width, dim).swapaxes(1, 2)
    shapes = LowRankShapes(*map(as_array, kernels.shapes))  # type: ignore[arg-type]
    products, terms = (_products(as_array(x), blocks) for x in (kernels.shapes[0], kernels.centres))
    inputs = *map(as_array, (kernels.heights, along, norms)), np.square(padded).sum(1)

    def run(first: int, last: int) -> None:
        scratch = np.empty(rank * width + 16, terms.dtype)
        _finish(shapes, *inputs, products, terms, scratch, first, last)

    run_in_chunks(run, count, terms.size * rank * (rank + 20) * 1e-11)
    return torch.from_numpy(terms)[:, :queries]


def rehearse(dtype: torch.dtype) -> None:
    """Only float64 is ever used."""
    ones = torch.ones(PART_BYTES, 1, dtype=torch.float64)
    one = ones[:1]
    shapes = LowRankShapes(one, 0 * one.long(), one[None], one[0])
    log_terms(Kernels(one, one[0], shapes), one, one[0], ones)
