"""The objective that "loo" climbs, for an optimiser that knows nothing of its guards."""

import dataclasses

import torch
from torch import Tensor

from torchdensity._model.bandwidth import Bandwidth
from torchdensity._selection.guards import OUTER_SHARE
from torchdensity._selection.learning import learn_bandwidth
from torchdensity._selection.likelihood import GuardedLikelihood, Sample, guarded_sample
from torchdensity._selection.request import Request
from torchdensity._selection.rounding import widths_of
from torchdensity._selection.rules import kernel_ratio, measure_spread, rule_of_thumb

_HOLLOW_ROUNDS = 4


def _keeps_ties(sample: Sample, start: Tensor, random_state: int | None) -> bool:
    """Only a climb can tell ties that rounding made from copies of rounded rows."""
    guarded = sample.guarded
    if guarded.counts.max() == 1 or not guarded.steps.all() or sample.groups is not None:
        return False
    return learn_bandwidth(sample, start, random_state, False).kept_ties


class GuardedLoss:
    """Minus the guarded likelihood, as a function of the model's own bandwidth of this ``kind``."""

    def __init__(self, request: Request, kind: str) -> None:
        masses, (count, dim) = request.masses, request.data.shape
        if request.space.periodic:
            centred = request.space.around_circular_mean(request.data, masses)
            request = dataclasses.replace(request, data=centred)
        sample, axes = guarded_sample(request.positive())
        self._axes = None if len(axes) == dim else axes.tolist()
        self._ratio = kernel_ratio(sample.kernel, len(axes), False)
        self._ratio /= kernel_ratio(request.kernel, dim, False)

        spread = measure_spread(sample.data, None, kind == "full")
        scott = rule_of_thumb("scott", kind, spread, sample.data.dtype)
        # Across a flat direction the likelihood has no maximum.
        self._flat = kind == "full" and bool(scott.degenerate_axes)
        start = scott.bandwidth.diagonal().sqrt() if self._flat else scott.bandwidth
        start = 2 * start * kernel_ratio(sample.kernel, len(axes), start.ndim == 2)
        self._likelihood = GuardedLikelihood(
            sample, _keeps_ties(sample, start, request.random_state), axes.device
        )
        floor = self._likelihood.rounding.floor
        self._floor = floor.min() if kind == "scalar" else floor

        places = torch.arange(count, device=axes.device)
        positive = places if masses is None else places[masses > 0]
        held_out = self._likelihood.shares.nonzero()[:, 0]
        own = torch.full_like(places, -1)
        own[positive[torch.from_numpy(sample.guarded.rows).to(axes.device)][held_out]] = held_out
        # Rows that the guards set aside take turns to stand for those that are held out.
        self._stand_ins = torch.where(own < 0, held_out[(own < 0).cumsum(0) % len(held_out)], own)

    def __call__(self, bandwidth: Bandwidth, rows: Tensor | None) -> Tensor:
        likelihood, rounding = self._likelihood, self._likelihood.rounding
        if self._axes is not None:
            bandwidth = bandwidth.marginal(self._axes)
        if self._flat:
            bandwidth = Bandwidth("diagonal", bandwidth.widths(len(self._floor)))
        whole = factor = bandwidth.factor[0] * self._ratio
        for _ in range(_HOLLOW_ROUNDS * rounding.hollow):
            factor = whole * (1 - rounding.cell_share(factor)).sqrt()
        # Below the floor that rounding sets, the loss is the floor's, and a slope that leads back up.
        shortfall = (self._floor / widths_of(factor)).clamp_min(1)
        bandwidth = bandwidth._replace(factor=(factor * shortfall)[None])

        rows = None if rows is None else self._stand_ins[rows]
        held = likelihood.hold_out(bandwidth, rows)
        # Strays are judged afresh at each call, and may be only a small share of its rows.
        most = int(OUTER_SHARE * min(len(likelihood.shares), len(held.rows)) + 0.5)
        value = likelihood.mean(held, likelihood.strays(held, most))
        return shortfall.log().sum() - rounding.corrected(value, bandwidth.factor[0])
