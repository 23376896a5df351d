"""Kernel density estimation in Euclidean space, and the questions it can answer."""

from typing import Any

import torch
from torch import Tensor

from torchdensity._kernels.lookup import KernelLike, find_kernel, kernel_name
from torchdensity._model import probability, quantiles
from torchdensity._model.folded import check_supported
from torchdensity._model.mixture import Mixture
from torchdensity._model.space import Space, read_space
from torchdensity._runtime.arguments import row_indices
from torchdensity._runtime.tensors import as_float_tensor, widest_float
from torchdensity._selection.selection import Request
from torchdensity.estimators.kernel_base import KernelEstimator


class KernelDensity(KernelEstimator):
    """Kernel density estimate: p(x) = sum_n w_n k((x - x_n) / h) / (h^D sum_n w_n).

    Args:
        bandwidth: a number in data units, a (D,) vector, a (D, D) matrix on the scale of a
            covariance, or a rule: "scott", "silverman", "sheather-jones", "lscv" or "loo".
        kernel: a name, or a function from radii to the unnormalised kernel.
        bandwidth_type: "scalar", "diagonal" or "full". None follows a number's shape, and is
            "diagonal" for a rule.
        trainable: expose the bandwidth as the parameter ``log_stretch``.
        adaptive: give each point its own scale, by Abramson's square-root law.
        bounds: (low, high) or None for each axis; kernels are reflected there.
        period: a length or None for each axis; kernels wrap around it.
        rtol: the allowed error in log density near the data; None is 1e-4, or 1e-10 in float64.
        random_state: seeds the held-out batches of "loo" on large data, and ``level``.
        progress: show a progress bar while "loo" runs.

    >>> kde = KernelDensity(bandwidth=1.0).fit([0.0, 1.0, 3.0])
    >>> kde.score_samples([2.0]).round(6)
    array([-1.718635])
    """

    _facts = (*KernelEstimator._facts, "bounds_", "period_")

    kernel: KernelLike
    bandwidth_type: str | None
    bounds: Any
    period: Any
    bounds_: list[tuple[float | None, float | None]] | None
    period_: list[float | None] | None

    def __init__(
        self,
        bandwidth: Any = "scott",
        kernel: KernelLike = "gaussian",
        bandwidth_type: str | None = None,
        trainable: bool = False,
        adaptive: bool = False,
        bounds: Any = None,
        period: Any = None,
        rtol: float | None = None,
        random_state: int | None = 0,
        progress: bool = False,
    ) -> None:
        super().__init__(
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
        )

    def _request(self, data: Tensor, new: Tensor, **common: Any) -> tuple[Request, dict[str, Any]]:
        kernel, space = (
            find_kernel(self.kernel),
            read_space(self.bounds, self.period, data.shape[1]),
        )
        kernel.log_mass(data.shape[1])  # Refuses a profile that cannot be normalised.
        request = Request(self.bandwidth, self.bandwidth_type, kernel, data, space=space, **common)
        if space.axes:
            check_supported(space, kernel, request.wants_matrix, new)
        return request, {"_kernel": self.kernel, **space.facts}

    def _space(self) -> Space:
        return read_space(self.bounds_, self.period_, self.n_features_in_)

    def _wide_mixture(self, question: str, gaussian: bool = False) -> Mixture:
        self._require_fitted()
        if gaussian and kernel_name(self._kernel) != "gaussian":
            raise ValueError(f"{question} needs the gaussian kernel, but this model has another")
        return self._mixture(widest_float(self.data_.device))

    def _univariate(self, question: str) -> Mixture:
        mixture = self._wide_mixture(question)
        if self.n_features_in_ > 1:
            raise ValueError(f"{question} is for one dimension; use marginal or box_probability")
        if self.period_ is not None:
            raise ValueError(f"{question} has no origin on a periodic axis; use box_probability")
        return mixture

    def _like_data(self, result: Tensor, given: Tensor) -> Tensor:
        return result.to(torch.promote_types(given.dtype, self.data_.dtype))

    def cdf(self, X: Any) -> Tensor:
        """P(x <= X) in one dimension, shaped like ``log_prob`` and differentiable."""
        mixture, (query, shape) = self._univariate("cdf"), self._query_points(X)
        value = quantiles.distribution_function(mixture, len(query))(
            query[:, 0].to(mixture.centres)
        )
        return self._like_data(value, query).reshape(shape)

    def icdf(self, p: Any) -> Tensor:
        """Quantiles in one dimension, elementwise and differentiable."""
        mixture = self._univariate("icdf")
        shares = as_float_tensor(p, "p", self.data_.device)
        if ((shares < 0) | (shares > 1)).any():
            raise ValueError("p must lie between 0 and 1")
        value = quantiles.quantiles(mixture, shares.reshape(-1).to(mixture.centres))
        return self._like_data(value, shares).reshape(shares.shape)

    def box_probability(self, low: Any, high: Any) -> Tensor:
        """The mass between corners (..., D), which may be infinite. Any kernel in one dimension."""
        mixture = self._wide_mixture(
            "box_probability", gaussian=getattr(self, "n_features_in_", 1) > 1
        )
        corners = [
            points.reshape(*shape, points.shape[1])
            for points, shape in (self._query_points(low, "low"), self._query_points(high, "high"))
        ]
        low, high = torch.broadcast_tensors(*corners)
        if (low > high).any():
            raise ValueError(
                "low exceeds high; for a box across a period's seam, add the period to high"
            )
        value = probability.box_probability(
            mixture, *(c.reshape(-1, c.shape[-1]).to(mixture.centres) for c in (low, high))
        )
        return self._like_data(value, low).reshape(low.shape[:-1])

    def _axis_numbers(self, dims: Any) -> list[int]:
        names = self._feature_names or []
        listed = dims.tolist() if hasattr(dims, "tolist") else dims
        listed = [listed] if isinstance(listed, int | str) else list(listed)
        if unknown := [d for d in listed if isinstance(d, str) and d not in names]:
            raise ValueError(f"dims: the model has no features named {unknown}")
        numbers = [names.index(d) if isinstance(d, str) else d for d in listed]
        if not all(
            isinstance(d, int) and -self.n_features_in_ <= d < self.n_features_in_ for d in numbers
        ):
            raise ValueError(
                f"dims must be axes of the {self.n_features_in_} features, got {dims!r}"
            )
        axes: list[int] = row_indices(
            numbers, self.n_features_in_, "dims", self.data_.device
        ).tolist()
        if not axes or len(set(axes)) < len(axes):
            raise ValueError(f"dims must name at least one axis, and none twice, got {dims!r}")
        return axes

    def _on_axes(
        self, axes: list[int], data: Tensor, bandwidth: Tensor, weights: Any, flat: bool
    ) -> "KernelDensity":
        bounds, period = (
            None if v is None else [v[d] for d in axes] for v in (self.bounds_, self.period_)
        )
        model = KernelDensity(
            bandwidth, bounds=bounds, period=period, rtol=self.rtol, random_state=self.random_state
        )
        model.fit(data[:, 0] if flat else data, sample_weight=weights, sample_scale=self.scales_)
        model._feature_names = self._feature_names and [self._feature_names[d] for d in axes]
        return model

    @torch.no_grad()
    def marginal(self, dims: Any) -> "KernelDensity":
        """A new model of those axes (numbers or names); one axis given alone scores elementwise."""
        self._wide_mixture("marginal", gaussian=True)
        axes, width = self._axis_numbers(dims), self._wide_bandwidth()
        width = (
            width if width.ndim == 0 else width[axes] if width.ndim == 1 else width[axes][:, axes]
        )
        return self._on_axes(
            axes, self.data_[:, axes], width, self.weights_, isinstance(dims, int | str)
        )

    @torch.no_grad()
    def conditional(self, dims: Any, values: Any) -> "KernelDensity":
        """A new model of the other axes, given that ``dims`` take ``values``."""
        mixture, given = self._wide_mixture("conditional", gaussian=True), self._axis_numbers(dims)
        rest = [d for d in range(self.n_features_in_) if d not in given]
        data, factor, axes = mixture.centres[0], mixture.bandwidth.factor[0], mixture.axes
        at = as_float_tensor(values, "values", data.device).to(data).reshape(-1)
        known = Space(tuple(axes[d] for d in given))
        if not rest or len(at) != len(given) or not at.isfinite().all() or known.outside(at):
            raise ValueError(
                "conditional needs a finite value within the bounds for each of dims, and an axis left over"
            )
        scales = (
            torch.ones_like(data[:, :1])
            if mixture.bandwidth.scales is None
            else mixture.bandwidth.scales.T
        )
        if factor.ndim == 2:
            if self.period_ is not None:
                raise ValueError("conditional with a period needs a scalar or diagonal bandwidth")
            order, n = given + rest, len(given)
            factor = torch.linalg.cholesky(self._wide_bandwidth().to(data)[order][:, order])
            u = torch.linalg.solve_triangular(
                factor[:n, :n], (at - data[:, given]).T, upper=False
            ).T
            log_weights = -0.5 * (u / scales).square().sum(1)
            centres, width = (
                data[:, rest] + u @ factor[n:, :n].T,
                factor[n:, n:] @ factor[n:, n:].T,
            )
        else:
            widths, at = factor.expand(len(axes)), known.fold(at, data[:, given].amin(0))
            log_weights = torch.zeros_like(data[:, 0])
            for d, value in zip(given, at, strict=True):
                maps = data.new_tensor(axes[d].maps(float(9 * widths[d] * scales.max())))
                u = (maps[:, 0] * value + maps[:, 1] - data[:, d, None]) / (widths[d] * scales)
                log_weights += (-0.5 * u.square()).logsumexp(1)
            centres, width = data[:, rest], widths[rest]
        log_weights -= len(given) * scales[:, 0].log()
        log_weights += 0 if mixture.weights is None else mixture.weights[0].log()
        return self._on_axes(
            rest, centres.to(self.data_.dtype), width, log_weights.softmax(0), False
        )
