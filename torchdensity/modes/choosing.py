"""The bandwidth that shows the clusters, when none is given."""

import dataclasses
import itertools
from typing import NamedTuple

import torch
from torch import Tensor

from torchdensity._kernels.formulas import GAUSSIAN
from torchdensity._model.bandwidth import Bandwidth
from torchdensity._selection.request import Request
from torchdensity._selection.rules import warn_if_degenerate
from torchdensity._selection.selection import check_usable, kernel_ratio, select_bandwidth
from torchdensity.modes.crowd import Crowd, distinct_rows
from torchdensity.modes.grouping import absorb_small, without_shallow
from torchdensity.modes.landscape import Landscape
from torchdensity.modes.scaling import column_ranges, column_scales, rounding_steps
from torchdensity.modes.sharing import shuffled
from torchdensity.modes.sweep import RATIO, follow_modes, ladder, plateau_factor

_FEW_AXES = 3
_ROWS_IN_FEW_AXES, _ROWS_IN_MANY = 10_000, 4_000
# As a share of the distance to a row's neighbours.
_NARROWEST = 0.25
# Any narrower, and each value of a rounded column would be a mode.
_LEAST_OF_A_STEP = 0.5
_GATHERED = 0.85
_MISPLACED = 0.01
_MOST_WIDENINGS = 16
_REPEATS_OF_A_LEVEL = 5


class Chosen(NamedTuple):
    bandwidth: Tensor
    exact: bool = False  # each distinct row is a cluster, whatever its size


def landscape_of(request: Request, bandwidth: Tensor, limit: int) -> Landscape:
    width = Bandwidth.of(bandwidth)
    return Landscape(request.data, width, request.kernel, request.weights, request.space, limit)


def resolved_bandwidth(request: Request) -> Tensor:
    """A number or a named rule."""
    chosen = select_bandwidth(request)
    warn_if_degenerate(chosen.degenerate_axes)
    return chosen.bandwidth


def _are_levels(distinct: Request, repeats: Tensor) -> bool:
    """Whether these are a few much repeated rows, and not a measurement that was rounded."""
    if len(repeats) ** 2 > repeats.sum() or repeats.median() < _REPEATS_OF_A_LEVEL:
        return False
    return not rounding_steps(distinct).any()


def _by_plateau(request: Request, limit: int) -> Tensor:
    sample = dataclasses.replace(request, bandwidth="loo", kernel=GAUSSIAN)
    base = resolved_bandwidth(sample)
    masses = torch.ones_like(sample.data[:, 0]) if sample.weights is None else sample.weights
    factor = plateau_factor(landscape_of(sample, base, limit), masses)
    axes, matrix = sample.data.shape[1] - sample.space.spherical, base.ndim == 2
    return base * factor ** (1 + matrix) * kernel_ratio(request.kernel, axes, matrix)


def _by_gathering(request: Request, limit: int) -> Tensor:
    """Find clusters at the narrowest bandwidth that gathers most rows; widen it while they stay apart.

    In many dimensions the count of modes has no plateau: it falls from one for each row to one.
    """
    ranges = column_scales(request)
    crowd = Crowd(landscape_of(request, ranges, limit))
    ratio = kernel_ratio(request.kernel, 1, False)
    distances, found = crowd.around(crowd.places)
    first = _NARROWEST * float(distances[:, -1].median()) * ratio
    narrowest = (ranges * first).maximum(rounding_steps(request) * _LEAST_OF_A_STEP * ratio)
    seeds, shares = (
        crowd.mean_of(request.data[crowd.rows], found),
        crowd.masses / crowd.masses.sum(),
    )
    steps = enumerate(follow_modes(ladder(landscape_of(request, narrowest, limit)), seeds))
    for start, (modes, labels, _) in steps:  # noqa: B007 (the last is wanted)
        large = torch.zeros_like(shares).index_add_(0, labels, crowd.masses) >= crowd.sizeable
        if len(modes.centres) and shares[large[labels]].sum() >= _GATHERED:
            break
    else:
        return narrowest
    gathered = shares * large[labels]
    modes, groups = absorb_small(crowd, modes, labels, crowd.masses, crowd.sizeable)
    modes, groups = without_shallow(crowd, modes, groups)
    count, last = len(modes.centres), start
    for step, (modes, labels, _) in itertools.islice(steps, _MOST_WIDENINGS):
        table = shares.new_zeros(len(modes.centres), count)
        table.index_put_((labels, groups), gathered, accumulate=True)
        if (
            table.sum() - table.amax(1).sum() > _MISPLACED
            or table.argmax(1).unique().numel() < count
        ):
            # Some clusters are about to meet.
            last = (start + last) // 2
            break
        last = step
        if len(modes.centres) == count:
            break
    return narrowest * RATIO**last


def choose_bandwidth(request: Request, limit: int) -> Chosen:
    data, weights, dim = request.data, request.weights, request.data.shape[1]
    rows, masses, repeats = distinct_rows(data, weights)
    if len(rows) == 1:
        kind = request.bandwidth_type or "diagonal"
        return Chosen(
            resolved_bandwidth(dataclasses.replace(request, bandwidth=1.0, bandwidth_type=kind)),
            True,
        )
    distinct = dataclasses.replace(
        request,
        data=data[rows[:_ROWS_IN_MANY]],
        weights=masses[:_ROWS_IN_MANY].to(data.dtype),
        progress=False,
    )
    full, exact = request.bandwidth_type == "full", _are_levels(distinct, repeats)
    if exact:
        ranges = column_ranges(distinct)[0]
        crowd = Crowd(landscape_of(distinct, ranges, limit))
        widths = ranges * crowd.around(crowd.places)[0].min() / 5
        chosen = widths.square().diag() if full else widths
    elif dim > _FEW_AXES and not full:
        chosen = _by_gathering(distinct, limit)
    else:
        rows = (
            torch.arange(len(data), device=data.device)
            if weights is None
            else weights.nonzero()[:, 0]
        )
        rows = rows[shuffled(len(rows), rows.device)[:_ROWS_IN_FEW_AXES]]
        sample = dataclasses.replace(
            distinct, data=data[rows], weights=None if weights is None else weights[rows]
        )
        chosen = _by_plateau(sample, limit)
    # Rounded, so that the bandwidth_ a user reads is exactly the one in use.
    chosen = chosen if full else chosen.to(data.dtype).to(chosen.dtype)
    check_usable(chosen, data.dtype)
    return Chosen(chosen, exact)
