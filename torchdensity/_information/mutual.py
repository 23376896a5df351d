"""Mutual information, by the route that suits each side: numbers or labels."""

import torch
from torch import Tensor

from torchdensity._information.dependence import dependence
from torchdensity._information.evidence import larger, may_hold, non_negative
from torchdensity._information.labels import FEW_CLASSES, about_labels, from_table, label_entropy
from torchdensity._information.margins import Margins
from torchdensity._information.sample import Sample
from torchdensity._information.ties import group_rows, prepared

# A side whose distinct rows each repeat this often, on average, can be read as a label.
_ROWS_FOR_A_CLASS = 8


def sample_information(sample: Sample, split: int) -> Tensor:
    """Between the columns before ``split`` and the rest."""
    sample, columns = prepared(sample)
    sides = slice(None, split), slice(split, None)
    sorted_sides = [columns.along(axes) for axes in sides]
    groups = [side.ties and group_rows(sample, side) for side in sorted_sides]
    never = torch.zeros_like(sample.rows, dtype=torch.bool)
    few = [
        never if g is None else (g.distinct <= FEW_CLASSES) & (2 * g.distinct <= sample.rows)
        for g in groups
    ]
    size = sample.size
    estimate = torch.zeros_like(size)
    if may_hold(~(few[0] | few[1])):
        estimate = dependence(Margins(sample, columns), split)

    for side, other in ((0, 1), (1, 0)):
        if (labels := groups[side]) is None:
            continue
        usable = (few[side] | (_ROWS_FOR_A_CLASS * labels.distinct <= sample.rows)) & ~few[other]
        if may_hold(usable):
            features = sample._replace(columns=sample.columns[:, sides[other]])
            found = about_labels(Margins(features, sorted_sides[other]), labels)
            noise = (labels.distinct / (8 * size)).sqrt()
            found = torch.where(few[side], found, larger(estimate, found, noise))
            estimate = torch.where(usable, found, estimate)
    if groups[0] is not None and groups[1] is not None and may_hold(few[0] & few[1]):
        table = from_table(groups[0], groups[1], group_rows(sample, columns), sample)
        estimate = torch.where(few[0] & few[1], table, estimate)

    pairs = split * (sample.columns.shape[1] - split)
    estimate = non_negative(estimate, pairs**0.5 / size)
    for labels in groups:
        if labels is not None:
            capped = estimate.minimum(label_entropy(labels, sample))
            estimate = torch.where(2 * labels.distinct <= sample.rows, capped, estimate)
    return estimate
