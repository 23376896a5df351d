"""A fitted kernel density as a torch distribution."""

import math
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.distributions import Distribution, constraints


class KernelDistribution(Distribution):
    """Events are (D,), or scalars for a model fitted on (N,). It follows the model as it trains."""

    has_rsample = True
    arg_constraints: ClassVar[dict[str, Any]] = {}

    def __init__(self, model: Any, batch_shape: tuple[int, ...] = ()) -> None:
        self.model = model
        event_shape = () if model._flat else (model.n_features_in_,)
        # Outside its bounds the model answers -inf, which a sampler can use; an error it cannot.
        super().__init__(torch.Size(batch_shape), torch.Size(event_shape), validate_args=False)

    @property
    def support(self) -> constraints.Constraint:
        """As tight as one torch constraint can say: every axis must be bounded on the same sides."""
        bounds = getattr(self.model, "bounds_", None) or [(None, None)]
        low, high = (
            None if None in ends else self.model.data_.new_tensor(ends).reshape(self.event_shape)
            for ends in zip(*bounds, strict=True)
        )
        each: constraints.Constraint = constraints.real
        if low is not None:
            each = (
                constraints.greater_than_eq(low)
                if high is None
                else constraints.interval(low, high)
            )
        elif high is not None:
            each = constraints.less_than(torch.nextafter(high, high + math.inf))
        return constraints.independent(each, 1) if self.event_shape else each

    def expand(self, batch_shape: Any, _instance: Any = None) -> "KernelDistribution":
        return KernelDistribution(self.model, tuple(batch_shape))

    def _batched(self, values: Tensor) -> Tensor:
        return values + values.new_zeros(self.batch_shape) if self.batch_shape else values

    def log_prob(self, value: Tensor) -> Tensor:
        return self._batched(self.model(value))

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        return self.model.rsample((*sample_shape, *self.batch_shape))

    def cdf(self, value: Tensor) -> Tensor:
        return self._batched(self.model.cdf(value))

    def icdf(self, value: Tensor) -> Tensor:
        return self._batched(self.model.icdf(value))
