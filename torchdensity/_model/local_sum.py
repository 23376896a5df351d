"""The sum of Gaussian kernels that each have a covariance of their own."""

import math

import torch
from torch import Tensor

from torchdensity._model.local import LocalCovariances
from torchdensity._runtime.tensors import cast


class LocalSum:
    """log sum_k w_k N(q; c_k, Sigma_k). Keep it between calls: it holds what was sorted and packed.

    Args:
        centres: (K, D), finite.
        log_weights: (K,), not normalised here; None is a weight of one each.
        ids: (K,) whole numbers. A pair whose ids are equal is left out.
    """

    def __init__(
        self,
        centres: Tensor,
        covariances: LocalCovariances,
        log_weights: Tensor | None = None,
        ids: Tensor | None = None,
        rtol: float | None = None,
    ) -> None:
        self.shapes, log_determinants = covariances.engine_form()
        self.heights = -log_determinants - centres.shape[1] / 2 * math.log(2 * math.pi)
        if log_weights is not None:
            self.heights = self.heights + log_weights
        self.centres, self.ids, self.dtype = self.shapes.whiten(centres), ids, centres.dtype

    def log_sum(self, query: Tensor, query_ids: Tensor | None = None) -> Tensor:
        """(M,) at (M, D)."""
        wide = self.heights.dtype
        q, c = cast(self.shapes.whiten(query), wide), cast(self.centres, wide)
        total, size = None, max(1, 2**19 // max(1, q.numel()))
        for start in range(0, len(c), size):
            rows = slice(start, start + size)
            terms = (
                self.heights[rows, None] - self.shapes.of_rows(rows).squares(q - c[rows, None]) / 2
            )
            if query_ids is not None and self.ids is not None:
                terms = terms.masked_fill(self.ids[rows, None] == query_ids, -math.inf)
            total = (terms if total is None else torch.cat([total[None], terms])).logsumexp(0)
        assert total is not None
        return cast(total, torch.promote_types(query.dtype, self.dtype))
