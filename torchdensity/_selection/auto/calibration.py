"""Each row's log density under a model that never saw it, against which p-values are read."""

import dataclasses
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from torchdensity._model.density import Density
from torchdensity._model.parts import Parts
from torchdensity._selection.auto.building import assemble, spread_rows
from torchdensity._selection.auto.cells import Cells, find_cells
from torchdensity._selection.auto.choice import Choice
from torchdensity._selection.auto.choosing import SAMPLE_ROWS, warp_for, without_strays
from torchdensity._selection.auto.frame import fit_frame, walls_of
from torchdensity._selection.auto.pilot import Ladder, joined
from torchdensity._selection.auto.rows import Rows, deal, find_families, host_arithmetic, read_rows
from torchdensity._selection.request import Request
from torchdensity._selection.selection import select_bandwidth

# The fewer the rows, the more a model that lacks a fold of them falls short of the whole one.
_MOST_FOLDS, _FEWEST_FOLDS, _ROWS_TIMES_FOLDS = 20, 5, 10_000
_ROWS_THAT_FIX_A_WARP = 2000


def _cross_fit(
    request: Request,
    rows: Rows,
    cells: Cells,
    tied: bool,
    score: Callable[[Tensor, Tensor], Tensor],
) -> Tensor:
    """``score(kept, queries)`` fits the ``kept`` ones of the rows, and scores (M, D) queries."""
    families, data = find_families(rows, request.groups, cells, tied)[0], request.data
    wanted = min(_MOST_FOLDS, max(_FEWEST_FOLDS, _ROWS_TIMES_FOLDS // len(families)))
    count = min(wanted, int(families.max()) + 1)
    if count < 2:
        raise ValueError("leaving one row out needs at least two distinct rows of positive weight")
    folds = deal(families, count, np.random.default_rng(0))
    # A row is scored in the fold of one of its sightings; one of no weight, in any.
    homes = folds.new_zeros(len(data))
    first = np.unique(rows.owners.numpy(), return_index=True)[1]
    homes[rows.owners[first]] = folds[first]
    scores = data.new_empty(len(data))
    for fold in homes.unique().tolist():
        own = (homes == fold).nonzero()[:, 0].to(data.device)
        scores[own] = score((folds != fold).nonzero()[:, 0], data[own]).to(data.dtype)
    return scores


def _refitted(choice: Choice, rows: Rows, request: Request) -> Choice:
    """The same structure and widths, with the warp and the pilot taken from these rows."""
    rows, frame = rows.sample(SAMPLE_ROWS, np.random.default_rng(0)), choice.frame
    rows = rows.at(without_strays(rows))
    if len(rows.values) < 8:
        return choice
    if frame.warp is not None and len(rows.values) < _ROWS_THAT_FIX_A_WARP:
        warp = warp_for(rows, frame, request)
        moved = fit_frame(rows.values, warp, request.space, request.data.dtype)
        frame = moved if torch.equal(moved.varying, frame.varying) else frame
    box = walls_of(frame.space(request.space), len(frame.varying)) if choice.cut else None
    counts = rows.weights[None] * (rows.size / rows.weights.sum())
    members = []
    for mixtures in Ladder(frame.points(rows.values, request.space), counts, box).climb(
        choice.ridge
    ):
        if mixtures.weights.shape[1] in choice.sizes:
            members.append(mixtures.at(0))
        if len(members) == len(choice.sizes):
            break
    shares = [float(part.sum()) for part in choice.pilot.weights.split(choice.sizes)]
    return dataclasses.replace(choice, frame=frame, pilot=joined(members, shares))


def _log_prob(parts: Parts, request: Request, queries: Tensor) -> Tensor:
    density = Density(parts, request.space, request.kernel.name, len(request.data), queries.dtype)
    return density.log_prob(queries[None])[0]


@host_arithmetic()
def held_out_scores(choice: Choice, request: Request) -> Tensor:
    """(N,) in the data's units. A row's copies and its group are held out with it."""
    rows = read_rows(request).ordered()
    spread = spread_rows(choice, rows, request)

    def score(kept: Tensor, queries: Tensor) -> Tensor:
        others = spread.at(kept)
        return _log_prob(
            assemble(_refitted(choice, others, request), others, request), request, queries
        )

    return _cross_fit(request, rows, choice.cells, choice.tied, score)


@host_arithmetic()
def held_out_scores_of_rule(request: Request, bandwidth: Tensor, scales: Tensor | None) -> Tensor:
    """The same for kernels on the rows themselves, with the fitted ``bandwidth`` and (N,) ``scales``.

    A rule's matrix has enough entries to remember the rows, so it is chosen again in each fold.
    """
    rows, data = read_rows(request).ordered(), request.data
    cells, tied, _ = find_cells(rows.sample(SAMPLE_ROWS, np.random.default_rng(0)).values)

    def score(kept: Tensor, queries: Tensor) -> Tensor:
        owners, value = rows.owners[kept].to(data.device), bandwidth
        own_scales = None if scales is None else scales[owners]
        centres, weights = data[owners], rows.weights[kept].to(data)
        if isinstance(request.bandwidth, str) and bandwidth.ndim == 2:
            others = dataclasses.replace(
                request.of_rows(owners), weights=weights, scales=own_scales, counts=None
            )
            value = select_bandwidth(others).bandwidth
        cut = request.space.bounded and value.ndim == 2 and data.shape[1] > 1
        parts = Parts(None, centres, weights, None, value, own_scales, None, cut)
        return _log_prob(parts, request, queries)

    return _cross_fit(request, rows, cells, tied, score)
