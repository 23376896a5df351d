"""The verbs that every density estimator shares."""

from typing import Any

import torch
from torch import Tensor

from torchdensity._runtime.arguments import check_count, per_point, row_indices
from torchdensity._runtime.tensors import check_weights
from torchdensity.estimators.base import Estimator, like_input
from torchdensity.estimators.calibration import Calibrated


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

    def score(self, X: Any, y: Any = None, sample_weight: Any = None) -> float:
        """The total log-likelihood of ``X``, each row's multiplied by its weight."""
        with torch.no_grad():
            scores = self(X).cpu().double().reshape(-1, 1)
        weights = sample_weights(sample_weight, scores, allow_all_zero=True)
        if weights is None:
            return float(scores.sum())
        return float(scores[weights > 0, 0] @ weights[weights > 0])

    def _as_samples(self, points: Tensor, shape: torch.Size) -> Tensor:
        return points.reshape(shape if self._flat else (*shape, self.n_features_in_))


class CalibratedDensity(DensityEstimator, Calibrated):
    """A density that keeps its data, so that its held-out scores can rank a query's."""

    def loo_log_prob(self) -> Tensor:
        raise NotImplementedError
