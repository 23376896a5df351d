"""The bins along one axis: where their edges are, how they grow, and how two sets line up."""

import functools
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchdensity._runtime.tensors import moved, widest_float

MAX_LISTED_BINS = 2**24
_ALIGNMENT = 1e-6  # of a bin's width


def narrowest_width(*values: float) -> float:
    """With bins this wide among such values, a division misses the right bin by at most one."""
    return max(8 * sys.float_info.epsilon * max(map(abs, values)), sys.float_info.min)


@dataclass(frozen=True)
class EvenAxis:
    """Edge k is ``k * width + origin``, rounded as ``numpy.linspace`` does, and never stored.

    Bins are half-open, except that the one below edge ``closed_at`` ends on ``closed_edge`` and
    includes it. That is NumPy's last bin; it keeps its values when bins are added beyond it.
    """

    origin: float
    width: float
    first: int
    count: int
    grows: bool
    closed_at: float = math.inf
    closed_edge: float = math.inf

    def __post_init__(self) -> None:
        low, high = (k * self.width + self.origin for k in (self.first, self.first + self.count))
        resolved = self.width >= narrowest_width(low, high, self.origin) / 2
        if not (self.count > 0 and resolved and math.isfinite(high - low)):
            raise ValueError(
                f"float64 cannot hold bins of width {self.width:g} from {low:g} to {high:g}; "
                "use fewer bins, give a range, or shift and rescale the data"
            )

    def thresholds(self, bins: Tensor) -> Tensor:
        """The least value that each bin takes; bin ``count`` stands for what lies above."""
        steps = bins.to(widest_float(bins.device)) + self.first
        just_above = math.nextafter(self.closed_edge, math.inf)
        return torch.where(steps == self.closed_at, just_above, steps * self.width + self.origin)

    def edges_at(self, bins: Tensor) -> Tensor:
        edges = self.thresholds(bins)
        if self.closed_at != self.first + self.count:
            return edges
        return torch.where(bins == self.count, self.closed_edge, edges)

    def covering(self, low: float, high: float) -> "EvenAxis":
        """With as many more bins as it takes to hold both values."""
        if self.width < narrowest_width(low, high) / 2 or math.isinf(high - low):
            raise ValueError(
                f"X reaches from {low:g} to {high:g}, too far for float64 to hold bins of width "
                f"{self.width:g}; give a range, so that such rows count as outside"
            )
        first, last = min(self._bin_of(low), 0), max(self._bin_of(high), self.count - 1)
        if last - first + 1 == self.count:
            return self
        return replace(self, first=self.first + first, count=last - first + 1)

    def _bin_of(self, value: float) -> int:
        guess = math.floor((value - self.origin) / self.width) - self.first
        return guess - (value < self._threshold(guess)) + (value >= self._threshold(guess + 1))

    def _threshold(self, number: int) -> float:
        if (step := number + self.first) == self.closed_at:
            return math.nextafter(self.closed_edge, math.inf)
        return step * self.width + self.origin


@dataclass(frozen=True, eq=False)
class ListedAxis:
    """Edges of any spacing. Bins are half-open, and the last is closed."""

    edges: np.ndarray
    grows = False

    def __post_init__(self) -> None:
        if self.edges.ndim != 1 or not 1 < len(self.edges) <= MAX_LISTED_BINS + 1:
            raise ValueError(
                f"bins: an axis needs 2 to {MAX_LISTED_BINS + 1:,} edges in a flat list, "
                f"got shape {self.edges.shape}"
            )
        if not (np.isfinite(self.edges).all() and (self.edges[1:] > self.edges[:-1]).all()):
            raise ValueError("bins: edges must be finite and strictly increasing")

    @property
    def count(self) -> int:
        return len(self.edges) - 1

    def thresholds(self, bins: Tensor) -> Tensor:
        just_above = math.nextafter(self.edges[-1], math.inf)
        return torch.where(bins == self.count, just_above, self.edges_at(bins))

    def edges_at(self, bins: Tensor) -> Tensor:
        return moved(torch.from_numpy(self.edges), bins.device, widest_float(bins.device))[bins]


Axis = EvenAxis | ListedAxis


def as_table(axes: Sequence[Axis]) -> tuple[np.ndarray, np.ndarray]:
    """For compiled loops: a row of numbers for each axis, and all the listed edges."""
    rows, listed, used = [], [np.empty(0)], 0
    for axis in axes:
        if isinstance(axis, EvenAxis):
            above = math.nextafter(axis.closed_edge, math.inf)
            rows.append((axis.count, axis.origin, axis.width, axis.first, axis.closed_at, above))
        else:
            rows.append((axis.count, used, 0, 0, 0, 0))
            listed.append(axis.edges)
            used += len(axis.edges)
    return np.array(rows, np.float64), np.concatenate(listed)


class Axes(tuple[Axis, ...]):
    """Axes whose cells are numbered by one integer."""

    @functools.cached_property
    def size(self) -> int:
        return math.prod(axis.count for axis in self)

    table = functools.cached_property(as_table)

    @functools.cached_property
    def searchable(self) -> dict[tuple[torch.device, torch.dtype], tuple[Tensor, Tensor]]:
        """What the torch loops have prepared for each device and type."""
        return {}


def all_edges(axis: Axis, device: torch.device | str = "cpu") -> Tensor:
    if axis.count > MAX_LISTED_BINS:
        raise ValueError(
            f"an axis has {axis.count:,} bins, and at most {MAX_LISTED_BINS:,} can be listed; "
            "occupied_bins() gives the edges of those that hold data"
        )
    return axis.edges_at(torch.arange(axis.count + 1, device=device))


def ends(axis: Axis) -> list[float]:
    return axis.edges_at(torch.tensor([0, axis.count], device="cpu")).tolist()


def describe(axis: Axis) -> dict[str, Any]:
    """What JSON can hold, and :func:`from_description` reads."""
    return {"edges": axis.edges.tolist()} if isinstance(axis, ListedAxis) else dict(vars(axis))


def from_description(fields: dict[str, Any]) -> Axis:
    if "edges" in fields:
        return ListedAxis(np.array(fields["edges"], dtype=np.float64))
    return EvenAxis(**fields)


def union(one: Axis, other: Axis) -> tuple[Axis, int, int] | None:
    """An axis with the bins of both, and where each one's start in it; None if they do not align."""
    swapped = ends(other)[0] < ends(one)[0]
    lower, upper = (other, one) if swapped else (one, other)
    found: tuple[Axis, int] | None
    if isinstance(lower, EvenAxis) and isinstance(upper, EvenAxis):
        found = _even_union(lower, upper, one.grows)
    else:
        found = _listed_union(all_edges(lower).numpy(), all_edges(upper).numpy())
    if found is None:
        return None
    axis, offset = found
    return (axis, offset, 0) if swapped else (axis, 0, offset)


def _even_union(lower: EvenAxis, upper: EvenAxis, grows: bool) -> tuple[Axis, int] | None:
    low, high = ends(upper)
    start = round((low - lower.origin) / lower.width)
    slack = _ALIGNMENT * lower.width + narrowest_width(low, high, lower.origin) / 4
    for step, edge in ((start, low), (start + upper.count, high)):
        if abs(step * lower.width + lower.origin - edge) > slack:
            return None
    offset = start - lower.first
    axis = replace(lower, count=max(lower.count, offset + upper.count), grows=grows)
    if upper.closed_at == upper.first + upper.count and axis.count == offset + upper.count:
        axis = replace(axis, closed_at=start + upper.count, closed_edge=upper.closed_edge)
    return axis, offset


def _listed_union(lower: Any, upper: Any) -> tuple[Axis, int] | None:
    offset = int(np.abs(lower - upper[0]).argmin())
    shared = min(len(lower) - offset, len(upper))
    slack = _ALIGNMENT * min(np.diff(lower).min(), np.diff(upper).min())
    if np.abs(lower[offset : offset + shared] - upper[:shared]).max() > slack:
        return None
    return ListedAxis(np.concatenate([lower, upper[shared:]])), offset
