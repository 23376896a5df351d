"""The questions that a kernel density in Euclidean space can answer."""

from typing import Any, Self

import torch
from torch import Tensor

from torchdensity._kernels.lookup import kernel_name
from torchdensity._model import questions, slices
from torchdensity._model.categorical_density import CategoricalDensity
from torchdensity._model.density import Density, with_masses
from torchdensity._model.parts import Parts
from torchdensity._model.space import Space
from torchdensity._runtime.categorical import read_categories
from torchdensity._runtime.tables import by_label
from torchdensity._runtime.tensors import as_float_tensor, widest_float
from torchdensity._selection.rules import Selection
from torchdensity.estimators.base import column_labels, fitting
from torchdensity.estimators.kernel_choice import Resolved
from torchdensity.estimators.kernel_fitting import KernelEstimator, derived_state, row_state
from torchdensity.estimators.kernel_rows import Rows


class Questions(KernelEstimator):
    def _whole_space(self) -> Space:
        """Of all the columns; a categorical one is free."""
        raise NotImplementedError

    def _space(self) -> Space:
        space = self._whole_space()
        return space if self._categories is None else space.select(self._columns().numeric)

    def _require_numbers(self, question: str) -> None:
        if self._categories is not None:
            raise ValueError(
                f"{question} needs numeric columns; take the categorical ones out "
                "with marginal or conditional"
            )

    def _wide_density(self, question: str, gaussian: bool = False) -> Density:
        self._require_fitted()
        if gaussian and kernel_name(self._kernel) != "gaussian":
            raise ValueError(f"{question} needs the gaussian kernel, but this model has another")
        return self._density(widest_float(self.data_.device))

    def _univariate(self, question: str) -> Density:
        density = self._wide_density(question)
        self._require_numbers(question)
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
        self._require_numbers("box_probability")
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

    def _numeric_among(self, axes: list[int]) -> list[int]:
        """The numeric ones of these columns, as axes of the mixture."""
        numeric = self._columns().numeric
        return [numeric.index(d) for d in axes if d in numeric]

    def _on_axes(self, axes: list[int], rows: Rows, parts: Parts, flat: bool) -> Self:
        """A model of these kernels. If it is fitted again, it chooses as this one did."""
        numeric, listed = self._numeric_among(axes), self._columns().categorical
        simple, ends = self._parts is None or not numeric, self._whole_space().select(axes).facts
        parts, categorical = (
            with_masses(parts, self._space().select(numeric)),
            [d for d in axes if d in listed],
        )
        if not numeric:
            rows = rows._replace(scales=None)
        penalties = None
        if categorical and self._penalties is not None:
            penalties = self._penalties[[listed.index(d) for d in categorical]]
        if (
            parts.inside is not None
            and not (parts.inside * (1 if parts.weights is None else parts.weights)).any()
        ):
            raise ValueError("these values leave the density no mass within its bounds")
        model = self._like(
            bandwidth=parts.bandwidth.clone() if self._choice is None and numeric else "auto",
            categorical=[axes.index(d) for d in categorical] or None,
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
            _penalties=penalties,
            _table_kind=self._table_kind if categorical else None,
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
        if numeric := self._numeric_among(axes):
            return self._on_axes(axes, rows, slices.marginal(density, numeric), alone)
        assert isinstance(density, CategoricalDensity)
        parts = density.without_numbers(density.masses())
        if self._parts is not None:
            rows = rows._replace(weights=parts.weights, counts=None)
        return self._on_axes(axes, rows, parts, alone)

    @fitting
    def conditional(self, dims: Any, values: Any) -> Self:
        """A new model of the other axes, given that ``dims`` take ``values``."""
        density, given = self._wide_density("conditional", gaussian=True), self._axis_numbers(dims)
        rest, labels = (
            [d for d in range(self.n_features_in_) if d not in given],
            column_labels(self.__dict__),
        )
        values = by_label(values, labels and [labels[d] for d in given], "values")
        known = self._facts_of_axes(given)["_categories"]
        if known is not None:
            values = read_categories(values, "values", known, len(given) == 1)[0]
        at = as_float_tensor(values, "values", self.data_.device).reshape(-1)
        if (
            not rest
            or len(at) != len(given)
            or not at.isfinite().all()
            or self._whole_space().select(given).outside(at)
        ):
            raise ValueError(
                "conditional needs a finite value within the bounds for each of dims, and an axis left over"
            )
        if isinstance(density, CategoricalDensity):
            parts = density.conditional(given, at)
        else:
            parts = slices.conditional(density, given, at)
        assert parts.weights is not None
        data, weights = self.data_[:, rest], parts.weights
        if self._parts is None and (
            numeric := [i for i, d in enumerate(rest) if d in self._columns().numeric]
        ):
            data[:, numeric] = parts.centres.to(data.dtype)
        if parts.owners is not None:
            weights = weights.new_zeros(len(data)).index_add_(0, parts.owners, weights)
        rows = Rows(data, weights, self._rows().scales, None, self._groups).copied(None)
        return self._on_axes(rest, rows, parts, False)
