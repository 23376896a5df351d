"""What the regressor and the conditional density share: numeric targets, and a width for each column."""

import math
import warnings
from typing import Any, ClassVar

import torch
from torch import Tensor

from torchdensity._model.categories import Columns, Rows
from torchdensity._model.regression import Smoother
from torchdensity._model.smoothing import relative_log_weights
from torchdensity._runtime.arrays import NotNumbersError
from torchdensity._runtime.progress import ConvergenceWarning
from torchdensity._runtime.tables import as_table, by_label
from torchdensity._runtime.tensors import as_float_tensor, cast, check_points, widest_float
from torchdensity._runtime.upstream import is_transformed
from torchdensity._selection.prediction.holding_out import Climbed
from torchdensity.estimators.base import Estimator, column_labels, like_input
from torchdensity.estimators.density import sample_weights


def read_widths(
    bandwidth: Any,
    columns: Columns,
    labels: list[Any] | None,
    data: Tensor,
    name: str = "bandwidth",
) -> Tensor:
    """The numeric columns' widths, then the categorical ones' penalties to the -1/2; NaN to learn."""
    numeric, wide = max(len(columns.numeric), 1), widest_float(data.device)
    widths = data.new_full((numeric + len(columns.sizes),), math.nan, dtype=wide)
    widths[len(columns.numeric) : numeric] = 1.0
    if bandwidth is None or isinstance(bandwidth, str):
        return widths
    if isinstance(bandwidth, bool | torch.nn.Parameter):
        raise TypeError(f"{name} must be plain numbers, got a {type(bandwidth).__name__}")
    given = as_float_tensor(by_label(bandwidth, labels, name), name, data.device).detach().to(wide)
    if given.shape not in ((), (columns.count,), (len(columns.numeric),)):
        raise ValueError(
            f"{name} must be one number, or one for each of the {columns.count} columns, "
            f"got shape {tuple(given.shape)}"
        )
    if given.shape == (columns.count,) or not columns.numeric:
        given = given.expand(columns.count)
        widths[numeric:] = columns.penalties(given[columns.categorical]).rsqrt()
        given = given[columns.numeric]
    largest = torch.finfo(data.dtype).max
    if not ((given > 1 / largest) & (given < largest)).all():
        raise ValueError(f"{name} must be positive and finite in {data.dtype}, got {bandwidth!r}")
    widths[: len(columns.numeric)] = given
    return widths


class Predictor(Estimator):
    """Fitted on rows X and numeric targets y."""

    _tensors: ClassVar[tuple[str, ...]] = ("data_", "targets_", "weights_", "_widths")
    _facts: ClassVar[tuple[str, ...]] = ("_target_labels", "_flat_target", "converged_")
    _rounded = ("data_", "targets_")

    bandwidth: Any
    categorical: Any
    data_: Tensor
    targets_: Tensor  # (N, Y)
    weights_: Tensor | None
    converged_: bool
    _widths: Tensor
    _target_labels: list[Any] | None
    _flat_target: bool

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.target_tags.required = tags.target_tags.multi_output = True
        return tags

    @property
    def target_names_in_(self) -> list[Any] | None:
        """The labels of y's columns, if it was a table or a named Series."""
        self._require_fitted()
        return self._target_labels

    @property
    def bandwidth_(self) -> Tensor:
        """(D,): each numeric column's width in data units, and each categorical column's smoothing."""
        self._require_fitted()
        return self._by_column(self._current_widths())

    def _current_widths(self) -> Tensor:
        return self._widths

    def _by_column(self, widths: Tensor) -> Tensor:
        columns = self._columns()
        smoothing = columns.smoothing(widths[len(widths) - len(columns.sizes) :] ** -2)
        return cast(columns.merged(widths, smoothing), self._dtype_for(self.data_))

    def _columns(self) -> Columns:
        return Columns(self._categories, self.n_features_in_)

    def _dtype_for(self, *queries: Tensor) -> torch.dtype:
        double = torch.float64 in (x.dtype for x in (self.data_, self.targets_, *queries))
        return torch.float64 if double else torch.float32

    def _training_state(
        self, X: Any, y: Any, sample_weight: Any
    ) -> tuple[dict[str, Any], Columns, Tensor]:
        """The copied data with its facts, its columns, and the widths that ``bandwidth`` fixes."""
        stay = not isinstance(self.bandwidth, str)
        data, facts = self._training_points(X, categorical=self.categorical, numbers_stay=stay)
        if y is None:
            raise ValueError(
                f"{type(self).__name__} requires y to be passed, but the target y is None"
            )
        table, name = as_table(y, "y"), getattr(y, "name", None)
        try:
            targets = as_float_tensor(y if table is None else table, "y", data.device).detach()
        except NotNumbersError as error:
            raise NotNumbersError(
                f"{error}. To predict labels, use KernelDensityClassifier"
            ) from None
        if targets.ndim not in (1, 2) or len(targets) != len(data) or targets.numel() == 0:
            raise ValueError(
                f"y must have shape ({len(data)},) or ({len(data)}, Y), a row for each row of X, "
                f"got {tuple(targets.shape)}"
            )
        named = [name] if isinstance(name, str) and name else None
        facts |= {
            "_target_labels": table.labels if table else named,
            "_flat_target": targets.ndim == 1,
        }
        targets = targets.reshape(len(data), -1)
        check_points(targets, "y", facts["_target_labels"])
        tensors = {
            "data_": data,
            "targets_": targets,
            "weights_": sample_weights(sample_weight, data),
        }
        for key, tensor in tensors.items():
            facts[key] = (
                None if tensor is None else tensor.clone(memory_format=torch.contiguous_format)
            )
        columns = Columns(facts["_categories"], data.shape[1])
        return facts, columns, read_widths(self.bandwidth, columns, column_labels(facts), data)

    def _settled(self, best: Climbed) -> bool:
        if not best.converged:
            message = "the bandwidths had not settled at the step limit"
            warnings.warn(message, ConvergenceWarning, stacklevel=4)
        return best.converged

    def _read_targets(self, y: Any) -> Tensor:
        """As (..., Y), for the targets' values at some queries."""
        labels, outputs = self._target_labels, self.targets_.shape[1]
        table = as_table(y, "y")
        if table is not None or outputs > 1:
            y = by_label(y, labels, "y")
        targets = as_float_tensor(y, "y", self._placement.device)
        if table is None and (self._flat_target or (outputs == 1 and targets.ndim < 2)):
            return targets[..., None]
        if targets.shape[-1:] != (outputs,):
            raise ValueError(
                f"y has shape {tuple(targets.shape)}, but the model has {outputs} outputs"
            )
        return targets

    def _answer_shape(self) -> tuple[int, ...]:
        return () if self._flat_target else (self.targets_.shape[1],)

    def _means(self, X: Any) -> Tensor:
        raise NotImplementedError

    def predict(self, X: Any) -> Any:
        """The expected y, without gradients; NumPy unless ``X`` is a tensor. NaN in ``X`` raises."""
        with torch.no_grad():
            query, shape = self._query_points(X)
            if query.is_cpu and not is_transformed():
                check_points(query, "X", column_labels(self.__dict__))
            means = self._means(self._as_query(query))
            return like_input(means.reshape((*shape, *self._answer_shape())), X)


def smoother_for(
    rows: Rows, widths: Tensor, weights: Tensor | None, dtype: torch.dtype, reused: bool
) -> Smoother:
    dim = rows.numbers.shape[1]
    log_weights = None if weights is None else relative_log_weights(weights, dtype)
    return Smoother(rows.to(dtype), widths[:dim], widths[dim:] ** -2, log_weights, reused=reused)
