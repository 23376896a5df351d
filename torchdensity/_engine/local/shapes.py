"""The kernels as the loops take them, with their shapes in one of two forms."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from torchdensity._runtime.tensors import cast, widest_float

_Kept = TypeVar("_Kept")
Rows = Tensor | slice


def centred_rows(anchors: Tensor, neighbours: Tensor) -> Tensor:
    """(K, R, D): each kernel's neighbours about their mean, in the widest float type."""
    rows = anchors.index_select(0, neighbours.flatten()).unflatten(0, neighbours.shape)
    rows = cast(rows, widest_float(anchors.device))
    return rows.sub_(rows.mean(1, keepdim=True))


class Frame(NamedTuple):
    """The coordinates in which the shapes are stated; without a metric, the caller's own."""

    origin: Tensor | None = None
    metric: Tensor | None = None  # (D,), or lower triangular (D, D)

    def enter(self, points: Tensor) -> Tensor:
        if self.origin is None or self.metric is None:
            return points
        offsets = cast(points, self.origin.dtype) - self.origin
        return offsets * self.metric if self.metric.ndim == 1 else offsets @ self.metric.mT

    def step_back(self, steps: Tensor) -> Tensor:
        """Displacements in the caller's coordinates."""
        if self.metric is None or self.metric.ndim == 1:
            return steps if self.metric is None else steps / self.metric
        return torch.linalg.solve_triangular(self.metric, steps.mT, upper=False).mT


class DenseShapes(NamedTuple):
    """The squared distance is |whitening @ (q - c)|^2."""

    whitening: Tensor  # (K, D, D), lower triangular
    variances: Tensor  # (K, D), only to bound distances and errors

    def of_rows(self, rows: Rows) -> "DenseShapes":
        return DenseShapes(self.whitening[rows], self.variances[rows])

    def squares(self, offsets: Tensor) -> Tensor:
        """(K, M) from displacements (K, M, D)."""
        return (offsets @ self.whitening.tril().mT).square().sum(2)


class LowRankShapes(NamedTuple):
    """With z = q - c and A the kernel's centred neighbours, the squared distance is
    stretch * (|z|^2 - |projection @ A @ z|^2)."""

    anchors: Tensor  # (N, D)
    neighbours: Tensor  # (K, R) rows of the anchors
    projections: Tensor  # (K, R, R), lower triangular
    stretch: Tensor  # (K,)

    def of_rows(self, rows: Rows) -> "LowRankShapes":
        return LowRankShapes(self.anchors, *(values[rows] for values in self[1:]))

    def squares(self, offsets: Tensor) -> Tensor:
        along = offsets @ centred_rows(self.anchors, self.neighbours).mT @ self.projections.mT
        return (offsets.square().sum(2) - along.square().sum(2)) * self.stretch[:, None]


Shapes = DenseShapes | LowRankShapes


@dataclass(frozen=True, eq=False)
class Kernels:
    """The terms of log sum_k exp(heights_k - squares_k / 2). All but the centres have the widest type."""

    centres: Tensor  # (K, D)
    heights: Tensor  # (K,), whose exponentials add up to 1: a log sum is minus its depth
    shapes: Shapes
    ids: Tensor | None = None  # (K,): pairs with equal ids are left out
    kept: dict[Hashable, object] = field(default_factory=dict)  # sorted and packed copies

    @staticmethod
    def of(tensors: Sequence[Tensor], ids: Tensor | None) -> "Kernels":
        """The inverse of ``tensors``."""
        centres, heights, *parts = tensors
        dense = len(parts) == len(DenseShapes._fields)
        return Kernels(centres, heights, (DenseShapes if dense else LowRankShapes)(*parts), ids)

    def tensors(self) -> tuple[Tensor, ...]:
        return self.centres, self.heights, *self.shapes

    def of_rows(self, rows: Rows) -> "Kernels":
        ids = None if self.ids is None else self.ids[rows]
        return Kernels(self.centres[rows], self.heights[rows], self.shapes.of_rows(rows), ids)

    def keep(self, key: Hashable, make: Callable[[], _Kept]) -> _Kept:
        if key not in self.kept:
            with torch.no_grad():
                self.kept[key] = make()
        return self.kept[key]  # type: ignore[return-value]


class Queries(NamedTuple):
    coords: Tensor  # (M, D), finite
    ids: Tensor | None = None  # (M,)
    baseline: Tensor | None = None  # (M,): a log sum need only be accurate beside this one

    def of_rows(self, rows: Rows) -> "Queries":
        return Queries(*(None if values is None else values[rows] for values in self))  # type: ignore[arg-type]


class Accuracy(NamedTuple):
    """A log sum may be off by ``absolute + per_nat * depth``."""

    absolute: float
    per_nat: float

    @property
    def prunable_share(self) -> float:
        return 0.3 * min(self.absolute, 0.5)

    @property
    def for_rounding(self) -> "Accuracy":
        return Accuracy(0.6 * min(self.absolute, 0.1), 0.6 * self.per_nat)
