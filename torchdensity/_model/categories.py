"""Categorical columns, under Aitchison and Aitken's kernel.

In a column of c categories, a row keeps 1 - smoothing of its mass for its own category, and gives
smoothing / (c - 1) to each other one. So a pair of rows that differ there loses a fixed number of
nats, the column's penalty.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from torchdensity._engine.mean import kernel_means
from torchdensity._engine.mean_job import Terms
from torchdensity._model.mixture import Mixture, sum_of_others
from torchdensity._model.smoothing import OwnAxes, relative_log_weights, row_numbers
from torchdensity._runtime.categorical import Categories, as_codes, from_codes
from torchdensity._runtime.tensors import cast

# Stands for no smoothing at all, and keeps every sum finite.
LARGEST_PENALTY = 500.0
_LEAST_PENALTY = 1e-30


class Rows(NamedTuple):
    """Points with their two kinds of column apart."""

    numbers: Tensor  # (N, numeric columns); NaN in a row that lacks a category
    codes: Tensor | None = None  # (N, categorical columns); a column's size stands for unseen

    def take(self, rows: slice | Tensor) -> "Rows":
        return Rows(self.numbers[rows], None if self.codes is None else self.codes[rows])

    def to(self, dtype: torch.dtype) -> "Rows":
        return Rows(cast(self.numbers, dtype), self.codes)


class Columns:
    """Which of ``count`` columns are numeric, and which hold how many categories."""

    def __init__(self, categories: Categories | None, count: int) -> None:
        self.categories, self.count = categories or [None] * count, count
        self.numeric = [axis for axis, known in enumerate(self.categories) if known is None]
        self.categorical = [axis for axis, known in enumerate(self.categories) if known is not None]
        self.sizes = [len(known) for known in self.categories if known is not None]

    def split(self, points: Tensor) -> Rows:
        """With no numeric column, one of zeros stands in, so that distances still exist."""
        if not self.categorical:
            return Rows(points)
        codes = as_codes(points.detach(), self.categories)[:, self.categorical]
        numbers = points[:, self.numeric] if self.numeric else torch.zeros_like(points[:, :1])
        missing = ~points.detach()[:, self.categorical].isfinite().all(1, keepdim=True)
        return Rows(numbers.masked_fill(missing, math.nan), codes.nan_to_num(0.0).long())

    def merged(self, numeric: Tensor, categorical: Tensor) -> Tensor:
        """(..., count) from the values of each kind of column."""
        out = numeric.new_empty(*categorical.shape[:-1], self.count)
        out[..., self.numeric] = numeric[..., : len(self.numeric)]
        out[..., self.categorical] = categorical.to(out.dtype)
        return out

    def join(self, rows: Rows) -> Tensor:
        """The inverse of ``split``."""
        if rows.codes is None:
            return rows.numbers
        return from_codes(self.merged(rows.numbers, rows.codes), self.categories)

    def penalties(self, smoothing: Tensor) -> Tensor:
        others = smoothing.new_tensor(self.sizes) - 1
        most = others / (others + 1)
        if not ((smoothing >= 0) & (smoothing <= most * (1 + 1e-6))).all():
            raise ValueError(
                "bandwidth: the smoothing of a column of c categories lies from 0 to (c - 1) / c, "
                f"here {most.tolist()}, but got {smoothing.tolist()}"
            )
        penalties = ((1 - smoothing) * others / smoothing).log().nan_to_num(LARGEST_PENALTY)
        return penalties.clamp(_LEAST_PENALTY, LARGEST_PENALTY)

    def smoothing(self, penalties: Tensor) -> Tensor:
        given = (penalties.new_tensor(self.sizes) - 1) * (-penalties).exp()
        return given / (1 + given)


def log_kept(penalties: Tensor, sizes: list[int]) -> Tensor:
    """log(1 - smoothing) for each column."""
    return -((penalties.new_tensor(sizes) - 1) * (-penalties).exp()).log1p()


class CategoryKernel(NamedTuple):
    """The categorical factor of each kernel of a density.

    Mass sums to 1 over the known categories. Outside that total, every kernel gives ``floor`` to
    an unseen one.
    """

    codes: Tensor  # (kernels, K)
    sizes: list[int]
    penalties: Tensor  # (K,), in the widest float type
    floor: float

    def log_peak(self, codes: Tensor) -> Tensor:
        """(..., K) to (...): the log factor of a kernel that pays no penalty for known categories."""
        unseen = codes == codes.new_tensor(self.sizes)
        logs = log_kept(self.penalties, self.sizes)
        return torch.where(unseen, math.log(self.floor), logs).sum(-1)

    def log_scale(self, codes: Tensor) -> Tensor:
        """What a log sum with penalties lacks; in it, an unseen category paid one to every kernel."""
        unseen = codes == codes.new_tensor(self.sizes)
        return self.log_peak(codes) + (unseen * self.penalties).sum(-1)

    def log_factors(self, codes: Tensor) -> Tensor:
        """(kernels,) for one combination (K,) of categories."""
        differs = (self.codes != codes) & (codes != codes.new_tensor(self.sizes))
        return self.log_peak(codes) - (differs * self.penalties).sum(1)

    def draw(self, kernels: Tensor, generator: torch.Generator | None) -> Tensor:
        """(count, K) categories from the given kernels."""
        own, sizes = self.codes[kernels], self.codes.new_tensor(self.sizes)
        chance = self.penalties.new_empty(2, *own.shape).uniform_(generator=generator)
        other = (own + 1 + (chance[1] * (sizes - 1)).long()) % sizes
        return torch.where(chance[0] < log_kept(self.penalties, self.sizes).exp(), own, other)

    def log_prob(self, mixture: Mixture, query: Rows, exclude: Tensor | None = None) -> Tensor:
        """(M,) in one fused pass, for a plain mixture with no scales; ``exclude`` (M,) names kernels."""
        assert query.codes is not None
        assert mixture.bandwidth.scales is None
        axes = OwnAxes(mixture.centres, mixture.bandwidth)
        data = axes.data
        weights, rows = mixture.weights, None if exclude is None else exclude[None]
        terms = Terms(
            axes(query.numbers[None]),
            data,
            axes.widths,
            log_weights=None if weights is None else relative_log_weights(weights, data.dtype),
            penalties=cast(self.penalties, data.dtype)[None],
            query_codes=query.codes[None],
            data_codes=self.codes[None],
            query_ids=rows,
            data_ids=None if rows is None else row_numbers(data),
        )
        shift = self.log_scale(query.codes) - mixture.log_normaliser(rows)[0]
        if weights is not None:
            shift = shift + cast(weights.detach().max(), shift.dtype).log()
        value = kernel_means(terms, mixture.kernel)[0][0, :, 0] + shift
        infinite = query.numbers.isinf().any(1) & ~query.numbers.isnan().any(1)
        return cast(value.masked_fill(infinite, -math.inf), query.numbers.dtype)

    def log_prob_by_weights(
        self,
        log_prob_under: Callable[[Tensor, Tensor], Tensor],
        weights: Tensor,
        codes: Tensor,
        left_out: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """(M,) for any mixture: p(x, c) = P(c) p(x | c), where c only changes the kernels' weights.

        Args:
            log_prob_under: from weights (kernels,) and some queries' numbers in ``codes``, to their
                numeric log densities under those weights, less any row left out.
            weights: (kernels,), in the widest float type.
            left_out: the row (M,) that each query leaves out, and the row (kernels,) of each kernel.
        """
        combinations, which = codes.unique(dim=0, return_inverse=True)
        order = which.argsort(stable=True)
        groups, parts = order.split(which.bincount().tolist()), [weights[:0]]
        for combination, queries in zip(combinations, groups, strict=False):
            logs = self.log_factors(combination)
            unit = logs.detach().masked_fill(weights == 0, -math.inf).max()
            own = weights * (logs - unit).clamp(-LARGEST_PENALTY, 0).exp()
            share = _total(own, left_out, queries) / _total(weights, left_out, queries)
            parts.append(log_prob_under(own, queries) + share.log() + unit)
        return torch.cat(parts)[order.argsort()]


def _total(weights: Tensor, left_out: tuple[Tensor, Tensor] | None, queries: Tensor) -> Tensor:
    if left_out is None:
        return weights.sum()
    rows, owners = left_out[0][queries], left_out[1]
    count = int(torch.maximum(rows.max(), owners.max())) + 1
    return sum_of_others(weights.new_zeros(count).index_add(0, owners, weights))[rows]
