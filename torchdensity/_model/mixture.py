"""The kernel density itself."""

import math
import operator
from collections.abc import Callable, Hashable
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor

from torchdensity._engine.columns import FIRST, SLOPE
from torchdensity._engine.operands import Operands
from torchdensity._engine.plain import plain_shift
from torchdensity._engine.problem import Store
from torchdensity._engine.recompute import differentiable_by
from torchdensity._engine.reductions import first_moments, log_kernel_sum
from torchdensity._engine.reference import Reference
from torchdensity._kernels.lookup import KernelLike, kernel_name, log_kernel_mass, named_kernel
from torchdensity._model.bandwidth import Bandwidth, bandwidth_factor, read_bandwidth
from torchdensity._model.space import FREE, Axis, Space
from torchdensity._runtime.arguments import Batch, check_rtol, per_point
from torchdensity._runtime.tensors import cast, widest_float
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

    # Listed, since torch.compile cannot always read an object's ``__dict__``.
    _FIELDS: ClassVar[tuple[str, ...]] = (
        *("centres", "bandwidth", "kernel", "weights", "space", "rtol", "metric"),
        *("reference", "owners", "inside", "_kept"),
    )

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
        self.reference.metric = self.metric if reused else None
        self.owners: tuple[Tensor, int] | None = None
        self.inside: Tensor | None = None
        self._kept: Store = {}

    @property
    def wide(self) -> torch.dtype:
        """The widest float type of its device."""
        return self.bandwidth.factor.dtype

    @property
    def axes(self) -> tuple[Axis, ...]:
        return self.space.each_axis(self.centres.shape[2])

    def _changed(self, **attributes: object) -> Self:
        other = object.__new__(type(self))
        for name in self._FIELDS:
            setattr(other, name, attributes.get(name, getattr(self, name)))
        return other

    def with_bandwidth(self, bandwidth: Bandwidth) -> Self:
        """The same centres under another bandwidth, sharing what was sorted and packed."""
        reference = self.reference.with_scales(bandwidth.scales)
        return self._changed(bandwidth=bandwidth, metric=bandwidth.metric, reference=reference)

    def owned_by(self, owners: Tensor, count: int) -> Self:
        """So that ``exclude`` names one of ``count`` owners, and leaves out all its (N,) kernels."""
        return self._changed(owners=(owners[None], count), _kept={})

    def cut_to(self, inside: Tensor) -> Self:
        """Normalised over a region that holds these shares (B, N) of the kernels."""
        return self._changed(inside=inside, _kept={})

    def _derived(self, key: Hashable, make: Callable[[], _Value]) -> _Value:
        """Something that does not follow the bandwidth, made once if the mixture is fixed."""
        return self.reference.keep(key, make, self._kept) if self._is_fixed() else make()

    def _is_fixed(self) -> bool:
        trains = self.inside is not None and self.inside.requires_grad
        return self.reference.kept and not trains and not is_transformed()

    def log_kernel_volume(self) -> Tensor:
        """The log integral of one kernel, (B, 1)."""
        dim = operator.index(self.centres.shape[2])
        return self.bandwidth.log_determinant(dim) + log_kernel_mass(self.kernel, dim)

    def log_normaliser_for(self, log_total: Tensor | float) -> Tensor:
        """What turns a log sum into a log density, if the weights' log total were this."""
        return self.log_kernel_volume() + log_total

    def ids(self) -> Tensor:
        """(B, N): what ``exclude`` is compared with."""
        if self.owners is not None:
            return self.owners[0]
        batch, count, _ = self.centres.shape
        device = self.centres.device
        return self._derived("ids", lambda: torch.arange(count, device=device).expand(batch, -1))

    def operands(self, query: Tensor, exclude: Tensor | None = None) -> Operands:
        ids = None if exclude is None else self.ids()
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

    def _masses(self) -> Tensor:
        """(B, N): what each kernel adds to the total."""
        masses = torch.ones_like(self.centres[..., 0]) if self.weights is None else self.weights
        return masses.to(self.wide) if self.inside is None else masses.to(self.wide) * self.inside

    def _log_totals_without_each(self) -> Tensor:
        masses = self._masses()
        if self.owners is not None:
            masses = masses.new_zeros(1, self.owners[1]).index_add(1, self.owners[0][0], masses)
        return sum_of_others(masses).log()

    def log_total(self, exclude: Tensor | None = None) -> Tensor | float:
        """Of the weights, without the row that ``exclude`` names."""
        count = self.centres.shape[1]
        if exclude is not None and count < 2:
            raise ValueError("exclude: leaving one row out needs at least two rows of data")
        if (
            self.weights is None
            and self.inside is None
            and (exclude is None or self.owners is None)
        ):
            return math.log(count - (exclude is not None))
        if exclude is not None:
            return self._derived("others", self._log_totals_without_each).gather(1, exclude)
        if self._is_fixed() and len(self.centres) == 1:
            return self._derived("total", lambda: float(self._masses().sum().log()))
        return self._masses().sum(1, keepdim=True).log()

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
        if self.weights is not None:
            return draw_weighted(self.weights[0], count, generator)
        size, device = self.centres.shape[1], self.centres.device
        return torch.randint(size, (count,), generator=generator, device=device)

    def displacements(self, rows: Tensor, generator: torch.Generator | None) -> Tensor:
        """(rows, D) in the widest type: one draw from each of these kernels, less its centre."""
        like = self.centres.new_empty(len(rows), self.centres.shape[2])
        noise, scales = named_kernel(self.kernel).draw(like, generator), self.bandwidth.scales
        noise = noise if scales is None else noise * scales[0, rows, None]
        return self.bandwidth.unwhiten(noise[None].to(self.wide))[0]

    def draw(self, count: int, generator: torch.Generator | None) -> Tensor:
        """(count, D) samples of the first density, differentiable in its bandwidth."""
        rows = self.draw_rows(count, generator)
        points = self.centres[0].index_select(0, rows) + self.displacements(rows, generator)
        return self.fold(points).to(self.centres.dtype)


def draw_weighted(weights: Tensor, count: int, generator: torch.Generator | None) -> Tensor:
    """Row numbers. torch.multinomial stops at 2^24 categories."""
    cumulative = weights.cumsum(0, dtype=widest_float(weights.device))
    share = cumulative.new_empty(count).uniform_(generator=generator)
    return torch.searchsorted(cumulative / cumulative[-1], share, right=True)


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
    weights, scales = per_point(weights, "weights", data), per_point(scales, "scales", data)
    bandwidth, kind = read_bandwidth(bandwidth, bandwidth_type, data)
    factor, axes = bandwidth_factor(bandwidth, kind), 2 if kind == "full" else 1
    batch = Batch(query, (data, 2), (factor, axes), (weights, 1), (scales, 1))
    mixture = Mixture(
        batch.fold(data, 2),
        Bandwidth(kind, batch.fold(factor, axes), batch.fold_optional(scales)),
        kernel_name(kernel),
        batch.fold_optional(weights),
        rtol=check_rtol(rtol),
    )
    return mixture, batch
