"""The density of some columns given the others."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from torchdensity._model.categories import Columns, Rows
from torchdensity._model.conditional import CENTRING_RIDGE, Conditional, Hedge
from torchdensity._model.regression import Regression, design_for
from torchdensity._runtime.arguments import Batch, as_generator, check_choice
from torchdensity._runtime.tensors import as_float_tensor, cast, widest_float
from torchdensity._selection.prediction.holding_out import make_sample
from torchdensity._selection.prediction.widths import choose_conditional
from torchdensity.estimators.base import fitting
from torchdensity.estimators.density import sample_shape, sample_weights
from torchdensity.estimators.predictor import Predictor, read_widths, smoother_for


class ConditionalKernelDensity(Predictor):
    """p(y | x), as Gaussian kernels on the rows' y, weighted by how near each row's x is.

    p(y | x) = sum_n w_n k_h(x - x_n) k_g(y - c_n(x)) / sum_n w_n k_h(x - x_n)

    A plain kernel sits at c_n = y_n, so a trend in y widens the density. A centred one sits at
    y_n + m(x) - m(x_n), where m is a local linear fit.

    Args:
        bandwidth: h. "auto" learns every bandwidth for the greatest leave-one-out likelihood, and
            centres the kernels unless plain ones do better. "loo" keeps them plain. So does a number,
            or one for each column of X, where a categorical column's is its smoothing.
        y_bandwidth: g, a number or one for each column of y; None learns it. Given, it keeps the
            kernels plain.
        categorical: the columns of X that hold categories; by default a table's text, boolean and
            categorical columns.

    >>> model = ConditionalKernelDensity(1.0, 0.5).fit([1.0, 3.0], [4.0, 8.0])
    >>> model.quantile([2.0], [0.25, 0.75]).round(decimals=3).tolist()
    [[4.0, 8.0]]
    """

    _tensors = (*Predictor._tensors, "_y_widths", "_trend_widths", "_residuals", "_hedge")
    _facts = (*Predictor._facts, "_trend_degree")

    y_bandwidth: Any
    _y_widths: Tensor
    _trend_widths: Tensor | None
    _residuals: Tensor | None  # each row's y, less what the other rows predict for it
    _hedge: list[Tensor] | None
    _trend_degree: int

    def __init__(
        self, bandwidth: Any = "auto", y_bandwidth: Any = None, categorical: Any = None
    ) -> None:
        super().__init__(bandwidth=bandwidth, y_bandwidth=y_bandwidth, categorical=categorical)

    @fitting
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Copy X (N, D) and y (N,) or (N, Y), and resolve the bandwidths."""
        if self.bandwidth is None or isinstance(self.bandwidth, str):
            check_choice(self.bandwidth, ("auto", "loo"), "bandwidth, as a rule,")
        if isinstance(self.y_bandwidth, str):
            raise TypeError(
                f"y_bandwidth must be numbers, or None to learn it, got {self.y_bandwidth!r}"
            )
        state, columns, widths = self._training_state(X, y, sample_weight)
        targets, weights, rows = state["targets_"], state["weights_"], columns.split(state["data_"])
        outputs, labels = targets.shape[1], state["_target_labels"]
        y_widths = read_widths(
            self.y_bandwidth, Columns(None, outputs), labels, targets, "y_bandwidth"
        )
        widths = torch.cat([widths, y_widths])
        state |= {"_trend_widths": None, "_residuals": None, "_trend_degree": 0, "converged_": True}
        state["_hedge"] = None
        if widths.isnan().any():
            may_centre = isinstance(self.bandwidth, str) and self.bandwidth == "auto"
            may_centre &= self.y_bandwidth is None
            sample = make_sample(rows, targets, weights, columns.sizes)
            best, trend, degree = choose_conditional(sample, widths, may_centre)
            widths = best.widths
            state |= {
                "_trend_widths": trend,
                "_trend_degree": degree,
                "converged_": self._settled(best),
            }
            if trend is not None:
                rows, everyone = (
                    rows.to(trend.dtype),
                    torch.arange(len(targets), device=trend.device),
                )
                fitted = _trend(rows, targets, weights, trend, degree, False)(rows, everyone)
                state["_residuals"] = targets - fitted
            if may_centre:
                given = smoother_for(
                    rows.to(widths.dtype), widths[:-outputs], weights, widths.dtype, False
                )
                wide = cast(targets, widths.dtype)
                residuals = wide if trend is None else state["_residuals"]
                state["_hedge"] = list(Hedge.of(given, residuals, wide, widths[-outputs:]))
        x_widths, y_widths = widths[:-outputs].clone(), widths[-outputs:].clone()
        self._commit(widths.device, _widths=x_widths, _y_widths=y_widths, **state)
        return self

    @property
    def y_bandwidth_(self) -> Tensor:
        """(Y,): the kernels' width along each column of y."""
        self._require_fitted()
        return self._y_widths.to(self._dtype_for(), copy=True)

    @property
    def trend_bandwidth_(self) -> Tensor | None:
        """(D,): the bandwidths of the fit that centres the kernels; None if they are plain."""
        self._require_fitted()
        return None if self._trend_widths is None else self._by_column(self._trend_widths)

    def _conditional(self) -> Conditional:
        """In the widest type: a log density is the difference of two log sums that may be large."""

        def build(reused: bool) -> Conditional:
            wide, weights = widest_float(self.data_.device), self.weights_
            rows = self._columns().split(cast(self.data_, self._dtype_for())).to(wide)
            given = smoother_for(rows, self._widths, weights, wide, reused)
            hedge = None if self._hedge is None else Hedge(*self._hedge)
            if self._trend_widths is None or self._residuals is None:
                return Conditional(given, cast(self.targets_, wide), self._y_widths, None, hedge)
            trend = _trend(
                rows, self.targets_, weights, self._trend_widths, self._trend_degree, reused
            )
            return Conditional(given, self._residuals, self._y_widths, trend, hedge)

        conditional: Conditional = self._cached("conditional", build)
        return conditional

    def _given(self, X: Any) -> tuple[Rows, tuple[int, ...], torch.dtype]:
        query, shape = self._query_points(X)
        rows = self._columns().split(query).to(widest_float(query.device))
        return rows, shape, self._dtype_for(query)

    def _paired(
        self, y: Any, shape: tuple[int, ...]
    ) -> tuple[Tensor, Tensor | None, tuple[int, ...]]:
        """y as (P, Y), the row of X that each meets if they differ in shape, and the result's shape."""
        targets = self._read_targets(y)
        own = tuple(targets.shape[:-1])
        if own == shape:
            return targets.reshape(-1, targets.shape[-1]), None, shape
        if len(shape) == 1 and shape[0] > 1 and own == (*shape, 1):
            raise ValueError(
                f"y has shape {own} beside {shape[0]} rows of X: flatten it to pair them, "
                f"or expand it to {shape * 2} for every combination"
            )
        rows = torch.arange(math.prod(shape), device=targets.device).reshape(shape)
        both = Batch(targets[..., None, :], (rows, 0)).shape
        outputs = targets.shape[-1]
        return (
            targets.expand(*both, outputs).reshape(-1, outputs),
            rows.expand(both).reshape(-1),
            both,
        )

    def forward(self, y: Any, X: Any) -> Tensor:
        """log p(y | X), differentiable in both. Their leading axes broadcast; NaN scores NaN."""
        rows, shape, dtype = self._given(X)
        targets, which, shape = self._paired(y, shape)
        scores = self._conditional().log_prob(cast(targets, rows.numbers.dtype), rows, which)
        return cast(scores, torch.promote_types(dtype, targets.dtype)).reshape(shape)

    def _result_like(self, verb: str, X: Tensor, **others: Tensor) -> Tensor:
        _, shape, dtype = self._given(X)
        targets, _, shape = self._paired(others["y"], shape)
        return targets.new_empty(shape, dtype=torch.promote_types(dtype, targets.dtype))

    def log_prob(self, y: Any, X: Any) -> Tensor:
        """log p(y | X), keeping the graph. Leading axes broadcast, so one x may meet a grid of y."""
        scores: Tensor = self(y, X)
        return scores

    def score(self, X: Any, y: Any, sample_weight: Any = None) -> float:
        """The total log-likelihood of y given X."""
        with torch.no_grad():
            (rows, shape, _), targets = self._given(X), self._read_targets(y)
            if targets.numel() != math.prod(shape) * self.targets_.shape[1]:
                raise ValueError(f"y must have a row for each of the {math.prod(shape)} rows of X")
            targets = cast(targets.reshape(-1, self.targets_.shape[1]), rows.numbers.dtype)
            scores = self._conditional().log_prob(targets, rows)
            weights = sample_weights(sample_weight, targets)
            return float((scores if weights is None else (scores * weights)[weights > 0]).sum())

    def mean(self, X: Any) -> Tensor:
        """The expected y, (..., D) -> (...) or (..., Y), keeping the graph."""
        rows, shape, dtype = self._given(X)
        return cast(self._conditional().mean(rows), dtype).reshape((*shape, *self._answer_shape()))

    _means = mean

    def _require_one_column(self, verb: str) -> None:
        self._require_fitted()
        if (outputs := self.targets_.shape[1]) > 1:
            raise ValueError(
                f"{verb} needs one column of y, but it has {outputs}; fit one, or use sample"
            )

    def quantile(self, X: Any, q: Any) -> Tensor:
        """The values that y stays under with probabilities ``q``: (..., D) and (Q,) -> (..., Q)."""
        self._require_one_column("quantile")
        rows, shape, dtype = self._given(X)
        levels = cast(as_float_tensor(q, "q", rows.numbers.device), rows.numbers.dtype)
        if not ((levels >= 0) & (levels <= 1)).all():
            raise ValueError(f"q must lie from 0 to 1, got {q!r}")
        each = levels.reshape(1, -1, 1).expand(len(rows.numbers), -1, 1)
        return cast(self._conditional().quantiles(each, rows), dtype).reshape(
            (*shape, *levels.shape)
        )

    def cdf(self, y: Any, X: Any) -> Tensor:
        """The probability of at most ``y``, given X. Leading axes broadcast."""
        self._require_one_column("cdf")
        rows, shape, dtype = self._given(X)
        targets, which, shape = self._paired(y, shape)
        dtype, targets = (
            torch.promote_types(dtype, targets.dtype),
            cast(targets, rows.numbers.dtype),
        )
        if which is None or not len(which):
            rows = rows if which is None else rows.take(which)
            return cast(self._conditional().cdf(targets, rows), dtype).reshape(shape)
        order = which.argsort(stable=True)
        shares = self._conditional().cdf(targets[order].reshape(len(rows.numbers), -1), rows)
        return cast(shares.flatten()[order.argsort()], dtype).reshape(shape)

    def sample(
        self, X: Any, n: Any = 1, generator: Any = None, *, random_state: Any = None
    ) -> Tensor:
        """``n`` draws for each row of X: (..., n), or (..., n, Y)."""
        with torch.no_grad():
            (rows, shape, dtype), size = self._given(X), sample_shape(n)
            source = as_generator(generator, rows.numbers.device, random_state)
            draws = self._conditional().draw(rows, size.numel(), source)
            return cast(draws, dtype).reshape((*shape, *size, *self._answer_shape()))

    def rsample(
        self, X: Any, n: Any = 1, generator: Any = None, *, random_state: Any = None
    ) -> Tensor:
        """Like :meth:`sample`, but as quantiles at random levels: slower, and differentiable in X."""
        (rows, shape, dtype), size = self._given(X), sample_shape(n)
        levels = rows.numbers.new_empty(len(rows.numbers), size.numel(), self.targets_.shape[1])
        levels.uniform_(generator=as_generator(generator, levels.device, random_state))
        draws = self._conditional().quantiles(levels.clamp_min_(1e-12), rows)
        return cast(draws, dtype).reshape((*shape, *size, *self._answer_shape()))


def _trend(
    rows: Rows, targets: Tensor, weights: Tensor | None, widths: Tensor, degree: int, reused: bool
) -> Regression:
    dtype = rows.numbers.dtype
    design = design_for(rows.numbers, cast(targets, dtype), degree)
    return Regression(smoother_for(rows, widths, weights, dtype, reused), design, CENTRING_RIDGE)
