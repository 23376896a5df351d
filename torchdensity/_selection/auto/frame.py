"""The coordinates in which kernels are made: warped, without constant columns, of unit spread."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchdensity._model.space import Axis, Space
from torchdensity._model.warp import Warp
from torchdensity._selection.auto.gaussians import Box
from torchdensity._selection.auto.rows import box_of
from torchdensity._selection.rules import constant_widths, is_constant, no_spread


def _warped(values: Tensor, warp: Warp | None) -> Tensor:
    """A few columns at a time, and only the bent ones, so that a wide table makes no large copies."""
    if warp is None:
        return values
    warped = values.clone()
    for axes in warp.bent.nonzero()[:, 0].split(max(1, 2**18 // len(values))):
        warped[:, axes] = warp.select(axes.tolist()).forward(values[:, axes])
    return warped


class Frame(NamedTuple):
    warp: Warp | None
    varying: Tensor  # the columns that are not constant
    centre: Tensor  # (D,) in warped units; on a periodic axis, opposite the seam
    spread: Tensor  # (D,) in warped units; for a constant column, its kernels' width

    @property
    def complete(self) -> bool:
        return len(self.varying) == len(self.centre)

    def warped(self, values: Tensor) -> Tensor:
        return _warped(values, self.warp)

    def _scaled(self, warped: Tensor) -> Tensor:
        points = (warped - self.centre).div_(self.spread)
        return points if self.complete else points[:, self.varying]

    def points(self, values: Tensor, space: Space) -> Tensor:
        """(N, varying) from rows in the data's units."""
        return self._scaled(self.warped(_around(values, self.centre, space)))

    def log_jacobian(self, values: Tensor) -> Tensor:
        """What to add to a log density at ``points(values)``, constant columns aside."""
        scaling = -self.spread[self.varying].log().sum()
        return scaling + (
            0 * values[:, 0] if self.warp is None else self.warp.log_slope(values).sum(1)
        )

    def space(self, space: Space) -> Space:
        """Where the points live."""
        if not space.axes:
            return space
        ends = self._scaled(self.warped(torch.stack(box_of(space, len(self.centre)))))
        periods = [space.axes[d].period for d in self.varying.tolist()]
        each = zip(ends.T.tolist(), periods, self.spread[self.varying].tolist(), strict=True)
        axes = tuple(
            Axis(low, high, period and period / unit) for (low, high), period, unit in each
        )
        return Space(axes).select(range(len(axes)))


def walls_of(space: Space, dim: int) -> Box | None:
    return box_of(space, dim) if space.bounded else None


def _around(values: Tensor, centre: Tensor, space: Space) -> Tensor:
    if not space.periodic:
        return values
    periods = values.new_tensor([axis.period or 0.0 for axis in space.axes])
    turns = ((values - centre) / periods).round().nan_to_num(0.0, 0.0, 0.0)
    return values - turns * periods


def _opposite_the_emptiest(column: Tensor, period: float) -> float:
    ordered = (column % period).sort().values
    window = max(1, len(ordered) // 20)
    spans = torch.cat([ordered[window:], ordered[:window] + period]) - ordered
    widest = int(spans.argmax())
    return math.remainder(float(ordered[widest] + spans[widest] / 2) + period / 2, period)


def fit_frame(values: Tensor, warp: Warp | None, space: Space, dtype: torch.dtype) -> Frame:
    """From (N, D) rows without strays, which were stored in ``dtype``."""
    values = _warped(values, warp)
    centre = values.median(0).values
    for d, axis in enumerate(space.axes):
        if axis.period is not None:
            centre[d] = _opposite_the_emptiest(values[:, d], axis.period)
    values = _around(values, centre, space)
    lower, middle, upper = torch.from_numpy(np.quantile(values.numpy(), [0.25, 0.5, 0.75], axis=0))
    # In units of the largest offset, so that no square overflows or underflows.
    unit = (values - middle).abs().amax(0).clamp_min(1e-300)
    if not unit.isfinite().all():
        raise ValueError("bandwidth: the variance of X overflows; rescale X")
    variances = ((values - middle) / unit).var(0, correction=0)
    constant, deviation = is_constant(middle / unit, variances, dtype), variances.sqrt() * unit
    if constant.all():
        raise no_spread()
    spread = ((upper - lower) / 1.349).clamp(1e-3 * deviation, deviation)
    spread = torch.where(constant, constant_widths(middle), spread)
    return Frame(warp, (~constant).nonzero()[:, 0], centre, spread)
