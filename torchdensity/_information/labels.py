"""What columns say about a label: its entropy, less the log loss of predicting it."""

import math

import torch
from torch import Tensor

from torchdensity._information.evidence import is_readable, larger
from torchdensity._information.gaussian import Gaussian
from torchdensity._information.margins import Margins
from torchdensity._information.neighbors import Near, among_themselves
from torchdensity._information.sample import Sample, pick
from torchdensity._information.ties import Groups

FEW_CLASSES, _MOST_FITTED = 16, 64
_VOTERS, _CLOSE_VOTERS = 24, 6
_UNSEEN = 0.7


def label_entropy(labels: Groups, sample: Sample) -> Tensor:
    """(B, 1, 1), of the shares as they are."""
    return -sample.mean(sample.padded(labels.share, 1.0).log())


def from_table(x: Groups, y: Groups, both: Groups, sample: Sample) -> Tensor:
    """Between two labels, less the gain that chance gives each occupied cell."""
    plain = label_entropy(x, sample) + label_entropy(y, sample) - label_entropy(both, sample)
    return plain - (both.distinct - x.distinct - y.distinct + 1) / (2 * sample.size)


class _Classes:
    """Linear discriminants: one Gaussian for each class, all of one covariance."""

    def __init__(self, labels: Groups, sample: Sample) -> None:
        known = is_readable(labels.distinct)
        many = min(int(labels.distinct.max()), _MOST_FITTED) if known else _MOST_FITTED
        self.sample, self.numbers = sample, labels.number.clamp_max(many - 1)
        members = self.numbers == torch.arange(many, device=labels.distinct.device)[:, None]
        self.members = members.to(sample.shares.dtype)
        weights = self.members * sample.shares
        self.priors = weights.sum(2, keepdim=True)
        self.averaging = (weights / torch.where(self.priors > 0, self.priors, 1.0)).mT

    def within(self, columns: Tensor) -> Gaussian:
        return Gaussian.of(columns - columns @ self.averaging @ self.members, self.sample)

    def log_likelihood(self, columns: Tensor) -> Tensor:
        """Of the labels. Its value on the fitted rows errs as far up as leaving each out errs down."""
        sample, points = self.sample, self.within(columns).whiten(columns)
        means = points @ self.averaging
        residuals = points - means @ self.members
        squares = (points * points).sum(1, keepdim=True) - 2 * means.mT @ points
        squares = squares + (means * means).sum(1)[..., None]
        prior = pick(self.priors.mT, self.numbers)
        # Without a row its class's mean moves away, and the covariance loses one outer product.
        away = (
            prior / (prior - sample.shares).maximum(sample.shares / 2).clamp_min(1e-30)
        ).clamp_min(1)
        lost, growth = sample.shares * away, 1 + self.members * (away * away - 1)
        along = (points * residuals).sum(1, keepdim=True) - means.mT @ residuals
        left = (1 - lost * (residuals * residuals).sum(1, keepdim=True)).clamp_min(0.01)
        held_out = growth * (squares + along * along * (lost / left))
        log_priors = torch.where(self.priors > 0, self.priors.clamp_min(1e-30).log(), -math.inf)
        fitted, unseen = (
            (log_priors - values / 2).log_softmax(1).gather(1, self.numbers)
            for values in (squares, held_out)
        )
        return sample.mean(sample.padded(fitted + unseen, 0.0)) / 2


def _from_votes(
    near: Near, agree: Tensor, power: Tensor | None, entropy: Tensor, sample: Sample
) -> Tensor:
    """``agree`` (2, B, N, k) says which neighbours share a row's label, and its shuffled label."""
    weights = near.faded(power)[0]
    total = weights.sum(2) + 1e-6
    votes_per_weight = total / ((weights * weights).sum(2) + 1e-12)
    # For n of k votes, digamma(n + 1) - digamma(k + 1) is the log share with almost no bias.
    votes = (weights * agree[..., : weights.shape[2]]).sum(3) * votes_per_weight
    logs = (votes + 1).digamma() - (total * votes_per_weight + 1).digamma()
    # But no votes at all hide a share that is smaller still.
    logs = (logs - _UNSEEN * (-3 * votes).exp()).to(entropy.dtype)
    real, chance = (sample.mean(part[:, None]) for part in logs)
    # The bias that is left is known for labels that are pure chance, and dies away as votes agree.
    doubt = real / chance.clamp_max(-1e-6)
    return entropy + real - (entropy + chance) * doubt.clamp(0, 1.5) ** 2


def about_labels(margins: Margins, labels: Groups) -> Tensor:
    """(B, 1, 1). Each way of predicting falls short somewhere, so the best one counts."""
    sample = margins.sample
    classes, entropy = _Classes(labels, sample), label_entropy(labels, sample)
    scores = margins.scores(margins.mix(lambda columns: classes.within(columns).volume))
    linear = torch.where(
        labels.distinct <= _MOST_FITTED, entropy + classes.log_likelihood(scores), 0.0
    )

    near = among_themselves(scores, sample, _VOTERS)
    numbers = torch.stack([labels.number, pick(labels.number, sample.drawn_rows())])[:, :, 0].int()
    theirs = numbers.gather(2, near.rows.flatten(1).expand(2, -1, -1))
    agree = (theirs.unflatten(2, near.rows.shape[1:]) == numbers[..., None]).to(near.squares.dtype)
    power = (
        None
        if scores.shape[1] <= 2
        else (margins.varies.sum(1, True) / 2).clamp_min(1).to(agree.dtype)
    )
    estimate = linear.clamp_min(-1)
    for k in (_VOTERS, _CLOSE_VOTERS):
        voted = _from_votes(near.nearest(k), agree, power, entropy, sample)
        noise = (3 * labels.distinct / (k * sample.size)).sqrt()
        estimate = larger(estimate, voted, noise)
    return estimate
