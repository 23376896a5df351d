"""The two forms in which the loops take the kernels' shapes, and their distances in plain torch."""

from typing import NamedTuple

from torch import Tensor

from torchdensity._runtime.tensors import cast, widest_float


def centred_rows(anchors: Tensor, neighbours: Tensor) -> Tensor:
    """(K, R, D): each kernel's neighbours about their mean, in the widest float type."""
    rows = cast(anchors[neighbours], widest_float(anchors.device))
    return rows - rows.mean(1, keepdim=True)


class DenseShapes(NamedTuple):
    """The squared distance is |whitening @ (q - c)|^2."""

    whitening: Tensor  # (K, D, D), lower triangular

    def whiten(self, points: Tensor) -> Tensor:
        return points

    def of_rows(self, rows: slice | Tensor) -> "DenseShapes":
        return DenseShapes(self.whitening[rows])

    def squares(self, offsets: Tensor) -> Tensor:
        """(K, M) from displacements (K, M, D)."""
        return (offsets @ self.whitening.mT).square().sum(2)


class LowRankShapes(NamedTuple):
    """With z = whiten(q) - whiten(c) and A the kernel's centred neighbours, the squared distance is
    stretch * (|z|^2 - |projection @ A @ z|^2)."""

    origin: Tensor  # (D,)
    metric: Tensor  # (D,) or (D, D)
    anchors: Tensor  # (N, D), whitened
    neighbours: Tensor  # (K, R)
    projections: Tensor  # (K, R, R), lower triangular
    stretch: Tensor  # (K,)

    def whiten(self, points: Tensor) -> Tensor:
        offsets = cast(points, self.origin.dtype) - self.origin
        return offsets * self.metric if self.metric.ndim == 1 else offsets @ self.metric.mT

    def of_rows(self, rows: slice | Tensor) -> "LowRankShapes":
        return self._replace(
            neighbours=self.neighbours[rows],
            projections=self.projections[rows],
            stretch=self.stretch[rows],
        )

    def squares(self, offsets: Tensor) -> Tensor:
        along = offsets @ centred_rows(self.anchors, self.neighbours).mT @ self.projections.mT
        return (offsets.square().sum(2) - along.square().sum(2)) * self.stretch[:, None]


Shapes = DenseShapes | LowRankShapes
