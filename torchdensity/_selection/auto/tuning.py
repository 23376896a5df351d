"""Choosing the kernels' type and widths, given a pilot."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchdensity._model.local import DENSE_DIMENSIONS
from torchdensity._selection.auto.scoring import Judge
from torchdensity._selection.auto.smoothing import Smoothing
from torchdensity._selection.auto.trial import Trial

_STRIDE, _MOST_STRIDES = 0.7, 24
# The standard errors by which a narrower kernel, a richer type and a second layer must win.
_NARROWER, _NARROWER_EACH, _RICHER, _SECOND_LAYER = 0.55, 0.2, 0.5, 1.5
_FALLEN = 2.0
# A pilot errs most at a wall, on too few rows for the score to notice, so there the rows keep a say.
_WIDEST_AT_A_WALL = 0.55
# In nats a row: a second layer doubles the cost of scoring, and tuning it that of fitting.
_WORTH_A_LAYER, _WORTH_TUNING, _WORTH_A_MOVE = 0.01, 0.15, 0.005
_LOW_RANK = 32


class Options(NamedTuple):
    """What the settings leave open; the simplest comes first."""

    kinds: list[str]
    adaptive: list[bool]
    pulls: list[float]


def tune_width(trial: Trial, judge: Judge, start: Smoothing) -> Smoothing:
    """The widest kernel that is about as good as the best one near ``start``.

    Fine detail shows only past a stretch where the width hardly matters, so the search goes on
    until the score has clearly fallen.
    """

    score, dim = trial.score, len(trial.frame.varying)
    widest = _WIDEST_AT_A_WALL if trial.box is not None and dim == 1 else math.inf
    start = start._replace(width=min(start.width, widest))
    stride = _STRIDE if dim <= 12 else _STRIDE**2

    def at(strides: int) -> Smoothing:
        moved = start.times(stride**strides, dim) if strides else start
        return moved._replace(width=min(moved.width, widest))

    best = last = 0
    while last < _MOST_STRIDES and not judge.wins(score(at(best)), score(at(last)), _FALLEN):
        last += 1
        best = max(best, last, key=lambda strides: judge.mean(score(at(strides))))
    chosen = strides = best
    while at(strides - 1) != at(strides) and not judge.wins(
        score(at(best)), score(at(strides)), _FALLEN
    ):
        strides -= 1
        best = max(best, strides, key=lambda strides: judge.mean(score(at(strides))))
        # The more widths were tried, the likelier that one won by chance.
        errors = _NARROWER + _NARROWER_EACH * (best - strides)
        chosen = chosen if judge.wins(score(at(best)), score(at(strides)), errors) else strides
    return at(chosen)


def _tune_neighbours(trial: Trial, judge: Judge, base: Smoothing) -> tuple[Smoothing, Tensor]:
    """The second layer that best completes ``base``, and the scores of both together."""
    dim, first = len(trial.frame.varying), trial.score(base)
    dense, most = dim <= DENSE_DIMENSIONS, int(trial.size * 0.4)

    def together(layer: Smoothing) -> tuple[float, Tensor]:
        if not dense:
            return 1.0, trial.score(layer)
        shares, scores = judge.blend(torch.stack([first, trial.score(layer)]), 0.1)
        return shares[1], scores

    count = min(dim + 16, _LOW_RANK, most)
    best = base._replace(share=1.0, neighbours=count, spread=0.9, floor=0.15, shrink=0.6)
    moves = [("floor", 2.0, 1e-3, 2.0), ("spread", 1.4, 0.1, 4.0), ("shrink", 1.28, 0.1, 1.0)]
    if dense:
        moves.insert(0, ("neighbours", 2.0, min(5, most), min(128, most)))
    else:
        # The floor sets most of the directions, so the score peaks sharply in it.
        best = best._replace(floor=0.4)
        moves += [("floor", 1.4, 1e-3, 2.0), ("floor", 1.18, 1e-3, 2.0)]
    value = judge.mean(together(best)[1])
    if not dense or value > judge.mean(first) + _WORTH_TUNING:
        for name, factor, low, high in moves:
            for step in (1 / factor, factor):
                start = best
                while low <= (moved := getattr(best, name) * step) <= high:
                    tried = best._replace(**{name: type(getattr(best, name))(moved)})
                    if not (reached := judge.mean(together(tried)[1])) > value + _WORTH_A_MOVE:
                        break
                    best, value = tried, reached
                if best != start:
                    break
    share, scores = together(best)
    return best._replace(share=share), scores


def tune(
    trial: Trial, judge: Judge, options: Options, on_step: Callable[[], object]
) -> tuple[Smoothing, dict[str, float]]:
    """A richer option is taken only if it wins by more than the noise. Also returns the gains."""
    gains: dict[str, float] = {}
    one_shape, dim = trial.sizes == [1], len(trial.frame.varying)

    def tuned(start: Smoothing) -> Smoothing:
        on_step()
        return tune_width(trial, judge, start)

    def contest(name: str, simple: Smoothing, rich: Smoothing) -> Smoothing:
        gains[name] = judge.gain(trial.score(rich), trial.score(simple))[0]
        return rich if judge.wins(trial.score(rich), trial.score(simple), _RICHER) else simple

    kinds = [kind for kind in options.kinds if kind != "local" or not one_shape] or ["local"]
    best = Smoothing(kinds[-1], options.adaptive[-1], 1.0, options.pulls[-1])
    best = tuned(best._replace(width=min(best.widest(dim), 1.0)))
    if one_shape and trial.ridge == 1 and "diagonal" in kinds and best.kind == "full":
        best, kinds = best._replace(kind="diagonal"), kinds[:-1]
    for kind in reversed(kinds[:-1]):
        # Where the simpler type is far behind at this width, no other width will save it.
        simple = best._replace(kind=kind)
        if not judge.wins(trial.score(best), trial.score(simple), 3.0):
            simple = tuned(simple)
        if (best := contest("bandwidth_type", simple, best)).kind != kind:
            break
    if len(options.adaptive) > 1 and best.kind != "local":
        fixed = best._replace(adaptive=False)
        if not one_shape:
            # One size blurs the narrow components, by more than the score shows: here it must win.
            fixed = tuned(fixed)
            gains["adaptive"] = judge.gain(trial.score(best), trial.score(fixed))[0]
        if one_shape or judge.wins(trial.score(fixed), trial.score(best), _SECOND_LAYER):
            best = fixed
    if len(options.pulls) > 1:
        best = contest("shrinking", tuned(best._replace(pull=0.0)), best)
    if "local" in options.kinds and dim > 1 and trial.size >= 20:
        on_step()
        local = best._replace(kind="local", adaptive=True)
        both, scores = _tune_neighbours(trial, judge, best if dim > DENSE_DIMENSIONS else local)
        both = both._replace(kind="local", adaptive=True)
        gains["neighbours"] = judge.gain(scores, trial.score(best))[0]
        # Each wall also adds a little error to the normaliser.
        walls = 0 if trial.box is None else len(trial.box.walled)
        worthwhile = both.share > 0 and gains["neighbours"] > _WORTH_A_LAYER * (1 + walls / 2)
        if worthwhile and judge.wins(scores, trial.score(best), _SECOND_LAYER):
            best = both
    return best._replace(adaptive=best.adaptive or best.kind == "local"), gains
