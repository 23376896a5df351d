"""The nearest-neighbour density estimate."""

import math
from typing import Any, Self

import torch
from torch import Tensor

from torchdensity._runtime.tensors import widest_float
from torchdensity.estimators.base import fitting
from torchdensity.estimators.density import CalibratedDensity
from torchdensity.estimators.neighbors import NeighborsEstimator
from torchdensity.functional._neighbors import log_volume_within


class KNeighborsDensity(NeighborsEstimator, CalibratedDensity):
    """p(x) = K / (N V), with V the volume of the ball that reaches the K-th neighbour.

    It does not integrate to 1. With ``metric="cosine"``, V is the area of a cap of the unit sphere.

    >>> KNeighborsDensity(2).fit([0, 1, 3, 7])(1.5).exp()
    tensor(0.1667, dtype=torch.float64)
    """

    _tensors = ("data_",)
    _facts = ("_k", "_cosine")

    def __init__(self, n_neighbors: int = 10, metric: str = "euclidean") -> None:
        super().__init__(n_neighbors=n_neighbors, metric=metric)

    @fitting
    def fit(self, X: Any, y: Any = None) -> Self:
        """Copy (N, D) or (N,) data; ``y`` is ignored."""
        data, state = self._neighbor_state(X)
        if torch.equal(data[0], data[-1]) and torch.equal(data, data[:1].expand_as(data)):
            raise ValueError(
                "X has only 1 sample or all its rows are equal, so no ball has a volume"
            )
        self._commit(data.device, data_=data.clone(memory_format=torch.contiguous_format), **state)
        return self

    def forward(self, X: Any, exclude: Any = None) -> Tensor:
        """Log densities, (..., D) -> (...); ``exclude`` names a training row to leave out of each."""
        query, rows, shape = self._prepared(X, exclude)
        radius, count = self._ball(query, rows, lambda _, inside: inside.sum(1))
        radius = radius.to(widest_float(radius.device))
        log_share = count.to(radius.dtype).log() - math.log(len(self.data_) - (rows is not None))
        volume = log_volume_within(radius, self.n_features_in_, self._cosine)
        return (log_share - volume).to(query.dtype).reshape(shape)

    def loo_log_prob(self) -> Tensor:
        """Each training point's log density under all the other rows, (N,)."""
        return self(*self._training_rows())
