"""The kernel density itself."""

import math
import operator
from typing import Any

import torch
from torch import Tensor

from torchdensity.functional.arguments import (
    Batch,
    bandwidth_factor,
    check_rtol,
    per_point,
    point_sets,
    query_rows,
    read_bandwidth,
)
from torchdensity.kernel_lookup import KernelLike, kernel_name, log_kernel_mass, named_kernel
from torchdensity.pairwise.autograd import log_kernel_sum
from torchdensity.pairwise.planner import Operands, Options, local_sums
from torchdensity.tensors import cast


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
    """A batch of kernel densities: data (B, N, D), and a factor (B, 1), (B, D) or (B, D, D).

    With ``reused``, the inputs are known to be valid and fixed, and sorted copies are kept.
    """

    def __init__(
        self,
        data: Tensor,
        factor: Tensor,
        kernel: str = "gaussian",
        weights: Tensor | None = None,
        scales: Tensor | None = None,
        rtol: float | None = None,
        checked: bool = False,
        reused: bool = False,
    ) -> None:
        self.data, self.factor, self.kernel = data, factor, kernel
        self.weights, self.scales = weights, scales
        self.rtol, self.checked = rtol, checked
        self.cache: dict[Any, Any] | None = {} if reused else None
        _, count, dim = data.shape
        self.metric = factor
        if factor.ndim == 3:
            identity = torch.eye(dim, dtype=factor.dtype, device=factor.device)
            self.metric = torch.linalg.solve_triangular(factor, identity, upper=False)
        self._log_volume, self._log_mass = self.log_kernel_volume()
        total = (
            math.log(count)
            if weights is None
            else weights.to(factor.dtype).sum(1, keepdim=True).log()
        )
        self._log_normaliser = self.log_normaliser_for(total)

    def log_kernel_volume(self) -> tuple[Tensor, float]:
        """The log integral of one kernel: a part (B, 1) that follows the bandwidth, and a constant."""
        factor, dim = self.factor, operator.index(self.data.shape[2])
        logs = (factor.diagonal(dim1=1, dim2=2) if factor.ndim == 3 else factor).log()
        varying = logs * dim if logs.shape[1] == 1 else logs.sum(1, keepdim=True)
        return varying, log_kernel_mass(self.kernel, dim)

    def log_normaliser_for(self, log_total: Tensor | float) -> Tensor:
        """What turns a log sum into a log density, if the weights' log total were this."""
        return self._log_volume + (self._log_mass + log_total)

    def operands(self, query: Tensor, exclude: Tensor | None = None) -> Operands:
        ids = None
        if exclude is not None:
            ids = torch.arange(self.data.shape[1], device=exclude.device).expand(len(exclude), -1)
        return Operands(query, self.data, self.metric, self.weights, self.scales, exclude, ids)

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

    def fold(self, points: Tensor) -> Tensor:
        """Points brought back onto the density's support."""
        return points

    def log_normaliser(self, exclude: Tensor | None = None) -> Tensor:
        if exclude is None:
            return self._log_normaliser
        if self.data.shape[1] < 2:
            raise ValueError("exclude: leaving one row out needs at least two rows of data")
        if self.weights is None:
            return self.log_normaliser_for(math.log(self.data.shape[1] - 1))
        others = sum_of_others(self.weights.to(self.factor.dtype))
        return self.log_normaliser_for(others.gather(1, exclude).log())

    def log_prob(self, query: Tensor, exclude: Tensor | None = None) -> Tensor:
        """Log densities (B, M) at (B, M, D), each without the row that ``exclude`` (B, M) names."""
        log_sum = self.log_sum(query, exclude)
        return cast(log_sum - cast(self.log_normaliser(exclude), log_sum.dtype), query.dtype)

    def draw_rows(self, count: int, generator: torch.Generator | None) -> Tensor:
        if self.weights is None:
            return torch.randint(
                self.data.shape[1], (count,), generator=generator, device=self.data.device
            )
        # torch.multinomial stops at 2^24 categories.
        cumulative = self.weights[0].cumsum(0, dtype=self.factor.dtype)
        share = cumulative.new_empty(count).uniform_(generator=generator)
        return torch.searchsorted(cumulative / cumulative[-1], share, right=True)

    def draw(self, count: int, generator: torch.Generator | None) -> Tensor:
        """(count, D) samples of the first density, differentiable in its bandwidth."""
        data, factor, rows = self.data[0], self.factor[0], self.draw_rows(count, generator)
        centres = data[rows]
        noise = named_kernel(self.kernel).draw(centres, generator)
        if self.scales is not None:
            noise = noise * self.scales[0, rows, None]
        offsets = noise.to(factor.dtype) @ factor.mT if factor.ndim == 2 else noise * factor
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
        batch.fold(factor, axes),
        kernel_name(kernel),
        batch.fold_optional(weights),
        batch.fold_optional(scales),
        None if rtol is None else float(rtol),
    )
    return mixture, batch


def kde_log_prob(
    query: Any,
    data: Any,
    bandwidth: Any,
    kernel: KernelLike = "gaussian",
    weights: Any = None,
    *,
    bandwidth_type: str | None = None,
    scales: Any = None,
    exclude: Any = None,
    rtol: float | None = None,
) -> Tensor:
    """Log kernel density of ``data`` at ``query``, differentiable in every float argument.

    p(x) = sum_n w_n k((x - x_n) / h) / (h^D sum_n w_n)

    Args:
        query: (..., M, D). A row with NaN scores NaN.
        data: (..., N, D).
        bandwidth: a number, a (D,) vector, or a (D, D) matrix on the scale of a covariance.
        kernel: a name, or a function from radii to the unnormalised kernel.
        weights: (..., N), non-negative.
        bandwidth_type: "scalar", "diagonal" or "full"; needed when ``bandwidth`` has batch axes.
        scales: (..., N), each point's multiple of the bandwidth.
        exclude: (..., M), the row of ``data`` to leave out for each query.
        rtol: the allowed error in log density near the data.

    Returns:
        (..., M) log densities.

    >>> kde_log_prob(torch.tensor([[2.0]]), torch.tensor([[0.0], [1.0], [3.0]]), 1.0)
    tensor([-1.7186])
    """
    query, data = point_sets(query, data)
    mixture, batch = batched_mixture(
        query, data, bandwidth, kernel, weights, bandwidth_type, scales, rtol
    )
    exclude = query_rows(exclude, query, data, batch)
    return batch.unfold(mixture.log_prob(batch.fold_queries(query, 1), exclude))
