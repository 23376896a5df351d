"""The questions that a kernel density in Euclidean space can answer."""

from typing import Any, Self

import torch
from torch import Tensor

from torchdensity._kernels.lookup import kernel_name
from torchdensity._model import questions, slices
from torchdensity._model.density import Density, with_masses
from torchdensity._model.parts import Parts
from torchdensity._runtime.tables import by_label
from torchdensity._runtime.tensors import as_float_tensor, widest_float
from torchdensity._selection.selection import Selection
from torchdensity.estimators.base import column_labels, fitting
from torchdensity.estimators.kernel_choice import Resolved
from torchdensity.estimators.kernel_fitting import KernelEstimator, derived_state, row_state
from torchdensity.estimators.kernel_rows import Rows


class Questions(KernelEstimator):
    def _wide_density(self, question: str, gaussian: bool = False) -> Density:
        self._require_fitted()
        if gaussian and kernel_name(self._kernel) != "gaussian":
            raise ValueError(f"{question} needs the gaussian kernel, but this model has another")
        return self._density(widest_float(self.data_.device))

    def _univariate(self, question: str) -> Density:
        density = self._wide_density(question)
        if self.n_features_in_ > 1:
            raise ValueError(f"{question} is for one dimension; use marginal or box_probability")
        if density.space.periodic:
            raise ValueError(f"{question} has no origin on a periodic axis; use box_probability")
        return density

    def _like_data(self, result: Tensor, given: Tensor) -> Tensor:
        return result.to(torch.promote_types(given.dtype, self.data_.dtype))

    def cdf(self, X: Any) -> Tensor:
        """P(x <= X) in one dimension, shaped like ``log_prob`` and differentiable."""
        density, (query, shape) = self._univariate("cdf"), self._query_points(X)
        return self._like_data(questions.cdf(density, query[:, 0]), query).reshape(shape)

    def icdf(self, p: Any) -> Tensor:
        """Quantiles in one dimension, elementwise and differentiable."""
        density, shares = self._univariate("icdf"), as_float_tensor(p, "p", self.data_.device)
        if ((shares < 0) | (shares > 1)).any():
            raise ValueError("p must lie between 0 and 1")
        value = questions.icdf(density, shares.reshape(-1))
        return self._like_data(value, shares).reshape(shares.shape)

    def box_probability(self, low: Any, high: Any) -> Tensor:
        """The mass between corners (..., D), which may be infinite. Any kernel in one dimension."""
        self._require_fitted()
        density = self._wide_density("box_probability", gaussian=self.n_features_in_ > 1)
        corners = [
            points.reshape(*shape, points.shape[1])
            for points, shape in (self._query_points(low, "low"), self._query_points(high, "high"))
        ]
        low, high = torch.broadcast_tensors(*corners)
        if (low > high).any():
            raise ValueError(
                "low exceeds high; for a box across a period's seam, add the period to high"
            )
        value = questions.box_probability(
            density, *(c.reshape(-1, c.shape[-1]) for c in (low, high))
        )
        return self._like_data(value, low).reshape(low.shape[:-1])

    def _axis_numbers(self, dims: Any) -> list[int]:
        """A column's label wins over its position."""
        labels, dim = column_labels(self.__dict__) or [], self.n_features_in_
        listed = dims.tolist() if hasattr(dims, "tolist") else dims
        listed = list(listed) if isinstance(listed, list | tuple | range) else [listed]
        if unknown := [d for d in listed if isinstance(d, str) and d not in labels]:
            raise ValueError(f"dims: the model has no features named {unknown}")
        numbers = [labels.index(d) if d in labels else d for d in listed]
        if not all(isinstance(d, int) and -dim <= d < dim for d in numbers):
            raise ValueError(f"dims must be axes of the {dim} features, got {dims!r}")
        axes = [d % dim for d in numbers]
        if not axes or len(set(axes)) < len(axes):
            raise ValueError(f"dims must name at least one axis, and none twice, got {dims!r}")
        return axes

    def _on_axes(self, axes: list[int], rows: Rows, parts: Parts, flat: bool) -> Self:
        """A model of these kernels. If it is fitted again, it chooses as this one did."""
        space, simple = self._space().select(axes), self._parts is None
        parts, ends = with_masses(parts, space), space.facts
        if (
            parts.inside is not None
            and not (parts.inside * (1 if parts.weights is None else parts.weights)).any()
        ):
            raise ValueError("these values leave the density no mass within its bounds")
        model = self._like(
            bandwidth=parts.bandwidth.clone() if self._choice is None else "auto",
            bounds=ends["bounds_"],
            period=ends["period_"],
            warp=True if self._choice is None and parts.warp is not None else None,
        )
        scales = parts.scales if simple else rows.scales
        resolved = Resolved(Selection(parts.bandwidth.clone()), scales, None if simple else parts)
        model._commit(
            rows.data.device,
            n_features_in_=len(axes),
            _flat=flat,
            _kernel="gaussian",
            _adapted=scales is None,
            **dict.fromkeys(("_rule", "_choice", "_schedule")),
            **ends | self._facts_of_axes(axes) | row_state(rows) | derived_state(resolved),
        )
        return model

    def _like(self, **settings: Any) -> Self:
        raise NotImplementedError

    @fitting
    def marginal(self, dims: Any) -> Self:
        """A new model of those axes (numbers or names); one axis given alone scores elementwise."""
        density, axes = self._wide_density("marginal", gaussian=True), self._axis_numbers(dims)
        rows = self._rows()._replace(data=self.data_[:, axes]).copied(None)
        alone = not isinstance(dims, list | tuple | range) and not getattr(dims, "ndim", 0)
        return self._on_axes(axes, rows, slices.marginal(density, axes), alone)

    @fitting
    def conditional(self, dims: Any, values: Any) -> Self:
        """A new model of the other axes, given that ``dims`` take ``values``."""
        density, given = self._wide_density("conditional", gaussian=True), self._axis_numbers(dims)
        rest, labels = (
            [d for d in range(self.n_features_in_) if d not in given],
            column_labels(self.__dict__),
        )
        values = by_label(values, labels and [labels[d] for d in given], "values")
        at = as_float_tensor(values, "values", self.data_.device).reshape(-1)
        if (
            not rest
            or len(at) != len(given)
            or not at.isfinite().all()
            or density.space.select(given).outside(at)
        ):
            raise ValueError(
                "conditional needs a finite value within the bounds for each of dims, and an axis left over"
            )
        parts = slices.conditional(density, given, at)
        assert parts.weights is not None
        data, weights = parts.centres if self._parts is None else self.data_[:, rest], parts.weights
        if parts.owners is not None:
            weights = weights.new_zeros(len(data)).index_add_(0, parts.owners, weights)
        rows = Rows(data, weights, self._rows().scales, None, self._groups).copied(None)
        return self._on_axes(rest, rows, parts, False)
