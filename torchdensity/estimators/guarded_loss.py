"""The objective of ``bandwidth="loo"``, as a loss for the user's own optimiser."""

from typing import Any

import torch
from torch import Tensor

from torchdensity._kernels.lookup import find_kernel
from torchdensity._model.bandwidth import Bandwidth
from torchdensity._runtime.arguments import nan_if_no_such_row, row_indices
from torchdensity._runtime.tensors import cast
from torchdensity._selection.loss import GuardedLoss
from torchdensity._selection.request import Request
from torchdensity.estimators.base import fitting
from torchdensity.estimators.kernel_base import KernelModel
from torchdensity.estimators.kernel_choice import warped
from torchdensity.estimators.kernel_rows import group_numbers


class LeaveOneOutLoss(KernelModel):
    def loo_loss(self, rows: Any = None) -> Tensor:
        """Minus the mean held-out log density, guarded as under ``bandwidth="loo"``.

        It is least at the bandwidth that "loo" finds. Unlike ``-loo_log_prob().mean()``, it does not
        reward a vanishing bandwidth on rounded or repeated rows, and strays cannot inflate it.

        Args:
            rows: the row numbers of a minibatch to hold out; by default, all rows. Each is scored
                against every other row. One that the guards set aside is replaced by another.

        >>> import torch, torchdensity as td
        >>> kde = td.KernelDensity("scott", trainable=True).fit(torch.randn(500, 2))
        >>> kde.loo_loss(torch.randint(500, (64,))).backward()
        """
        # Finding the guards reads the data on the host, so a compiled step breaks its graph here.
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self._loo_loss)(rows)
        return self._loo_loss(rows)

    def _loo_loss(self, rows: Any) -> Tensor:
        self._require_fitted()
        given = rows
        if rows is not None:
            rows = row_indices(rows, len(self.data_), "rows", self.data_.device).flatten()
            if len(rows) == 0:
                raise ValueError("rows is empty; name at least one row, or leave it out for all")
        if (known := self._recall("loo_loss")) is None:
            self._remember("loo_loss", known := self._guarded_loss())
        loss, log_slope = known
        fixed = self.reference_factor is None
        bandwidth = Bandwidth.of(self._bandwidth) if fixed else self._trained_bandwidth()
        dtype = torch.promote_types(self.data_.dtype, torch.float32)
        value = cast(loss(bandwidth, rows) - log_slope, dtype)
        return nan_if_no_such_row(value, given, len(self.data_)).mean()

    @fitting
    def _guarded_loss(self) -> tuple[GuardedLoss, Tensor | float]:
        """Also what a warp adds to the mean log density."""
        if self._choice is not None or self._penalties is not None:
            raise ValueError(
                "loo_loss is for one bandwidth over numeric columns; fit with trainable=True, "
                "and without categorical columns"
            )
        rows, warp = self._rows(), self._density().warp
        data = cast(rows.data.detach(), torch.promote_types(rows.data.dtype, torch.float32))
        request = Request(
            "loo",
            None,
            find_kernel(self._kernel),
            data,
            rows.weights,
            self.scales_,
            self._seed(),
            space=self._space(),
            counts=rows.counts,
            groups=group_numbers(rows.groups),
        )
        loss = GuardedLoss(warped(request, warp), Bandwidth.of(self._bandwidth).kind)
        if warp is None:
            return loss, 0.0
        slopes, masses = warp.log_slope(data).sum(1), rows.masses
        return loss, slopes.mean() if masses is None else (slopes * masses).sum() / masses.sum()
