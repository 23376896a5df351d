"""What an estimator asks of a bandwidth selector."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from torch import Tensor

from torchdensity._kernels.formulas import Kernel
from torchdensity._model.space import FREE, Space

_PER_ROW = ("data", "weights", "scales", "counts", "groups")


@dataclass(frozen=True)
class Request:
    """The settings, and the (N, D) data to answer from."""

    bandwidth: Any
    bandwidth_type: str | None
    kernel: Kernel
    data: Tensor
    weights: Tensor | None = None  # (N,): the importance of one sighting, so without the counts
    scales: Tensor | None = None
    random_state: int | None = 0
    progress: bool = False
    space: Space = FREE
    counts: Tensor | None = None  # (N,): how often each row was seen
    groups: Tensor | None = None  # (N,) integers: equal ones are held out together
    adaptive: bool | None = None
    warp: bool | None = None
    whole_rows: int | None = None  # how many rows the model will have, if the data is a sample

    @property
    def wants_matrix(self) -> bool:
        return self.bandwidth_type == "full" or len(np.shape(self.bandwidth)) == 2

    def of_rows(self, rows: Tensor) -> "Request":
        """The same question about some of the rows."""
        columns = {name: getattr(self, name) for name in _PER_ROW}
        return replace(self, **{name: c[rows] for name, c in columns.items() if c is not None})

    def positive(self) -> "Request":
        """Without the rows of no weight, and with weights of at most 1."""
        scaled = (
            self
            if self.weights is None
            else replace(self, weights=self.weights / self.weights.max())
        )
        return scaled if scaled.masses is None else scaled.of_rows(scaled.masses > 0)

    @property
    def masses(self) -> Tensor | None:
        """Each row's whole weight."""
        if self.counts is None:
            return self.weights
        return (
            self.counts.to(self.data.dtype) if self.weights is None else self.weights * self.counts
        )
