"""The tensors of a kernel sum, by name."""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

_Value = TypeVar("_Value")


class Wanted(NamedTuple):
    """Which operands' gradients are asked for."""

    query: bool = False
    data: bool = False
    metric: bool = False
    weights: bool = False
    scales: bool = False


class Gradients(NamedTuple):
    query: Tensor | None = None
    data: Tensor | None = None
    metric: Tensor | None = None
    weights: Tensor | None = None
    scales: Tensor | None = None


NOTHING_WANTED = Wanted()


class Operands(NamedTuple):
    """The tensors of log sum_j w_j s_j^-D k(|metric(x_j - q)| / s_j)."""

    query: Tensor  # (B, M, D)
    data: Tensor  # (B, N, D)
    metric: Tensor  # bandwidths (B, 1) or (B, D) to divide by, or a matrix (B, D, D) to multiply by
    weights: Tensor | None = None  # (B, N)
    scales: Tensor | None = None  # (B, N)
    query_ids: Tensor | None = None  # (B, M): pairs with equal ids are left out
    data_ids: Tensor | None = None  # (B, N)

    @property
    def has_matrix(self) -> bool:
        return self.metric.ndim == 3

    @property
    def wanted(self) -> Wanted:
        if not torch.is_grad_enabled():
            return NOTHING_WANTED
        return Wanted(
            self.query.requires_grad,
            self.data.requires_grad,
            self.metric.requires_grad,
            self.weights is not None and self.weights.requires_grad,
            self.scales is not None and self.scales.requires_grad,
        )

    @property
    def result_dtype(self) -> torch.dtype:
        """A log sum takes the weights' and scales' type if it is wider: their units may be large."""
        dtypes = [x.dtype for x in (self.query, self.weights, self.scales) if x is not None]
        return torch.float64 if torch.float64 in dtypes else torch.float32

    def log_determinant(self) -> Tensor:
        """Of the bandwidth, (B, 1)."""
        if self.has_matrix:
            return -self.metric.diagonal(dim1=1, dim2=2).log().sum(1, keepdim=True)
        logs = self.metric.log()
        return logs * self.data.shape[2] if logs.shape[1] == 1 else logs.sum(1, keepdim=True)


def spread_out(values: Iterable[_Value], present: Iterable[bool]) -> list[_Value | None]:
    """The values in the places that are ``present``, and None in the others."""
    remaining = iter(values)
    return [next(remaining) if on else None for on in present]
