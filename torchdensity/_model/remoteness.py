"""How remote a row is from the data, at every scale from its nearest neighbour to a crowd.

The k-th neighbour's distance finds a row that stands alone, but k rows together hide from it. So a
row is judged at the k where it stands out most, for k from 1 to an eighth of the data.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from torchdensity._engine.index import Index
from torchdensity._engine.search import Found
from torchdensity._runtime.tensors import widest_float

_LARGEST_SHARE = 1 / 8
# The 256th neighbour among all rows is about the 16th among a sixteenth of them, and far cheaper.
_THINNING, _LONGEST_LIST, _SMALLEST_SAMPLE = 16, 16, 512
# A value this many times the width of a column's middle 80% beyond it says nothing of its scale.
_GROSS = 30
_QUANTILE_ROWS = 4096
_CHUNK_ELEMENTS = 2**22
# Of a standardised value, so that its square still fits a float32.
_FURTHEST = 1e12


class Columns(NamedTuple):
    """Each column's middle and width (D,). A column that never varied has width zero."""

    centre: Tensor
    width: Tensor

    def standardise(self, points: Tensor, count: int, eps: float) -> Tensor:
        """In a constant column, a new value lies as far out as the one odd value among ``count`` would."""
        varied = self.width > 0
        unit, constant = self.width.where(varied, 1.0), not varied.all()

        def of_chunk(chunk: Tensor) -> Tensor:
            apart = chunk - self.centre
            u = (apart / unit).clamp_(-_FURTHEST, _FURTHEST)
            if constant:
                differs = apart.abs() > 8 * eps * self.centre.abs()
                u = u.where(varied | u.isnan(), differs * count**0.25)
            return u.to(points.dtype)

        return torch.cat(
            [of_chunk(part) for part in points.split(_CHUNK_ELEMENTS // 16 // len(unit) + 1)]
        )


def measure_columns(data: Tensor) -> Columns:
    """The width is the geometric mean of the deviation and the range.

    The deviation alone would make a column that is nearly always zero drown out all the others.
    """
    wide, eps = widest_float(data.device), torch.finfo(data.dtype).eps
    ranked = data[:: len(data) // _QUANTILE_ROWS + 1].sort(0).values
    tenth = len(ranked) // 10
    low, centre, high = (ranked[at].to(wide) for at in (tenth, len(ranked) // 2, -1 - tenth))
    reach = (_GROSS * (high - low)).where(high - low > 8 * eps * centre.abs(), math.inf)
    widths = []
    for axes in torch.arange(len(centre)).split(_CHUNK_ELEMENTS // len(data) + 1):
        part = slice(int(axes[0]), int(axes[-1]) + 1)
        values = data[:, part] - centre[part]
        values.masked_fill_(values.abs() > reach[part], 0.0)
        span = values.amax(0) - values.amin(0)
        relative = (values / span).std(0, correction=0)
        widths.append((span * relative.sqrt()).where(span > 8 * eps * centre[part].abs(), 0.0))
    return Columns(centre, torch.cat(widths))


class Level(NamedTuple):
    size: int  # of the sample that is searched
    ranks: list[int]  # of the neighbours in it whose distances count


def plan_levels(count: int, available: int) -> list[Level]:
    """For ``count`` rows, of which at least ``available`` are left when a row's copies are held out."""
    sizes = [count]
    while sizes[-1] > _SMALLEST_SAMPLE:
        sizes.append(max(sizes[-1] // _THINNING, _SMALLEST_SAMPLE))
    levels, reached = [], 0.0
    for size in sizes:
        most = max(int(size * _LARGEST_SHARE), 2) if size == sizes[-1] else _LONGEST_LIST
        most = min(most, size - (count - available) * size // count)
        # In a sample, the nearest few are too much a matter of chance.
        ranks = [2**n for n in range(0 if size == count else 2, (most - 1).bit_length())] + [most]
        if ranks := [rank for rank in ranks if rank / size > reached]:
            levels.append(Level(size, ranks))
            reached = most / size
    return levels


class Scales:
    """Searches of standardised points (N, D) and of nested samples of them.

    Args:
        sample: row numbers in random order, as many as the largest sample.
        groups: (N,); a query can leave out one group.
    """

    def __init__(self, points: Tensor, sample: Tensor, groups: Tensor, levels: list[Level]) -> None:
        self.points, self.levels = points, levels
        self._rows = [
            None if level.size == len(points) else sample[: level.size] for level in levels
        ]
        self._indexes = [
            Index(points[None], ids=groups[None], checked=True)
            if rows is None
            else Index(points[rows][None], ids=groups[rows][None], checked=True)
            for rows in self._rows
        ]

    def search(self, level: int, query: Tensor, k: int, exclude: Tensor | None) -> Found:
        found, rows = self._indexes[level].nearest(query, k, exclude), self._rows[level]
        return found if rows is None else found._replace(rows=rows[found.rows])

    def distances(self, query: Tensor, exclude: Tensor | None) -> Tensor:
        """(M, scales): to the neighbour of each rank, level by level."""
        parts = []
        for index, level in zip(self._indexes, self.levels, strict=True):
            columns, step = [rank - 1 for rank in level.ranks], _CHUNK_ELEMENTS // level.ranks[-1]
            pieces = [
                index.nearest(
                    query[start : start + step],
                    level.ranks[-1],
                    None if exclude is None else exclude[start : start + step],
                ).distances[:, columns]
                for start in range(0, max(len(query), 1), step)
            ]
            parts.append(torch.cat(pieces))
        return torch.cat(parts, 1)


def usual_distances(distances: Tensor) -> tuple[Tensor, Tensor]:
    """The median and the spread of the training rows' distances (N, scales), at each scale."""
    ranked = distances[:: len(distances) // 2**16 + 1].sort(0).values
    median, high = ranked[len(ranked) // 2], ranked[len(ranked) * 9 // 10]
    deviation = (ranked - median).abs().sort(0).values[len(ranked) // 2]
    # In rounded data most rows have the very same distance.
    spread = deviation.maximum((high - median) / 4).maximum(median / 100)
    return median, spread.where(spread > 0, 1.0)
