"""Histogram density estimation."""

import copy
import math
from typing import Any, Self

import torch
from torch import Tensor

from torchdensity._runtime.arguments import as_generator
from torchdensity._runtime.progress import warn
from torchdensity._runtime.tables import per_column
from torchdensity._runtime.tensors import cast, check_points, check_weights, widest_float
from torchdensity.binning.axes import Axis, all_edges, describe, from_description, union
from torchdensity.binning.grid import Grid, extremes
from torchdensity.binning.layout import fitted_grid, grown_axes
from torchdensity.binning.tally import Heights, Tally, tally_points
from torchdensity.estimators.base import column_labels, fitting
from torchdensity.estimators.density import DensityEstimator, one_per_row, sample_shape
from torchdensity.estimators.fitted import on_device
from torchdensity.estimators.growth import Appender

_MAX_CELLS_SHOWN_DENSE = 2**24


class OutsideRangeWarning(UserWarning):
    """Some points lay outside a histogram's range or edges."""


class HistogramDensity(DensityEstimator):
    """Histogram density estimate: p(x) = n_i / (N V_i) in the bin i that holds x.

    N is the total inside the bins, so the density integrates to 1; ``n_outside_`` has the rest.

    Args:
        bins: a number of equal bins, increasing edges, or one of NumPy's rules: "auto", "fd",
            "doane", "scott", "stone", "rice", "sturges" or "sqrt". Or one of these for each axis.
            On integers or rounded values a rule's bins each take equally many possible values.
        range: (low, high), or that or None for each axis. An axis with neither range nor edges
            spans the data, and gains bins when ``partial_fit`` needs them.

    >>> histogram = HistogramDensity(bins=2, range=(0, 4)).fit([0.0, 1.0, 1.5, 4.0])
    >>> histogram.counts_
    tensor([3, 1])
    >>> histogram.log_prob([1.0, 3.0, 5.0]).exp()
    tensor([0.3750, 0.1250, 0.0000], dtype=torch.float64)
    """

    # NaN or infinity cannot hide from the counting: it spoils the extent, or falls outside.
    _checks_own_values = True
    _tensors = ("_precision", "_cells", "_totals")
    _rounded = ("_precision",)
    _facts = ("_grid", "n_outside_")

    bins: Any
    range: Any

    n_outside_: float
    _grid: Grid
    _precision: Tensor  # empty; carries the data's type through .to()
    _cells: Tensor | None
    _totals: Tensor

    def __init__(self, bins: Any = "auto", range: Any = None) -> None:
        super().__init__(bins=bins, range=range)

    @fitting
    def fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Choose the bins and count (N, D) or (N,) data; ``y`` is ignored."""
        return self._start(X, sample_weight, streaming=False)

    @fitting
    def partial_fit(self, X: Any, y: Any = None, sample_weight: Any = None) -> Self:
        """Count more rows. The first batch fixes the bins' origin and width."""
        if not self.__sklearn_is_fitted__():
            return self._start(X, sample_weight, streaming=True)
        points, _ = self._training_points(X, appending=True)
        weights, counted = _weigh(points, sample_weight, allow_all_zero=True)
        axes, offsets = grown_axes(self._grid.axes, counted)
        grid = self._grid if axes == self._grid.axes else Grid(axes)
        new, beyond = tally_points(grid, points, weights)
        outside = 0 if all(axis.grows for axis in axes) else beyond.item()
        _report_outside(outside, points, weights)
        self._add(self._tally().within(grid, offsets), new, outside, points.dtype)
        return self

    @fitting
    def merge(self, other: "HistogramDensity") -> Self:
        """Add the counts of a histogram whose edges line up with these, widening to hold both."""
        if not isinstance(other, HistogramDensity):
            raise TypeError(f"other must be a HistogramDensity, got {type(other).__name__}")
        other._require_fitted()
        if not self.__sklearn_is_fitted__():
            device = (self if self._moved else other)._placement.device
            state = {name: getattr(other, name) for name in (*self._facts, *self._COMMON_FACTS)}
            tensors = {name: getattr(other, name) for name in self._tensors}
            copies = {
                k: t if t is None else on_device(t, device, k).clone() for k, t in tensors.items()
            }
            self._commit(device, **state, **copies)
            return self
        self._check_features(other.n_features_in_, "other")
        names = column_labels(self.__dict__), column_labels(other.__dict__)
        if None not in names and names[0] != names[1]:
            raise ValueError(f"other has the columns {names[1]}, but this histogram has {names[0]}")
        axes, own_offsets, offsets = _aligned(self._grid.axes, other._grid.axes)
        grid = Grid(axes)
        if any(h.n_outside_ and h._grid.shape != grid.shape for h in (self, other)):
            raise ValueError(
                "merging would widen a histogram that left points outside its range, and the "
                "new bins would lack them; give both the same range"
            )
        theirs = other._tally().within(grid, offsets).sparse().to(self._placement.device)
        ours = self._tally().within(grid, own_offsets)
        self._add(ours, theirs, other.n_outside_, other._precision.dtype)
        return self

    def _start(self, X: Any, sample_weight: Any, streaming: bool) -> Self:
        points, facts = self._training_points(X, appending=False)
        weights, counted = _weigh(points, sample_weight, allow_all_zero=False)
        bins, limits = self.bins, self.range
        if (labels := column_labels(facts)) is not None:
            bins, limits = per_column(bins, labels, "bins"), per_column(limits, labels, "range")
        grid = fitted_grid(bins, limits, counted, streaming)
        tally, beyond = tally_points(grid, points, weights)
        outside = beyond.item()
        _report_outside(outside, points, weights)
        self._keep(tally.stored(), outside, points.dtype, **facts)
        return self

    def _add(self, old: Tally, new: Tally, outside: float, dtype: torch.dtype) -> None:
        appender, tidy_rows = self._cache.get("appender") or (Appender(), len(self._totals))
        if old.cells is None or new.cells is None:
            tally = Tally(new.grid, new.add_to(old.dense().totals))
        else:
            totals = appender.extend("totals", old.totals, new.totals)
            tally = Tally(new.grid, totals, appender.extend("cells", old.cells, new.cells))
            # Repeated cells are added up only when the list has doubled, so a stream stays linear.
            if len(totals) > 2 * tidy_rows or old.totals is not self._totals:
                tally = tally.stored()
                appender, tidy_rows = Appender(), len(tally.totals)
        self._keep(tally, self.n_outside_ + outside, torch.promote_types(self._dtype(), dtype))
        self._cache["appender"] = (appender, tidy_rows)

    def _keep(self, tally: Tally, outside: float, dtype: torch.dtype, **facts: Any) -> None:
        self._commit(
            tally.totals.device,
            _grid=tally.grid,
            _totals=tally.totals,
            _cells=tally.cells,
            _precision=tally.totals.new_empty(0, dtype=dtype),
            n_outside_=outside,
            **facts,
        )

    def __copy__(self) -> Self:
        return copy.deepcopy(self)  # partial_fit adds in place.

    def _tally(self) -> Tally:
        self._require_fitted()
        return Tally(self._grid, self._totals, self._cells)

    def _heights(self) -> Heights:
        self._require_fitted()
        heights: Heights = self._cached("heights", lambda reused: Heights(self._tally()))
        return heights

    def _dtype(self) -> torch.dtype:
        return torch.promote_types(self._precision.dtype, torch.float32)

    def _upgrade(self, version: int, saved: dict[str, Any]) -> None:
        if isinstance(grid := saved.get("_grid"), Grid):  # Pickles of version 1 hold it as it is.
            saved["_grid"] = list(map(describe, grid.axes))

    def _saved_state(self) -> dict[str, Any]:
        # A copy, because partial_fit adds in place; export has made its own.
        totals = self._totals if torch.compiler.is_exporting() else self._totals.clone()
        own = {"_grid": list(map(describe, self._grid.axes)), "_totals": totals}
        return super()._saved_state() | own

    def _restore(
        self, device: torch.device, parameters: dict[str, Any], state: dict[str, Any]
    ) -> None:
        grid = Grid([from_description(fields) for fields in state["_grid"]])
        Tally(grid, state["_totals"], state["_cells"]).check(state["n_features_in_"])
        super()._restore(device, parameters, state | {"_grid": grid})

    @property
    def edges_(self) -> list[Tensor]:
        """Each axis's edges, in float64."""
        return [all_edges(axis, self._totals.device) for axis in self._tally().grid.axes]

    @property
    def n_bins_(self) -> tuple[int, ...]:
        """The number of bins on each axis."""
        return self._tally().grid.shape

    @property
    def counts_(self) -> Tensor:
        """Each bin's count, or total weight; a sparse COO tensor if the grid is huge."""
        tally = self._tally()
        grid = tally.grid
        if tally.cells is None or grid.size <= _MAX_CELLS_SHOWN_DENSE:
            return tally.dense().totals.view(*grid.shape).clone()
        if grid.size >= 2**63:
            raise ValueError("the grid has more cells than a tensor can; use occupied_bins()")
        cells, totals = tally.occupied()
        bins = torch.stack(list(grid.bins(cells)))
        return torch.sparse_coo_tensor(
            bins, totals, grid.shape, device=totals.device, is_coalesced=True, check_invariants=True
        )

    def occupied_bins(self) -> tuple[Tensor, Tensor, Tensor]:
        """The low corners (K, D), high corners (K, D) and counts (K,) of the bins that hold data."""
        cells, totals = self._tally().occupied()
        low, high = zip(*self._grid.sides(cells), strict=True)
        return torch.stack(low, 1), torch.stack(high, 1), totals

    def forward(self, X: Any) -> Tensor:
        """Log densities, (..., D) -> (...); -inf in empty bins and outside. They have no gradient."""
        query, shape = self._query_points(X)
        dtype = torch.promote_types(query.dtype, self._dtype())
        heights = cast(self._heights().at(query.detach()), dtype)
        return heights if len(shape) == 1 else heights.reshape(shape)

    def sample(self, n: Any = 1, generator: Any = None, *, random_state: Any = None) -> Tensor:
        """Draw ``n`` points, or a shape of them; the generator defaults to torch's own."""
        shape, heights = sample_shape(n), self._heights()
        generator = as_generator(generator, self._placement.device, random_state)
        return self._as_samples(heights.draw(shape.numel(), self._dtype(), generator), shape)


def _weigh(points: Tensor, values: Any, allow_all_zero: bool) -> tuple[Tensor | None, Tensor]:
    """Checked weights, and the rows of positive weight, which alone have a say in the bins."""
    weights = one_per_row(values, "sample_weight", points)
    if weights is None:
        return None, points
    weights = cast(weights, widest_float(points.device))
    (least,), (greatest,) = extremes(weights.unsqueeze(1))
    if least > 0 and greatest * len(weights) < math.inf:
        return weights, points
    check_points(points, "X")
    check_weights(weights, "sample_weight", allow_all_zero)
    return weights, points[weights > 0]


def _report_outside(outside: float, points: Tensor, weights: Tensor | None) -> None:
    if outside:
        check_points(points, "X")
        # The text is the same for every batch, so that Python shows it once for a stream.
        what = "counts them" if weights is None else "holds their weight"
        message = f"some points lie outside the histogram's range; n_outside_ {what}"
        warn(message, OutsideRangeWarning)


def _aligned(own: list[Axis], others: list[Axis]) -> tuple[Any, ...]:
    joined = []
    for index, pair in enumerate(zip(own, others, strict=True)):
        if (found := union(*pair)) is None:
            raise ValueError(
                f"other's edges do not line up with this histogram's on axis {index}; "
                "give both the same bins and range"
            )
        joined.append(found)
    return tuple(zip(*joined, strict=True))
