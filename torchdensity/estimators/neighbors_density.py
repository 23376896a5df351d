"""The nearest-neighbour density estimate."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from torchdensity._model.balls import count_rows, log_volume_within
from torchdensity._runtime.arguments import nan_if_no_such_row
from torchdensity._runtime.tensors import widest_float
from torchdensity.estimators.base import fitting
from torchdensity.estimators.density import CalibratedDensity
from torchdensity.estimators.growth import Appender
from torchdensity.estimators.neighbors import NeighborsEstimator


class KNeighborsDensity(NeighborsEstimator, CalibratedDensity):
    """p(x) = K / (N V), with V the volume of the ball that reaches the K-th neighbour.

    It does not integrate to 1.

    Args:
        metric: "minkowski" for (sum |q - x|^p)^(1/p), which by default is "euclidean";
            "manhattan"; "chebyshev"; or "cosine", where V is the area of a cap of the unit sphere.
        max_rows: keep only this many of the newest rows, and number them from 0.

    >>> KNeighborsDensity(2).fit([0, 1, 3, 7])(1.5).exp()
    tensor(0.1667, dtype=torch.float64)
    """

    _tensors = ("data_",)

    def __init__(
        self,
        n_neighbors: int = 10,
        metric: str = "minkowski",
        *,
        p: float = 2,
        max_rows: int | None = None,
        **ignored: Any,
    ) -> None:
        super().__init__(ignored, n_neighbors=n_neighbors, metric=metric, p=p, max_rows=max_rows)

    @fitting
    def fit(self, X: Any, y: Any = None) -> Self:
        """Copy (N, D) or (N,) data; ``y`` is ignored."""
        data, facts = self._new_rows(X, appending=False)
        data = data if (keep := self._row_limit()) is None else data[-keep:]
        self._adopt(data.clone(memory_format=torch.contiguous_format), facts)
        return self

    @fitting
    def partial_fit(self, X: Any, y: Any = None) -> Self:
        """Append rows, at a cost in proportion to their number."""
        if not self.__sklearn_is_fitted__():
            return self.fit(X)
        new, facts = self._new_rows(X, appending=True)
        appender = self._recall("appender") or Appender()
        self._adopt(appender.extend("data", self.data_, new, self._row_limit()), facts)
        self._remember("appender", appender)
        return self

    def _adopt(self, data: Tensor, facts: dict[str, Any]) -> None:
        facts |= self._search_facts(*data.shape)
        if torch.equal(data[0], data[-1]) and torch.equal(data, data[:1].expand_as(data)):
            raise ValueError(
                "X has only 1 sample or all its rows are equal, so no ball has a volume"
            )
        self._commit(data.device, data_=data, **facts)

    def _log_density(self, radius: Tensor, inside: Tensor | int, others: Tensor | int) -> Tensor:
        wide = radius.to(widest_float(radius.device))
        volume = log_volume_within(wide, self.n_features_in_, self._metric)
        return ((torch.ones_like(wide) * inside / others).log() - volume).to(radius.dtype)

    def forward(self, X: Any, exclude: Any = None) -> Tensor:
        """Log densities, (..., D) -> (...); ``exclude`` names a training row to leave out of each."""
        query, rows, shape = self._prepared(X, exclude)
        radius, inside = self._ball(query, rows, count_rows)
        scores = self._log_density(radius, inside, len(self.data_) - (rows is not None))
        return nan_if_no_such_row(scores.reshape(shape), exclude, len(self.data_))

    def loo_log_prob(self) -> Tensor:
        """Each training point's log density under all the other rows, (N,)."""
        return self(*self._training_rows())

    def _is_directional(self) -> bool:
        return self._cosine

    def _most_left_out(self) -> int:
        return min(super()._most_left_out(), len(self.data_) - self._k)

    def _held_out_log_prob(self, groups: Tensor | None) -> Tensor:
        scores = self.loo_log_prob()
        if groups is None:
            return scores
        # A group's rows coincide, so the K-th row beyond them is the first one's (K + size)-th.
        sizes = groups.bincount(minlength=len(groups))
        for bits in range(1, int(sizes.max()).bit_length()):
            if len(first := (sizes >> bits == 1).nonzero()[:, 0]):
                size = sizes[first]
                query = self.data_[first].to(scores.dtype)
                distances, _ = self._search(query, self._k + int(size.max()), None)
                radius = distances.gather(1, size[:, None] + self._k - 1)[:, 0]
                beyond = self._log_density(radius, self._k, len(groups) - size)
                scores[first] = beyond.where(beyond < math.inf, scores[first])
        return scores[groups]
