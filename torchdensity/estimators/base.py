"""What every estimator shares, and how it reads its data and its queries."""

import math
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from torchdensity._runtime.arguments import ARRAYS
from torchdensity._runtime.arrays import shape_of
from torchdensity._runtime.categorical import Categories, find_categories, is_held, read_categories
from torchdensity._runtime.tables import Table, as_table, by_label
from torchdensity._runtime.tensors import MAX_POINTS, as_float_tensor, check_points, check_size
from torchdensity.estimators.exporting import exportable
from torchdensity.estimators.fitted import fitting
from torchdensity.estimators.saved import Saved
from torchdensity.estimators.settings import NotFittedError

__all__ = ["Estimator", "NotFittedError", "column_labels", "fitting", "like_input"]

_EXPORTED = {"forward", "p_value", "class_log_prob"}


def like_input(result: Tensor, given: Any) -> Any:
    """scikit-learn's verbs answer a tensor with a tensor, and anything else with NumPy."""
    return result if isinstance(given, Tensor) else result.numpy(force=True)


def column_labels(facts: dict[str, Any]) -> list[Any] | None:
    """The labels of the table that those facts describe, for ``by_label``."""
    return facts["_feature_names"] or facts["_other_labels"]


def _label_facts(labels: list[Any] | None) -> dict[str, Any]:
    text = labels is not None and all(isinstance(label, str) for label in labels)
    return {"_feature_names": labels if text else None, "_other_labels": None if text else labels}


class Estimator(Saved):
    """Subclasses name their state, and give ``fit`` and ``forward``."""

    _COMMON_FACTS = ("n_features_in_", "_feature_names", "_other_labels", "_categories", "_flat")
    _if_absent: ClassVar[dict[str, Any]] = {"_other_labels": None, "_categories": None}
    _checks_own_values: ClassVar[bool] = False  # finds NaN in passing, more cheaply

    _feature_names: list[str] | None  # the columns' labels, if all are text
    _other_labels: list[Any] | None = None  # and if not
    _categories: Categories | None = None
    _flat: bool  # fitted on (N,), so it scores elementwise

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # A user's subclass is traced down to the package's own verbs.
        if cls.__module__.startswith("torchdensity."):
            for verb in _EXPORTED & vars(cls).keys():
                setattr(cls, verb, exportable(vars(cls)[verb]))

    @property
    def feature_names_in_(self) -> np.ndarray:
        """The column names of the table given to ``fit``, if it had any."""
        if self._feature_names is None:
            raise AttributeError("feature_names_in_")
        return np.array(self._feature_names, dtype=object)

    @property
    def categories_(self) -> dict[int, list[Any]]:
        """The categories of each categorical column, by the column's position.

        In ``data_``, samples and tensors, text is its position in that list; numbers are themselves.
        """
        self._require_fitted()
        return {axis: list(known) for axis, known in enumerate(self._categories or ()) if known}

    def _training_points(
        self, X: Any, appending: bool = False, *, categorical: Any = (), numbers_stay: bool = False
    ) -> tuple[Tensor, dict[str, Any]]:
        """Checked (N, D) points, which may share memory with ``X``, and the facts about them.

        ``categorical`` and ``numbers_stay`` are as for ``find_categories``. When ``appending``, the
        columns are those of the first fit, and new categories follow the old.
        """
        table = None
        if not isinstance(X, ARRAYS):
            X = self._by_name(X, "X") if appending else as_table(X, "X") or X
            table = X if isinstance(X, Table) else None
        if 0 < len(shape := X.shape if isinstance(X, ARRAYS) else shape_of(X)) < 3:
            check_size(shape[0], shape[1] if len(shape) == 2 else 1, "X")
        categories = self._categories if appending else None
        if categories is not None:
            X, categories = read_categories(X, "X", categories, len(shape) == 1)
        elif not appending and not (type(categorical) is tuple and not categorical):
            X, categories = find_categories(X, "X", categorical, numbers_stay)
        points = as_float_tensor(
            X, "X", self._placement.device if self._moved or appending else None
        )
        if points.requires_grad:
            points = points.detach()
        if flat := points.ndim == 1:
            points = points.unsqueeze(1)
        elif points.ndim != 2:
            raise ValueError(f"X must have shape (N, D) or (N,), got {tuple(points.shape)}")
        count, features = points.shape
        if count == 0:
            raise ValueError("X is empty; it needs at least one row")
        check_size(count, features, "X")
        if appending:
            self._check_features(features, "X")
            facts = {name: getattr(self, name) for name in Estimator._COMMON_FACTS}
        else:
            labels = None if table is None else table.labels
            facts = {"n_features_in_": features, "_flat": flat, **_label_facts(labels)}
        if not self._checks_own_values:
            check_points(points, "X", column_labels(facts))
        facts["_categories"] = categories
        return points.double() if self._placement.dtype == torch.float64 else points, facts

    def _facts_of_axes(self, axes: list[int]) -> dict[str, Any]:
        """The labels and categories that a model of only those columns should commit."""
        labels, categories = column_labels(self.__dict__), self._categories
        kept = categories and [categories[d] for d in axes]
        facts = _label_facts(labels and [labels[d] for d in axes])
        return facts | {"_categories": kept if kept and any(kept) else None}

    def _may_round(self, name: str, tensor: Tensor, dtype: torch.dtype) -> bool:
        # A rounded category would be another one.
        exact = all(is_held(known, dtype) for known in self._categories or () if known)
        return exact and super()._may_round(name, tensor, dtype)

    def _by_name(self, table: Any, name: str) -> Any:
        """A table's columns, or a labelled row's values, in the order of ``fit``."""
        return by_label(table, self._feature_names or self._other_labels, name)

    def _check_features(self, count: int, name: str) -> None:
        if count != self.n_features_in_:
            raise ValueError(
                f"{name} has {count} features, but {type(self).__name__} is expecting "
                f"{self.n_features_in_} features as input"
            )

    def _query_points(self, X: Any, name: str = "X") -> tuple[Tensor, tuple[int, ...]]:
        """Queries as (M, D) on the model's device, and the shape that their scores should take."""
        self._require_fitted()
        features = self.n_features_in_
        if not isinstance(X, ARRAYS):
            X = self._by_name(X, name)
        elif X.ndim == 2 and not self._flat and self._categories is None:
            count, given = X.shape
            if type(count) is int and count <= MAX_POINTS and given == features:
                return as_float_tensor(X, name, self._placement.device), (count,)
        if torch.jit.is_tracing():  # type: ignore[attr-defined]
            raise RuntimeError("a trace would freeze the model's choices; use torch.export")
        if shape := self._score_shape(shape_of(X), name, check=False):
            check_size(math.prod(shape), 1, name)
        numeric = isinstance(X, Tensor) or (isinstance(X, np.ndarray) and X.dtype.kind in "fiub")
        if self._categories is not None and not numeric:
            X, _ = read_categories(X, name, self._categories, features == 1)
        query = as_float_tensor(X, name, self._placement.device)
        shape = self._score_shape(tuple(query.shape), name)
        return query.reshape(-1, features), shape

    def _score_shape(
        self, shape: tuple[int, ...], name: str, check: bool = True
    ) -> tuple[int, ...]:
        if self._flat or (self.n_features_in_ == 1 and len(shape) < 2):
            return shape
        if check or shape:
            self._check_features(shape[-1] if shape else 1, name)
        return shape[:-1]

    def _as_query(self, points: Tensor) -> Tensor:
        """What ``_query_points`` gave, in the shape to pass it again."""
        return points[:, 0] if self._flat else points

    def _answer_shape(self) -> tuple[int, ...]:
        """Of what ``forward`` gives for one query."""
        return ()

    def _result_like(self, verb: str, X: Tensor, **others: Tensor) -> Tensor:
        """An empty tensor like the verb's result, which ``torch.export`` must know beforehand."""
        query = as_float_tensor(X, "X", self._placement.device)
        shape = self._score_shape(tuple(query.shape), "X")
        dtype = torch.promote_types(query.dtype, getattr(self, self._rounded[0]).dtype)
        return query.new_empty(
            (*shape, *(() if verb == "p_value" else self._answer_shape())), dtype=dtype
        )
