"""The kernel density on bounded and periodic axes."""

import math
from collections.abc import Iterator
from typing import Self

import torch
from torch import Tensor

from torchdensity._engine.columns import FIRST, LOG_UNIT, TOTAL
from torchdensity._engine.problem import TOLERANCE, safe_range
from torchdensity._engine.reference import Reference
from torchdensity._kernels.formulas import GAUSSIAN, Kernel
from torchdensity._kernels.lookup import named_kernel
from torchdensity._model.bandwidth import Bandwidth
from torchdensity._model.mixture import Mixture, log_of_sum
from torchdensity._model.space import FREE, Images, Space, reach_for_depth


def check_supported(space: Space, kernel: Kernel, matrix: bool, data: Tensor) -> None:
    if not kernel.built_in:
        raise ValueError("bounds and period need a named kernel: a profile's reach is not known")
    if space.bounded and matrix and data.shape[1] > 1 and kernel is not GAUSSIAN:
        raise ValueError("bounds with a matrix bandwidth need the gaussian kernel")
    if (outside := space.outside(data)).any():
        row = int(outside.nonzero()[0])
        raise ValueError(f"X lies outside the bounds in row {row}: {data[row].tolist()}")


class FoldedMixture(Mixture):
    """One density (B = 1) whose kernels are reflected at bounds and wrapped around periods."""

    def __init__(
        self,
        centres: Tensor,
        bandwidth: Bandwidth,
        kernel: str,
        weights: Tensor | None,
        space: Space,
        rtol: float | None = None,
        checked: bool = False,
        reused: bool = False,
    ) -> None:
        self.start = space.usual_start(centres[0].detach())
        self.box = torch.stack(tuple(centres[0].detach().aminmax(dim=0))).to(self.start)
        periods = self.box.new_tensor([axis.period or math.inf for axis in space.axes])
        if (self.box[1] - self.box[0] > periods).any():
            centres = space.fold(centres.to(self.start), self.start).to(centres.dtype)
            self.box = torch.stack(tuple(centres[0].detach().aminmax(dim=0))).to(self.start)
        self.window = (self.box.sum(0) - periods.nan_to_num(posinf=0.0)) / 2
        super().__init__(centres, bandwidth, kernel, weights, space, rtol, checked, reused)
        self.tolerance = self.rtol or TOLERANCE[centres.dtype]
        self._measure_kernels()

    def _measure_kernels(self) -> None:
        scales = self.bandwidth.scales
        widths = self.bandwidth.widths(self.centres.shape[2])[0].detach()
        self.narrowest = widths if scales is None else widths * scales.min()
        self.widest = widths if scales is None else widths * scales.max()
        self._moved = self._for_moved_points()

    def _changed(self, **attributes: object) -> Self:
        other = super()._changed(**attributes)
        other._measure_kernels()
        return other

    def _for_moved_points(self) -> Mixture:
        """The plain density, in a type that holds mirrored or wrapped points exactly enough."""
        constrained = [not axis.free for axis in self.space.axes]
        extent = float(((self.box.abs().amax(0) * 3) / self.narrowest)[constrained].max())
        dtype, reference, rtol = self.centres.dtype, self.reference, self.rtol
        safe = extent < safe_range(self.tolerance, dtype) and not named_kernel(self.kernel).compact
        if not safe and dtype != self.wide:
            parts = (reference.data, reference.weights, reference.scales)
            data, weights, scales = (v if v is None else v.to(self.wide) for v in parts)
            assert data is not None
            fresh = Reference(data, weights, scales, True, reference.kept)
            reference, rtol = self._derived("widened", lambda: fresh), self.tolerance
        bandwidth = self.bandwidth._replace(scales=reference.scales)
        plain = Mixture(reference.data, bandwidth, self.kernel, reference.weights, FREE, rtol)
        plain.reference, plain.owners, plain._kept = reference, self.owners, self._kept
        return plain

    def _principal(self, query: Tensor) -> tuple[Tensor, bool]:
        """Wide (M, D) queries in the period nearest the data, and whether any had to move."""
        wide = query[0].to(self.start.dtype)
        if not self.space.periodic:
            return wide, False
        periodic = Space(
            tuple(axis._replace(low=-math.inf, high=math.inf) for axis in self.space.axes)
        )
        folded = periodic.fold(wide, self.window)
        return folded, not torch.equal(folded, wide)

    def _images(self, query: Tensor, log_sum: Tensor) -> Iterator[Images]:
        kernel, dim = named_kernel(self.kernel), query.shape[1]
        lengths = query.new_tensor([axis.length for axis in self.space.axes])
        # Wide kernels have many images of like size, and all those left out must not matter together.
        margin = math.log(30 / self.tolerance) + float((self.widest / lengths).log1p().sum())
        peak = (
            math.log(self.centres.shape[1])
            if self.weights is None
            else float(self.weights.sum().log())
        )
        peak -= (
            0 if self.bandwidth.scales is None else dim * float(self.bandwidth.scales.min().log())
        )
        depth = (peak - log_sum.detach().to(query.dtype)).clamp(0, 1e30) + margin
        usable = query.isfinite().all(1) & ~self.space.outside(
            query.to(self.centres.dtype), self.box
        )
        reach = reach_for_depth(kernel, depth).masked_fill(~usable, math.nan)
        if not usable.any():
            return
        # However faint the sum, an image much farther along one axis than the query itself adds nothing.
        farthest = float(reach[usable].max())
        extra = 2 * margin if kernel is GAUSSIAN else (margin + 2) * (2 * farthest + margin + 2)
        limits = (((lengths / self.narrowest).square() + extra).sqrt()).tolist()
        limits = [math.inf] * dim if self.bandwidth.is_matrix and dim > 1 else limits
        rows = usable.nonzero()[:, 0]
        add_gaps = not self.bandwidth.is_matrix and not kernel.max_norm
        for part in self.space.images(
            query[rows], reach[rows], self.box, self.widest, limits, add_gaps
        ):
            yield part._replace(owner=rows[part.owner])

    def log_sum(
        self, query: Tensor, exclude: Tensor | None = None, baseline: Tensor | None = None
    ) -> Tensor:
        principal, moved = self._principal(query)
        plain = self._moved
        if moved:
            total = plain.log_sum(principal[None].to(plain.centres.dtype), exclude)[0]
        else:
            total = super().log_sum(query, exclude)[0]
        total = total.to(principal.dtype)
        for owner, coords, _ in self._images(principal, total):
            left_out = None if exclude is None else exclude[:, owner]
            more = plain.log_sum(
                coords[None].to(plain.centres.dtype), left_out, total.detach()[None, owner]
            )[0]
            unit = total.detach().scatter_reduce(0, owner, more.detach().to(total.dtype), "amax")
            unit = unit.nan_to_num(0.0, 0.0, 0.0)
            total = (
                log_of_sum((total - unit).exp().index_add(0, owner, (more - unit[owner]).exp()))
                + unit
            )
        return total.masked_fill(self.space.outside(query[0], self.box), -math.inf)[None]

    def local_sums(self, query: Tensor) -> Tensor:
        principal, plain = self._principal(query)[0], self._moved
        sums = plain.local_sums(principal[None].to(plain.centres.dtype))[0]
        for owner, coords, signs in self._images(
            principal, sums[:, LOG_UNIT] + sums[:, TOTAL].log()
        ):
            more = plain.local_sums(coords[None].to(plain.centres.dtype))[0]
            more[:, FIRST:] *= signs
            unit = sums[:, LOG_UNIT].scatter_reduce(0, owner, more[:, LOG_UNIT], "amax")[:, None]
            added = more[:, TOTAL:] * (more[:, :TOTAL] - unit[owner]).exp()
            kept = sums[:, TOTAL:] * (sums[:, :TOTAL] - unit).exp()
            sums = torch.cat([unit, kept.index_add_(0, owner, added)], 1)
        return sums[None]

    def fold(self, points: Tensor) -> Tensor:
        return self.space.fold(points.to(self.start.dtype), self.start).to(points.dtype)
