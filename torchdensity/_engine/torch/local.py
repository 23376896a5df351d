"""Sums over kernels with a matrix each, in plain torch. They always compute in the widest type."""

from collections.abc import Iterator

import torch
from torch import Tensor

from torchdensity._engine.local import plain
from torchdensity._engine.local.shapes import DenseShapes, Kernels, Queries


def log_sums(kernels: Kernels, queries: Queries, dtype: torch.dtype, share: float) -> Tensor:
    """(M,), leaving out at most this share of each sum."""
    return plain.log_sums(kernels, queries)


def _blocks(
    kernels: Kernels, queries: Queries, sums: Tensor
) -> Iterator[tuple[slice, slice, Tensor, Tensor, Tensor]]:
    """Rows of the kernels and of the queries; their shares (K, M), offsets and steps (K, M, D)."""
    assert isinstance(kernels.shapes, DenseShapes)
    for own in plain.slices(len(sums), 256):
        run = queries.of_rows(own)
        for rows in plain.kernel_slices(kernels, len(run.coords)):
            offsets = run.coords.to(sums.dtype) - kernels.centres[rows, None]
            steps = offsets @ kernels.shapes.whitening[rows].mT
            terms = kernels.heights[rows, None] - 0.5 * steps.square().sum(2)
            terms = plain.without_excluded(terms, kernels.of_rows(rows), run)
            shares = (terms - sums[own]).clamp_max_(0).exp_().nan_to_num_(0.0)
            yield rows, own, shares, offsets, steps


def log_densities(*_: object) -> None:
    """Torch has no fewer steps to these than the caller has."""


def query_moments(
    kernels: Kernels,
    queries: Queries,
    sums: Tensor,
    dtype: torch.dtype,
    share: float,
    with_precisions: bool,
) -> tuple[Tensor, Tensor]:
    """Each query's gradient (M, D) and, if asked for, the kernels' mean precision there (M, D, D)."""
    count, dim = queries.coords.shape
    slopes, precisions = (
        sums.new_zeros(count, dim),
        sums.new_zeros(count * with_precisions, dim, dim),
    )
    for rows, own, shares, _, steps in _blocks(kernels, queries, sums):
        whitening = kernels.shapes[0][rows]
        slopes[own] -= ((steps * shares[..., None]) @ whitening).sum(0)
        if with_precisions:
            precisions[own] += torch.tensordot(shares.mT, whitening.mT @ whitening, 1)
    return slopes, precisions


def kernel_moments(
    kernels: Kernels, queries: Queries, sums: Tensor, dtype: torch.dtype, upstream: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """For each kernel, sums over the queries of upstream * share times: one (K,), the whitened step
    (K, D), and the step times the offset (K, D, D), of which only the lower triangle is read."""
    count, dim = kernels.centres.shape
    mass, first, second = (sums.new_zeros(count, *[dim] * axes) for axes in range(3))
    for rows, own, shares, offsets, steps in _blocks(kernels, queries, sums):
        weights = shares * upstream[own]
        steps = steps * weights[..., None]
        mass[rows] += weights.sum(1)
        first[rows] += steps.sum(1)
        second[rows] += steps.mT @ offsets
    return mass, first, second
