"""What the classifiers share: labels, priors and the verbs built on log posteriors."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchdensity._runtime.tensors import as_float_tensor, check_points, check_weights, widest_float
from torchdensity._runtime.upstream import is_transformed
from torchdensity.estimators.base import Estimator, like_input

Array = np.ndarray


def _label_array(y: Any, count: int) -> Array:
    if y is None:
        raise ValueError("a classifier requires y to be passed, but the target y is None")
    labels = y.numpy(force=True) if isinstance(y, Tensor) else np.asarray(y)
    if (
        labels.dtype.kind == "U"
        and isinstance(y, list | tuple)
        and not all(isinstance(v, str) for v in y)
    ):
        labels = np.array(y, dtype=object)  # NumPy would turn 1 and "1" into one class.
    labels = labels[:, 0] if labels.shape == (count, 1) else labels
    if labels.shape != (count,):
        raise ValueError(
            f"y must hold one label for each of the {count} rows, got shape {labels.shape}"
        )
    return labels


def encode_labels(y: Any, data: Tensor) -> dict[str, Any]:
    """The fitted state for labels of any ordinary type: sorted classes, and each row's code."""
    labels = _label_array(y, len(data))
    try:
        missing = np.flatnonzero((labels != labels) | np.equal(labels, np.array(None)))
        if len(missing):
            raise ValueError(f"y is missing (NaN or None) in row {missing[0]}; drop such rows")
        classes, codes = np.unique(labels, return_inverse=True)
    except TypeError:
        raise TypeError(
            "y mixes labels that cannot be sorted, or has missing ones; use one type"
        ) from None
    # Dates and bytes go through text, so that the classes can be saved as JSON.
    kind = classes.dtype.kind
    listed = (
        np.char.decode(classes, "latin-1")
        if kind == "S"
        else classes.astype(str)
        if kind == "M"
        else classes
    )
    return {
        "targets_": torch.from_numpy(codes).to(data.device, torch.long),
        "_classes": (classes.astype(np.int64) if kind == "m" else listed).tolist(),
        "_class_dtype": classes.dtype.str,
    }


def class_totals(targets: Tensor, weights: Tensor | None, classes: int) -> Tensor:
    totals = torch.zeros(classes, dtype=widest_float(targets.device), device=targets.device)
    each = totals.new_ones(len(targets)) if weights is None else weights.to(totals.dtype)
    return totals.index_add_(0, targets, each)


def _decoded(state: dict[str, Any]) -> Array:
    dtype, classes = np.dtype(state["_class_dtype"]), state["_classes"]
    return np.array([c.encode("latin-1") for c in classes] if dtype.kind == "S" else classes, dtype)


def _keyed_by_text(priors: Any) -> dict[str, Any]:
    """A mapping as it is saved: JSON's keys are text."""
    return {str(key): value for key, value in priors.items()}


def read_priors(priors: Any, state: dict[str, Any], totals: Tensor) -> Tensor:
    """Normalised priors in class order: the classes' shares, or the user's list or mapping."""
    if priors is None:
        return totals / totals.sum()
    if hasattr(priors, "items"):
        priors, classes = dict(priors.items()), _decoded(state).tolist()
        by_text = _keyed_by_text(priors)
        values = [priors.get(label, by_text.get(str(label))) for label in classes]
        if None in values or len(priors) != len(classes):
            raise ValueError(f"priors must have exactly the classes {classes} as keys")
        priors = values
    given = as_float_tensor(priors, "priors", totals.device).detach().to(totals.dtype)
    if given.shape != totals.shape:
        raise ValueError(f"priors must hold one value for each of the {len(totals)} classes")
    check_weights(given, "priors")
    if ((given > 0) & (totals == 0)).any():
        raise ValueError("priors: a class whose sample weights are all zero must have prior 0")
    return given / given.sum()


class Classifier(Estimator):
    """Subclasses give ``forward``: log posteriors, (..., D) -> (..., classes)."""

    _estimator_kind = "classifier"

    priors: Any
    targets_: Tensor
    class_totals_: Tensor
    _classes: list[Any]

    @property
    def classes_(self) -> Array:
        """The sorted labels; probabilities come in this order."""
        self._require_fitted()
        return _decoded(self.__dict__)

    @property
    def priors_(self) -> Tensor:
        """The priors in use. ``set_params(priors=...)`` replaces them with no new fit."""
        self._require_fitted()
        return read_priors(
            self.priors, self.__dict__, self.class_totals_.to(widest_float(self.targets_.device))
        )

    def _saved_parameters(self) -> dict[str, Any]:
        priors = _keyed_by_text(self.priors) if hasattr(self.priors, "items") else self.priors
        return super()._saved_parameters() | {"priors": priors}

    def _label_state(self, y: Any, data: Tensor, weights: Tensor | None) -> dict[str, Any]:
        state = encode_labels(y, data)
        state["class_totals_"] = class_totals(state["targets_"], weights, len(state["_classes"]))
        read_priors(self.priors, state, state["class_totals_"])
        return state

    def _check_queries(self, query: Tensor) -> None:
        if not is_transformed():
            check_points(query, "X")

    def _best_classes(self, X: Any) -> Tensor:
        return self(X).argmax(-1)

    def predict_log_proba(self, X: Any) -> Any:
        """Log posteriors without gradients; NumPy unless ``X`` is a tensor."""
        with torch.no_grad():
            return like_input(self(X), X)

    def predict_proba(self, X: Any) -> Any:
        with torch.no_grad():
            return like_input(self(X).exp(), X)

    def predict(self, X: Any) -> Any:
        """Labels: a tensor if ``X`` is one and the labels are numbers, else NumPy."""
        with torch.no_grad():
            codes = self._best_classes(X)
        classes = self.classes_
        if isinstance(X, Tensor) and classes.dtype.kind in "biuf":
            return torch.from_numpy(classes).to(codes.device)[codes]
        return classes[codes.numpy(force=True)]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of rows whose label is predicted."""
        with torch.no_grad():
            predicted = self.classes_[self._best_classes(X).numpy(force=True).reshape(-1)]
        weights = (
            None
            if sample_weight is None
            else as_float_tensor(sample_weight, "sample_weight").numpy(force=True)
        )
        return float(np.average(predicted == _label_array(y, len(predicted)), weights=weights))
