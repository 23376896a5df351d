"""Kernel regression: the local mean of y, or a local line through it."""

from typing import Any, Self

import torch
from torch import Tensor

from torchdensity._model.bandwidth import Bandwidth
from torchdensity._model.regression import Regression, check_moments, design_for
from torchdensity._runtime.arguments import check_choice, check_count, nan_if_no_such_row
from torchdensity._runtime.tensors import cast, widest_float
from torchdensity._selection.prediction.holding_out import make_sample, spread_of
from torchdensity._selection.prediction.widths import regression_widths
from torchdensity.estimators.base import fitting
from torchdensity.estimators.density import excluded_rows, sample_weights
from torchdensity.estimators.predictor import Predictor, smoother_for
from torchdensity.estimators.stretchable import Stretchable


class KernelRegressor(Stretchable, Predictor):
    """Predict y by a Gaussian-weighted mean of nearby rows, or by a line fitted to them.

    m(x) = sum_n w_n k((x - x_n) / h) y_n / sum_n w_n k((x - x_n) / h)

    Args:
        bandwidth: "loo" learns one for each column, for the least leave-one-out squared error; a
            useless column gets a very wide one. Or a number, or one for each column, where a
            categorical column's is its smoothing. Smoothings that are not given are learned.
        degree: 0 for the local mean (Nadaraya and Watson's), 1 for the local line, which has less
            bias at the edges and costs about D^2 / 2 numbers for each row.
        trainable: let an optimiser stretch each column's bandwidth, through ``log_stretch``.
        categorical: the columns that hold categories; by default a table's text, boolean and
            categorical columns.

    A far query gets the mean of the nearest rows. An unseen category is as far from every row.

    >>> KernelRegressor(1.0).fit([1.0, 3.0], [4.0, 8.0]).predict([2.0])
    array([6.])
    """

    _estimator_kind = "regressor"
    _facts = (*Predictor._facts, "_degree")

    degree: int
    _degree: int

    def __init__(
        self,
        bandwidth: Any = "loo",
        degree: int = 0,
        trainable: bool = False,
        categorical: Any = None,
    ) -> None:
        super().__init__(
            bandwidth=bandwidth, degree=degree, trainable=trainable, categorical=categorical
        )

    @fitting
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Copy X (N, D) and y (N,) or (N, Y), and resolve the bandwidth."""
        if (degree := check_count(self.degree, "degree", least=0)) > 1:
            raise ValueError(f"degree must be 0 (local constant) or 1 (local linear), got {degree}")
        if self.bandwidth is None or isinstance(self.bandwidth, str):
            check_choice(self.bandwidth, ("loo", "auto"), "bandwidth, as a rule,")
        state, columns, widths = self._training_state(X, y, sample_weight)
        rows, converged = columns.split(state["data_"]), True
        check_moments(len(rows.numbers), rows.numbers.shape[1], state["targets_"].shape[1], degree)
        if widths.isnan().any():
            sample = make_sample(rows, state["targets_"], state["weights_"], columns.sizes)
            best = regression_widths(sample, degree, widths)
            widths, converged = best.widths, self._settled(best)
        self._commit(widths.device, _widths=widths, _degree=degree, converged_=converged, **state)
        self._start_training()
        return self

    def _stretched(self, widths: Tensor, log_stretch: Tensor) -> Tensor:
        return Bandwidth("diagonal", widths).stretched(log_stretch).factor

    def _regression(self, dtype: torch.dtype) -> Regression:
        # A line comes from differences of moments, which need every digit.
        dtype = widest_float(self.data_.device) if self._degree else dtype

        def build(reused: bool) -> Regression:
            rows = self._columns().split(cast(self.data_, self._dtype_for())).to(dtype)
            smoother = smoother_for(rows, self._current_widths(), self.weights_, dtype, reused)
            return Regression(
                smoother, design_for(rows.numbers, cast(self.targets_, dtype), self._degree)
            )

        regression: Regression = self._cached(dtype, build)
        return regression

    def forward(self, X: Any, exclude: Any = None) -> Tensor:
        """Predictions, (..., D) -> (...) or (..., Y), keeping the graph. A row with NaN gives NaN.

        ``exclude`` names a training row to leave out of each, as a loss on training rows needs.
        """
        query, shape = self._query_points(X)
        dtype = self._dtype_for(query)
        regression, rows = self._regression(dtype), excluded_rows(exclude, shape, self.data_)
        means = regression(self._columns().split(query).to(regression.smoother.dtype), rows)
        means = cast(means, dtype).reshape((*shape, *self._answer_shape()))
        return nan_if_no_such_row(means, exclude, len(self.data_), means.ndim - len(shape))

    def _means(self, X: Any) -> Tensor:
        means: Tensor = self(X)
        return means

    def _result_like(self, verb: str, X: Tensor, **others: Tensor) -> Tensor:
        like = super()._result_like(verb, X, **others)
        return like.to(self._dtype_for(like))

    def loo_predict(self) -> Tensor:
        """Each training row's prediction from all the others, keeping the graph."""
        self._require_fitted()
        rows = torch.arange(len(self.data_), device=self.data_.device)
        predictions: Tensor = self(self._as_query(self.data_), rows)
        return predictions

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """R^2, the share of y's variance that is predicted, averaged over the outputs."""
        predicted = torch.as_tensor(self.predict(X), device="cpu").double()
        predicted = predicted.reshape(-1, self.targets_.shape[1])
        targets = self._read_targets(y).detach().cpu().double()
        if targets.numel() != predicted.numel():
            raise ValueError(f"y must have a row for each of the {len(predicted)} rows of X")
        targets, weights = (
            targets.reshape(predicted.shape),
            sample_weights(sample_weight, predicted),
        )
        weights = torch.ones_like(predicted[:, 0]) if weights is None else weights
        errors = weights @ (predicted - targets).square() / weights.sum()
        variances = spread_of(targets, weights)[1].square()
        return float(torch.where(variances > 0, 1 - errors / variances, errors == 0).mean())
