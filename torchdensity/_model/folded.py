"""The kernel density on bounded and periodic axes."""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple, Self

import torch
from torch import Tensor

from torchdensity._engine.columns import FIRST, LOG_UNIT, TOTAL
from torchdensity._engine.problem import DROPPED_IMAGES, IMAGE_BITS, TOLERANCE, safe_range
from torchdensity._engine.reductions import mirrored_log_sum
from torchdensity._engine.reference import Reference
from torchdensity._kernels.formulas import GAUSSIAN, Kernel
from torchdensity._kernels.lookup import named_kernel
from torchdensity._model.bandwidth import Bandwidth
from torchdensity._model.mixture import Mixture, log_of_sum
from torchdensity._model.space import FREE, Axis, Images, Space, reach_for_depth
from torchdensity._runtime.tensors import cast, in_any_column
from torchdensity._runtime.upstream import is_transformed


def check_supported(space: Space, kernel: Kernel, matrix: bool, data: Tensor) -> None:
    if not kernel.built_in:
        raise ValueError("bounds and period need a named kernel: a profile's reach is not known")
    if space.bounded and matrix and data.shape[1] > 1 and kernel is not GAUSSIAN:
        raise ValueError("bounds with a matrix bandwidth need the gaussian kernel")
    if (outside := space.outside(data)).any():
        row = int(outside.nonzero()[0])
        raise ValueError(f"X lies outside the bounds in row {row}: {data[row].tolist()}")


_MOST_FIXED_IMAGES, _MOST_FIXED_PAIRS = 125, 2**30


class _EveryImage(NamedTuple):
    signs: Tensor  # (images, D)
    shifts: Tensor
    low: Tensor  # (D,): the bounds
    high: Tensor
    log_normaliser: Tensor


class FoldedMixture(Mixture):
    """One density (B = 1) whose kernels are reflected at bounds and wrapped around periods."""

    _FIELDS = (*Mixture._FIELDS, "start", "box", "window", "tolerance")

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
        folded = self._unwrapped(wide)
        return folded, not torch.equal(folded, wide)

    def _unwrapped(self, points: Tensor) -> Tensor:
        periodic = Space(tuple(Axis(period=axis.period) for axis in self.space.axes))
        return periodic.fold(cast(points, self.wide), self.window)

    def _margin(self, lengths: Tensor) -> float:
        """In nats. Wide kernels have many images of like size, and all those left out must not matter."""
        many = float((self.widest / lengths).log1p().sum())
        return many - math.log(DROPPED_IMAGES * self.tolerance)

    def _axis_maps(self) -> list[list[tuple[float, float]]]:
        """Along each axis, those that can matter to any query under a Gaussian kernel."""
        lengths = self.start.new_tensor([axis.length for axis in self.axes])
        # The query itself is at most a length from any point.
        reaches = lengths.hypot(self.widest * math.sqrt(2 * self._margin(lengths))).tolist()
        return [axis.maps(reach) for axis, reach in zip(self.axes, reaches, strict=True)]

    @functools.cached_property
    def _every_image(self) -> _EveryImage | None:
        """Those that can matter to any query, if they are few."""
        if self.kernel != "gaussian" or self.bandwidth.is_matrix:
            return None
        maps = self._axis_maps()
        if math.prod(map(len, maps)) > _MOST_FIXED_IMAGES:
            return None
        signs, shifts = self.start.new_tensor(list(itertools.product(*maps))).unbind(2)
        low, high = self.space.ends(self.centres, self.box)
        return _EveryImage(
            signs,
            shifts,
            low,
            high,
            cast(self.log_normaliser_for(self.log_total()), self._moved.centres.dtype),
        )

    def log_prob(self, query: Tensor, exclude: Tensor | None = None) -> Tensor:
        recording = torch.is_grad_enabled() and (query.requires_grad or self.metric.requires_grad)
        # Finding the images that matter stalls an accelerator, which costs more than a small job does.
        if not (query.is_cpu or recording or exclude is not None) and (images := self._every_image):
            count, (_, queries, dim) = len(images.signs), query.shape
            if count * queries * self.centres.shape[1] <= _MOST_FIXED_PAIRS:
                points = self._unwrapped(query[0]) if self.space.periodic else query[0]
                points = torch.addcmul(images.shifts, images.signs, points[:, None])
                sums = self._moved.log_sum(
                    cast(points, self._moved.centres.dtype).reshape(1, -1, dim)
                )
                value = sums.reshape(1, queries, count).logsumexp(2) - images.log_normaliser
                outside = ((query < images.low) | (query > images.high) | query.isinf()).any(2)
                return cast(value, query.dtype).masked_fill_(outside, -math.inf)
        return super().log_prob(query, exclude)

    def _images(self, query: Tensor, log_sum: Tensor, outside: Tensor) -> Iterator[Images]:
        kernel, dim = named_kernel(self.kernel), query.shape[1]
        lengths = query.new_tensor([axis.length for axis in self.space.axes])
        margin = self._margin(lengths)
        peak = (
            math.log(self.centres.shape[1])
            if self.weights is None
            else float(self.weights.sum().log())
        )
        peak -= (
            0 if self.bandwidth.scales is None else dim * float(self.bandwidth.scales.min().log())
        )
        depth = (peak - log_sum.detach().to(query.dtype)).clamp(0, 1e30) + margin
        # A query that is not finite has no image within any reach.
        reach = reach_for_depth(kernel, depth).masked_fill_(outside, math.nan)
        if not len(query):
            return
        # However faint the sum, an image much farther along one axis than the query itself adds nothing.
        farthest = float(reach.nan_to_num(0.0).max())
        extra = 2 * margin if kernel is GAUSSIAN else (margin + 2) * (2 * farthest + margin + 2)
        limits = (((lengths / self.narrowest).square() + extra).sqrt()).tolist()
        limits = [math.inf] * dim if self.bandwidth.is_matrix and dim > 1 else limits
        add_gaps = not self.bandwidth.is_matrix and not kernel.max_norm
        yield from self.space.images(query, reach, self.box, self.widest, limits, add_gaps)

    def _outside(self, query: Tensor) -> Tensor:
        """(M,): which of the (1, M, D) queries have no density."""
        largest = torch.finfo(query.dtype).max
        low, high = (end.clamp(-largest, largest) for end in self.space.ends(query, self.box))
        return in_any_column((query[0] < low) | (query[0] > high))

    @functools.cached_property
    def _mirrors(self) -> Tensor | None:
        """As ``Problem.mirrors``, if those can serve."""
        if self.kernel != "gaussian" or self.bandwidth.is_matrix or self.space.periodic:
            return None
        maps = self._axis_maps()
        if math.prod(map(len, maps)) > 2**IMAGE_BITS:
            return None
        return self.start.new_tensor([(d, *one) for d, own in enumerate(maps) for one in own[1:]])

    def log_sum(
        self, query: Tensor, exclude: Tensor | None = None, baseline: Tensor | None = None
    ) -> Tensor:
        plain, outside = self._moved, self._outside(query)
        if query.is_cpu and not is_transformed() and (mirrors := self._mirrors) is not None:
            operands = self.operands(query, exclude)
            found = mirrored_log_sum(operands, self.reference, self.rtol, mirrors)
            if found is not None:
                return cast(found, self.wide).masked_fill_(outside, -math.inf)
        principal, moved = self._principal(query)
        if moved:
            total = plain.log_sum(principal[None].to(plain.centres.dtype), exclude)[0]
        else:
            total = super().log_sum(query, exclude)[0]
        total = total.to(principal.dtype)
        for owner, coords, _ in self._images(principal, total, outside):
            left_out = None if exclude is None else exclude[:, owner]
            more = plain.log_sum(
                coords[None].to(plain.centres.dtype), left_out, total.detach()[None, owner]
            )[0]
            unit = total.detach().scatter_reduce(0, owner, more.detach().to(total.dtype), "amax")
            unit = unit.nan_to_num(0.0, 0.0, 0.0)
            total = (
                log_of_sum(
                    (total - unit)
                    .exp()
                    .index_add(0, owner, (more - unit.index_select(0, owner)).exp())
                )
                + unit
            )
        return total.masked_fill(outside, -math.inf)[None]

    def local_sums(self, query: Tensor) -> Tensor:
        principal, plain = self._principal(query)[0], self._moved
        sums = plain.local_sums(principal[None].to(plain.centres.dtype))[0]
        for owner, coords, signs in self._images(
            principal, sums[:, LOG_UNIT] + sums[:, TOTAL].log(), self._outside(query)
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
