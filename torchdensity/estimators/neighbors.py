"""What the neighbour estimators share: the search, and the ball that reaches the K-th neighbour."""

from typing import Any

import torch
from torch import Tensor

from torchdensity._engine.nearest import check_directions, nearest
from torchdensity._runtime.arguments import check_choice
from torchdensity._runtime.tensors import cast
from torchdensity.estimators.base import Estimator, like_input
from torchdensity.estimators.density import excluded_rows
from torchdensity.functional._neighbors import (
    METRICS,
    check_neighbor_count,
    distances_to,
    may_differentiate,
)


class NeighborsEstimator(Estimator):
    n_neighbors: int
    metric: str
    data_: Tensor
    _k: int
    _cosine: bool

    def _neighbor_state(self, X: Any) -> tuple[Tensor, dict[str, Any]]:
        data, facts = self._training_points(X)
        check_choice(self.metric, METRICS, "metric")
        k, cosine = (
            check_neighbor_count(self.n_neighbors, "n_neighbors", len(data)),
            self.metric == "cosine",
        )
        if cosine:
            check_directions(data, "X")
            if data.shape[1] < 2:
                raise ValueError("metric: 'cosine' needs at least two features")
        return data, {**facts, "_k": k, "_cosine": cosine}

    def _prepared(self, X: Any, exclude: Any) -> tuple[Tensor, Tensor | None, tuple[int, ...]]:
        query, shape = self._query_points(X)
        rows = self._excluded(exclude, shape)
        return cast(query, torch.promote_types(query.dtype, self.data_.dtype)), rows, shape

    def _excluded(self, exclude: Any, shape: tuple[int, ...]) -> Tensor | None:
        return excluded_rows(exclude, shape, self.data_)

    def _as_given(self, rows: Tensor) -> Tensor:
        """Rows of ``data_``, numbered as in the data that ``fit`` was given."""
        return rows

    def _search(self, query: Tensor, k: int, exclude: Tensor | None) -> tuple[Tensor, Tensor]:
        """Distances, without gradients, and rows; both (M, k)."""
        check_neighbor_count(k, "n_neighbors", len(self.data_) - (exclude is not None))
        data, cache = self._cached(query.dtype, lambda _: (self.data_.to(query.dtype)[None], {}))
        exclude = None if exclude is None else exclude[None]
        distances, rows = nearest(query[None], data, k, exclude, self._cosine, True, cache)
        if self._cosine:
            # Multiples of one vector differ by this much once each is rounded and normalised.
            distances.masked_fill_(distances < 8 * torch.finfo(self.data_.dtype).eps ** 2, 0)
        return distances[0], rows[0]

    def _differentiable(self, distances: Tensor, query: Tensor, rows: Tensor) -> Tensor:
        if not may_differentiate(query, self.data_):
            return distances
        return distances_to(query[None], self.data_[None], rows[None], self._cosine)[0]

    def _ball(self, query: Tensor, exclude: Tensor | None, tally: Any) -> tuple[Tensor, Tensor]:
        """Each query's radius (M,), and ``tally(rows, inside)`` (M, ...) of the rows within it.

        A ball of radius zero grows to the first distinct point, and then holds all rows that near.
        """
        distances, rows = self._search(query, self._k, exclude)
        totals = tally(rows, torch.ones_like(rows, dtype=torch.bool))
        radius, edge = distances[:, -1:], rows[:, -1:]
        if len(empty := (radius[:, 0] == 0).nonzero()[:, 0]):
            # Equal queries share one search; each then takes its own excluded row back out.
            points, copy_of = query.detach()[empty].unique(dim=0, return_inverse=True)
            grown = self._grow(points, tally)
            radius[empty], edge[empty], totals[empty] = (part[copy_of] for part in grown)
            if exclude is not None:
                own = exclude[empty, None]
                apart = self.data_[own[:, 0]] != query[empty]
                totals[empty] -= tally(own, ~apart.any(1, keepdim=True))
                if len(other := empty[apart.any(1)]):
                    radius[other], edge[other], totals[other] = self._grow(
                        query[other], tally, exclude[other]
                    )
        return self._differentiable(radius, query, edge)[:, 0], totals

    def _grow(
        self, points: Tensor, tally: Any, exclude: Tensor | None = None, k: int = 0
    ) -> list[Tensor]:
        available = len(self.data_) - (exclude is not None)
        k = min(4 * (k or self._k), available)
        distances, rows = self._search(points, k, exclude)
        first = (distances == 0).sum(1, keepdim=True).clamp_max(k - 1)
        radius = distances.gather(1, first)
        inside = distances <= radius * (1 + 8 * torch.finfo(radius.dtype).eps)
        grown = [radius, rows.gather(1, first), tally(rows, inside)]
        if k < available and (open_ended := inside[:, -1]).any():
            more = self._grow(
                points[open_ended], tally, None if exclude is None else exclude[open_ended], k
            )
            for part, better in zip(grown, more, strict=True):
                part[open_ended] = better
        if (radius == 0).any():
            raise ValueError("all the (other) rows are equal, so no ball around them has a volume")
        return grown

    def kneighbors(
        self, X: Any = None, n_neighbors: int | None = None, exclude: Any = None
    ) -> tuple[Any, Any]:
        """Distances and row numbers (..., K), nearest first; NumPy unless ``X`` is a tensor or None.

        With no ``X``, the neighbours of each training row among the others.
        """
        self._require_fitted()
        if X is None:
            X, exclude = self._training_rows()
        query, rows, shape = self._prepared(X, exclude)
        k = self._k if n_neighbors is None else n_neighbors
        distances, rows = self._search(query, k, rows)
        distances = self._differentiable(distances, query, rows)
        rows = self._as_given(rows)
        if len(shape) != 1:
            distances, rows = distances.reshape(*shape, k), rows.reshape(*shape, k)
        return like_input(distances, X), like_input(rows, X)

    def _training_rows(self) -> tuple[Tensor, Tensor]:
        """The data shaped as queries, and its row numbers."""
        self._require_fitted()
        rows = torch.arange(len(self.data_), device=self.data_.device)
        return self.data_[:, 0] if self._flat else self.data_, self._as_given(rows)
