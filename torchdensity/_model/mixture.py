"""The kernel density itself."""

import math
import operator
from collections.abc import Callable
from typing import Any, Self, TypeVar

import torch
from torch import Tensor

from torchdensity._engine.columns import FIRST, SLOPE
from torchdensity._engine.operands import Operands
from torchdensity._engine.plain import plain_shift
from torchdensity._engine.recompute import differentiable_by
from torchdensity._engine.reductions import first_moments, log_kernel_sum
from torchdensity._engine.reference import Reference
from torchdensity._kernels.lookup import KernelLike, kernel_name, log_kernel_mass, named_kernel
from torchdensity._model.bandwidth import Bandwidth, bandwidth_factor, read_bandwidth
from torchdensity._model.space import FREE, Axis, Space
from torchdensity._runtime.arguments import Batch, check_rtol, per_point
from torchdensity._runtime.tensors import cast
from torchdensity._runtime.upstream import is_transformed

_Value = TypeVar("_Value")


def log_of_sum(values: Tensor) -> Tensor:
    """log, with no NaN gradient at zero."""
    empty = values == 0
    return values.masked_fill(empty, 1.0).log().masked_fill(empty, -math.inf)


def sum_of_others(weights: Tensor) -> Tensor:
    """The total without each weight in turn; subtracting would cancel next to a dominant weight."""
    before = torch.nn.functional.pad(weights[..., :-1].cumsum(-1), (1, 0))
    after = torch.nn.functional.pad(weights[..., 1:].flip(-1).cumsum(-1).flip(-1), (0, 1))
    return before + after


class Mixture:
    """A batch of kernel densities on free axes, with ``centres`` (B, N, D) and ``weights`` (B, N).

    ``checked`` says that the inputs are known to be valid; ``reused``, that they are also fixed, so
    that sorted copies are kept. ``make_mixture`` picks the class for a space.
    """

    def __init__(
        self,
        centres: Tensor,
        bandwidth: Bandwidth,
        kernel: str = "gaussian",
        weights: Tensor | None = None,
        space: Space = FREE,
        rtol: float | None = None,
        checked: bool = False,
        reused: bool = False,
    ) -> None:
        self.centres, self.bandwidth, self.kernel = centres, bandwidth, kernel
        self.weights, self.space = weights, space
        self.rtol, self.metric = rtol, bandwidth.metric
        self.reference = Reference(centres, weights, bandwidth.scales, checked, reused)

    @property
    def wide(self) -> torch.dtype:
        """The widest float type of its device."""
        return self.bandwidth.factor.dtype

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.space.each_axis(self.centres.shape[2])

    def with_bandwidth(self, bandwidth: Bandwidth) -> Self:
        """The same centres under another bandwidth, sharing what was sorted and packed."""
        other = object.__new__(type(self))
        other.__dict__.update(self.__dict__, bandwidth=bandwidth, metric=bandwidth.metric)
        other.reference = self.reference.with_scales(bandwidth.scales)
        return other

    def _derived(self, key: str, make: Callable[[], _Value]) -> _Value:
        """Something that does not follow the bandwidth, made once if the mixture is fixed."""
        fixed = self.reference.kept and not is_transformed()
        return self.reference.keep(key, make) if fixed else make()

    def log_kernel_volume(self) -> Tensor:
        """The log integral of one kernel, (B, 1)."""
        dim = operator.index(self.centres.shape[2])
        return self.bandwidth.log_determinant(dim) + log_kernel_mass(self.kernel, dim)

    def log_normaliser_for(self, log_total: Tensor | float) -> Tensor:
        """What turns a log sum into a log density, if the weights' log total were this."""
        return self.log_kernel_volume() + log_total

    def _ids(self) -> Tensor:
        batch, count, _ = self.centres.shape
        return torch.arange(count, device=self.centres.device).expand(batch, -1)

    def operands(self, query: Tensor, exclude: Tensor | None = None) -> Operands:
        ids = None if exclude is None else self._derived("ids", self._ids)
        scales = self.bandwidth.scales
        return Operands(query, self.centres, self.metric, self.weights, scales, exclude, ids)

    def log_sum(
        self, query: Tensor, exclude: Tensor | None = None, baseline: Tensor | None = None
    ) -> Tensor:
        """A sum need only be accurate beside its ``baseline`` (B, M), a log sum it will be added to."""
        operands = self.operands(query, exclude)
        return log_kernel_sum(operands, self.reference, self.kernel, self.rtol, baseline)

    def local_sums(self, query: Tensor) -> Tensor:
        """The engine's columns up to the first moments, without gradients."""
        return first_moments(self.operands(query), self.reference, self.kernel, self.rtol)

    def shift(self, query: Tensor) -> Tensor:
        """Mean-shift steps (B, M, D) in bandwidths, differentiable. Free axes only."""

        def fused(operands: Operands) -> Tensor:
            finite = operands.query.isfinite().all(2, keepdim=True)
            sums = self.local_sums(torch.where(finite, operands.query, 0.0))
            return sums[..., FIRST:] * sums[..., SLOPE, None].reciprocal().nan_to_num_(posinf=0.0)

        return differentiable_by(fused, plain_shift, self.operands(query), self.kernel)

    def fold(self, points: Tensor) -> Tensor:
        """Points brought back onto the density's support."""
        return points

    def log_total(self, exclude: Tensor | None = None) -> Tensor | float:
        """Of the weights, without the row that ``exclude`` names."""
        weights, count = self.weights, self.centres.shape[1]
        if exclude is not None and count < 2:
            raise ValueError("exclude: leaving one row out needs at least two rows of data")
        if weights is None:
            return math.log(count - (exclude is not None))
        if exclude is not None:
            others = self._derived("others", lambda: sum_of_others(weights.to(self.wide)).log())
            return others.gather(1, exclude)
        if self.reference.kept and len(weights) == 1 and not is_transformed():
            return self._derived("total", lambda: float(weights.sum(dtype=self.wide).log()))
        return weights.to(self.wide).sum(1, keepdim=True).log()

    def log_prob(self, query: Tensor, exclude: Tensor | None = None) -> Tensor:
        """Log densities (B, M) at (B, M, D), each without the row that ``exclude`` (B, M) names."""
        total = self.log_total(exclude)
        if type(self) is Mixture and not isinstance(total, Tensor):
            constant = total + log_kernel_mass(self.kernel, operator.index(query.shape[2]))
            operands = self.operands(query, exclude)
            return log_kernel_sum(operands, self.reference, self.kernel, self.rtol, None, constant)
        log_sum = self.log_sum(query, exclude)
        return cast(log_sum - cast(self.log_normaliser_for(total), log_sum.dtype), query.dtype)

    def draw_rows(self, count: int, generator: torch.Generator | None) -> Tensor:
        if self.weights is None:
            return torch.randint(
                self.centres.shape[1], (count,), generator=generator, device=self.centres.device
            )
        # torch.multinomial stops at 2^24 categories.
        cumulative = self.weights[0].cumsum(0, dtype=self.wide)
        share = cumulative.new_empty(count).uniform_(generator=generator)
        return torch.searchsorted(cumulative / cumulative[-1], share, right=True)

    def draw(self, count: int, generator: torch.Generator | None) -> Tensor:
        """(count, D) samples of the first density, differentiable in its bandwidth."""
        data, rows = self.centres[0], self.draw_rows(count, generator)
        centres = data[rows]
        noise = named_kernel(self.kernel).draw(centres, generator)
        if self.bandwidth.scales is not None:
            noise = noise * self.bandwidth.scales[0, rows, None]
        offsets = self.bandwidth.unwhiten(noise[None].to(self.wide))[0]
        return self.fold(centres + offsets).to(data.dtype)


def batched_mixture(
    query: Tensor,
    data: Tensor,
    bandwidth: Any,
    kernel: KernelLike,
    weights: Any,
    bandwidth_type: str | None,
    scales: Any = None,
    rtol: float | None = None,
) -> tuple[Mixture, Batch]:
    """The mixture that a functional form's arguments describe, with its batch axes folded."""
    check_rtol(rtol)
    weights, scales = per_point(weights, "weights", data), per_point(scales, "scales", data)
    bandwidth, kind = read_bandwidth(bandwidth, bandwidth_type, data)
    factor, axes = bandwidth_factor(bandwidth, kind), 2 if kind == "full" else 1
    batch = Batch(query, (data, 2), (factor, axes), (weights, 1), (scales, 1))
    mixture = Mixture(
        batch.fold(data, 2),
        Bandwidth(kind, batch.fold(factor, axes), batch.fold_optional(scales)),
        kernel_name(kernel),
        batch.fold_optional(weights),
        rtol=None if rtol is None else float(rtol),
    )
    return mixture, batch
