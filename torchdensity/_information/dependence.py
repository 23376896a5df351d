"""How much two groups of columns say about each other: the entropy gained by shuffling them apart.

The shuffled twin has the same size, dimension and margins, so an estimate's bias is nearly the same
on both, and exactly so on average when the groups are independent.
"""

import torch
from torch import Tensor

from torchdensity._information.evidence import beyond_noise, larger, ramp
from torchdensity._information.gaussian import Gaussian
from torchdensity._information.margins import Margins
from torchdensity._information.neighbors import (
    NEIGHBORS,
    among_themselves,
    log_density,
    standard_error,
)
from torchdensity._information.sample import Sample, pick
from torchdensity._model.bandwidth import Bandwidth
from torchdensity._model.mixture import Mixture

_MOST_COMPARED = 1024
_CLOSE_NEIGHBORS = 4
# With many columns, neighbours overstate what they find: by about double at this many.
_TRUSTED_COLUMNS = 25
# An overcount of this many nats shows clusters, on which the shuffled twin is no fair reference.
_CLUSTERED = 0.1


def _overcount(y: Tensor, residuals: Tensor, joint: Gaussian, sample: Sample) -> Tensor:
    """By how much the Gaussian formula overstates, as it does when both sides share clusters.

    It takes y to be normal. Averaging its own predictions of y over the other rows may fit y better.
    """
    split, rows = joint.factor.shape[1] - y.shape[1], sample.shuffle()[..., :_MOST_COMPARED]
    alone = Gaussian.of(y, sample)
    given = Gaussian(alone.mean, joint.factor[:, split:, split:])
    y, residuals, shares = (pick(values, rows) for values in (y, residuals, sample.shares))
    shares, queries = shares / shares.sum(2, keepdim=True), given.whiten(y)
    predictions = Mixture(
        (queries - residuals).mT.to(sample.dtype),
        Bandwidth("scalar", y.new_ones(len(y), 1)),
        weights=None if sample.even else shares[:, 0].to(sample.dtype),
        checked=True,
    )
    own = sample.places[: rows.shape[2]].expand(len(y), -1)
    log_sums = predictions.log_sum(queries.mT.to(sample.dtype), own) - predictions.log_total(own)
    gains = log_sums[:, None] + alone.whiten(y).square().sum(1, keepdim=True) / 2
    gain = (gains * shares).sum(2, keepdim=True) + alone.volume - given.volume
    noise = shares.square().sum(2, keepdim=True).sqrt()
    return beyond_noise(gain.clamp_min(0), noise)


def dependence(margins: Margins, split: int) -> Tensor:
    """(B, 1, 1), between the columns before ``split`` and the rest."""
    sample, scores = margins.sample, margins.scores(margins.mix())
    (batch, width, _), x, y = scores.shape, scores[:, :split], scores[:, split:]
    both = torch.cat([scores, torch.cat([x, pick(y, sample.drawn_rows())], 1)])
    pair = sample.twice()
    fit = Gaussian.of(both, pair)
    whitened, volume = fit.whiten(both), fit.volume
    dim = margins.dim
    near = among_themselves(whitened, pair)
    extras = []
    for k in (NEIGHBORS, _CLOSE_NEIGHBORS):
        peaked = pair.mean(log_density(near.nearest(k), torch.cat([dim, dim]), pair))
        extras.append(peaked[:batch] - peaked[batch:])
    noise = standard_error(dim, sample.size / 2)
    # Uneven weights make a few neighbours far less sure.
    extra = larger(extras[0], extras[1], 2.5 * noise * (sample.rows / sample.size) ** 2)
    extra = beyond_noise(extra, noise) / (1 + (dim / _TRUSTED_COLUMNS) ** 2)
    if min(split, width - split) > 1:
        joint = Gaussian(fit.mean[:batch], fit.factor[:batch])
        overcount = _overcount(y, whitened[:batch, split:], joint, sample)
        kept = extra.clamp_min(0) * (1 - ramp(overcount / _CLUSTERED - 1))
        extra = extra.minimum(kept - overcount)
    return volume[batch:] - volume[:batch] + extra
