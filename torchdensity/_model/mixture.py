"""The kernel density itself."""

import math
import operator
from typing import Any

import torch
from torch import Tensor

from torchdensity._engine.autograd import log_kernel_sum
from torchdensity._engine.columns import FIRST, SLOPE
from torchdensity._engine.plain import plain_shift
from torchdensity._engine.planner import Operands, Options, local_sums
from torchdensity._engine.recompute import differentiable_by
from torchdensity._kernels.lookup import KernelLike, kernel_name, log_kernel_mass, named_kernel
from torchdensity._model.bandwidth import Bandwidth, bandwidth_factor, read_bandwidth
from torchdensity._model.space import FREE, Axis, Space
from torchdensity._runtime.arguments import (
    Batch,
    check_rtol,
    per_point,
)
from torchdensity._runtime.tensors import cast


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
        self.rtol, self.checked = rtol, checked
        self.cache: dict[Any, Any] | None = {} if reused else None
        self.metric = bandwidth.metric
        self._log_volume, self._log_mass = self.log_kernel_volume()
        total = (
            math.log(centres.shape[1])
            if weights is None
            else weights.to(self.wide).sum(1, keepdim=True).log()
        )
        self._log_normaliser = self.log_normaliser_for(total)

    @property
    def wide(self) -> torch.dtype:
        """The widest float type of its device."""
        return self.bandwidth.factor.dtype

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.space.each_axis(self.centres.shape[2])

    def with_bandwidth(self, bandwidth: Bandwidth) -> "Mixture":
        """The same centres under another bandwidth, sharing what was sorted and packed."""
        return type(self)(
            self.centres, bandwidth, self.kernel, self.weights, self.space,
            self.rtol, self.checked, self.cache is not None,
        )  # fmt: skip

    def log_kernel_volume(self) -> tuple[Tensor, float]:
        """The log integral of one kernel: a part (B, 1) that follows the bandwidth, and a constant."""
        dim = operator.index(self.centres.shape[2])
        return self.bandwidth.log_determinant(dim), log_kernel_mass(self.kernel, dim)

    def log_normaliser_for(self, log_total: Tensor | float) -> Tensor:
        """What turns a log sum into a log density, if the weights' log total were this."""
        return self._log_volume + (self._log_mass + log_total)

    def operands(self, query: Tensor, exclude: Tensor | None = None) -> Operands:
        ids = None
        if exclude is not None:
            ids = torch.arange(self.centres.shape[1], device=exclude.device).expand(
                len(exclude), -1
            )
        return Operands(
            query, self.centres, self.metric, self.weights, self.bandwidth.scales, exclude, ids
        )

    def log_sum(
        self, query: Tensor, exclude: Tensor | None = None, baseline: Tensor | None = None
    ) -> Tensor:
        """A sum need only be accurate beside its ``baseline`` (B, M), a log sum it will be added to."""
        operands = self.operands(query, exclude)
        return log_kernel_sum(operands, self.kernel, self.rtol, self.checked, self.cache, baseline)

    def local_sums(self, query: Tensor) -> Tensor:
        """The engine's columns up to the first moments, without gradients."""
        options = Options(self.kernel, self.rtol, self.checked, cache=self.cache)
        return local_sums(self.operands(query), options)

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

    def log_normaliser(self, exclude: Tensor | None = None) -> Tensor:
        if exclude is None:
            return self._log_normaliser
        if self.centres.shape[1] < 2:
            raise ValueError("exclude: leaving one row out needs at least two rows of data")
        if self.weights is None:
            return self.log_normaliser_for(math.log(self.centres.shape[1] - 1))
        others = sum_of_others(self.weights.to(self.wide))
        return self.log_normaliser_for(others.gather(1, exclude).log())

    def log_prob(self, query: Tensor, exclude: Tensor | None = None) -> Tensor:
        """Log densities (B, M) at (B, M, D), each without the row that ``exclude`` (B, M) names."""
        log_sum = self.log_sum(query, exclude)
        return cast(log_sum - cast(self.log_normaliser(exclude), log_sum.dtype), query.dtype)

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
