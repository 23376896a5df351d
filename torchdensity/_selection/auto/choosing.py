"""Choosing a model's structure on a bounded sample of the rows."""

import math

import numpy as np
import torch
from torch import Tensor

from torchdensity._kernels.formulas import GAUSSIAN
from torchdensity._model.bandwidth import BANDWIDTH_TYPES
from torchdensity._model.warp import Warp
from torchdensity._runtime.arguments import check_choice
from torchdensity._runtime.progress import progress_bar
from torchdensity._runtime.tensors import widest_float
from torchdensity._selection.auto.cells import find_cells
from torchdensity._selection.auto.choice import Choice
from torchdensity._selection.auto.frame import Frame, fit_frame
from torchdensity._selection.auto.kernels import Smoothing
from torchdensity._selection.auto.pilot import SIZES, Ladder, T
from torchdensity._selection.auto.rows import (
    Rows,
    box_of,
    deal,
    find_families,
    read_rows,
    total_size,
)
from torchdensity._selection.auto.scoring import Judge
from torchdensity._selection.auto.trial import Trial
from torchdensity._selection.auto.tuning import Options, tune
from torchdensity._selection.auto.warping import fit_warp
from torchdensity._selection.guards import find_strays
from torchdensity._selection.request import Request

SAMPLE_ROWS = 20_000
_FOLDS, _HELD_OUT_ROWS = int(T("FOLDS", 5)), 2000
_FEWEST_FAMILIES = 8
# Above this many rows in up to three dimensions, only kernels of one shape are summed in linear time.
_MOST_LOCAL_ROWS, _GRID_DIMENSIONS = 50_000, 3
_ALIKE_SPREADS = 1.5
# A warp that is fitted to the held-out rows too flatters them by about this many nats a column.
_WARP_OPTIMISM = 2.0


def cuts(request: Request) -> bool:
    return request.kernel is GAUSSIAN and request.space.bounded and not request.space.periodic


def _options(request: Request, frame: Frame) -> Options:
    given, space, dim = request.bandwidth_type, request.space, len(frame.varying)
    check_choice(given, (None, *BANDWIDTH_TYPES, "local"), "bandwidth_type")
    gaussian, folded = request.kernel is GAUSSIAN, bool(space.axes) and not cuts(request)
    if request.scales is not None and request.adaptive:
        raise ValueError("sample_scale and adaptive=True both set the scales; choose one")
    fixed = request.adaptive is False or request.scales is not None
    may_be_local = gaussian and not folded and not fixed
    if given == "local" and not may_be_local:
        raise ValueError(
            "bandwidth_type 'local' needs the gaussian kernel, and sets every kernel's size, so it "
            "goes with none of period, sample_scale and adaptive=False"
        )
    spreads = frame.spread[frame.varying]
    large = dim <= _GRID_DIMENSIONS and len(request.data) > _MOST_LOCAL_ROWS
    allowed = {
        "scalar": dim > 1 and frame.complete and spreads.max() < _ALIKE_SPREADS * spreads.min(),
        "diagonal": True,
        "full": dim > 1 and not (folded and space.bounded),
        "local": len(frame.centre) > 1 and may_be_local and not large,
    }
    return Options(
        [given] if given else [kind for kind, usable in allowed.items() if usable],
        # A scale would narrow a constant column too, and so favour the narrow kernels.
        [True] if request.adaptive else [False] if fixed or not frame.complete else [False, True],
        # A pulled kernel of another kind might not reach its own row; folding undoes the pull's logic.
        [0.0] if not gaussian or request.scales is not None else [0.0, 1.0] if folded else [1.0],
    )


def warp_for(rows: Rows, frame: Frame, request: Request) -> Warp | None:
    axes = request.space.each_axis(len(frame.centre))
    fitted = fit_warp(
        rows.values[:, frame.varying],
        rows.weights,
        [axes[d] for d in frame.varying.tolist()],
    )
    if fitted is None:
        return None
    return Warp(*(torch.ones_like(frame.centre).index_put((frame.varying,), v) for v in fitted))


@torch.no_grad()
def choose_warp(request: Request) -> Warp | None:
    """For ``warp=True`` beside a number or a named rule. None if the columns are best left alone."""
    random = np.random.default_rng(0)
    rows = read_rows(request).sample(SAMPLE_ROWS, random)
    box = box_of(request.space, rows.values.shape[1])
    rows = rows._replace(values=find_cells(rows.values)[0].spread(rows.values, box, random))
    rows = rows.at(without_strays(rows))
    warp = warp_for(rows, fit_frame(rows.values, None, request.space, request.data.dtype), request)
    return warp and warp.to(request.data.device, widest_float(request.data.device))


def without_strays(rows: Rows) -> Tensor:
    return torch.from_numpy(np.flatnonzero(~find_strays(rows.values.numpy())))


def hold_out(families: Tensor, random: np.random.Generator) -> list[Tensor]:
    """The rows of enough folds to tell the options apart."""
    count = min(max(_FOLDS, len(families) // _HELD_OUT_ROWS), int(families.max()) + 1)
    folds = deal(families, count, random)
    needed = min(count, math.ceil(_HELD_OUT_ROWS * count / len(families)))
    return [(folds == fold).nonzero()[:, 0] for fold in range(needed)]


def _best_trial(
    trials: list[Trial], judge: Judge, request: Request, gains: dict[str, float]
) -> Trial:
    """Climb side by side, and give up a frame that falls far behind."""
    climbs = {trial: trial.climb(judge, SIZES[-1]) for trial in trials}
    plain, warped = trials[0], trials[-1]
    columns = 0 if warped.frame.warp is None else int(warped.frame.warp.bent.sum())
    gain = error = 0.0
    while climbs:
        climbs = {trial: climb for trial, climb in climbs.items() if next(climb, False) is None}
        if len(trials) == 1:
            continue
        gain, error = judge.gain(warped.scores, plain.scores)
        gains["warp"] = gain = gain - _WARP_OPTIMISM * columns / plain.size
        if (
            max(len(trial.members) for trial in trials) >= T("DROP", 4)
            and abs(gain) > T("DROPZ", 5) * error
        ):
            trials = [warped if gain > 0 else plain]
            climbs = {trial: climb for trial, climb in climbs.items() if trial in trials}
    errors = T("WARPZ", 0.7)
    return trials[-1] if gain > errors * error else trials[0]


@torch.no_grad()
def choose(request: Request) -> Choice:
    """Choose what the request leaves open, by the log density of held-out rows."""
    seed = request.random_state
    seed = int(np.random.default_rng().integers(2**31)) if seed is None else int(seed)
    random, space, dtype = np.random.default_rng(seed), request.space, request.data.dtype
    rows = read_rows(request).sample(SAMPLE_ROWS, random)
    cells, tied, guards = find_cells(rows.values)
    families, causes = find_families(rows, request.groups, cells, tied)
    rows = rows._replace(values=cells.spread(rows.values, box_of(space, len(cells.steps)), random))
    kept = without_strays(rows)
    guards = ["strays"] * (len(kept) < len(families)) + causes + guards
    rows, families = rows.at(kept), families[kept].unique(return_inverse=True)[1]
    frames = [fit_frame(rows.values, None, space, dtype)]
    options, cut = _options(request, frames[0]), cuts(request)
    totals = families.bincount(rows.weights)
    size = rows.size if request.groups is not None else float(totals.sum() ** 2 / (totals @ totals))
    common = {"cut": cut, "tied": tied, "size": rows.size, "seed": seed, "guards": guards}

    if size < _FEWEST_FAMILIES:
        points = frames[0].points(rows.values, space)
        pilot = Ladder(points, rows.weights[None], None).single(1.0).at(0)
        kind = "diagonal" if "diagonal" in options.kinds else options.kinds[0]
        width = max(size, 2.0) ** (-1 / (points.shape[1] + 4)) * math.sqrt(1 + 1 / max(size - 1, 1))
        smoothing = Smoothing(kind, options.adaptive[0], width, 0.0)
        return Choice(cells, frames[0], pilot, smoothing, [1], 1.0, gains={}, **common)

    with progress_bar(request.progress, "bandwidth", "steps") as bar:
        if request.warp is not False and (warp := warp_for(rows, frames[0], request)) is not None:
            frames = [*frames[: not request.warp], fit_frame(rows.values, warp, space, dtype)]
        held_out, gains = hold_out(families, random), {}
        trials = [Trial(rows, held_out, frame, space, cut, size) for frame in frames]
        tested = torch.cat(held_out)
        floor = torch.stack([trial.floor() for trial in trials]).amax(0)
        judge = Judge(rows.weights[tested], families[tested], floor)
        trial = _best_trial(trials, judge, request, gains)
        gains["pilot"] = judge.gain(trial.scores, trial.member_scores[0])[0]
        if not judge.wins(trial.scores, trial.member_scores[0], T("ONE", 1)):
            trial.keep_one_gaussian()
        smoothing, more = tune(trial, judge, _options(request, trial.frame), bar.update)
    pilot = trial.pilots.at(-1)
    choice = Choice(
        cells, trial.frame, pilot, smoothing, trial.sizes, trial.ridge, gains=gains | more, **common
    )
    return choice.for_size(total_size(request))
