"""Finding near copies: rows far closer to each other than to any other row."""

import numpy as np
import torch

from torchdensity._engine.nearest import nearest

Array = np.ndarray

_MOST_COPIES = 12
_ROWS_FOR_EACH_COPY = 8
_PROBES = 2000


def _gap(dim: int) -> float:
    """Chance puts at most this share of rows that many times nearer one row than the next."""
    return 0.03 if dim <= 2 else 0.1


def near_copies(distinct: Array) -> Array | None:
    """For each of the (N, D) distinct rows, the first row that it nearly copies, which may be itself.

    None if there are no more than chance would make.
    """
    count, dim = distinct.shape
    if (most := min(_MOST_COPIES, count // _ROWS_FOR_EACH_COPY)) == 0:
        return None
    points = torch.from_numpy(distinct).double()
    points = points - points[0]
    points = (points / points.abs().mean(0).clamp_min(1e-300))[None]
    points = points if dim <= 3 else points.float()
    cache: dict[object, object] = {}

    def firsts(rows: torch.Tensor) -> tuple[Array, bool]:
        found = nearest(points[:, rows], points, most + 1, rows[None], checked=True, cache=cache)
        distances, others = (values[0] for values in found)
        before_gap = distances[:, :-1] < _gap(dim) * distances[:, 1:]
        copies = before_gap.flip(1).cumsum(1).flip(1) > 0
        chance = _gap(dim) * len(rows)
        many = int(copies[:, 0].sum()) > 1.5 * chance + 5 * chance**0.5 + 3
        return others[:, :-1].masked_fill(~copies, count).amin(1).minimum(rows).numpy(), many

    every = torch.arange(count, device="cpu")
    if count > _PROBES and not firsts(every[:: count // _PROBES])[1]:
        return None
    first, many = firsts(every)
    return first[first] if many else None
