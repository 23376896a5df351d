"""What the planner hands to a back end, and what comes back."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdensity._engine.columns import TOTAL, Moments, column_count
from torchdensity._kernels.formulas import GAUSSIAN, Kernel

# The accuracy contract: error in log density <= TOLERANCE + TAIL_TOLERANCE * nats below the peak.
TOLERANCE = {torch.float32: 1e-4, torch.float64: 1e-10}
TAIL_TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-12}
# The shares of it that each shortcut may spend; what they leave over is for rounding.
DROPPED_TERMS = 0.3  # by pruning or the screen; a lattice or strips spend this share instead
PRODUCT_DISTANCES = 0.6
DROPPED_IMAGES = 0.03
# Mirrors may give a query 2^this images; so many times a sum still fits in float32.
IMAGE_BITS = 96


# Each user of a store knows the type of what it keeps there.
Store = dict[Hashable, Any]


@dataclass(eq=False)
class Cloud:
    """A batch of point sets: ``coords`` is (B, N, D) and finite; per-point values are (B, N)."""

    coords: Tensor
    residual: Tensor | None = None  # (B, N, D): what rounding took from transformed coordinates
    log_weight: Tensor | None = None
    sign: Tensor | None = None  # of the weight; only with moments
    stretch: Tensor | None = None  # multiplies the squared distance of the point's pairs
    ids: Tensor | None = None  # pairs with equal ids are left out
    baseline: Tensor | None = None  # a query's log sum need only be accurate beside this one
    expected_queries: int = 0  # met so far under this bandwidth, by a cloud that is kept
    # Back ends keep their sorted copies here: those that outlive a bandwidth, and those that do not.
    geometry: Store = field(default_factory=dict)
    layouts: Store = field(default_factory=dict)
    summaries: Store = field(default_factory=dict)  # lattices and strips, which know nothing of ids

    def map(self, change: Callable[[Tensor], Tensor]) -> "Cloud":
        parts = (self.residual, self.log_weight, self.sign, self.stretch, self.ids, self.baseline)
        return Cloud(change(self.coords), *(p if p is None else change(p) for p in parts))  # type: ignore[arg-type]

    def note_queries(self, count: int) -> None:
        """A handful of queries costs as much as a full block of them."""
        self.expected_queries += max(count, 64)
        self.geometry["queries"] = self.geometry.get("queries", 0) + max(count, 64)

    def __getitem__(self, index: Any) -> "Cloud":
        return self.map(lambda values: values[index])


def empty_unit(dtype: torch.dtype) -> float:
    """LOG_UNIT of a sum with no terms yet; finite, so that differences of units are never NaN."""
    return torch.finfo(dtype).min


def merge_sums(parts: Tensor) -> Tensor:
    """Add partial sums, stacked along the first axis."""
    unit = parts[..., :TOTAL].amax(0)
    return torch.cat([unit, (parts[..., TOTAL:] * (parts[..., :TOTAL] - unit).exp()).sum(0)], -1)


def safe_range(tolerance: float, dtype: torch.dtype) -> float:
    """How many bandwidths from a centre positions may be rounded: exponents move by about
    range * rounding * distance."""
    return math.sqrt(min(tolerance, 1e-4) * TAIL_TOLERANCE[dtype]) / (4 * torch.finfo(dtype).eps)


class Trust(NamedTuple):
    """|q|^2 + |x|^2 - 2 q.x is good enough if it is >= max(share * (|q|^2 + |x|^2) - slack, floor)."""

    share: float
    slack: float
    floor: float


@dataclass(frozen=True, eq=False)
class Problem:
    """One kernel sum: for each query, a sum over the points."""

    queries: Cloud
    points: Cloud
    scale: Tensor  # (B, D): inverse bandwidths, applied after subtracting
    kernel: Kernel
    moments: Moments
    tolerance: float
    # Rows of (axis, sign, shift), in order of axis. A Gaussian term is summed over every combination
    # of these images of its query, none of which is nearer to any point. Only Numba takes them.
    mirrors: Tensor | None = None

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """Batch size, queries, points and dimensions."""
        batch, count, dim = self.queries.coords.shape
        return batch, count, self.points.coords.shape[1], dim

    @property
    def dtype(self) -> torch.dtype:
        return self.scale.dtype

    def new_sums(self) -> Tensor:
        columns = column_count(self.moments, self.scale.shape[1])
        return self.scale.new_empty(*self.shape[:2], columns)

    @property
    def stretched(self) -> bool:
        return self.queries.stretch is not None or self.points.stretch is not None

    @property
    def prunable_share(self) -> float:
        """The share of a query's sum that pruning may drop; far terms weigh more in moments."""
        share = min(self.tolerance, 0.5) * DROPPED_TERMS
        return share if self.moments == Moments.NONE else min(share, 3e-5) / 4

    def trust(self, roundoff: float) -> Trust | None:
        """When a distance from a matrix product, off by ``roundoff`` of the norms, may be kept.

        The mean exponent of the terms that make up a sum is at most the sum's depth below the peak,
        so holding each pair to the contract holds the sum to it. None: only differences will do.
        """
        kernel = self.kernel
        if kernel.max_norm or not kernel.built_in or (kernel.compact and self.stretched):
            return None
        relative = PRODUCT_DISTANCES * TAIL_TOLERANCE[self.dtype]
        if kernel is GAUSSIAN:
            absolute = 0.0 if self.stretched else PRODUCT_DISTANCES * min(self.tolerance, 1e-4)
            return Trust(roundoff / relative, absolute / relative, -math.inf)
        if not kernel.compact:
            return Trust(roundoff / relative, 0.0, 0.0)
        rounding = torch.finfo(self.dtype).eps
        if roundoff < rounding / 100:
            return Trust(roundoff / rounding, 0.0, 0.0)
        return Trust(roundoff / relative, 0.0, kernel.edge(self.dtype) * (1 + 2 * relative))


@dataclass(frozen=True, eq=False)
class Search:
    """For each query, the k nearest points: squared scaled distances and rows, nearest first."""

    queries: Cloud
    points: Cloud
    scale: Tensor  # (B, D)
    k: int

    def trust(self, roundoff: float) -> Trust:
        return Trust(roundoff / (0.3 * TAIL_TOLERANCE[self.scale.dtype]), 0.0, 0.0)
