"""The classes' means and spreads, measured for each fold without the rows that it will score."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchdensity._model.classes import class_sums
from torchdensity._selection.prediction.holding_out import Sample

_FOLDS = 5
# A column's spread within the classes counts as at least this share of its whole spread.
_LEAST_SPREAD = 0.03
# A class's variance starts from this many rows' worth of the pooled one.
_PRIOR_ROWS = 10


class Folds(NamedTuple):
    rows: Tensor  # (F, M): the rows that each fold scores
    shares: Tensor  # (F, M), zero for padding
    classes: int

    @staticmethod
    def of(held: Tensor, shares: Tensor, count: int, classes: int) -> "Folds":
        """Dealt in turn, so rows in class order are spread evenly; none holds over a fifth of all."""
        folds = min(math.ceil(_FOLDS * len(held) / count), len(held))
        padding = -len(held) % folds
        held, shares = torch.cat([held, held[:padding]]), torch.cat([shares, 0 * shares[:padding]])
        return Folds(held.reshape(-1, folds).T.contiguous(), shares.reshape(-1, folds).T, classes)

    @staticmethod
    def none(like: Tensor, classes: int) -> "Folds":
        return Folds(like.new_empty(1, 0), like.new_empty(1, 0), classes)


class Frame(NamedTuple):
    """For each fold, axes on which the classes have about unit spread."""

    kind: str
    shape: Tensor  # (D,) or symmetric (D, D): from those axes to the sample's, for the last fold
    log_ratios: Tensor  # (F, classes, 1 or D): each class's own spread on them
    points: Tensor  # (F, N, D)
    inwards: Tensor  # (F, N, D): from each row to its class's mean
    queries: Tensor  # (F, M, D)

    def in_data_units(self, widths: Tensor, units: Tensor) -> Tensor:
        """Widths (B, 1 or D) on those axes, as bandwidths (B,), (B, D) or (B, D, D)."""
        if self.kind == "full":
            factor = units[:, None] * self.shape * widths[:, None]
            return factor @ factor.mT
        widths = widths * self.shape * units
        return widths[:, 0] if self.kind == "scalar" else widths


def class_means(sample: Sample, labels: Tensor, classes: int, used: Tensor) -> Tensor:
    """Over the ``used`` rows; a class that has none falls back on all its own."""
    weights = sample.weights * used
    weights = torch.where(class_sums(weights, labels, classes)[labels] > 0, weights, sample.weights)
    totals = class_sums(weights, labels, classes).clamp_min(torch.finfo(weights.dtype).tiny)
    return class_sums(sample.rows.numbers * weights[:, None], labels, classes) / totals[:, None]


def _shape(kind: str, residuals: Tensor, shares: Tensor, sample: Sample) -> Tensor:
    variances = (shares @ residuals.square()).clamp_min(_LEAST_SPREAD**2)
    if kind == "scalar":
        relative = sample.spreads / sample.units.max()
        typical = (variances * relative.square()).mean().sqrt().clamp_min(1e-30)
        return typical * sample.units.max() / sample.units
    if kind == "diagonal":
        return variances.sqrt()
    covariance = (residuals.T * shares) @ residuals
    # The fewer the rows for each column, the less of the correlations is believed.
    doubt = (2 * len(variances) * (shares @ shares)).clamp(1e-3, 1)
    values, vectors = torch.linalg.eigh(
        (covariance * (1 - doubt)).diagonal_scatter(variances).cpu()
    )
    return ((vectors * values.sqrt()) @ vectors.T).to(variances.device)


def frame_for(
    kind: str, sample: Sample, labels: Tensor, folds: Folds, with_points: bool = True
) -> Frame:
    x, parts = sample.rows.numbers, []
    for held in folds.rows:
        used = sample.usual.index_fill(0, held, False)
        inwards = class_means(sample, labels, folds.classes, used)[labels] - x
        shares = sample.weights * used
        shares = shares / shares.sum().clamp_min(torch.finfo(x.dtype).tiny)
        shape = _shape(kind, inwards, shares, sample)
        inverse = shape.inverse() if kind == "full" else 1 / shape
        turn = torch.matmul if kind == "full" else torch.mul
        inwards = turn(inwards, inverse)

        squares = inwards.square()
        squares = squares if kind == "diagonal" else squares.mean(1, keepdim=True)
        pooled, prior = (shares @ squares).clamp_min(1e-12), _PRIOR_ROWS * (shares @ shares)
        own = class_sums(squares * shares[:, None], labels, folds.classes) / pooled + prior
        log_ratios = (own / (class_sums(shares, labels, folds.classes)[:, None] + prior)).log() / 2
        kept = slice(None) if with_points else slice(0)
        points = turn(x[kept], inverse).float()
        parts.append((log_ratios, points, inwards[kept].float(), points[held]))
    return Frame(kind, shape, *(torch.stack(part) for part in zip(*parts, strict=True)))
