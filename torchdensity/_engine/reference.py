"""A point set prepared once, and kept for as long as only the bandwidth moves."""

import math
from collections.abc import Callable, Hashable
from typing import NamedTuple, TypeVar, cast

import torch
from torch import Tensor

from torchdensity._engine.problem import Cloud, Store
from torchdensity._runtime.tensors import all_finite, check_scales, check_weights

_Kept = TypeVar("_Kept")


class PerPoint(NamedTuple):
    """Weights and scales as the loops take them."""

    log_weight: Tensor | None = None  # (B, N), at most 0, so that the weights' unit costs no digits
    log_unit: Tensor | None = None  # (B, 1): what was taken out of them
    stretch: Tensor | None = None  # (B, N)
    spoiled: Tensor | None = None  # (B, 1): some value is unusable, so every result is NaN


def either(one: Tensor | None, other: Tensor | None) -> Tensor | None:
    return other if one is None else one if other is None else one | other


def screened(
    values: Tensor, check: Callable[[Tensor], object] | None, least: float = -math.inf
) -> tuple[Tensor, Tensor | None]:
    """(B, ...) values with 1 in place of any not finite or under ``least``, and the sets that had any.

    An overflow upstream must reach the loss as NaN. Finite values that are wrong are an error from
    ``check``, except on an accelerator, where looking would stall the host.
    """
    if values.is_cpu and all_finite(values):
        if check is not None:
            check(values)
        return values, None
    usable = (values >= least) & values.isfinite()
    return torch.where(usable, values, 1.0), ~usable.flatten(1).all(1, keepdim=True)


class Reference:
    """``data`` (B, N, D) with its ``weights`` and ``scales`` (B, N), and all that is derived from them.

    ``checked`` says that they are known to be valid. ``kept`` says that they will meet many queries.
    """

    def __init__(
        self,
        data: Tensor,
        weights: Tensor | None = None,
        scales: Tensor | None = None,
        checked: bool = False,
        kept: bool = False,
    ) -> None:
        self.data, self.weights, self.scales = data, weights, scales
        self.checked, self.kept = checked, kept
        self.metric: Tensor | None = None  # the bandwidth that it was kept for, and will meet again
        self.derived: Store = {}
        self._of_coordinates: Store = {}

    def with_scales(self, scales: Tensor | None) -> "Reference":
        """Sharing the sorted coordinates."""
        if scales is self.scales:
            return self
        other = Reference(self.data, self.weights, scales, self.checked, self.kept)
        other._of_coordinates = self._of_coordinates
        return other

    def keep(self, key: Hashable, make: Callable[[], _Kept], store: Store | None = None) -> _Kept:
        store = self.derived if store is None else store
        if key not in store:
            # Plain tensors, which serve a later call whether or not it records a graph.
            with torch.inference_mode(False), torch.no_grad():
                store[key] = make()
        return cast(_Kept, store[key])

    def per_point(self, dtype: torch.dtype) -> PerPoint:
        if self.weights is None and self.scales is None:
            return _UNIFORM
        return self.keep(("per point", dtype), lambda: self._per_point(dtype))

    def _per_point(self, dtype: torch.dtype) -> PerPoint:
        weights, scales = self.weights, self.scales
        log_weight = stretch = spoiled = None
        if weights is not None:
            if not self.checked:
                weights, spoiled = screened(weights, lambda w: check_weights(w, "weights"), 0.0)
            log_weight = weights.log()
        if scales is not None:
            if not self.checked:
                tiny = torch.finfo(scales.dtype).tiny
                scales, bad = screened(scales, lambda s: check_scales(s, "scales"), tiny)
                spoiled = either(spoiled, bad)
            stretch, log_volume = scales.pow(-2).to(dtype), self.data.shape[2] * scales.log()
            log_weight = -log_volume if log_weight is None else log_weight - log_volume
        assert log_weight is not None
        log_unit = log_weight.amax(1, keepdim=True).nan_to_num(neginf=0.0)
        return PerPoint((log_weight - log_unit).to(dtype), log_unit, stretch, spoiled)

    def points(self, dtype: torch.dtype) -> tuple[Cloud, Tensor | None]:
        """The finite coordinates, whose ``geometry`` every plan shares, and the spoiled sets."""

        def make() -> tuple[Cloud, Tensor | None]:
            data, spoiled = (self.data, None) if self.checked else screened(self.data, None)
            return Cloud(data.detach().to(dtype)), spoiled

        return self.keep(dtype, make, self._of_coordinates)


_UNIFORM = PerPoint()
