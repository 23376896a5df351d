"""The nearest-neighbour classifier."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

from torchdensity._model.balls import log_volume_within
from torchdensity._model.mixture import log_of_sum
from torchdensity._runtime.arguments import check_choice, nan_if_no_such_row
from torchdensity._runtime.tensors import as_float_tensor, check_weights
from torchdensity.estimators.base import fitting
from torchdensity.estimators.neighbors_labelled import LabelledBank


def _ties_as_best(totals: Tensor, best: Tensor) -> Tensor:
    return totals >= best * (1 - 16 * torch.finfo(totals.dtype).eps)


class KNeighborsClassifier(LabelledBank):
    """The posterior of class k is K_k / K, its share of the K nearest neighbours.

    Args:
        weights: "uniform"; "distance" for votes of 1 / distance, where exact matches take the vote;
            or a function from a NumPy array (M, K) of distances to as many votes.
        priors: a list in class order or a mapping from labels; None keeps the classes' shares.
        metric, p, max_rows: as for KNeighborsDensity.

    A tied vote goes to the class of the nearest neighbour among those tied.

    >>> KNeighborsClassifier(2).fit([0, 3], ["near", "far"]).predict([1])
    array(['near'], dtype='<U4')
    """

    _facts = (*LabelledBank._facts, "_by_distance", "_weights")
    _if_absent: ClassVar[dict[str, Any]] = {"_weights": None}

    weights: Any
    _by_distance: bool
    _weights: Callable[[Any], Any] | None = None  # the user's function

    def __init__(
        self,
        n_neighbors: int = 5,
        weights: Any = "uniform",
        priors: Any = None,
        metric: str = "minkowski",
        *,
        p: float = 2,
        max_rows: int | None = None,
        **ignored: Any,
    ) -> None:
        super().__init__(
            ignored,
            n_neighbors=n_neighbors,
            weights=weights,
            priors=priors,
            metric=metric,
            p=p,
            max_rows=max_rows,
        )

    def _search_facts(self, count: int, dim: int) -> dict[str, Any]:
        if not callable(self.weights):
            check_choice(self.weights, ("uniform", "distance", None), "weights")
        return super()._search_facts(count, dim) | {
            "_by_distance": self.weights == "distance",
            "_weights": self.weights if callable(self.weights) else None,
        }

    @fitting
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Copy the data. A row of weight zero is never a neighbour, but keeps its number."""
        self._store(X, y, sample_weight, None)
        return self

    @fitting
    def partial_fit(
        self, X: Any, y: Any = None, classes: Any = None, sample_weight: Any = None
    ) -> Self:
        """Append rows, at a cost in proportion to their number.

        A new label becomes a class when it first comes, or is listed in ``classes``, and stays one.
        """
        (self._append if self.__sklearn_is_fitted__() else self._store)(
            X, y, sample_weight, classes
        )
        return self

    def _votes(self, distances: Tensor, rows: Tensor) -> Tensor:
        """Each neighbour's vote (M, K), on a scale of its own for each query."""
        votes = torch.ones_like(distances)
        if self._by_distance:
            exact = distances == 0
            inverse = distances[:, :1].detach() / torch.where(exact, 1.0, distances)
            votes = torch.where(exact[:, :1], exact.to(votes.dtype), inverse)
        elif self._weights is not None:
            votes = as_float_tensor(
                self._weights(distances.numpy(force=True)), "weights", rows.device
            )
            if votes.shape != rows.shape:
                raise ValueError(
                    f"weights must give {tuple(rows.shape)} votes, one for each distance"
                )
            check_weights(votes, "weights(distances)")
        if self.weights_ is not None:
            votes = votes * self.weights_[rows]
        if self.priors is None:
            return votes
        return votes * (self.priors_ / self.class_totals_)[self.targets_[rows]].to(votes.dtype)

    def _by_class(self, rows: Tensor, values: Tensor) -> Tensor:
        totals = values.new_zeros(len(rows), len(self._classes))
        return totals.scatter_add(1, self.targets_[rows], values)

    def _ballots(self, X: Any, exclude: Any) -> tuple[Tensor, Tensor, torch.dtype, tuple[int, ...]]:
        """Votes and voters (M, K), and the type and shape of the queries."""
        query, excluded, shape = self._prepared(X, exclude)
        self._check_queries(query)
        distances, rows = self._search(query, self._k, excluded)
        if self._cosine:
            self._check_queries(distances)
        if self._by_distance:
            distances = self._differentiable(distances, query, rows)
        return self._votes(distances, rows), rows, query.dtype, shape

    def forward(self, X: Any, exclude: Any = None) -> Tensor:
        """Log posteriors, (..., D) -> (..., classes); ``exclude`` names a row that may not vote."""
        votes, rows, dtype, shape = self._ballots(X, exclude)
        totals = self._by_class(rows, votes)
        if self.priors is not None:
            # Where the priors rule every neighbour out, they alone decide.
            totals = torch.where(totals.any(1, keepdim=True), totals, self.priors_.to(totals.dtype))
        shares = (totals / totals.sum(1, keepdim=True)).to(dtype)
        posteriors = log_of_sum(shares).reshape(*shape, len(self._classes))
        return nan_if_no_such_row(posteriors, exclude, self._given_count(), 1)

    def _parties(self, voters: Tensor) -> tuple[Tensor, int]:
        """A code (M, K) for each voter's class, and how many codes: at most K, for many classes."""
        if len(self._classes) <= 4 * voters.shape[1]:
            return voters, len(self._classes)
        ranked, order = voters.sort(1)
        codes = (ranked.diff(dim=1, prepend=ranked[:, :1]) != 0).cumsum(1)
        return torch.empty_like(voters).scatter_(1, order, codes), voters.shape[1]

    def _winners(self, voters: Tensor, support: Tensor) -> Tensor:
        """From each voter's class, and the votes for that class."""
        best = support.amax(1, keepdim=True)
        nearest_leader = _ties_as_best(support, best).byte().argmax(1, keepdim=True)
        winners = voters.gather(1, nearest_leader)
        return (winners if self.priors is None else winners.where(best > 0, self.priors_.argmax()))[
            :, 0
        ]

    def _best_classes(self, X: Any) -> Tensor:
        votes, rows, _, shape = self._ballots(X, None)
        voters = self.targets_[rows]
        parties, count = self._parties(voters)
        totals = votes.new_zeros(len(votes), count).scatter_add_(1, parties, votes)
        return self._winners(voters, totals.gather(1, parties)).reshape(shape)

    def class_log_prob(self, X: Any) -> Tensor:
        """Log class-conditional densities K_k / (N_k V), (..., D) -> (..., classes)."""
        query, _, shape = self._prepared(X, None)
        self._check_queries(query)
        totals = self.class_totals_

        def tally(rows: Tensor, inside: Tensor) -> Tensor:
            each = inside if self.weights_ is None else inside * self.weights_[rows]
            return self._by_class(rows, each.to(totals.dtype))

        radius, counts = self._ball(query, None, tally)
        volume = log_volume_within(radius.to(totals.dtype), self.n_features_in_, self._metric)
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
        parties, count = self._parties(voters)
        totals = votes.new_zeros(len(rows), count)
        first_seen = torch.full_like(totals, max_neighbors - 1, dtype=torch.long)
        errors = []
        for k, party in enumerate(parties.split(1, dim=1)):
            totals.scatter_add_(1, party, votes[:, k, None])
            first_seen.scatter_reduce_(1, party, torch.full_like(party, k), "amin")
            leading = _ties_as_best(totals, totals.amax(1, keepdim=True))
            nearest_leader = first_seen.masked_fill(~leading, max_neighbors).amin(1, keepdim=True)
            wrong = voters.gather(1, nearest_leader)[:, 0] != self.targets_
            errors.append((weights * wrong).sum() / weights.sum())
        return torch.stack(errors)
