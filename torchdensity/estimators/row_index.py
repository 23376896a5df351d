"""Recognising a model's own training rows among its queries, and copies among those rows."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.index import Index
from torchdensity._engine.metric import unit_vectors
from torchdensity._runtime.tensors import ascending, widest_float

_CHUNK_ELEMENTS = 2**18
# Two rows that agree along this many random directions are all but sure to be the same.
_PROJECTIONS = 4
_CELL = 2.0**-11
# How far apart, in units of rounding, two ways to write one direction or angle can come out.
_DIRECTION_ROUNDINGS, _ANGLE_ROUNDINGS = 4, 16


class RowIndex(Protocol):
    def find(self, points: Tensor) -> Tensor:
        """For each of (M, D) points, a training row that is the same point, or -1."""

    def copies(self) -> Tensor:
        """For each training row, one of the rows that are the same point; all of them get the same."""


def _chunks(points: Tensor) -> tuple[Tensor, ...]:
    return points.split(max(1, _CHUNK_ELEMENTS // points.shape[1]))


def _hash(points: Tensor) -> Tensor:
    wide = torch.promote_types(points.dtype, torch.float32)
    words = points.shape[1] * wide.itemsize // 4
    odd = np.random.default_rng(0).integers(2**63, size=words) | 1
    multipliers = torch.from_numpy(odd).to(points.device)
    # Adding zero turns -0.0 into 0.0.
    parts = (
        (chunk.to(wide) + 0.0).reshape(-1).view(torch.int32).view(-1, words).long()
        for chunk in _chunks(points)
    )
    return torch.cat([p @ multipliers if p.is_cpu else (p * multipliers).sum(1) for p in parts])


class _Sieve:
    """A table of hashes' leading bits, which turns most other hashes away."""

    def __init__(self, keys: Tensor) -> None:
        self._shift = 60 - min(len(keys).bit_length(), 24)
        self._taken = keys.new_zeros(2 ** (64 - self._shift), dtype=torch.bool)
        self._taken[keys >> self._shift] = True

    def may_hold(self, keys: Tensor) -> Tensor:
        return self._taken[keys >> self._shift]


class EqualRows:
    """Rows that are equal in the data's type, looked up by a hash of their bits."""

    def __init__(self, data: Tensor) -> None:
        keys = _hash(data)
        self._data, self._rows = data, ascending(keys)
        self._keys = keys[self._rows]
        self._sieve = _Sieve(keys)

    def find(self, points: Tensor) -> Tensor:
        points = points.to(self._data.dtype)
        keys = _hash(points)
        return self._confirmed(points, keys, self._sieve.may_hold(keys).nonzero()[:, 0], None)

    def copies(self) -> Tensor:
        later = (self._keys[1:] == self._keys[:-1]).nonzero()[:, 0] + 1
        own = torch.arange(len(self._data), device=self._data.device)
        if not len(later):
            return own
        keys = torch.empty_like(self._keys).index_copy_(0, self._rows, self._keys)
        return self._confirmed(self._data, keys, self._rows[later], own)

    def _confirmed(
        self, points: Tensor, keys: Tensor, likely: Tensor, rest: Tensor | None
    ) -> Tensor:
        rows = torch.full_like(keys, -1) if rest is None else rest
        for part in likely.split(max(1, _CHUNK_ELEMENTS // points.shape[1])):
            at = torch.searchsorted(self._keys, keys[part]).clamp_max_(len(self._keys) - 1)
            same = self._keys[at] == keys[part]
            part, found = part[same], self._rows[at[same]]
            equal = (self._data[found] == points[part]).all(1)
            rows[part[equal]] = found[equal]
        return rows


class _RoundedRows:
    """Rows that have many spellings, which meet to within rounding once they are ``_embedded``."""

    _roundings: int

    def __init__(self, data: Tensor) -> None:
        self._data = data
        self._index = Index(self._projected(data)[None], checked=True)
        self._sieve = _Sieve(_hash((self._index.data[0] / _CELL).round()))

    def _embedded(self, points: Tensor) -> Tensor:
        raise NotImplementedError

    def _projected(self, points: Tensor) -> Tensor:
        """Onto orthonormal directions, which bring no two points further apart."""
        dim = self._embedded(self._data[:1]).shape[1]
        random = np.random.default_rng(0).normal(size=(dim, min(dim, _PROJECTIONS)))
        axes = torch.from_numpy(np.linalg.qr(random)[0]).to(widest_float(points.device))
        return torch.cat(
            [self._embedded(chunk) @ axes.to(points.device) for chunk in _chunks(points)]
        )

    def _tolerance(self, points: Tensor) -> float:
        return self._roundings * max(torch.finfo(x.dtype).eps for x in (points, self._data))

    def _confirmed(self, points: Tensor, likely: Tensor, found: Tensor, rows: Tensor) -> Tensor:
        for part in likely.split(max(1, _CHUNK_ELEMENTS // points.shape[1])):
            apart = self._embedded(points[part]) - self._embedded(self._data[found[part]])
            same = part[apart.norm(dim=1) <= self._tolerance(points)]
            rows[same] = found[same]
        return rows

    def find(self, points: Tensor) -> Tensor:
        keys, reach = self._projected(points), 2 * self._tolerance(points)
        cells = (keys / _CELL).round()
        # A row's copy lies in its own cell, unless the row is at that cell's edge.
        at_edge = (keys - cells * _CELL).abs_().amax(1) > _CELL / 2 - reach
        suspects = (self._sieve.may_hold(_hash(cells)) | at_edge).nonzero()[:, 0]
        apart, nearest = (part[:, 0] for part in self._index.nearest(keys[suspects], 1))
        found = nearest.new_zeros(len(points)).index_copy_(0, suspects, nearest)
        likely = suspects[apart <= reach]
        return self._confirmed(points, likely, found, torch.full_like(found, -1))

    def copies(self) -> Tensor:
        """Copies lie side by side along every axis, so splitting at each gap never parts them."""
        keys, gap = self._index.data[0], 2 * self._tolerance(self._data)
        own = rows = torch.arange(len(keys), device=keys.device)
        runs = torch.zeros_like(rows)
        for key in keys.unbind(1):
            order = ascending(key[rows])
            order = order[runs[order].argsort(stable=True)] if runs.any() else order
            rows, runs = rows[order], runs[order]
            starts = (runs.diff(prepend=runs[:1] - 1) != 0) | (key[rows] - key[rows.roll(1)] > gap)
            crowded = ~(starts & starts.roll(-1))
            rows, runs = rows[crowded], starts.cumsum(0)[crowded]
        leaders = rows[torch.searchsorted(runs, runs)]
        return self._confirmed(self._data, rows, own.index_copy(0, rows, leaders), own.clone())


class SameDirection(_RoundedRows):
    """A vector is the same point as its positive multiples."""

    _roundings = _DIRECTION_ROUNDINGS

    def _embedded(self, points: Tensor) -> Tensor:
        return unit_vectors(points.to(widest_float(points.device)))


class SamePhase(_RoundedRows):
    """Along a periodic axis, a value is the same point as itself plus a period."""

    _roundings = _ANGLE_ROUNDINGS

    def __init__(self, data: Tensor, periods: Sequence[float | None]) -> None:
        self._periods = {axis: period for axis, period in enumerate(periods) if period}
        self._others = [axis for axis, period in enumerate(periods) if not period]
        super().__init__(data)

    def _embedded(self, points: Tensor) -> Tensor:
        wide = points.to(widest_float(points.device))
        periods = wide.new_tensor(list(self._periods.values()))
        angles = wide[:, list(self._periods)].remainder(periods) * (2 * math.pi / periods)
        parts = [angles.cos(), angles.sin()]
        if self._others:
            # The other columns must be equal, so their hash stands in for them.
            keys = _hash(points[:, self._others].to(self._data.dtype))
            parts.append(keys.view(torch.int16).view(-1, 4).to(wide.dtype) / 2**12)
        return torch.cat(parts, 1)
