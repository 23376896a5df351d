"""Choosing a model's structure on a bounded sample of the rows."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchdensity._kernels.formulas import GAUSSIAN
from torchdensity._model.bandwidth import BANDWIDTH_TYPES
from torchdensity._model.warp import Warp
from torchdensity._runtime.arguments import check_choice
from torchdensity._runtime.progress import progress_bar
from torchdensity._runtime.tensors import widest_float
from torchdensity._selection.auto.cells import Cells, find_cells
from torchdensity._selection.auto.choice import Choice
from torchdensity._selection.auto.frame import Frame, fit_frame
from torchdensity._selection.auto.pilot import SIZES, Ladder
from torchdensity._selection.auto.rows import (
    Rows,
    box_of,
    deal,
    find_families,
    host_arithmetic,
    read_rows,
    total_size,
)
from torchdensity._selection.auto.scoring import Judge
from torchdensity._selection.auto.smoothing import Smoothing
from torchdensity._selection.auto.trial import Trial
from torchdensity._selection.auto.tuning import Options, tune, tune_width
from torchdensity._selection.auto.warping import fit_warp
from torchdensity._selection.guards import find_strays
from torchdensity._selection.request import Request

SAMPLE_ROWS = 20_000
_FOLDS = 5
# Options differ by more in more dimensions, so fewer rows tell them apart.
_HELD_OUT_ROWS, _FEWEST_HELD_OUT_ROWS, _HELD_OUT_ELEMENTS = 2000, 600, 20_000
# Many rows in few dimensions: a small pilot, and then the width alone on a large sample.
_SMALL_SAMPLE_ROWS, _SMALL_PILOT, _LARGE_SAMPLE_ROWS = 6000, 36, 2**17
_FEWEST_FAMILIES = 8
# Above this many rows in up to three dimensions, only kernels of one shape are summed in linear time.
_MOST_LOCAL_ROWS, _GRID_DIMENSIONS = 50_000, 3
_ALIKE_SPREADS = 1.5
# A warp that is fitted to the held-out rows too flatters them by about this many nats a column.
_WARP_OPTIMISM, _WARP_ERRORS = 2.0, 0.7
# From so many mixtures on, a frame that is so many standard errors behind is given up.
_GIVING_UP = ((3, 8.0), (5, 3.0), (7, 0.0))


def _is_large(request: Request) -> bool:
    count, dim = request.data.shape
    return dim <= _GRID_DIMENSIONS and (request.whole_rows or count) > _MOST_LOCAL_ROWS


def _cuts(request: Request) -> bool:
    return request.kernel is GAUSSIAN and request.space.bounded and not request.space.periodic


def _options(request: Request, frame: Frame) -> Options:
    given, space, dim = request.bandwidth_type, request.space, len(frame.varying)
    check_choice(given, (None, *BANDWIDTH_TYPES, "local"), "bandwidth_type")
    gaussian, folded = request.kernel is GAUSSIAN, bool(space.axes) and not _cuts(request)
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
    allowed = {
        "scalar": dim > 1 and frame.complete and spreads.max() < _ALIKE_SPREADS * spreads.min(),
        "diagonal": True,
        "full": dim > 1 and not (folded and space.bounded),
        "local": len(frame.centre) > 1 and may_be_local and not _is_large(request),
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


@host_arithmetic()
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


class _Sample(NamedTuple):
    rows: Rows  # with rounding undone, and without strays
    families: Tensor
    size: float  # the effective number of rows, with copies counting once
    guards: list[str]

    def hold_out(self, wanted: int, random: np.random.Generator) -> list[Tensor]:
        """The rows of enough folds to make up the ``wanted`` number."""
        total = len(self.families)
        count = min(max(_FOLDS, total // wanted), int(self.families.max()) + 1)
        folds, needed = deal(self.families, count, random), round(wanted * count / total)
        return [(folds == fold).nonzero()[:, 0] for fold in range(min(count, max(needed, 1)))]

    def judge(self, trials: list[Trial]) -> Judge:
        tested = torch.cat(trials[0].held_out)
        floor = torch.stack([trial.floor() for trial in trials]).amax(0)
        return Judge(self.rows.weights[tested], self.families[tested], floor)


def _cleaned(
    rows: Rows, cells: Cells, tied: bool, request: Request, random: np.random.Generator
) -> _Sample:
    families, causes = find_families(rows, request.groups, cells, tied)
    box = box_of(request.space, len(cells.steps))
    rows = rows._replace(values=cells.spread(rows.values, box, random))
    if len(kept := without_strays(rows)) < len(families):
        rows, families = rows.at(kept), families[kept].unique(return_inverse=True)[1]
        causes = ["strays", *causes]
    totals = families.bincount(rows.weights)
    size = rows.size if request.groups is not None else float(totals.sum() ** 2 / (totals @ totals))
    return _Sample(rows, families, size if families.any() else 1.0, causes)


def _best_trial(
    trials: list[Trial], judge: Judge, largest: int, on_step: Callable[[], object]
) -> tuple[Trial, dict[str, float]]:
    """Grow the plain and the warped frame's pilots side by side, until one is the clear winner."""
    climbs = {trial: trial.climb(judge, largest) for trial in trials}
    plain, warped, gains = trials[0], trials[-1], {}
    columns = 0 if warped.frame.warp is None else int(warped.frame.warp.bent.sum())
    leader, level = warped, 0
    while climbs:
        on_step()
        climbs = {trial: climb for trial, climb in climbs.items() if next(climb, False) is None}
        level += 1
        if len(trials) == 2:
            gain, error = judge.gain(warped.scores, plain.scores)
            gains["warp"] = gain = gain - _WARP_OPTIMISM * columns / plain.size
            leader = warped if gain > _WARP_ERRORS * error else plain
            if any(level >= least and abs(gain) >= errors * error for least, errors in _GIVING_UP):
                trials = [leader]
                climbs = {trial: climb for trial, climb in climbs.items() if trial is leader}
    return leader, gains | {"pilot": judge.gain(leader.scores, leader.member_scores[0])[0]}


def _retuned(choice: Choice, rows: Rows, request: Request, random: np.random.Generator) -> Choice:
    """More rows can show detail that the first sample hid."""
    sample = _cleaned(
        rows.sample(_LARGE_SAMPLE_ROWS, random), choice.cells, choice.tied, request, random
    )
    held_out = sample.hold_out(len(sample.families) // 8, random)
    trial = Trial(sample.rows, held_out, choice.frame, request.space, choice.cut, sample.size)
    trial.prepare([choice.pilot] * len(held_out), choice.sizes)
    choice = choice.for_size(sample.rows.size)
    smoothing = tune_width(trial, sample.judge([trial]), choice.smoothing)
    return dataclasses.replace(choice, smoothing=smoothing)


@host_arithmetic()
def choose(request: Request) -> Choice:
    """Choose what the request leaves open, by the log density of held-out rows."""
    seed = request.random_state
    seed = int(np.random.default_rng().integers(2**31)) if seed is None else int(seed)
    random, space, dtype = np.random.default_rng(seed), request.space, request.data.dtype
    every, large, cut = read_rows(request), _is_large(request), _cuts(request)
    some = every.sample(_SMALL_SAMPLE_ROWS if large else SAMPLE_ROWS, random)
    cells, tied, flaws = find_cells(some.values)
    sample = _cleaned(some, cells, tied, request, random)
    rows, size = sample.rows, sample.size
    frames = [fit_frame(rows.values, None, space, dtype)]
    options, dim = _options(request, frames[0]), len(frames[0].varying)
    found = functools.partial(
        Choice, cells, cut=cut, tied=tied, seed=seed, guards=sample.guards + flaws
    )

    if size < _FEWEST_FAMILIES:
        # Too few rows to hold any out: Scott's rule.
        pilot = Ladder(frames[0].points(rows.values, space), rows.weights[None], None).single(1.0)
        kind = "diagonal" if "diagonal" in options.kinds else options.kinds[0]
        width = max(size, 2.0) ** (-1 / (dim + 4)) * math.sqrt(1 + 1 / max(size - 1, 1))
        smoothing = Smoothing(kind, options.adaptive[0], width, 0.0)
        return found(frames[0], pilot.at(0), smoothing, [1], 1.0, size=rows.size, gains={})

    with progress_bar(request.progress, "bandwidth", "steps") as bar:
        if request.warp is not False and (warp := warp_for(rows, frames[0], request)) is not None:
            warped = fit_frame(rows.values, warp, space, dtype)
            frames = [warped] if request.warp else [frames[0], warped]
        wanted = max(_FEWEST_HELD_OUT_ROWS, min(_HELD_OUT_ROWS, _HELD_OUT_ELEMENTS // dim))
        held_out = sample.hold_out(wanted, random)
        trials = [Trial(rows, held_out, frame, space, cut, size) for frame in frames]
        judge = sample.judge(trials)
        trial, gains = _best_trial(trials, judge, _SMALL_PILOT if large else SIZES[-1], bar.update)
        pilots, sizes = trial.blend(judge)
        trial.prepare([pilots.at(fold) for fold in range(len(held_out))], sizes)
        smoothing, more = tune(trial, judge, _options(request, trial.frame), bar.update)
        choice = found(
            trial.frame, pilots.at(-1), smoothing, sizes, trial.ridge,
            size=rows.size * trial.thinning, gains=gains | more,
        )  # fmt: skip
        if large and smoothing.kind != "local":
            choice = _retuned(choice, every, request, random)
    return choice.for_size(total_size(request))
