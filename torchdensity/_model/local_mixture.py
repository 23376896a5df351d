"""A mixture whose Gaussian kernels each have a covariance of their own."""

import torch
from torch import Tensor

from torchdensity._model.local_sum import LocalSum
from torchdensity._model.mixture import Mixture


class LocalMixture(Mixture):
    """One density (B = 1) on free axes, whose bandwidth has ``local`` covariances."""

    def log_kernel_volume(self) -> Tensor:
        return self.bandwidth.factor.new_zeros(1, 1)  # Each term is normalised already.

    def _sum(self, excluding: bool) -> LocalSum:
        def make() -> LocalSum:
            assert self.bandwidth.local is not None
            logs = None if self.weights is None else self.weights[0].to(self.wide).log()
            ids = self.ids()[0] if excluding else None
            return LocalSum(self.centres[0], self.bandwidth.local, logs, ids, self.rtol)

        return self._derived(("local", excluding), make)

    def log_sum(
        self, query: Tensor, exclude: Tensor | None = None, baseline: Tensor | None = None
    ) -> Tensor:
        ids, beside = (None if v is None else v[0] for v in (exclude, baseline))
        return self._sum(exclude is not None).log_sum(query[0], ids, beside)[None]

    def log_prob(self, query: Tensor, exclude: Tensor | None = None) -> Tensor:
        if query.is_cuda and not isinstance(total := self.log_total(exclude), Tensor):
            ids = None if exclude is None else exclude[0]
            if (value := self._sum(ids is not None).fused(query[0], ids, total)) is not None:
                return value[None]
        return super().log_prob(query, exclude)

    def displacements(self, rows: Tensor, generator: torch.Generator | None) -> Tensor:
        assert self.bandwidth.local is not None
        return self.bandwidth.local.draw(rows, generator)
