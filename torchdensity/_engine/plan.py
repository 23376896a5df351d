"""How one reference is summed under one bandwidth: made once, then only run."""

import math

import torch
from torch import Tensor

from torchdensity._engine.columns import Moments
from torchdensity._engine.operands import Operands
from torchdensity._engine.problem import TOLERANCE, Cloud, Problem, safe_range
from torchdensity._engine.reference import Reference, either, screened
from torchdensity._engine.sums import run_kernel_sum
from torchdensity._engine.whitening import Whitener
from torchdensity._kernels.lookup import named_kernel
from torchdensity._runtime.tensors import all_finite, cast, widest_float

# Below this tolerance float32's own rounding is too coarse, and the sum runs in float64.
TIGHTEST_FLOAT32 = 3e-5


class Plan:
    """The points as the loops take them, and the map that brings queries to the same space."""

    def __init__(
        self, reference: Reference, operands: Operands, kernel: str, rtol: float | None
    ) -> None:
        data = reference.data
        tight = rtol is not None and rtol < TIGHTEST_FLOAT32
        self.dtype = dtype = widest_float(data.device) if tight else data.dtype
        self.kernel, self.tolerance = named_kernel(kernel), rtol or TOLERANCE[data.dtype]
        self.given_metric, self.ids = operands.metric, operands.data_ids
        self.metric = metric = operands.metric.detach().clone()
        (plain, spoiled), each = reference.points(dtype), reference.per_point(dtype)
        self.log_unit, self.spoiled = each.log_unit, either(spoiled, each.spoiled)
        self.some_point = plain.coords[:, :1]
        self.whitener: Whitener | None = None
        batch, _, dim = data.shape

        def check_widths(widths: Tensor) -> None:
            if not all_finite(widths.reciprocal().to(dtype).log()):
                raise ValueError(f"bandwidth must be positive and finite in {dtype}")

        if not reference.checked:
            least = 1 / torch.finfo(dtype).max
            limits = (None,) if operands.has_matrix else (check_widths, least)
            metric, bad = screened(metric, *limits)
            self.spoiled = either(self.spoiled, bad)
        if operands.has_matrix:
            strict = self.kernel.compact or each.stretch is not None
            safe = 0 if strict else safe_range(self.tolerance, dtype)
            self.whitener = Whitener(metric, plain.coords, safe)
            self.scale = plain.coords.new_ones(batch, dim)
        else:
            self.scale = plain.coords.new_empty(batch, dim)
            torch.reciprocal(metric.expand(batch, dim), out=self.scale)
        self.points = points = self.cloud(plain.coords, self.ids)
        points.log_weight, points.stretch = each.log_weight, each.stretch
        points.geometry = plain.geometry

    @staticmethod
    def of(reference: Reference, operands: Operands, kernel: str, rtol: float | None) -> "Plan":
        """The reference's last plan for such a call, unless the bandwidth has moved since."""
        key = ("plan", kernel, rtol, operands.data_ids is None)
        plan = reference.derived.get(key)
        if not (isinstance(plan, Plan) and plan._serves(operands)):
            reference.derived.pop(key, None)
            plan = reference.keep(key, lambda: Plan(reference, operands, kernel, rtol))
            twin = reference.derived.get((*key[:-1], not key[-1]))
            if isinstance(twin, Plan) and twin._has(plan.given_metric):
                plan.points.summaries = twin.points.summaries
        # Another thread may just have stored a plan for its own bandwidth.
        return plan if plan._serves(operands) else Plan(reference, operands, kernel, rtol)

    def _serves(self, operands: Operands) -> bool:
        return self.ids is operands.data_ids and self._has(operands.metric)

    def _has(self, metric: Tensor) -> bool:
        return metric is self.given_metric or (metric.is_cpu and torch.equal(metric, self.metric))

    def cloud(self, coords: Tensor, ids: Tensor | None) -> Cloud:
        if self.whitener is None:
            return Cloud(cast(coords, self.dtype), ids=ids)
        return Cloud(*self.whitener(cast(coords, self.dtype)), ids=ids)

    def finite(self, query: Tensor) -> tuple[Tensor, Tensor | None]:
        """Queries with a data point in place of each non-finite row, and each row's flaw (B, M).

        That is NaN if the row holds one, or else infinity if it holds one, or else zero.
        """
        # On an accelerator, asking whether there are any would stall the host.
        if query.is_cpu and all_finite(query):
            return query, None
        flaw = torch.linalg.vector_norm(query - query.nan_to_num(0.0, 0.0, 0.0), 1, dim=2)
        usable = (flaw == 0)[..., None]
        return torch.where(usable, query, cast(self.some_point, query.dtype)), flaw

    def sums(
        self, queries: Cloud, points: Cloud, moments: Moments, mirrors: Tensor | None = None
    ) -> Tensor:
        problem = Problem(
            queries, points, self.scale, self.kernel, moments, self.tolerance, mirrors
        )
        sums = run_kernel_sum(problem)
        if self.spoiled is not None:
            sums.masked_fill_(self.spoiled[..., None], math.nan)
        return sums
