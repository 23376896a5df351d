"""The sum of Gaussian kernels that each have a covariance of their own."""

import math

import torch
from torch import Tensor

from torchdensity._engine.local import autograd, dense
from torchdensity._engine.local.shapes import Accuracy, DenseShapes, Kernels, Queries
from torchdensity._engine.problem import TAIL_TOLERANCE, TOLERANCE
from torchdensity._model.local import LocalCovariances
from torchdensity._runtime.tensors import all_finite, cast
from torchdensity._runtime.upstream import is_followed, is_transformed


def _known_finite(values: Tensor) -> bool:
    """False also where asking would stall a device, or break a transform."""
    return values.is_cpu and not is_transformed() and all_finite(values)


class LocalSum:
    """log sum_k w_k N(q; c_k, Sigma_k). Keep it between calls: it holds what was sorted and packed.

    Args:
        centres: (K, D), finite.
        log_weights: (K,), not normalised here; None is a weight of one each.
        ids: (K,) whole numbers below 2^31. A pair whose ids are equal is left out.
    """

    def __init__(
        self,
        centres: Tensor,
        covariances: LocalCovariances,
        log_weights: Tensor | None = None,
        ids: Tensor | None = None,
        rtol: float | None = None,
    ) -> None:
        shapes, log_determinants, self._frame = covariances.engine_form()
        if centres.is_cpu and not is_transformed() and not all_finite(log_determinants):
            raise ValueError("bandwidth: each kernel's covariance must be positive definite")
        heights = -log_determinants if log_weights is None else log_weights - log_determinants
        peak = heights.detach().logsumexp(0).nan_to_num(neginf=0.0)
        self._log_peak = peak - centres.shape[1] / 2 * math.log(2 * math.pi)
        ids = None if ids is None else ids.long()
        self._kernels = Kernels(self._frame.enter(centres), heights - peak, shapes, ids)
        self._stand_in, self._rtol = centres[0].detach(), rtol

    def _accuracy(self, query: Tensor) -> tuple[torch.dtype, Accuracy]:
        dtype = torch.promote_types(query.dtype, self._stand_in.dtype)
        return dtype, Accuracy(self._rtol or TOLERANCE[dtype], TAIL_TOLERANCE[dtype])

    def log_sum(
        self, query: Tensor, query_ids: Tensor | None = None, baseline: Tensor | None = None
    ) -> Tensor:
        """(M,) at (M, D). A sum need only be accurate beside its ``baseline`` (M,), a log sum."""
        (dtype, accuracy), finite, bad = self._accuracy(query), query, None
        if not _known_finite(query):
            bad = ~query.isfinite().all(1)
            finite = torch.where(bad[:, None], self._stand_in.to(query.dtype), query)
        queries = Queries(
            self._frame.enter(finite),
            None if query_ids is None else cast(query_ids, torch.long),
            None
            if baseline is None
            else cast(baseline.detach(), self._log_peak.dtype) - self._log_peak,
        )
        sums = autograd.log_sums(self._kernels, queries, accuracy) + self._log_peak
        if bad is not None:
            sums = sums.masked_fill(bad, -math.inf).masked_fill(query.isnan().any(1), math.nan)
        return cast(sums, dtype)

    def fused(self, query: Tensor, query_ids: Tensor | None, normaliser: float) -> Tensor | None:
        """``log_sum`` less the normaliser in the fewest launches, or None if that way does not suit."""
        kernels = self._kernels
        if query.is_cpu or is_followed(query, *kernels.tensors()):
            return None
        if not isinstance(kernels.shapes, DenseShapes):
            return None
        queries, accuracy = Queries(query, query_ids), self._accuracy(query)[1]
        return dense.log_densities(
            kernels, queries, accuracy, query.dtype, self._log_peak, normaliser
        )

    @torch.no_grad()
    def mean_shift(self, query: Tensor) -> tuple[Tensor, Tensor]:
        """Log sums (M,) at finite queries, and steps (M, D) that climb, without gradients.

        With r_k the kernels' shares of the sum and P_k their precisions, the step goes to
        (sum r_k P_k)^-1 sum r_k P_k c_k or, in the low-rank form, most of the way there.
        """
        dtype, accuracy = self._accuracy(query)
        sums, steps = autograd.mean_shift(
            self._kernels, Queries(self._frame.enter(query)), accuracy
        )
        return cast(sums + self._log_peak, dtype), cast(self._frame.step_back(steps), dtype)
