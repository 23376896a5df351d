"""What the classifiers share: labels, priors and the verbs built on log posteriors."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchdensity._runtime.arguments import per_point
from torchdensity._runtime.labels import label_array, loaded_classes, read_labels, saved_classes
from torchdensity._runtime.tensors import (
    as_array,
    as_float_tensor,
    check_points,
    check_weights,
    widest_float,
)
from torchdensity._runtime.upstream import is_transformed
from torchdensity.estimators.base import Estimator, like_input
from torchdensity.estimators.fitted import on_device

Array = np.ndarray
_CELLS_AT_ONCE = 2**23  # rows times classes


def encode_labels(y: Any, data: Tensor) -> dict[str, Any]:
    """The fitted state for labels of any type: sorted classes, and each row's code."""
    classes, codes = read_labels(y, len(data))
    listed, dtype = saved_classes(classes)
    targets = torch.from_numpy(codes).to(data.device, torch.long)
    return {"targets_": targets, "_classes": listed, "_class_dtype": dtype}


def class_totals(targets: Tensor, weights: Tensor | None, classes: int) -> Tensor:
    totals = torch.zeros(classes, dtype=widest_float(targets.device), device=targets.device)
    each = totals.new_ones(len(targets)) if weights is None else weights.to(totals.dtype)
    return totals.index_add_(0, targets, each)


def _decoded(state: dict[str, Any]) -> Array:
    return loaded_classes(state["_classes"], state["_class_dtype"])


def read_priors(priors: Any, state: dict[str, Any], totals: Tensor) -> Tensor:
    """Normalised priors in class order: the classes' shares, or the user's list or mapping."""
    if priors is None:
        return totals / totals.sum()
    if hasattr(priors, "items"):
        priors, labels = dict(priors.items()), _decoded(state)
        # The keys of a settings file are text, whatever the labels are.
        by_text, classes = {str(key): value for key, value in priors.items()}, labels.tolist()
        values = [
            priors.get(label, priors.get(held, by_text.get(str(label))))
            for label, held in zip(
                classes, labels if labels.dtype.kind in "mM" else classes, strict=True
            )
        ]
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
        priors = dict(self.priors.items()) if hasattr(self.priors, "items") else self.priors
        return super()._saved_parameters() | {"priors": priors}

    def _label_state(self, y: Any, data: Tensor, weights: Tensor | None) -> dict[str, Any]:
        state = encode_labels(y, data)
        state["class_totals_"] = class_totals(state["targets_"], weights, len(state["_classes"]))
        read_priors(self.priors, state, state["class_totals_"])
        return state

    def _check_queries(self, query: Tensor) -> None:
        if not is_transformed():
            check_points(query, "X")

    def _answer_shape(self) -> tuple[int, ...]:
        return (len(self._classes),)

    def _best_classes(self, X: Any) -> Tensor:
        return self(X).argmax(-1)

    def _in_slices(self, answer: Callable[[Any], Tensor], X: Any) -> Tensor:
        """``answer(X)`` without gradients, never working on all rows and all classes at once."""
        query, shape = self._query_points(X)
        step = max(_CELLS_AT_ONCE // len(self._classes), 1)
        with torch.no_grad():
            if is_transformed() or len(query) <= step:
                result = answer(self._as_query(query))
            else:
                self._check_queries(query)  # Here, so that an error counts rows from the start.
                first = answer(self._as_query(query[:step]))
                result = first.new_empty(len(query), *first.shape[1:])
                result[:step] = first
                for start in range(step, len(query), step):
                    result[start : start + step] = answer(
                        self._as_query(query[start : start + step])
                    )
        return result if len(shape) == 1 else result.reshape((*shape, *result.shape[1:]))

    def _class_array(self) -> Array:
        """``classes_``, which callers must not change."""
        if (classes := self._cache.get("classes")) is None:
            classes = self._cache["classes"] = self.classes_
        return classes

    def predict_log_proba(self, X: Any) -> Any:
        """Log posteriors without gradients; NumPy unless ``X`` is a tensor."""
        return like_input(self._in_slices(self, X), X)

    def predict_proba(self, X: Any) -> Any:
        """Posteriors, in the order of ``classes_``; NumPy unless ``X`` is a tensor."""
        return like_input(self._in_slices(lambda rows: self(rows).exp(), X), X)

    def predict(self, X: Any) -> Any:
        """Labels: a tensor if ``X`` is one and the labels are numbers, else NumPy."""
        codes, classes = self._in_slices(self._best_classes, X), self._class_array()
        if isinstance(X, Tensor) and classes.dtype.kind in "biuf":
            return on_device(torch.from_numpy(classes), codes.device, "classes_")[codes]
        return classes[codes.numpy(force=True)]

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The share of rows whose label is predicted."""
        codes = self._in_slices(self._best_classes, X).cpu().reshape(-1)
        classes, labels = self._class_array(), label_array(y, len(codes))
        if len({isinstance(values[0], str) for values in (classes, labels) if len(values)}) > 1:
            raise ValueError(
                f"y has labels like {labels[0]!r}, but the classes are like {classes[0]!r}"
            )
        weights = per_point(sample_weight, "sample_weight", codes[:, None])
        if weights is not None:
            check_weights(weights, "sample_weight")
        right = classes[codes.numpy()] == labels
        return float(
            np.average(right, weights=None if weights is None else as_array(weights.double()))
        )
