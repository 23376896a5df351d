"""Recognising a model's own training rows among its queries."""

import torch
from torch import Tensor

_CHUNK_ELEMENTS = 2**18


class RowIndex:
    """Looks rows of (N, D) data up by a hash of their bits."""

    def __init__(self, data: Tensor) -> None:
        words, generator = data.shape[1] * data.element_size() // 4, torch.Generator()
        odd = torch.randint(2**62, (words,), generator=generator.manual_seed(0), device="cpu") | 1
        self._data, self._multipliers = data, odd.to(data.device)
        self._keys, self._rows = self._hash(data).sort()

    def _hash(self, points: Tensor) -> Tensor:
        # Adding zero turns -0.0 into 0.0.
        chunks = points.split(max(1, _CHUNK_ELEMENTS // points.shape[1]))
        words = ((chunk + 0.0).contiguous().view(torch.int32) for chunk in chunks)
        return torch.cat([(part * self._multipliers).sum(1) for part in words])

    def find(self, points: Tensor) -> Tensor:
        """For each of (M, D) points, a row that equals it in the data's type, or -1."""
        points = points.to(self._data.dtype)
        keys = self._hash(points)
        at = torch.searchsorted(self._keys, keys).clamp_max_(len(self._keys) - 1)
        rows = torch.where(self._keys[at] == keys, self._rows[at], -1)
        likely = (rows >= 0).nonzero()[:, 0]
        for part in likely.split(max(1, _CHUNK_ELEMENTS // points.shape[1])):
            rows[part[(self._data[rows[part]] != points[part]).any(1)]] = -1
        return rows
