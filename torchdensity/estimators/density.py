"""The verbs that every density estimator shares."""

import math
import warnings
from typing import Any

import torch
from torch import Tensor

from torchdensity._runtime.arguments import check_count, per_point, row_indices
from torchdensity._runtime.tensors import cast, check_weights, in_ascending_order, widest_float
from torchdensity.estimators.base import Estimator, like_input
from torchdensity.estimators.row_index import RowIndex


def sample_weights(values: Any, points: Tensor, allow_all_zero: bool = False) -> Tensor | None:
    weights = one_per_row(values, "sample_weight", points)
    if weights is not None:
        check_weights(weights, "sample_weight", allow_all_zero)
    return weights


def one_per_row(values: Any, name: str, points: Tensor) -> Tensor | None:
    tensor = per_point(values, name, points)
    if tensor is not None and tensor.ndim != 1:
        raise ValueError(f"{name} must have shape ({len(points)},), got {tuple(tensor.shape)}")
    return None if tensor is None else tensor.detach()


def excluded_rows(exclude: Any, shape: tuple[int, ...], data: Tensor) -> Tensor | None:
    """The row of ``data`` to leave out for each query, flattened."""
    if exclude is None:
        return None
    rows = row_indices(exclude, len(data), "exclude", data.device)
    if rows.ndim and tuple(rows.shape) != shape:
        raise ValueError(
            f"exclude must have one row number per query, shape {shape}, got {tuple(rows.shape)}"
        )
    return rows.expand(shape).reshape(-1)


def sample_shape(n: Any) -> torch.Size:
    sizes = n if isinstance(n, tuple | list) else (n,)
    return torch.Size(check_count(size, "the number of samples", least=0) for size in sizes)


class DensityEstimator(Estimator):
    """Subclasses give ``forward``: log densities, (..., D) -> (...)."""

    def log_prob(self, X: Any) -> Tensor:
        """Log densities, (..., D) -> (...), keeping the autograd graph."""
        result: Tensor = self(X)
        return result

    def score_samples(self, X: Any) -> Any:
        """Log densities without gradients; NumPy unless ``X`` is a tensor."""
        with torch.no_grad():
            return like_input(self(X), X)

    def score(self, X: Any, y: Any = None) -> float:
        """The total log-likelihood of ``X``."""
        with torch.no_grad():
            return float(self(X).cpu().sum(dtype=torch.float64))

    def _as_samples(self, points: Tensor, shape: torch.Size) -> Tensor:
        return points.reshape(shape if self._flat else (*shape, self.n_features_in_))


class CalibratedDensity(DensityEstimator):
    """A density that keeps its data, so that its leave-one-out scores can rank a query's."""

    data_: Tensor

    def loo_log_prob(self) -> Tensor:
        raise NotImplementedError

    def _as_points(self, query: Tensor) -> Tensor:
        """(M, features) queries in the space of ``data_``."""
        return query

    def p_value(self, X: Any) -> Any:
        """The chance that a fresh point from the data's source scores this low or lower.

        A query equal to a training row is scored without it, so ``fit(X).p_value(X)`` finds the
        outliers in X. It is never under 1 / (N + 1). NumPy unless ``X`` is a tensor.
        """
        with torch.no_grad():
            query, shape = self._query_points(X)
            index, held_out, ranked, shares = self._cached("calibration", self._calibration)
            dtype = torch.promote_types(query.dtype, held_out.dtype)
            rows = index.find(self._as_points(query))
            scores, fresh = held_out[rows].to(dtype), rows < 0
            scores[fresh] = self(query[fresh, 0] if self._flat else query[fresh]).to(dtype)
            rank = torch.searchsorted(ranked.to(dtype), scores, right=True)
            values = torch.where(scores.isnan(), scores, shares[rank].to(dtype))
            return like_input(values.reshape(shape), X)

    def _calibration(self, _: bool) -> tuple[RowIndex, Tensor, Tensor, Tensor]:
        scores, weights = self.loo_log_prob(), getattr(self, "weights_", None)
        if (unreached := float((scores == -math.inf).float().mean())) > 0.01:
            warnings.warn(
                f"{unreached:.0%} of the rows lie beyond every other row's kernel, so no p-value can "
                "be smaller than that; use the gaussian kernel or a wider bandwidth",
                stacklevel=7,
            )
        ranked = in_ascending_order(scores)
        weights = torch.ones_like(scores) if weights is None else weights[scores.argsort()]
        weights = weights.to(widest_float(scores.device))
        # The query counts as one more point, of the weight that a draw from the data would have.
        own = (weights / weights.sum()) @ weights
        cumulative = torch.cat([own[None], weights]).cumsum(0)
        data = cast(self.data_, scores.dtype)
        return RowIndex(data), scores, ranked, cumulative / cumulative[-1]
