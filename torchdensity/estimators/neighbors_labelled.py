"""A bank of labelled and weighted rows, which can grow and can forget its oldest."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchdensity._runtime.labels import label_array, read_labels, saved_classes
from torchdensity.estimators.classifier import Classifier, class_totals, read_priors
from torchdensity.estimators.density import sample_weights
from torchdensity.estimators.growth import Appender
from torchdensity.estimators.neighbors import NeighborsEstimator


def _joined_classes(*parts: np.ndarray) -> tuple[np.ndarray, list[np.ndarray]]:
    """The sorted classes of several sets of labels, and the codes of each set."""
    # NumPy would turn one batch's numbers into text to match another's.
    mixed = len({part.dtype.kind in "US" for part in parts}) > 1
    labels = np.concatenate(parts, dtype=object if mixed else None)
    classes, codes = read_labels(labels, len(labels))
    return classes, np.split(codes, np.cumsum([len(part) for part in parts[:-1]]))


def _listed(classes: Any) -> list[np.ndarray]:
    return [] if classes is None else [label_array(classes, len(classes), "classes")]


class LabelledBank(NeighborsEstimator, Classifier):
    _tensors = ("data_", "targets_", "class_totals_", "weights_", "_kept")
    _facts = (*NeighborsEstimator._facts, "_classes", "_class_dtype")

    weights_: Tensor | None

    def _store(self, X: Any, y: Any, sample_weight: Any, listed: Any) -> None:
        data, facts = self._new_rows(X, appending=False)
        weights, kept = sample_weights(sample_weight, data), None
        classes, (codes, *_) = _joined_classes(label_array(y, len(data)), *_listed(listed))
        targets = torch.from_numpy(codes).to(data.device, torch.long)
        if weights is not None and not weights.all():
            kept = weights > 0
            data, weights, targets = data[kept], weights[kept], targets[kept]
        newest = slice(-(self._row_limit() or len(data)), None)
        data = data[newest].clone(memory_format=torch.contiguous_format)
        targets, weights = targets[newest], None if weights is None else weights[newest].clone()
        totals = class_totals(targets, weights, len(classes))
        self._adopt(data, targets, weights, kept, classes, totals, facts)

    def _append(self, X: Any, y: Any, sample_weight: Any, listed: Any) -> None:
        new, facts = self._new_rows(X, appending=True)
        new_weights, kept = sample_weights(sample_weight, new, allow_all_zero=True), self._kept
        classes, codes = _joined_classes(self.classes_, label_array(y, len(new)), *_listed(listed))
        renamed, new_targets = (torch.from_numpy(c).to(new.device, torch.long) for c in codes[:2])
        old = self.targets_ if len(classes) == len(renamed) else renamed[self.targets_]
        appender, keep = self._recall("appender") or Appender(), self._row_limit()
        if kept is not None or (new_weights is not None and not new_weights.all()):
            real = (
                new.new_ones(len(new), dtype=torch.bool) if new_weights is None else new_weights > 0
            )
            kept = appender.extend_optional("kept", kept, real, len(old), len(new))
            new, new_targets = new[real], new_targets[real]
            new_weights = None if new_weights is None else new_weights[real]
        data = appender.extend("data", self.data_, new, keep)
        targets = appender.extend("targets", old, new_targets, keep)
        weights = appender.extend_optional(
            "weights", self.weights_, new_weights, len(old), len(new), keep
        )
        dropped = len(old) + len(new) - len(data)
        # Taking weights away again would leave their rounding errors behind.
        if dropped > len(old) or (dropped and weights is not None):
            totals = class_totals(targets, weights, len(classes))
        else:
            totals = class_totals(new_targets, new_weights, len(classes))
            totals.index_add_(0, renamed, self.class_totals_.to(totals.dtype))
            totals -= class_totals(old[:dropped], None, len(classes))
        self._adopt(data, targets, weights, kept, classes, totals, facts)
        self._remember("appender", appender)

    def _adopt(
        self,
        data: Tensor,
        targets: Tensor,
        weights: Tensor | None,
        kept: Tensor | None,
        classes: np.ndarray,
        totals: Tensor,
        facts: dict[str, Any],
    ) -> None:
        facts |= self._search_facts(*data.shape)
        facts["_classes"], facts["_class_dtype"] = saved_classes(classes)
        if self.priors is not None:
            read_priors(self.priors, facts, totals)
        if kept is not None and len(data) == self.max_rows:
            kept = kept[int(kept.nonzero()[-len(data), 0]) :]
        self._commit(
            data.device,
            data_=data,
            targets_=targets,
            class_totals_=totals,
            weights_=weights,
            _kept=kept,
            **facts,
        )
