"""The nearest-neighbour classifier."""

from typing import Any, Self

import torch
from torch import Tensor

from torchdensity._model.mixture import log_of_sum
from torchdensity._runtime.arguments import check_choice
from torchdensity.estimators.base import fitting
from torchdensity.estimators.classifier import Classifier
from torchdensity.estimators.density import excluded_rows, sample_weights
from torchdensity.estimators.neighbors import NeighborsEstimator
from torchdensity.functional._neighbors import check_neighbor_count, log_volume_within


def _ties_as_best(totals: Tensor, best: Tensor) -> Tensor:
    return totals >= best * (1 - 16 * torch.finfo(totals.dtype).eps)


class KNeighborsClassifier(NeighborsEstimator, Classifier):
    """The posterior of class k is K_k / K, its share of the K nearest neighbours.

    Args:
        weights: "uniform", or "distance" for votes of 1 / distance; exact matches then take the vote.
        priors: a list in class order or a mapping from labels; None keeps the classes' shares.
        metric: "euclidean" or "cosine".

    A tied vote goes to the class of the nearest neighbour among those tied.

    >>> KNeighborsClassifier(2).fit([0, 3], ["near", "far"]).predict([1])
    array(['near'], dtype='<U4')
    """

    _tensors = ("data_", "targets_", "class_totals_", "weights_", "_kept")
    _facts = ("_k", "_cosine", "_by_distance", "_classes", "_class_dtype")

    weights: str
    weights_: Tensor | None
    _kept: Tensor | None  # which of the given rows are in data_, if not all
    _by_distance: bool

    def __init__(
        self,
        n_neighbors: int = 5,
        weights: str = "uniform",
        priors: Any = None,
        metric: str = "euclidean",
    ) -> None:
        super().__init__(n_neighbors=n_neighbors, weights=weights, priors=priors, metric=metric)

    @fitting
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Copy the data. A row of weight zero is never a neighbour, but keeps its number."""
        check_choice(self.weights, ("uniform", "distance"), "weights")
        data, state = self._neighbor_state(X)
        weights = sample_weights(sample_weight, data)
        state |= self._label_state(y, data, weights) | {"_kept": None}
        if weights is None or weights.all():
            data = data.clone(memory_format=torch.contiguous_format)
        else:
            rows, state["_kept"] = weights.nonzero()[:, 0], weights > 0
            check_neighbor_count(self.n_neighbors, "n_neighbors", len(rows))
            data, weights, state["targets_"] = data[rows], weights[rows], state["targets_"][rows]
        weights = None if weights is None else weights.clone()
        self._commit(
            data.device,
            data_=data,
            weights_=weights,
            _by_distance=self.weights == "distance",
            **state,
        )
        return self

    def _excluded(self, exclude: Any, shape: tuple[int, ...]) -> Tensor | None:
        rows = excluded_rows(exclude, shape, self.data_ if self._kept is None else self._kept)
        if rows is None or self._kept is None:
            return rows
        return torch.where(self._kept, self._kept.cumsum(0) - 1, -1)[rows]

    def _as_given(self, rows: Tensor) -> Tensor:
        return rows if self._kept is None else self._kept.nonzero()[rows, 0]

    def _votes(self, distances: Tensor, rows: Tensor) -> Tensor:
        """Each neighbour's vote (M, K), on a scale of its own for each query."""
        votes = torch.ones_like(distances)
        if self._by_distance:
            exact = distances == 0
            inverse = distances[:, :1].detach() / torch.where(exact, 1.0, distances)
            votes = torch.where(exact[:, :1], exact.to(votes.dtype), inverse)
        if self.weights_ is not None:
            votes = votes * self.weights_[rows]
        if self.priors is None:
            return votes
        return votes * (self.priors_ / self.class_totals_)[self.targets_[rows]].to(votes.dtype)

    def _by_class(self, rows: Tensor, values: Tensor) -> Tensor:
        totals = values.new_zeros(len(rows), len(self._classes))
        return totals.scatter_add(1, self.targets_[rows], values)

    def _tally(self, X: Any, exclude: Any = None) -> tuple[Tensor, Tensor, tuple[int, ...]]:
        query, excluded, shape = self._prepared(X, exclude)
        self._check_queries(query)
        distances, rows = self._search(query, self._k, excluded)
        if self._cosine:
            self._check_queries(distances)
        if self._by_distance:
            distances = self._differentiable(distances, query, rows)
        totals = self._by_class(rows, self._votes(distances, rows))
        if self.priors is not None:
            # Where the priors rule every neighbour out, they alone decide.
            totals = torch.where(totals.any(1, keepdim=True), totals, self.priors_.to(totals.dtype))
        return (totals / totals.sum(1, keepdim=True)).to(query.dtype), rows, shape

    def forward(self, X: Any, exclude: Any = None) -> Tensor:
        """Log posteriors, (..., D) -> (..., classes); ``exclude`` names a row that may not vote."""
        shares, _, shape = self._tally(X, exclude)
        return log_of_sum(shares).reshape(*shape, len(self._classes))

    def _winners(self, totals: Tensor, rows: Tensor) -> Tensor:
        voters, (best, plain) = self.targets_[rows], totals.max(1, keepdim=True)
        leading = _ties_as_best(totals.gather(1, voters), best)
        nearest_leader = voters.gather(1, leading.byte().argmax(1, keepdim=True))
        return torch.where(leading.any(1, keepdim=True), nearest_leader, plain)[:, 0]

    def _best_classes(self, X: Any) -> Tensor:
        shares, rows, shape = self._tally(X)
        return self._winners(shares, rows).reshape(shape)

    def class_log_prob(self, X: Any) -> Tensor:
        """Log class-conditional densities K_k / (N_k V), (..., D) -> (..., classes)."""
        query, _, shape = self._prepared(X, None)
        self._check_queries(query)
        totals = self.class_totals_

        def tally(rows: Tensor, inside: Tensor) -> Tensor:
            each = inside if self.weights_ is None else inside * self.weights_[rows]
            return self._by_class(rows, each.to(totals.dtype))

        radius, counts = self._ball(query, None, tally)
        volume = log_volume_within(radius.to(totals.dtype), self.n_features_in_, self._cosine)
        log_density = (
            log_of_sum(counts / totals.clamp_min(torch.finfo(totals.dtype).tiny)) - volume[:, None]
        )
        return log_density.to(query.dtype).reshape(*shape, len(totals))

    @torch.no_grad()
    def loo_errors(self, max_neighbors: int) -> Tensor:
        """Leave-one-out error rates for k = 1 to ``max_neighbors``, from one search."""
        query, excluded, _ = self._prepared(*self._training_rows())
        distances, rows = self._search(query, max_neighbors, excluded)
        votes, voters = self._votes(distances, rows), self.targets_[rows]
        weights = torch.ones_like(votes[:, 0]) if self.weights_ is None else self.weights_
        totals = votes.new_zeros(len(rows), len(self._classes))
        first_seen = torch.full_like(totals, max_neighbors, dtype=torch.long)
        errors = []
        for k in range(max_neighbors):
            totals.scatter_add_(1, voters[:, k, None], votes[:, k, None])
            first_seen.scatter_reduce_(
                1, voters[:, k, None], torch.full_like(voters[:, :1], k), "amin"
            )
            leading = _ties_as_best(totals, totals.amax(1, keepdim=True))
            winners = first_seen.masked_fill(~leading, max_neighbors + 1).argmin(1)
            errors.append((weights * (winners != self.targets_)).sum() / weights.sum())
        return torch.stack(errors)
