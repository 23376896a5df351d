"""Kernel density estimation in Euclidean space."""

from typing import Any, Self, cast

import numpy as np
from torch import Tensor

from torchdensity._kernels.formulas import GAUSSIAN
from torchdensity._kernels.lookup import KernelLike, find_kernel
from torchdensity._model.categorical_density import STAND_IN_WIDTH
from torchdensity._model.categories import Columns
from torchdensity._model.folded import check_supported
from torchdensity._model.space import Space, read_space
from torchdensity._runtime.tables import as_table, per_column
from torchdensity._selection.request import Request
from torchdensity.estimators.base import column_labels
from torchdensity.estimators.kernel_categories import split_bandwidth
from torchdensity.estimators.kernel_choice import is_auto
from torchdensity.estimators.kernel_questions import Questions


class KernelDensity(Questions):
    """Kernel density estimate: a smooth bump on each row, averaged.

    With a number h, p(x) = sum_n w_n k((x - x_n) / h) / (h^D sum_n w_n). With no settings it
    chooses the kernels' widths, shapes and centres, and a warp for each column, by their score on
    held-out rows; ``summary()`` says what it chose.

    Args:
        bandwidth: "auto"; a number in data units, a (D,) vector, or a (D, D) matrix on the scale of
            a covariance; or a rule: "scott", "silverman", "sheather-jones", "lscv" or "loo".
        kernel: a name, or a function from radii to the unnormalised kernel.
        bandwidth_type: "scalar", "diagonal", "full", or under "auto" "local", a covariance for each
            kernel. None lets "auto" choose; it follows a number's shape, and is diagonal for a rule.
        trainable: expose the bandwidth as the parameter ``log_stretch``; "auto" starts it at "loo".
        adaptive: give each kernel its own scale. None lets "auto" choose, and is otherwise False.
        bounds: (low, high) or None for each axis; the density is zero beyond them.
        period: a length or None for each axis; kernels wrap around it.
        rtol: the allowed error in log density near the data; None is 1e-4, or 1e-10 in float64.
        random_state: seeds the choice of held-out rows, and ``level``.
        progress: show a progress bar while "auto" or "loo" runs.
        warp: straighten skewed and heavy-tailed columns first. None is as for ``adaptive``.
        categorical: the columns that hold categories; None takes a table's text, boolean and
            categorical ones. In a (D,) bandwidth such a column's entry is its smoothing, which is
            otherwise learned.
        max_rows: keep only so many of the newest rows.

    >>> kde = KernelDensity(bandwidth=1.0).fit([0.0, 1.0, 3.0])
    >>> kde.score_samples([2.0]).round(6)
    array([-1.718635])
    """

    _facts = (*Questions._facts, "bounds_", "period_")

    kernel: KernelLike
    bandwidth_type: str | None
    adaptive: bool | None
    warp: bool | None
    categorical: Any
    bounds: Any
    period: Any
    bounds_: list[tuple[float | None, float | None]] | None
    period_: list[float | None] | None

    def __init__(
        self,
        bandwidth: Any = "auto",
        kernel: KernelLike = "gaussian",
        bandwidth_type: str | None = None,
        trainable: bool = False,
        adaptive: bool | None = None,
        bounds: Any = None,
        period: Any = None,
        rtol: float | None = None,
        random_state: int | None = 0,
        progress: bool = False,
        warp: bool | None = None,
        categorical: Any = None,
        max_rows: int | None = None,
        **ignored: Any,
    ) -> None:
        super().__init__(
            ignored,
            bandwidth=bandwidth,
            kernel=kernel,
            bandwidth_type=bandwidth_type,
            trainable=trainable,
            adaptive=adaptive,
            bounds=bounds,
            period=period,
            rtol=rtol,
            random_state=random_state,
            progress=progress,
            warp=warp,
            categorical=categorical,
            max_rows=max_rows,
        )

    def _fit_points(self, X: Any) -> tuple[Tensor, dict[str, Any]]:
        stay = not is_auto(self.bandwidth)
        data, facts = self._training_points(X, categorical=self.categorical, numbers_stay=stay)
        table = facts["_categories"] and as_table(X, "X")
        return data, facts | {"_table_kind": table.frame.implementation.value if table else None}

    def _request(
        self, new: Tensor, facts: dict[str, Any], **common: Any
    ) -> tuple[Request, dict[str, Any]]:
        bandwidth, bounds, period = self.bandwidth, self.bounds, self.period
        if (labels := column_labels(facts)) is not None:
            bandwidth, bounds, period = (
                per_column(getattr(self, name), labels, name)
                for name in ("bandwidth", "bounds", "period")
            )
        kernel, space = find_kernel(self.kernel), read_space(bounds, period, new.shape[1])
        state = {"_kernel": self.kernel, "_penalties": None, **space.facts}
        kind, switches = (
            self.bandwidth_type,
            {name: self._switch(name) for name in ("adaptive", "warp")},
        )
        if facts["_categories"] is not None:
            columns = Columns(facts["_categories"], new.shape[1])
            if space.select(columns.categorical).axes:
                raise ValueError("bounds and period must be None for a categorical column")
            bandwidth, state["_penalties"] = split_bandwidth(bandwidth, columns, new)
            new, common["data"] = (columns.split(x).numbers for x in (new, common["data"]))
            space = space.select(columns.numeric)
            if not columns.numeric:
                bandwidth, kind, switches, common["scales"] = STAND_IN_WIDTH, None, {}, None
                kernel, state["_kernel"] = GAUSSIAN, "gaussian"
        kernel.log_mass(new.shape[1])  # Refuses a profile that cannot be normalised.
        if kind == "local" and (self.trainable or not is_auto(bandwidth)):
            raise ValueError(
                'bandwidth_type="local" needs bandwidth="auto", and cannot be trainable'
            )
        request = Request(bandwidth, kind, kernel, space=space, **switches, **common)
        if space.axes:
            check_supported(space, kernel, request.wants_matrix, new)
        return request, state

    def _switch(self, name: str) -> Any:
        if not isinstance(value := getattr(self, name), int | np.bool_ | None):
            raise ValueError(f"{name} must be True, False or None, got {value!r}")
        return None if value is None else bool(value)

    def _whole_space(self) -> Space:
        return read_space(self.bounds_, self.period_, self.n_features_in_)

    def _like(self, **settings: Any) -> Self:
        return cast(Self, KernelDensity(rtol=self.rtol, random_state=self.random_state, **settings))
