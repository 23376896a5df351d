"""The pairs with equal ids, which a lattice has added in and which must be taken back out."""

import functools
import math
from collections.abc import Callable

import torch
from torch import Tensor

from torchdensity._engine.columns import FIRST, LOG_UNIT, SLOPE, TOTAL, Moments
from torchdensity._engine.problem import Cloud, Problem

Exact = Callable[[Problem], Tensor]
# Groups this many kernel widths apart have nothing to do with each other.
_BETWEEN_GROUPS = 40.0


def row_sums(values: Tensor) -> Tensor:
    """Column by column, which for so few is several times quicker than ``sum(1)``."""
    return functools.reduce(torch.add, values.unbind(1))


def are_row_numbers(points: Cloud) -> bool:
    ids, known = points.ids, points.layouts.get("numbered")
    assert ids is not None
    if known is None or known[0] is not ids:
        rows = torch.arange(ids.shape[1], dtype=ids.dtype, device=ids.device)
        known = points.layouts["numbered"] = ids, torch.equal(ids[0], rows)
    return bool(known[1])


def _pair_terms(
    problem: Problem, weights: Tensor | None, mine: Tensor | slice, theirs: Tensor
) -> Tensor:
    queries, points = problem.queries, problem.points
    u = points.coords[0].index_select(0, theirs) - queries.coords[0, mine]
    if points.residual is not None and queries.residual is not None:
        u += points.residual[0, theirs] - queries.residual[0, mine]
    u = u.mul_(problem.scale).clamp_(-1e9, 1e9)
    squares, stretch = (
        u.square(),
        None if points.stretch is None else points.stretch[0, theirs, None],
    )
    r2 = row_sums(squares)[:, None]
    terms = (r2 if stretch is None else r2 * stretch).clamp_max(160).mul_(-0.5).exp_()
    terms = torch.threshold_(terms, 1e-34, 0.0)
    terms = terms if weights is None else terms.mul_(weights.index_select(0, theirs)[:, None])
    if not problem.moments:
        return terms
    slopes = terms if stretch is None else terms * stretch
    return torch.cat([terms, slopes * u, slopes * squares, slopes], 1)


def _within_groups(problem: Problem, weights: Tensor | None, whole: Tensor, exact: Exact) -> Tensor:
    """One exact sum serves all the groups, with each set apart from the others along a new axis."""
    queries, points, dim = problem.queries, problem.points, problem.shape[3]
    assert queries.ids is not None and points.ids is not None
    places = torch.cat([queries.ids, points.ids], 1).unique(return_inverse=True)[1]
    # Two axes, because float32 counts exactly only up to 2^24.
    apart = torch.stack([places >> 16, places & 0xFFFF], 2)[..., int(places.max() < 2**16) :]
    own, theirs = apart.to(problem.dtype).split([problem.shape[1], problem.shape[2]], 1)

    def lifted(cloud: Cloud, extra: Tensor) -> Cloud:
        residual = None if cloud.residual is None else torch.cat([cloud.residual, 0 * extra], 2)
        return Cloud(torch.cat([cloud.coords, extra], 2), residual, stretch=cloud.stretch)

    queries, points = lifted(queries, own), lifted(points, theirs)
    queries.baseline = whole.nan_to_num(1.0).clamp_min(1e-20).log()[None]
    points.log_weight = None if weights is None else weights.log()[None]
    widest = 1.0 if points.stretch is None else 1 / math.sqrt(float(points.stretch.min()))
    scale = torch.nn.functional.pad(
        problem.scale, (0, own.shape[2]), value=_BETWEEN_GROUPS * widest
    )
    moments = Moments.SECOND if problem.moments else Moments.NONE
    sums = exact(Problem(queries, points, scale, problem.kernel, moments, problem.tolerance / 16))[
        0
    ]
    first, second = (range(start, start + dim) for start in (FIRST, FIRST + scale.shape[1]))
    columns = [TOTAL, *first, *second, SLOPE] if moments else [TOTAL]
    return sums[:, columns] * sums[:, LOG_UNIT, None].exp()


def excluded_terms(problem: Problem, weights: Tensor | None, sums: Tensor, exact: Exact) -> Tensor:
    """In the columns of ``sums``, which are a site's."""
    assert problem.queries.ids is not None and problem.points.ids is not None
    own, theirs = problem.queries.ids[0].long(), problem.points.ids[0].long()
    if are_row_numbers(problem.points):
        rows = own.clamp(0, len(theirs) - 1)
        return _pair_terms(problem, weights, slice(None), rows).mul_((rows == own)[:, None])
    if (own[1:] > own[:-1]).all():
        # No two queries share an id, as when a gradient has swapped the roles.
        mine = torch.searchsorted(own, theirs).clamp_max_(len(own) - 1)
        rows = (own[mine] == theirs).nonzero()[:, 0]
        terms = _pair_terms(problem, weights, mine[rows], rows)
        return torch.zeros_like(sums).index_add_(0, mine[rows], terms)
    return _within_groups(problem, weights, sums[:, 0], exact)
