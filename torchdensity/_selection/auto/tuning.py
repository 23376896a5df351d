"""Choosing the kernels' type and widths, given a pilot."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchdensity._model.local import DENSE_DIMENSIONS
from torchdensity._selection.auto.kernels import Smoothing
from torchdensity._selection.auto.scoring import Judge
from torchdensity._selection.auto.trial import Trial

Score = Callable[[Smoothing], Tensor]

# At 1 the kernels of a component coincide, and the rows would no longer show.
_WIDEST, _WIDEST_UNPULLED = 0.95, 4.0
_STRIDE, _MOST_STRIDES = 0.7, 24
# The standard errors by which a narrower kernel, a richer type and a second layer must win.
_NARROWER, _NARROWER_EACH, _RICHER, _SECOND_LAYER = 0.55, 0.2, 0.5, 1.5
_FALLEN = 2.0
# In nats a row: a second layer doubles the cost of scoring, and tuning it that of fitting.
_WORTH_A_LAYER, _WORTH_TUNING, _WORTH_A_MOVE = 0.01, 0.15, 0.005
_LOW_RANK = 32


class Options(NamedTuple):
    """What the settings leave open; the simplest comes first."""

    kinds: list[str]
    adaptive: list[bool]
    pulls: list[float]


def tune_width(score: Score, judge: Judge, start: Smoothing) -> Smoothing:
    """The widest kernel that is about as good as the best one near ``start``.

    Fine detail shows only past a stretch where the width hardly matters, so the search goes on
    until the score has clearly fallen.
    """
    widest = _WIDEST if start.pull else _WIDEST_UNPULLED

    def at(strides: int) -> Smoothing:
        return start._replace(width=min(start.width * _STRIDE**strides, widest))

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

    count = min(min(dim + 16, _LOW_RANK), most)
    best = base._replace(share=1.0, neighbours=count, spread=0.9, floor=0.15, shrink=0.6)
    moves = {"floor": (2.0, 1e-3, 2.0), "spread": (1.4, 0.1, 4.0), "shrink": (1.28, 0.1, 1.0)}
    if dense:
        moves = {"neighbours": (2.0, min(5, most), min(128, most))} | moves
    value = judge.mean(together(best)[1])
    # In many dimensions the first guess can be far out, but not so far as to lose by this much.
    if value > judge.mean(first) + (_WORTH_TUNING if dense else -dim / 4):
        for name, (factor, low, high) in moves.items():
            for step in (1 / factor, factor):
                start = best
                while low <= (moved := getattr(best, name) * step) <= high:
                    tried = best._replace(**{name: int(moved) if name == "neighbours" else moved})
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
    one_shape = trial.sizes == [1]

    def tuned(start: Smoothing) -> Smoothing:
        on_step()
        return tune_width(trial.score, judge, start)

    def contest(name: str, simple: Smoothing, rich: Smoothing) -> Smoothing:
        gains[name] = judge.gain(trial.score(rich), trial.score(simple))[0]
        return rich if judge.wins(trial.score(rich), trial.score(simple), _RICHER) else simple

    kinds = [kind for kind in options.kinds if kind != "local" or not one_shape] or ["local"]
    best = tuned(Smoothing(kinds[-1], options.adaptive[-1], _WIDEST, options.pulls[-1]))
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
        best = fixed if one_shape else contest("adaptive", tuned(fixed), best)
    if len(options.pulls) > 1:
        best = contest("shrinking", tuned(best._replace(pull=0.0)), best)
    if "local" in options.kinds and len(trial.frame.varying) > 1 and trial.size >= 20:
        on_step()
        local = best._replace(kind="local", adaptive=True)
        both, scores = _tune_neighbours(
            trial, judge, best if len(trial.frame.varying) > DENSE_DIMENSIONS else local
        )
        both = both._replace(kind="local", adaptive=True)
        gains["neighbours"] = judge.gain(scores, trial.score(best))[0]
        worthwhile = both.share > 0 and gains["neighbours"] > _WORTH_A_LAYER
        if worthwhile and judge.wins(scores, trial.score(best), _SECOND_LAYER):
            best = both
    return best._replace(adaptive=best.adaptive or best.kind == "local"), gains
