"""What the neighbour estimators share: a bank of rows that can grow, and the searches of it."""

from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.index import Index
from torchdensity._engine.metric import Metric, check_directions
from torchdensity._engine.nearest import nearest
from torchdensity._engine.search import Neighborhoods
from torchdensity._model.balls import Tally, find_balls
from torchdensity._model.neighbors import (
    check_neighbor_count,
    distances_to,
    may_differentiate,
    read_metric,
    read_radius,
    with_gradients,
)
from torchdensity._runtime.arguments import check_choice, check_count, nan_if_no_such_row
from torchdensity._runtime.labels import object_array
from torchdensity._runtime.tensors import cast
from torchdensity._runtime.upstream import in_trace, is_transformed
from torchdensity.estimators.base import Estimator, like_input
from torchdensity.estimators.density import excluded_rows


class NeighborsEstimator(Estimator):
    _facts: ClassVar[tuple[str, ...]] = ("_k", "_cosine", "_order")
    _if_absent: ClassVar[dict[str, Any]] = {"_order": 2.0}

    n_neighbors: int
    metric: str
    p: float
    max_rows: int | None
    data_: Tensor
    _k: int
    _cosine: bool
    _order: float
    _kept: Tensor | None = None  # which of the given rows are in data_, if not all

    @property
    def _metric(self) -> Metric:
        return Metric(self._order, self._cosine)

    def _search_facts(self, count: int, dim: int) -> dict[str, Any]:
        """The checked arguments, for a bank of this size."""
        metric = read_metric(self.metric, self.p)
        if metric.cosine and dim < 2:
            raise ValueError("metric: 'cosine' needs at least two features")
        k = check_neighbor_count(self.n_neighbors, "n_neighbors", count)
        return {"_k": k, "_cosine": metric.cosine, "_order": metric.order}

    def _row_limit(self) -> int | None:
        return None if self.max_rows is None else check_count(self.max_rows, "max_rows")

    def _new_rows(self, X: Any, appending: bool) -> tuple[Tensor, dict[str, Any]]:
        new, facts = self._training_points(X, appending)
        if self.metric == "cosine":
            check_directions(new, "X")
            if appending and not self._cosine:
                check_directions(self.data_, "data_")
        return new, facts

    def _prepared(self, X: Any, exclude: Any) -> tuple[Tensor, Tensor | None, tuple[int, ...]]:
        query, shape = self._query_points(X)
        rows = None if exclude is None else self._excluded(exclude, shape)
        return query.double() if self.data_.dtype == torch.float64 else query, rows, shape

    def _excluded(self, exclude: Any, shape: tuple[int, ...]) -> Tensor | None:
        rows = excluded_rows(exclude, shape, self.data_ if self._kept is None else self._kept)
        if rows is None or self._kept is None:
            return rows
        return torch.where(self._kept, self._kept.cumsum(0) - 1, -1)[rows]

    def _as_given(self, rows: Tensor) -> Tensor:
        """Rows of ``data_``, numbered as in the data that ``fit`` was given."""
        if (kept := self._kept) is None:
            return rows
        return self._cached("given rows", lambda _: kept.nonzero()[:, 0])[rows]

    def _given_count(self) -> int:
        return len(self.data_ if self._kept is None else self._kept)

    def _index(self, dtype: torch.dtype) -> Index:
        def build(_: bool) -> Index:
            rounded_to = torch.promote_types(self.data_.dtype, torch.float32)
            return Index(cast(self.data_, dtype)[None], self._metric, None, True, rounded_to)

        return self._cached(dtype, build)

    def _search(self, query: Tensor, k: int, exclude: Tensor | None) -> tuple[Tensor, Tensor]:
        """Distances, without gradients, and rows; both (M, k)."""
        check_neighbor_count(k, "n_neighbors", self.data_.shape[0] - (exclude is not None))
        if not is_transformed():
            return self._index(query.dtype).nearest(query, k, exclude)
        data, exclude = (
            cast(self.data_, query.dtype)[None],
            None if exclude is None else exclude[None],
        )
        distances, rows = nearest(
            query[None], data, k, exclude, self._cosine, True, order=self._order
        )
        return distances[0], rows[0]

    def _differentiable(self, distances: Tensor, query: Tensor, rows: Tensor) -> Tensor:
        if not may_differentiate(query, self.data_):
            return distances
        return distances_to(query[None], self.data_[None], rows[None], self._metric)[0]

    def _ball(self, query: Tensor, exclude: Tensor | None, tally: Tally) -> tuple[Tensor, Tensor]:
        """Each query's radius (M,), and the ``tally`` (M, ...) of the rows within it."""
        balls = find_balls(self._search, self.data_, query, self._k, exclude, tally)
        return self._differentiable(balls.radius, query, balls.edge)[:, 0], balls.totals

    def _training_rows(self) -> tuple[Tensor, Tensor]:
        """The data shaped as queries, and its row numbers."""
        self._require_fitted()
        rows = torch.arange(len(self.data_), device=self.data_.device)
        return self._as_query(self.data_), self._as_given(rows)

    def _lone(self, X: Any, k: object) -> tuple[Any, Any] | None:
        """A service's usual call, one row that needs no conversion, goes straight to the index."""
        if type(X) is Tensor:
            if is_transformed() or not X.is_cpu or may_differentiate(X, X) or in_trace():
                return None
        elif type(X) is not np.ndarray:
            return None
        index = self._recall(torch.float32 if X.itemsize == 4 else torch.float64)
        if index is None or self._flat or self._kept is not None:
            return None
        k = self._k if k is None else k
        return index.lone_nearest(X, k) if type(k) is int and 0 < k <= index.count else None

    def kneighbors(
        self,
        X: Any = None,
        n_neighbors: int | None = None,
        exclude: Any = None,
        *,
        return_distance: bool = True,
    ) -> Any:
        """Distances and row numbers (..., K), nearest first; NumPy unless ``X`` is a tensor or None.

        With no ``X``, the neighbours of each training row among the others.
        """
        if exclude is None and (found := self._lone(X, n_neighbors)):
            return found if return_distance else found[1]
        if X is None:
            X, exclude = self._training_rows()
        query, rows, shape = self._prepared(X, exclude)
        k = self._k if n_neighbors is None else n_neighbors
        distances, rows = self._search(query, k, rows)
        distances, rows = self._differentiable(distances, query, rows), self._as_given(rows)
        if len(shape) != 1:
            distances, rows = distances.reshape(*shape, k), rows.reshape(*shape, k)
        if exclude is not None:
            distances = nan_if_no_such_row(distances, exclude, self._given_count(), 1)
        if not return_distance:
            return like_input(rows, X)
        return like_input(distances, X), like_input(rows, X)

    def kneighbors_graph(
        self, X: Any = None, n_neighbors: int | None = None, mode: str = "connectivity"
    ) -> Any:
        """A sparse (M, N) matrix that links each query to its neighbours.

        With no ``X``, each training row is linked to its neighbours among the others. The matrix is
        torch's, in COO form, if ``X`` is a tensor; otherwise it is SciPy's ``csr_matrix``.

        Args:
            mode: "connectivity" for ones, or "distance".
        """
        check_choice(mode, ("connectivity", "distance"), "mode")
        distances, rows = map(torch.as_tensor, self.kneighbors(X, n_neighbors))
        k = rows.shape[-1]
        values = distances.flatten() if mode == "distance" else distances.new_ones(rows.numel())
        if values.isnan().any() or distances.isnan().any():
            raise ValueError(
                "X has a row with NaN, which has no neighbours; drop or fill such rows"
            )
        # With no X, a row that was never kept has no links.
        owners = torch.arange(rows.numel() // k, device=rows.device)
        owners, count = (
            (self._as_given(owners), self._given_count()) if X is None else (owners, len(owners))
        )
        shape = (count, self._given_count())
        if isinstance(X, Tensor):
            pairs = torch.stack([owners.repeat_interleave(k), rows.flatten()])
            return torch.sparse_coo_tensor(pairs, values, shape, check_invariants=False).coalesce()
        from scipy.sparse import csr_matrix  # type: ignore[import-untyped]

        starts = np.zeros(count + 1, np.int64)
        starts[owners.numpy(force=True) + 1] = k
        parts = (values.numpy(force=True), rows.numpy(force=True).ravel(), starts.cumsum())
        return csr_matrix(parts, shape)

    def radius_neighbors(
        self,
        X: Any = None,
        radius: Any = 1.0,
        return_distance: bool = True,
        sort_results: bool = False,
    ) -> Any:
        """The distances and row numbers of the rows no further than ``radius`` from each query.

        Each result holds one array for each query, as in scikit-learn; for a tensor it is a tuple
        of tensors. With no ``X``, the queries are the training rows, and each leaves itself out.

        Args:
            radius: a number, or one for each query.
            sort_results: put each query's neighbours in order of distance.
        """
        query, exclude, shape = self._prepared(*(self._training_rows() if X is None else (X, None)))
        radii = read_radius(radius, shape, query).reshape(1, -1)
        found = self._index(query.dtype).within(query[None], radii, exclude)
        found = found.in_order_of_distance() if sort_results else found
        found = with_gradients(found, query[None], self.data_[None], self._metric)
        rows = _each_query(self._as_given(found.rows), found, X, shape)
        return (_each_query(found.distances, found, X, shape), rows) if return_distance else rows


def _each_query(values: Tensor, found: Neighborhoods, X: Any, shape: tuple[int, ...]) -> Any:
    if isinstance(X, Tensor):
        return values.split(found.counts[0].tolist()) if found.counts.numel() else ()
    array, ends = values.numpy(force=True), found.counts[0].cumsum(0).tolist()
    return object_array([array[a:b] for a, b in zip([0, *ends], ends, strict=False)]).reshape(shape)
