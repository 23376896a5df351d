"""The size and shape of the kernels."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import hardtanh  # A clamp whose derivative is one operation.

from torchdensity._model.local import LocalCovariances
from torchdensity._runtime.arguments import check_choice
from torchdensity._runtime.tensors import all_finite, as_float_tensor, cast, widest_float
from torchdensity._runtime.upstream import is_transformed

BANDWIDTH_TYPES = ("scalar", "diagonal", "full")
# Far beyond any useful change, yet short of overflow in float32 squared distances.
_LOG_LIMIT = 25.0


class Bandwidth(NamedTuple):
    """For a batch of B densities. ``factor`` turns unit noise into a kernel, in the widest float type."""

    kind: str  # one of BANDWIDTH_TYPES
    factor: Tensor  # (B, 1), (B, D), or lower triangular (B, D, D)
    scales: Tensor | None = None  # (B, N): each kernel's multiple of it
    local: LocalCovariances | None = None  # for B = 1: each kernel's own, in place of the other two

    @staticmethod
    def of(value: Tensor, scales: Tensor | None = None) -> "Bandwidth":
        """One density's, from the form that users know: (), (D,) or (D, D), with scales (N,)."""
        kind = BANDWIDTH_TYPES[value.ndim]
        factor = bandwidth_factor(cast(value, widest_float(value.device))[None], kind)
        return Bandwidth(kind, factor, None if scales is None else scales[None])

    @property
    def is_matrix(self) -> bool:
        return self.kind == "full"

    @property
    def value(self) -> Tensor:
        """The first density's, in the form that users know."""
        factor = self.factor[0]
        return (
            factor @ factor.mT if self.is_matrix else factor[0] if self.kind == "scalar" else factor
        )

    @property
    def metric(self) -> Tensor:
        """As the engine takes it: widths to divide by, or a matrix to multiply by."""
        if not self.is_matrix:
            return self.factor
        factor = self.factor
        identity = torch.eye(factor.shape[2], dtype=factor.dtype, device=factor.device)
        return torch.linalg.solve_triangular(factor, identity, upper=False)

    @property
    def pivots(self) -> Tensor:
        """(B, 1) or (B, D): the width along each axis, given the axes before it."""
        return self.factor.diagonal(dim1=1, dim2=2) if self.is_matrix else self.factor

    def widths(self, dim: int) -> Tensor:
        """(B, D): the width along each axis, seen alone."""
        return self.factor.norm(dim=2) if self.is_matrix else self.factor.expand(-1, dim)

    def log_determinant(self, dim: int) -> Tensor:
        """(B, 1)."""
        logs = self.pivots.log()
        return logs * dim if self.kind == "scalar" else logs.sum(1, keepdim=True)

    def whiten(self, offsets: Tensor) -> Tensor:
        """(B, M, D) displacements, in bandwidths and in the factor's type."""
        offsets = cast(offsets, self.factor.dtype)
        return offsets @ self.metric.mT if self.is_matrix else offsets / self.factor[:, None]

    def unwhiten(self, steps: Tensor) -> Tensor:
        """(B, M, D) steps in bandwidths, as displacements of the same type."""
        if self.is_matrix:
            return (steps.to(self.factor.dtype) @ self.factor.mT).to(steps.dtype)
        return steps * self.factor[:, None].to(steps.dtype)

    @property
    def correlated(self) -> bool:
        return self.is_matrix or self.local is not None

    def deviations(self, dim: int) -> Tensor:
        """(N or 1, D): the width of each of the first density's kernels along each axis."""
        if self.local is not None:
            return self.local.variances().sqrt()
        return (
            self.widths(dim)[:1]
            if self.scales is None
            else self.widths(dim)[:1] * self.scales[:1].T
        )

    def covariances(self, rows: Tensor, dim: int) -> Tensor:
        """(rows, D, D): of those Gaussian kernels."""
        if self.local is not None:
            return self.local.covariances(rows)
        shared = self.value if self.is_matrix else self.widths(dim)[0].square().diag()
        shared = shared.expand(len(rows), -1, -1)
        return shared if self.scales is None else shared * self.scales[0, rows, None, None].square()

    def correlations(self, axes: list[int]) -> Callable[[Tensor], Tensor]:
        """From kernels' numbers to their correlation matrices (n or 1, axes, axes)."""

        def of_rows(rows: Tensor) -> Tensor:
            if self.local is None:
                covariances = self.factor[:1, axes] @ self.factor[:1, axes].mT
            else:
                covariances = self.local[rows].marginal(axes).covariances()
            deviations = covariances.diagonal(dim1=1, dim2=2).sqrt()
            return covariances / deviations[:, None] / deviations[..., None]

        return of_rows

    def marginal(self, axes: list[int]) -> "Bandwidth":
        """Of these axes, in this order."""
        if self.local is not None:
            return (
                self._replace(local=None).marginal(axes)._replace(local=self.local.marginal(axes))
            )
        if self.kind == "scalar":
            return self
        rows = self.factor[:, axes]
        return self._replace(
            factor=torch.linalg.cholesky(rows @ rows.mT) if self.is_matrix else rows
        )

    def stretched(self, log_stretch: Tensor) -> "Bandwidth":
        """The trainable form: any dimensionless numbers give a bandwidth, and zeros give this one."""
        factor = self.factor
        log_stretch = cast(log_stretch, factor.dtype)
        if not self.is_matrix:
            return self._replace(
                factor=factor * hardtanh(log_stretch, -_LOG_LIMIT, _LOG_LIMIT).exp()
            )
        widths = hardtanh(log_stretch.diagonal(), -_LOG_LIMIT, _LOG_LIMIT).exp()
        return self._replace(factor=(factor + factor @ log_stretch.tril(-1)) * widths)


def read_bandwidth(bandwidth: Any, bandwidth_type: str | None, data: Tensor) -> tuple[Tensor, str]:
    """A bandwidth as (...), (..., D) or (..., D, D), in the widest float type, and which it is."""
    check_choice(bandwidth_type, (None, *BANDWIDTH_TYPES), "bandwidth_type")
    dim, wide = data.shape[-1], widest_float(data.device)
    if isinstance(bandwidth, str | bool):
        raise TypeError(
            f"bandwidth must be a number, vector or matrix, got {bandwidth!r}; "
            "KernelDensity resolves rules"
        )
    if isinstance(bandwidth, float | int):
        if not 0 < bandwidth < math.inf:
            raise ValueError(f"bandwidth must be positive and finite, got {bandwidth}")
        value = (
            data.new_ones((), dtype=wide) * bandwidth
            if torch.compiler.is_compiling()
            else data.new_full((), bandwidth, dtype=wide)
        )
    else:
        value = as_float_tensor(bandwidth, "bandwidth", data.device)
        value = cast(value, wide)
    kind = bandwidth_type or BANDWIDTH_TYPES[min(value.ndim, 2)]
    axes = BANDWIDTH_TYPES.index(kind)
    if value.ndim == 0 and axes:
        value = value.expand(dim)
    if value.shape == (dim,) and axes == 2:
        value = torch.diag_embed(value * value.abs())
    if value.shape[value.ndim - axes :] != (dim,) * axes or (
        value.ndim > axes and not bandwidth_type
    ):
        raise ValueError(
            f"bandwidth has shape {tuple(value.shape)}, but {dim} features need (), ({dim},) or "
            f"({dim}, {dim}); with batch axes in front, also give bandwidth_type"
        )
    return value, kind


def bandwidth_factor(bandwidth: Tensor, kind: str) -> Tensor:
    """What turns unit noise into the kernel: (..., 1), (..., D) or a Cholesky factor (..., D, D).

    Where its values cannot be read freely, as under vmap or on an accelerator, a bad matrix gives NaN.
    """
    if kind != "full":
        return bandwidth[..., None] if kind == "scalar" else bandwidth
    if bandwidth.is_cpu and not is_transformed() and torch.equal(bandwidth, bandwidth.mT):
        factor, failed = torch.linalg.cholesky_ex(bandwidth)
        if not failed.any():
            return factor
    factor, failed = torch.linalg.cholesky_ex((bandwidth + bandwidth.mT) / 2)
    spread = bandwidth.detach().diagonal(dim1=-2, dim2=-1).sqrt()
    lopsided = (bandwidth - bandwidth.mT).abs() > 1e-4 * spread[..., None] * spread[..., None, :]
    bad = (failed != 0) | lopsided.flatten(-2).any(-1)
    if not bad.is_cpu or is_transformed():
        return torch.where(bad[..., None, None], math.nan, factor)
    if not bad.any():
        return factor
    if all_finite(bandwidth):
        raise ValueError("bandwidth: a matrix must be finite, symmetric and positive definite")
    return factor * math.nan
