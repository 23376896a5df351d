"""Categorical columns, under Aitchison and Aitken's kernel.

In a column of c categories, a row keeps 1 - smoothing of its mass for its own category, and gives
smoothing / (c - 1) to each other one. So a pair of rows that differ there loses a fixed number of
nats, the column's penalty.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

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
