"""A batch of weighted samples, with any padding behind the real rows."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchdensity._information.tables import shuffle_keys, shuffles
from torchdensity._runtime.tensors import widest_float


class Sample(NamedTuple):
    columns: Tensor  # (B, D, N), finite, in the widest float type; zero in the padding
    shares: Tensor  # (B, 1, N): weights that add up to 1; zero in the padding
    rows: Tensor  # (B, 1, 1): how many are real
    size: Tensor  # (B, 1, 1): how many rows of equal weight would say as much
    even: bool  # all rows are real, and weigh the same
    dtype: torch.dtype  # in which distances are measured

    @staticmethod
    def of(points: Tensor, weights: Tensor | None) -> "Sample":
        """From finite (B, N, D) points and (B, N) weights. A row of weight zero is padding."""
        wide, (batch, rows, _) = widest_float(points.device), points.shape
        columns = points.mT.contiguous().to(wide)
        shares = columns.new_full((batch, 1, rows), 1 / rows)
        count = columns.new_full((batch, 1, 1), rows, dtype=torch.long)
        sample = Sample(columns, shares, count, count.to(wide), True, points.dtype)
        return sample if weights is None else sample.reweighted(weights.to(wide)[:, None])[0]

    def reweighted(self, weights: Tensor) -> tuple["Sample", Tensor]:
        """With (B, 1, N) weights in place of its own; also where each new row was."""
        real = weights > 0
        order = (~real).to(torch.uint8).argsort(dim=2, stable=True)
        columns = pick(torch.where(real, self.columns, 0.0), order)
        weights = torch.where(real, weights, 0.0).gather(2, order)
        count = real.sum(2, keepdim=True)
        shares = weights / weights.sum(2, keepdim=True)
        size = shares.square().sum(2, keepdim=True).reciprocal()
        return Sample(columns, shares, count, size, False, self.dtype), order

    @property
    def places(self) -> Tensor:
        return torch.arange(self.columns.shape[2], device=self.columns.device)

    @property
    def real(self) -> Tensor:
        return self.places < self.rows

    def mean(self, values: Tensor) -> Tensor:
        """(B, C, N) -> (B, C, 1)."""
        if self.even:
            return values.mean(2, keepdim=True)
        return (values * self.shares).sum(2, keepdim=True)

    def standardised(self, values: Tensor) -> tuple[Tensor, Tensor]:
        """Columns of mean 0 and variance 1, and the logs of their deviations; a constant one is 0."""
        # Subtracting a value first leaves a constant column exactly zero.
        values = self.padded(values - values[..., :1].detach(), 0.0)
        unit = values.detach().abs().amax(2, keepdim=True).clamp_min(torch.finfo(values.dtype).tiny)
        centred = (values - self.mean(values)) / unit
        variance = self.mean(centred * centred)
        deviation = torch.where(variance > 0, variance, 1.0).sqrt()
        return torch.where(variance > 0, centred / deviation, 0.0), (deviation * unit).log()

    def covariance(self, centred: Tensor) -> Tensor:
        return (centred * self.shares) @ centred.mT

    def twice(self) -> "Sample":
        """The weights of a batch that has a twin of each sample behind it."""
        shares, count, size = (torch.cat([v, v]) for v in (self.shares, self.rows, self.size))
        return self._replace(shares=shares, rows=count, size=size)

    def shuffle(self) -> Tensor:
        """(1 or B, 1, N): an order of the real rows, which leaves the padding in place."""
        rows, device = self.columns.shape[2], self.columns.device
        if self.even:
            return shuffles(1, rows, device)[None]
        return torch.where(self.real, shuffle_keys(rows, device), 2**31 + self.places).argsort(2)

    def drawn_rows(self) -> Tensor:
        """Like ``shuffle``, with each row as frequent as its weight says."""
        if self.even:
            return self.shuffle()
        levels = (self.shuffle().to(self.shares.dtype) + 0.5) / self.rows
        return torch.searchsorted(self.shares.detach().cumsum(2), levels).minimum(self.rows - 1)

    def padded(self, values: Tensor, fill: float = math.inf) -> Tensor:
        return values if self.even else torch.where(self.real, values, fill)


def pick(values: Tensor, rows: Tensor) -> Tensor:
    """``gather`` along the rows, with the other two axes broadcast."""
    batch = max(values.shape[0], rows.shape[0])
    columns = max(values.shape[1], rows.shape[1])
    return values.expand(batch, columns, -1).gather(2, rows.expand(batch, columns, -1))


def put_back(values: Tensor, order: Tensor) -> Tensor:
    """Undoes ``pick`` with a permutation."""
    return torch.empty_like(values).scatter(2, order.expand_as(values), values)
