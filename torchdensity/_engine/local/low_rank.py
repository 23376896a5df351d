"""Sums over kernels of low rank, from the products of the queries with the anchors.

A kernel's directions are differences of anchors, so one matrix product serves every kernel, and a
pair costs 2D + R^2 / 2 operations where differences would take R * D.
"""

import math
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from torchdensity._engine.dispatch import choose_backend, report
from torchdensity._engine.local import plain
from torchdensity._engine.local.shapes import (
    Accuracy,
    Kernels,
    LowRankShapes,
    Queries,
    Rows,
    centred_rows,
)

# The error of a squared distance from products, in roundings of |q|^2 + |c|^2.
_PRODUCT_ROUNDINGS = 8
_QUERIES_AT_ONCE = 128
_NEWTON_ROUNDS = 8


def _shapes(kernels: Kernels) -> LowRankShapes:
    assert isinstance(kernels.shapes, LowRankShapes)
    return kernels.shapes


def _centres_along(kernels: Kernels) -> Tensor:
    """(K, R): each centre's products with its centred neighbours."""
    anchors, neighbours = _shapes(kernels)[:2]
    parts = [
        centred_rows(anchors, neighbours[rows]) @ kernels.centres[rows, :, None]
        for rows in plain.kernel_slices(kernels, 0)
    ]
    return torch.cat(parts)[..., 0]


def _rough_terms(kernels: Kernels, queries: Queries) -> tuple[Tensor, Tensor]:
    """Log terms (K, M), and a bound (M,) on their errors."""
    shapes, (count, dim), coords = _shapes(kernels), kernels.centres.shape, queries.coords
    work = count * len(coords) * shapes.neighbours.shape[1] * 8
    name, loops = choose_backend("local_low_rank", coords, work)
    report(name, "pairs", len(coords), count)
    along = kernels.keep("along", lambda: _centres_along(kernels))
    norms = kernels.keep("norms", lambda: kernels.centres.square().sum(1))
    own = coords.square().sum(1)
    terms = loops.log_terms(kernels, along, norms, coords)
    steepest, largest = kernels.keep(
        "extremes", lambda: (shapes.stretch.max(), (shapes.stretch * norms).max())
    )
    rounding = (_PRODUCT_ROUNDINGS + math.sqrt(dim) / 2) * torch.finfo(terms.dtype).eps / 2
    terms = plain.without_excluded(
        terms.nan_to_num_(-math.inf, -math.inf, -math.inf), kernels, queries
    )
    return terms, (own * steepest + largest) * rounding


def _that_matter(terms: Tensor, errors: Tensor, share: float) -> Rows:
    """The kernels without which some sum would lose more than this share."""
    if not terms.is_cpu:
        return slice(None)
    lowest = terms.amax(0) - 2 * errors + math.log(share / len(terms))
    return (terms < lowest).all(1).logical_not_().nonzero()[:, 0]


def _runs(kernels: Kernels, queries: Queries) -> Iterator[tuple[slice, Queries]]:
    size = min(_QUERIES_AT_ONCE, 32 * plain.chunk_elements(queries.coords) // len(kernels.centres))
    size = size if queries.coords.is_cpu else 8 * size
    return ((rows, queries.of_rows(rows)) for rows in plain.slices(len(queries.coords), size))


def log_sums(kernels: Kernels, queries: Queries, accuracy: Accuracy) -> Tensor:
    absolute, per_nat = accuracy.for_rounding
    # A device cannot be asked which sums are in doubt without stalling it.
    if not queries.coords.is_cpu and (absolute < 1e-7 or queries.coords.dtype != torch.float64):
        return plain.log_sums(kernels, queries)
    parts = []
    for _, run in _runs(kernels, queries):
        terms, errors = _rough_terms(kernels, run)
        sums = plain.log_total(terms)
        if sums.is_cpu and (doubtful := errors > absolute - per_nat * sums).any():
            chosen = _that_matter(terms[:, doubtful], errors[doubtful], accuracy.prunable_share)
            sums[doubtful] = plain.log_sums(kernels.of_rows(chosen), run.of_rows(doubtful))
        parts.append(sums)
    return torch.cat(parts)


def gradients(
    kernels: Kernels,
    queries: Queries,
    sums: Tensor,
    upstream: Tensor,
    wanted: Sequence[bool],
    accuracy: Accuracy,
) -> list[Tensor]:
    def relevant(run: Queries) -> Rows:
        return _that_matter(*_rough_terms(kernels, run), accuracy.prunable_share * 1e-3)

    if any(wanted[1:]):
        return plain.gradients(kernels, queries, upstream, wanted)
    return plain.gradients(kernels, queries, upstream, wanted, relevant)


def _step(kernels: Kernels, coords: Tensor, shares: Tensor) -> Tensor:
    """Conjugate gradients on the shares' mean precision. Every round climbs, so a few will do."""
    shapes, weights = _shapes(kernels), shares * _shapes(kernels).stretch[:, None]

    def times_precisions(vectors: Tensor, from_centres: bool) -> Tensor:
        total = torch.zeros_like(vectors)
        for rows in plain.kernel_slices(kernels, len(vectors)):
            offsets = vectors - kernels.centres[rows, None] if from_centres else vectors[None]
            basis = shapes.projections[rows] @ centred_rows(shapes.anchors, shapes.neighbours[rows])
            total += ((offsets - offsets @ basis.mT @ basis) * weights[rows, :, None]).sum(0)
        return total

    direction = residual = -times_precisions(coords, True)
    step, size = torch.zeros_like(coords), residual.square().sum(1, keepdim=True)
    for _ in range(_NEWTON_ROUNDS):
        pushed = times_precisions(direction, False)
        length = (size / (direction * pushed).sum(1, keepdim=True)).nan_to_num_(0.0, 0.0, 0.0)
        step, residual = step + length * direction, residual - length * pushed
        size, before = residual.square().sum(1, keepdim=True), size
        direction = residual + (size / before).nan_to_num_(0.0, 0.0) * direction
    return step


def mean_shift(kernels: Kernels, queries: Queries, sums: Tensor, accuracy: Accuracy) -> Tensor:
    steps = []
    for _, run in _runs(kernels, queries):
        terms, errors = _rough_terms(kernels, run)
        for rows in plain.slices(len(errors), 16 if terms.is_cpu else len(errors)):
            chosen = _that_matter(terms[:, rows], errors[rows], accuracy.prunable_share)
            shares = terms[chosen, rows].softmax(0)
            steps.append(_step(kernels.of_rows(chosen), run.coords[rows], shares))
    return torch.cat(steps)
