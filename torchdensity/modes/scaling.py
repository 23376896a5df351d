"""Putting a table's columns on one scale, whatever their units.

Each function gives (D,), or () where the bandwidth is to be one number.
"""

import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.index import Index
from torchdensity._runtime.tensors import widest_float
from torchdensity._selection.request import Request

_ROUNDS = 3
_NEIGHBOURS = 10
_MOST_STRESS = 8


def _shaped(request: Request, values: Tensor) -> Tensor:
    return values.max() if request.bandwidth_type == "scalar" else values


def rounding_steps(request: Request) -> Tensor:
    """The spacing of each column that holds at least four evenly spaced values; 0 for the rest."""
    steps = []
    for column in request.data.numpy(force=True).T:
        gaps = np.diff(np.unique(column)).astype(float)
        even = len(gaps) >= 3 and np.count_nonzero(gaps < 1.01 * gaps.min()) > len(gaps) / 2 + 1
        steps.append(gaps.min() if even and not request.space.spherical else 0.0)
    return _shaped(request, request.data.new_tensor(steps, dtype=widest_float(request.data.device)))


def column_ranges(request: Request) -> tuple[Tensor, Tensor]:
    """The ranges without strays, and the data with its strays brought in, starting from zero.

    Unlike a deviation, a range does not make much of a column that is nearly always the same.
    """
    data = request.data.to(widest_float(request.data.device))
    if request.space.periodic:
        data = request.space.around_circular_mean(data, request.weights)
    ordered, cut = data.sort(0).values, (len(data) + 80) // 100
    low, high = ordered[cut], ordered[-1 - cut]
    fence = (high - low).masked_fill(high == low, torch.inf)
    least = data.where(data >= low - fence, low).amin(0)
    most = data.where(data <= high + fence, high).amax(0)
    ranges = most - least
    ranges = ranges.where(ranges > 0, ranges[ranges > 0].log().mean().exp())
    return _shaped(request, ranges), data.clamp(least, most) - least


def column_scales(request: Request) -> Tensor:
    """The ranges, narrowed for each column by how much better neighbours agree in it than any two rows.

    A column along which many clusters lie has a wide range, and would otherwise count for least.
    """
    ranges, data = column_ranges(request)
    if ranges.ndim == 0:
        return ranges
    scales, spread = ranges, 2 * data.var(0)
    for _ in range(_ROUNDS):
        places = (data / scales).float()
        count = min(_NEIGHBOURS + 1, len(data))
        found = Index(places[None], checked=True).nearest(places, count)[1][:, 1:]
        local = torch.stack([(data[rows] - data).square().mean(0) for rows in found.T]).mean(0)
        agreement = (local / spread).sqrt()
        agreement = agreement.nan_to_num(1.0) / agreement.nanmedian().clamp_min(1e-9)
        scales = ranges * agreement.clamp(1 / _MOST_STRESS, _MOST_STRESS)
    return scales
