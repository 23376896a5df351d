"""p-values: ranking a query's score among the scores of training rows that were held out."""

import math
import warnings
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdensity._runtime.tensors import ascending, cast, in_ascending_order, widest_float
from torchdensity.estimators.base import Estimator, like_input
from torchdensity.estimators.row_index import EqualRows, RowIndex, SameDirection, SamePhase


def few_copies(count: float) -> int:
    """Up to this many copies among ``count`` rows are one event repeated; more are a common value."""
    return max(3, math.isqrt(int(count)) // 2)


class Ranking(NamedTuple):
    scores: Tensor  # (N,), ascending
    shares: Tensor  # (N + 1,): the p-value of a score that so many of them do not exceed

    @classmethod
    def of(cls, scores: Tensor, weights: Tensor | None, counts: Tensor | None) -> "Ranking":
        wide = widest_float(scores.device)
        if weights is None and counts is None:
            ranks = torch.arange(1, len(scores) + 2, dtype=wide, device=scores.device)
            return cls(in_ascending_order(scores), ranks / len(ranks))
        each = scores.new_ones(len(scores), dtype=wide) if weights is None else weights.to(wide)
        each, order = each / each.max(), ascending(scores)
        mass = each if counts is None else each * counts.to(wide)
        # The query counts as one more row, of the weight that a draw from the data would have.
        own = (mass / mass.sum()) @ each
        cumulative = torch.cat([own[None], mass[order]]).cumsum(0)
        return cls(scores[order], cumulative / cumulative[-1])

    def p_values(self, scores: Tensor) -> Tensor:
        ranked = cast(self.scores, scores.dtype)
        if scores.is_cpu:
            # Looking them up in order keeps the search in the cache.
            order, ranks = (
                ascending(scores),
                torch.empty(len(scores), dtype=torch.long, device="cpu"),
            )
            found = ranked.numpy().searchsorted(scores.numpy()[order.numpy()], "right")
            ranks.numpy()[order.numpy()] = found
        else:
            ranks = torch.searchsorted(ranked, scores, right=True)
        return torch.where(scores.isnan(), scores, self.shares[ranks].to(scores.dtype))


class Calibration(NamedTuple):
    rows: RowIndex
    held_out: Tensor  # (N,)
    ranking: Ranking


class Calibrated(Estimator):
    """A model that keeps its data, and whose ``forward`` gives higher scores to more typical rows."""

    data_: Tensor

    def _held_out_log_prob(self, groups: Tensor | None) -> Tensor:
        """Scores (N,) of the training rows, each by the model without the row's group.

        A group is named by one of its rows. None leaves out one observation at a time.
        """
        raise NotImplementedError

    def _as_points(self, query: Tensor) -> Tensor:
        """(M, features) queries in the space of ``data_``."""
        return query

    def _fresh_scores(self, query: Tensor) -> Tensor:
        """(M,) for (M, features) queries that are not training rows."""
        return self(self._as_query(query))

    def _is_directional(self) -> bool:
        """Whether a row means the same as its positive multiples."""
        return False

    def _most_left_out(self) -> int:
        counts = getattr(self, "counts_", None)
        return few_copies(len(self.data_) if counts is None else float(counts.sum()))

    def _row_index(self, data: Tensor) -> RowIndex:
        data = data.detach()
        if self._is_directional():
            return SameDirection(data)
        periods = getattr(self, "period_", None)
        return SamePhase(data, periods) if periods and any(periods) else EqualRows(data)

    def _held_out_scores(self, rows: RowIndex) -> Tensor:
        """A row is left out with its few copies; of a value that many share, only one row is."""
        weights, counts = getattr(self, "weights_", None), getattr(self, "counts_", None)
        leaders = rows.copies()
        own = torch.arange(len(leaders), device=leaders.device)
        if counts is None and torch.equal(leaders, own):
            return self._held_out_log_prob(None)
        seen = torch.ones_like(own) if counts is None else counts
        seen = seen if weights is None else seen * (weights > 0)
        sizes = torch.zeros_like(seen).index_add_(0, leaders, seen)[leaders]
        few = (sizes <= self._most_left_out()) & (sizes < seen.sum())
        if not (few & (sizes > 1)).any():
            scores = self._held_out_log_prob(None)
        elif counts is None or few.all():
            scores = self._held_out_log_prob(leaders.where(few, own))
        else:
            together = self._held_out_log_prob(leaders.where(few, own))
            scores = together.where(few, self._held_out_log_prob(None))
        # Copies get one score, the lowest of theirs.
        return scores.scatter_reduce(0, leaders, scores, "amin")[leaders]

    def _calibrate(self, _: bool) -> Calibration:
        rows = self._row_index(self.data_)
        scores = self._held_out_scores(rows).detach()
        if (unreached := int((scores == -math.inf).sum()) / len(scores)) > 0.01:
            warnings.warn(
                f"{unreached:.0%} of the rows lie beyond every other row's kernel, so no p-value can "
                "be smaller than that; use the gaussian kernel or a wider bandwidth",
                stacklevel=8,
            )
        weights, counts = getattr(self, "weights_", None), getattr(self, "counts_", None)
        return Calibration(rows, scores, Ranking.of(scores, weights, counts))

    def _calibration(self) -> Calibration:
        return self._cached("calibration", self._calibrate)

    def _honest_scores(self, X: Any, calibration: Calibration) -> tuple[Tensor, tuple[int, ...]]:
        """Scores (M,) in which a training row does not vouch for itself, and the queries' shape."""
        query, shape = self._query_points(X)
        query = query.detach()
        rows = calibration.rows.find(self._as_points(query))
        dtype, fresh = torch.promote_types(query.dtype, calibration.held_out.dtype), rows < 0
        if fresh.all():
            return cast(self._fresh_scores(query), dtype), shape
        scores = calibration.held_out[rows].to(dtype)
        scores[fresh] = self._fresh_scores(query[fresh]).to(dtype)
        return scores, shape

    def p_value(self, X: Any) -> Any:
        """The chance that a fresh point from the data's source scores this low or lower.

        A query equal to a training row is scored without that row, and without its copies if they
        are few, so ``fit(X).p_value(X)`` finds the outliers in X. It is never under 1 / (N + 1).
        NumPy unless ``X`` is a tensor.
        """
        self._require_fitted()
        with torch.no_grad():
            calibration = self._calibration()
            scores, shape = self._honest_scores(X, calibration)
            return like_input(calibration.ranking.p_values(scores).reshape(shape), X)
