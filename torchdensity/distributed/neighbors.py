"""Neighbour estimators whose rows are spread over ranks."""

import functools
import math
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.index import Index
from torchdensity._engine.metric import Metric, check_directions
from torchdensity._model.neighbors import check_neighbor_count
from torchdensity.distributed.peers import Peers
from torchdensity.distributed.shards import Sharded, common_queries
from torchdensity.estimators.base import fitting
from torchdensity.estimators.neighbors import NeighborsEstimator
from torchdensity.estimators.neighbors_classifier import KNeighborsClassifier

_MERGED_CANDIDATES = 2**22


class _MergedSearch:
    """The k nearest of all rows are among each rank's own k nearest."""

    def __init__(self, peers: Peers, data: Tensor, sizes: list[int], metric: Metric) -> None:
        self._peers = peers
        self._first_row, self._total = sum(sizes[: peers.rank]), sum(sizes)
        self._size = len(data)
        self._index = functools.cache(
            lambda dtype: Index(data.to(dtype)[None], metric, checked=True, rounded_to=data.dtype)
        )

    def __call__(self, query: Tensor, k: int, exclude: None) -> tuple[Tensor, Tensor]:
        check_neighbor_count(k, "n_neighbors", self._total)
        distances, rows = self._peers.each(lambda: self._own(query, k))
        step = max(1, _MERGED_CANDIDATES // (k * self._peers.size))
        for start in range(0, len(query), step):
            part = slice(start, start + step)
            best, order = torch.cat(self._peers.gather(distances[part]), 1).sort(dim=1, stable=True)
            rows[part] = torch.cat(self._peers.gather(rows[part]), 1).gather(1, order[:, :k])
            distances[part] = best[:, :k]
        return distances, rows

    def _own(self, query: Tensor, k: int) -> tuple[Tensor, Tensor]:
        """A shard with fewer than k rows fills up with NaN, which sorts last."""
        distances = query.new_full((len(query), k), math.nan)
        rows = torch.zeros_like(distances, dtype=torch.long)
        if (count := min(k, self._size)) and len(query):
            found = self._index(query.dtype).nearest(query, count)
            distances[:, :count], rows[:, :count] = found.distances, found.rows + self._first_row
        return distances, rows


class ShardedNeighbors(Sharded):
    """Neighbours, densities or classes over all ranks' rows, which are numbered in rank order.

    Args:
        estimator: an unfitted ``KNeighborsDensity`` or ``KNeighborsClassifier`` that gives the
            arguments. A classifier's labels, though not its points, are copied to every rank.
        group: the process group; by default, all ranks.
    """

    @fitting
    def fit(self, X: Any, y: Any = None) -> Self:
        """Copy this rank's rows, which may be none."""
        peers = Peers(self.group)
        whole = peers.each(self._checked_estimator)
        points, sizes, dtype, facts = self._read_shard(peers, X)
        dim = facts["n_features_in_"]
        if points is None:
            home = X if isinstance(X, Tensor) and not whole._moved else whole._placement
            points = torch.empty(0, dim, device=home.device)
        data = peers.each(lambda: points.to(dtype, copy=True).contiguous())
        facts = facts | peers.each(lambda: whole._search_facts(sum(sizes), dim))
        metric = Metric(facts["_order"], facts["_cosine"])
        peers.each(lambda: check_directions(data, "X") if metric.cosine else None)
        # The usual estimator does the rest, given the merged search and the whole data's shape.
        outline = data.new_zeros(()).expand(sum(sizes), dim)
        state = facts | {"data_": outline, "_search": _MergedSearch(peers, data, sizes, metric)}
        if isinstance(whole, KNeighborsClassifier):
            state |= whole._label_state(_all_labels(peers, y, len(data)), outline, None)
            state |= {"weights_": None, "_kept": None}
        whole._commit(data.device, **state)
        self._whole, self.shard_sizes_ = whole, sizes
        return self

    def _checked_estimator(self) -> Any:
        if not isinstance(self.estimator, NeighborsEstimator):
            raise TypeError(
                "estimator must be a KNeighborsDensity or a KNeighborsClassifier, "
                f"got {type(self.estimator).__name__}"
            )
        if self.estimator.max_rows is not None:
            raise ValueError(
                "max_rows: rows on different ranks have no order of arrival; leave it None"
            )
        return self._fresh()

    @torch.no_grad()
    def _ask(self, verb: str, X: Any, *arguments: Any) -> Any:
        peers = self._fitted_peers()
        peers.agreed((verb, *arguments), "the call")
        if not hasattr(type(self._whole), verb):
            raise TypeError(f"a {type(self._whole).__name__} has no {verb}")
        common_queries(peers, self._whole, X)
        return getattr(self._whole, verb)(X, *arguments)

    def kneighbors(self, X: Any, n_neighbors: int | None = None) -> Any:
        """Distances and row numbers (..., K), nearest first; NumPy unless ``X`` is a tensor."""
        return self._ask("kneighbors", X, n_neighbors)

    def score_samples(self, X: Any) -> Any:
        """A density's log densities, (..., D) -> (...)."""
        return self._ask("score_samples", X)

    def predict(self, X: Any) -> Any:
        """A classifier's labels, (..., D) -> (...)."""
        return self._ask("predict", X)

    def predict_proba(self, X: Any) -> Any:
        """A classifier's probabilities, in the order of ``classes_``."""
        return self._ask("predict_proba", X)

    @property
    def classes_(self) -> Any:
        self._fitted_peers()
        return self._whole.classes_


def _all_labels(peers: Peers, y: Any, count: int) -> np.ndarray:
    def own() -> np.ndarray | None:
        labels = y.numpy(force=True) if isinstance(y, Tensor) else np.asarray(y)
        if count and labels.shape != (count,):
            raise ValueError(f"y must hold one label for each of this rank's {count} rows")
        return labels if count else None

    parts = [part for part in peers.facts(peers.each(own)) if part is not None]
    # NumPy would turn one rank's numbers into text to match another's.
    mixed = len({part.dtype.kind in "US" for part in parts}) > 1
    return np.concatenate(parts, dtype=object if mixed else None)
