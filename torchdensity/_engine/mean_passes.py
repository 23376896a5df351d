"""Running the weighted mean and its first derivatives on a back end, whatever the operands hold."""

import contextlib
import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchdensity._engine.columns import Moments
from torchdensity._engine.dispatch import Backend, choose_backend, report
from torchdensity._engine.mean_job import Job, Sums, Terms, Upstream, Wanted
from torchdensity._engine.problem import TOLERANCE, Cloud, Problem
from torchdensity._kernels.lookup import named_kernel
from torchdensity._runtime.tensors import all_finite, cast

Kept = dict[tuple[torch.dtype, bool], tuple[Cloud, Tensor]]


class Prepared(NamedTuple):
    job: Job
    backend: Backend
    unknown: Tensor | None  # (B, M, 1): the queries that answer NaN
    spoiled: Tensor | None  # (B, 1, 1): the batch elements that are invalid as a whole


def _without_autocast(like: Tensor) -> contextlib.AbstractContextManager[object]:
    kind = "cpu" if like.is_cpu else like.device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        return torch.autocast(kind, enabled=False)
    return contextlib.nullcontext()


def _check_on_host(terms: Terms, scale: Tensor, classes: int) -> bool:
    """Raises for bad settings; returns whether the data is finite."""
    inverse = scale.numpy()
    if not (inverse.min() > 0 and inverse.max() < math.inf):
        raise ValueError(f"bandwidth must be positive and finite in {scale.dtype}")
    if terms.labels is not None:
        labels = terms.labels.numpy()
        if labels.min() < 0 or labels.max() >= classes:
            raise ValueError(
                f"labels must be class numbers from 0 to {classes - 1}, "
                f"but run from {labels.min()} to {labels.max()}"
            )
    weights = terms.log_weights
    if weights is not None and not weights.numpy(force=True).max() < math.inf:
        raise ValueError("weights must be finite and non-negative")
    return all_finite(terms.data) and (terms.values is None or all_finite(terms.values))


def _made_valid(terms: Terms, scale: Tensor, classes: int) -> tuple[Terms, Tensor]:
    """Terms that the loops can run, and the batch elements that had to be changed."""
    valid = terms.data.isfinite().flatten(1).all(1) & scale.log().isfinite().all(1)
    terms = terms._replace(data=terms.data.nan_to_num(0.0, 0.0, 0.0))
    if terms.values is not None:
        valid &= terms.values.isfinite().flatten(1).all(1)
    if terms.log_weights is not None:
        valid &= (terms.log_weights < math.inf).all(1)
    if terms.labels is not None:
        labels = terms.labels.clamp(0, classes - 1)
        valid &= (labels == terms.labels).all(1)
        terms = terms._replace(labels=labels)
    return terms, ~valid[:, None, None]


def prepare(terms: Terms, kernel: str, classes: int, kept: Kept | None = None) -> Prepared:
    """``kept`` holds sorted copies between calls, and says that all but the queries are valid."""
    (batch, count, dim), rows = terms.query.shape, terms.data.shape[1]
    key, unknown, spoiled = (terms.data.dtype, terms.data_ids is None), None, None
    if kept is not None and key in kept:
        points, scale = kept[key]
    else:
        scale = terms.data.new_empty(batch, dim)
        torch.reciprocal(terms.widths.expand(batch, dim), out=scale)
        # On an accelerator, asking whether anything is wrong would stall the host.
        if kept is None and not (scale.is_cpu and _check_on_host(terms, scale, classes)):
            terms, spoiled = _made_valid(terms, scale, classes)
        points = Cloud(terms.data, log_weight=terms.log_weights, ids=terms.data_ids)
        if kept is not None:
            kept[key] = points, scale
    if spoiled is not None or not (scale.is_cpu and all_finite(terms.query)):
        unknown = ~terms.query.isfinite().all(2, keepdim=True)
        terms = terms._replace(query=torch.where(unknown, terms.data[:, :1], terms.query))
        unknown = unknown if spoiled is None else unknown | spoiled
    if kept is not None:
        points.note_queries(count)
    formulas, queries = named_kernel(kernel), Cloud(terms.query, ids=terms.query_ids)
    # Far terms weigh more in a mean than in a sum, as they do in moments.
    problem = Problem(queries, points, scale, formulas, Moments.FIRST, TOLERANCE[scale.dtype])
    job = Job(terms, problem, classes)
    work = batch * count * rows * (8 + (dim + job.value_count) / 4)
    backend = choose_backend("mean", scale, work, (kernel,), formulas.built_in)
    return Prepared(job, backend, unknown, spoiled)


def is_empty(terms: Terms) -> bool:
    return terms.query.numel() == 0


def empty_sums(terms: Terms, classes: int, training: bool) -> Sums:
    widths = (classes, 0 if terms.values is None else terms.values.shape[2], classes * training)
    return Sums(*(terms.query.new_empty(*terms.query.shape[:2], width) for width in widths))


def forward(prepared: Prepared, training: bool) -> Sums:
    job, backend, unknown, _ = prepared
    batch, count, rows, _ = job.problem.shape
    report(backend.name, "pairs", batch * count, rows)
    with _without_autocast(job.terms.data):
        sums: Sums = backend.loops.means(job, training)
    if unknown is not None:
        sums.log_sums.masked_fill_(unknown, math.nan)
        sums.means.masked_fill_(unknown, math.nan)
    return sums


def sums_under_own_widths(
    terms: Terms, widths: Tensor, kernel: str, kept: Kept | None
) -> Tensor | None:
    """Log sums (1, M, classes) with no gradients, each class under its own row of ``widths``.

    ``terms.widths`` must be at least as wide as all of them. None unless the Numba loops can run it.
    """
    prepared = prepare(terms, kernel, len(widths), kept)
    if prepared.backend.name != "numba":
        return None
    prepared.job.class_scales = cast(1 / widths, terms.data.dtype)
    return forward(prepared, False).log_sums


def backward(
    prepared: Prepared,
    sums: Sums,
    by_log_sums: Tensor | None,
    by_means: Tensor | None,
    wanted: Wanted,
) -> list[Tensor | None]:
    """The gradients of the leading operands, None where unwanted."""
    job, backend, unknown, spoiled = prepared
    terms, scale = job.terms, job.problem.scale
    batch, count, rows, _ = job.problem.shape
    offsets = torch.zeros_like(sums.log_sums) if by_log_sums is None else by_log_sums
    by_means = None if terms.values is None else by_means
    used = None
    if unknown is not None:
        # A NaN row must not reach the other gradients, and has none itself if the loss ignores it.
        used = (offsets != 0).any(2, keepdim=True)
        offsets = offsets.masked_fill(unknown, 0)
        sums = Sums(sums.log_sums.masked_fill(unknown, -math.inf), sums.means.nan_to_num(), sums[2])
        if by_means is not None:
            used |= (by_means != 0).any(2, keepdim=True)
            by_means = by_means.masked_fill(unknown, 0)
    if by_means is not None:
        offsets = offsets - (by_means * sums.means).sum(2, keepdim=True)
    report(backend.name, "pairs", batch * count, rows)
    with _without_autocast(scale):
        pulls = backend.loops.gradients(job, sums, Upstream(offsets, by_means), wanted)
    for pull in (pulls.query, pulls.data):
        if pull is not None:
            pull.mul_(scale[:, None])
    if pulls.widths is not None:
        pulls = pulls._replace(widths=cast(pulls.widths, terms.widths.dtype) / terms.widths)
    if unknown is not None and used is not None and pulls.query is not None:
        pulls.query.masked_fill_(unknown & used, math.nan)
    if spoiled is not None:
        for pull in (pull for pull in pulls if pull is not None):
            pull.masked_fill_(spoiled if pull.ndim == 3 else spoiled[..., 0], math.nan)
    return list(pulls)
