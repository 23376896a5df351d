"""Choosing a classifier's kernels for the log loss of rows that are held out.

Each richer model is taken only if it wins by more than the noise: a width for each column, a matrix,
and widths that follow each class's own spread.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.mean import kernel_means
from torchdensity._engine.mean_job import Terms
from torchdensity._model.bandwidth import Bandwidth
from torchdensity._model.categories import CategoryKernel, Rows
from torchdensity._model.classes import ClassDensities, class_sums
from torchdensity._model.smoothing import row_numbers
from torchdensity._runtime.tensors import as_array
from torchdensity._selection.prediction.class_frames import Folds, Frame, class_means, frame_for
from torchdensity._selection.prediction.holding_out import Sample, best_multiple, climb, wins

# Rows times (16 + D) beyond which the choice is made on a sample, and pairs likewise for one score.
_ROWS_WORK, _PAIRS_WORK = 2e6, 3e8
_FEWEST_ROWS, _ROWS_PER_CLASS, _MOST_ROWS = 5000, 10, 30_000
_MOST_OWN_WIDTHS, _MOST_MATRIX_AXES = 64, 512
# Beyond so many nats, a row's certainty is charged by its logarithm.
_CERTAIN = 30.0
_FEWEST_FOR_NOISE = 100


class ClassChoice(NamedTuple):
    bandwidths: Tensor  # (1 or classes, ...), in the form that users know
    penalties: Tensor  # (K,)
    shrinkage: float = 0.0  # the share of the way from each row to its class's mean
    means: Tensor | None = None  # (classes, D), if they shrink
    label_noise: float = 0.0


class _Model(NamedTuple):
    frame: Frame
    # The numeric widths (1 or D), the categorical ones, the shrinkage, and how far each class's
    # widths follow its own spread.
    settings: Tensor
    axes: int
    scores: Tensor


def _scores(log_joint: Tensor, labels: Tensor, doubt: float) -> Tensor:
    """Log probabilities of the true classes.

    A share ``doubt`` of each row counts for the other classes, so that classes which never overlap
    in the sample do not drive the widths to zero. Both terms are held back, the first a nat below the
    label noise, so that neither a wrong label nor a lone row in a long tail can blur every kernel.
    """
    logs, own = log_joint.clamp_min(-1e30).log_softmax(-1), labels[..., None]
    right = logs.gather(-1, own)[..., 0]
    floor = torch.full_like(right, math.log(2 * doubt / logs.shape[-1]) - 1)
    wrong = logs.scatter(-1, own, -math.inf).logsumexp(-1).clamp_min(-1e12)
    certainty = _CERTAIN * torch.log1p(-wrong / _CERTAIN)
    return (1 - doubt) * torch.logaddexp(right, floor) - doubt * certainty


class _Judge:
    def __init__(
        self, sample: Sample, labels: Tensor, classes: int, folds: Folds, kernel: str
    ) -> None:
        self.sample, self.labels, self.classes = sample, labels, classes
        self.folds, self.kernel, self.log_weights = folds, kernel, sample.log_weights
        self.shares, self.doubt = (
            folds.shares.flatten(),
            0.5 / max(int((folds.shares > 0).sum()), 10),
        )

    def _shared(self, query: Tensor, centres: Tensor, widths: Tensor, penalties: Tensor) -> Tensor:
        batch, held, codes = len(query), self.folds.rows, self.sample.rows.codes
        terms = Terms(
            query, centres, widths.expand(batch, -1), labels=self.labels.expand(batch, -1)
        )
        terms = terms._replace(query_ids=held, data_ids=row_numbers(centres))
        if self.log_weights is not None:
            terms = terms._replace(log_weights=self.log_weights.float().expand(batch, -1))
        if codes is not None:
            terms = terms._replace(
                penalties=penalties.float().expand(batch, -1),
                query_codes=codes[held],
                data_codes=codes.expand(batch, -1, -1),
            )
        return kernel_means(terms, self.kernel, self.classes)[0]

    def _separate(
        self, query: Tensor, centres: Tensor, widths: Tensor, penalties: Tensor
    ) -> Tensor:
        sample, codes, parts = self.sample, self.sample.rows.codes, []
        categories = None if codes is None else CategoryKernel(codes, sample.sizes, penalties, 1.0)
        for fold, held in enumerate(self.folds.rows):
            bandwidth = Bandwidth("diagonal", widths[fold].expand(-1, query.shape[2]))
            densities = ClassDensities(
                Rows(centres[fold], codes), self.labels, self.classes, bandwidth,
                self.kernel, sample.weights, categories,
            )  # fmt: skip
            own = Rows(query[fold], None if codes is None else codes[held])
            parts.append(densities.log_joint(own, None, held))
        return torch.stack(parts)

    def scores(self, frame: Frame, settings: Tensor, axes: int, separate: bool) -> Tensor:
        widths, penalties, shrinkage = settings[:axes], settings[axes:-2] ** -2, settings[-2]
        centres = torch.addcmul(frame.points, frame.inwards, shrinkage.float())
        if separate:
            widths = widths * (frame.log_ratios * settings[-1]).exp()
        joint = (self._separate if separate else self._shared)(
            frame.queries, centres, widths, penalties
        )
        return _scores(joint, self.labels[self.folds.rows], self.doubt).flatten().to(self.shares)

    def tuned(self, frame: Frame, start: np.ndarray, axes: int, separate: bool = False) -> _Model:
        def objective(settings: Tensor) -> Tensor:
            return self.shares @ self.scores(frame, settings, axes, separate)

        dim, like = len(self.sample.spreads), self.shares
        least, most = (np.append(w[:axes], w[dim:]) for w in self.sample.width_limits())
        least, most = np.append(least, [0, 0]), np.append(most, [1, float(separate)])
        if axes == 1 and not separate:
            start = best_multiple(objective, start, np.arange(len(start)) < 1, like)
        settings = climb(objective, start, least, most, like, plain=2).widths
        return _Model(frame, settings, axes, self.scores(frame, settings, axes, separate))

    def could_lose(self, model: _Model, extra_parameters: float) -> bool:
        """Whether it has enough loss left for a richer model to win."""
        return bool(-self.shares @ model.scores > extra_parameters * (self.shares @ self.shares))

    def better(self, simple: _Model, rich: _Model) -> _Model:
        """The richer one must win on log loss, and give even odds or better to as many rows."""
        missed = [self.shares @ (m.scores < -math.log(2)).to(self.shares) for m in (simple, rich)]
        gains, extra = rich.scores - simple.scores, max(rich.axes - simple.axes, 0)
        return rich if missed[1] <= missed[0] + 1e-9 and wins(gains, self.shares, extra) else simple

    def best_of_kind(self, kind: str) -> _Model:
        dim, frame = len(self.sample.spreads), frame_for(kind, self.sample, self.labels, self.folds)
        model = self.tuned(frame, np.append(self.sample.rule_widths()[dim - 1 :], [0.3, 0]), 1)
        if kind == "scalar" or not 1 < dim <= _MOST_OWN_WIDTHS or not self.could_lose(model, dim):
            return model
        start = as_array(model.settings.cpu())
        return self.better(model, self.tuned(frame, np.append([start[0]] * dim, start[1:]), dim))

    def best(self, kinds: list[str]) -> _Model:
        model = self.best_of_kind(kinds[0])
        for kind in kinds[1:]:
            if self.could_lose(model, 1):
                model = self.better(model, self.best_of_kind(kind))
        if not self.could_lose(model, 2):
            return model
        trial = torch.cat([model.settings[:-1], model.settings.new_tensor([0.3])])
        if (
            self.shares @ self.scores(model.frame, trial, model.axes, True)
            < self.shares @ model.scores
        ):
            return model
        return self.better(model, self.tuned(model.frame, as_array(trial.cpu()), model.axes, True))


def _kinds(kind: str | None, count: int, units: Tensor) -> list[str]:
    # A matrix holds squared widths, which may be a million times the units or their millionth.
    dim, limits = len(units), torch.finfo(units.dtype)
    squares_fit = bool((units.log().abs() < math.log(limits.max) / 2 - math.log(1e6)).all())
    if kind == "full" and not squares_fit:
        raise ValueError("the variance of X is beyond what a matrix can hold; rescale X")
    if kind is not None or dim == 1:
        return [kind or "diagonal"]
    may_turn = squares_fit and dim <= min(_MOST_MATRIX_AXES, count / 5)
    return ["diagonal", "scalar"] + ["full"] * may_turn


def choose_classes(sample: Sample, classes: int, kind: str | None, kernel: str) -> ClassChoice:
    """``sample.targets`` holds the labels."""
    whole, centre, (count, dim) = sample, sample.centre, sample.rows.numbers.shape
    most = max(
        min(int(_ROWS_WORK / (16 + dim)), _MOST_ROWS), _FEWEST_ROWS, _ROWS_PER_CLASS * classes
    )
    if count > most:
        chosen = np.sort(np.random.default_rng(0).choice(count, most, replace=False))
        sample = sample.take(torch.from_numpy(chosen).to(centre.device))
    labels = sample.targets[:, 0].long()
    sizes = class_sums(torch.ones_like(labels), labels, classes)
    held, shares = sample.held_out(sample.usual & (sizes[labels] > 1), _PAIRS_WORK)
    kinds = _kinds(kind, len(labels), sample.units)
    if len(held) < 4 or (sizes > 0).sum() < 2:
        frame, axes = frame_for(kinds[0], sample, labels, Folds.none(labels, classes)), 1
        settings = centre.new_tensor(np.append(sample.rule_widths()[dim - 1 :], [0, 0]))
    else:
        folds = Folds.of(held, shares, len(labels), classes)
        frame, settings, axes, _ = _Judge(sample, labels, classes, folds, kernel).best(kinds)

    # The final model sees every row.
    labels, shrinkage = whole.targets[:, 0].long(), float(settings[-2])
    frame = frame_for(frame.kind, whole, labels, Folds.none(labels, classes), with_points=False)
    widths = settings[None, :axes] * (len(sample.weights) / count) ** ((1 - shrinkage) / (dim + 4))
    widths = widths * (frame.log_ratios[0] * settings[-1]).exp() if settings[-1] > 0 else widths
    means = centre + class_means(whole, labels, classes, whole.usual) * whole.units
    bandwidths = frame.in_data_units(widths, whole.units)
    # No sample can show that mistakes are rarer than one in its own size.
    penalties, noise = settings[axes:-2] ** -2, 1 / (max(count, _FEWEST_FOR_NOISE) + 1)
    return ClassChoice(bandwidths, penalties, shrinkage, means if shrinkage else None, noise)


def class_penalties(sample: Sample, classes: int, bandwidth: Bandwidth, kernel: str) -> Tensor:
    """The categories' penalties of least log loss, beside a given bandwidth."""
    labels, codes, dim = sample.targets[:, 0].long(), sample.rows.codes, len(sample.spreads)
    assert codes is not None
    rows = Rows(sample.rows.numbers * sample.units, codes)
    sizes = class_sums(torch.ones_like(labels), labels, classes)
    held, shares = sample.held_out(sample.usual & (sizes[labels] > 1), _PAIRS_WORK)

    def objective(widths: Tensor) -> Tensor:
        categories = CategoryKernel(codes, sample.sizes, widths**-2, 1.0)
        densities = ClassDensities(
            rows, labels, classes, bandwidth, kernel, sample.weights, categories
        )
        joint = densities.log_joint(rows.take(held), None, held)
        return shares @ _scores(joint, labels[held], 0.5 / max(len(held), 10))

    start, (least, most) = sample.rule_widths()[dim:], sample.width_limits()
    if len(held) < 4 or classes < 2:
        return shares.new_tensor(start) ** -2
    return climb(objective, start, least[dim:], most[dim:], shares).widths ** -2
