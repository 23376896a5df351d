"""What a corner plot is given, as weighted samples with named columns."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import torch

from torchdensity._runtime.tables import as_table
from torchdensity._runtime.tensors import as_float_tensor, check_points
from torchdensity.estimators.base import Estimator, column_labels
from torchdensity.estimators.density import sample_weights
from torchdensity.plot.style import Array, as_float64
from torchdensity.plot.view import require

MOST_COLUMNS = 30
_DRAWS = 200_000


class Chain(NamedTuple):
    name: str | None
    points: Array  # (N, D)
    weights: Array | None
    labels: list[Any] | None
    bounds: Array  # (D, 2), infinite where there is none

    def axes_of(self, keys: Any, argument: str) -> list[int]:
        """From labels or positions."""
        labels, dim, axes = self.labels or [], self.points.shape[1], []
        for key in keys:
            if key in labels:
                axes.append(labels.index(key))
            elif isinstance(key, int | np.integer) and -dim <= key < dim:
                axes.append(int(key) % dim)
            else:
                known = labels or f"0 to {dim - 1}"
                raise ValueError(f"{argument} names {key!r}, but the columns are {known}")
        return axes

    def per_column(self, given: Any, argument: str) -> list[Any]:
        """An entry for each column, from a sequence or from a mapping that names some of them."""
        dim = self.points.shape[1]
        if given is None:
            return [None] * dim
        if hasattr(given, "items"):
            given = dict(given.items())
            by_axis = dict(zip(self.axes_of(given, argument), given.values(), strict=True))
            return [by_axis.get(axis) for axis in range(dim)]
        if len(entries := list(given.tolist() if hasattr(given, "tolist") else given)) != dim:
            raise ValueError(f"{argument} needs an entry for each of the {dim} columns")
        return entries

    def bounded(self, bounds: Any) -> "Chain":
        ends = self.bounds.copy()
        for axis, pair in enumerate(self.per_column(bounds, "bounds")):
            if pair is not None:
                if np.shape(pair) != (2,):
                    raise ValueError(f"bounds must be (low, high) or None for a column, got {pair}")
                given = np.array(pair, float)
                ends[axis] = np.where(np.isnan(given), ends[axis], given)
                values = self.points[:, axis]
                # A float32 sample may round to just beyond its wall.
                slack = 1e-6 * np.abs(values).max()
                if values.min() < ends[axis, 0] - slack or values.max() > ends[axis, 1] + slack:
                    name = self.labels[axis] if self.labels else axis
                    raise ValueError(f"column {name!r} has values outside its bounds {pair}")
        return self._replace(bounds=ends)

    def only(self, axes: list[int]) -> "Chain":
        labels = self.labels and [self.labels[axis] for axis in axes]
        return self._replace(points=self.points[:, axes], labels=labels, bounds=self.bounds[axes])


def _rank(values: Any) -> int:
    if isinstance(values, Estimator | Mapping):
        return 2
    if isinstance(values, list | tuple):
        return 1 + (_rank(values[0]) if values else 0)
    return len(getattr(values, "shape", ()))


def _of_model(name: str | None, model: Any) -> Chain:
    require(model, "score_samples", "samples or a density")
    if hasattr(model, "sample"):
        count = min(_DRAWS, 2**24 // model.n_features_in_)
        generator = torch.Generator(model._placement.device).manual_seed(0)
        rows = model._query_points(model.sample(count, generator))[0]
    else:
        rows = model.data_
    chain = _of_samples(name, rows, None)
    chain = chain._replace(labels=column_labels(vars(model))).bounded(
        getattr(model, "bounds_", None)
    )
    if model._categories is None:
        return chain
    return chain.only([axis for axis, known in enumerate(model._categories) if known is None])


def _of_samples(name: str | None, samples: Any, weights: Any) -> Chain:
    labels: list[Any] | None
    if isinstance(samples, Mapping):
        columns = [as_float_tensor(values, f"column {key!r}") for key, values in samples.items()]
        if len({column.shape for column in columns}) != 1:
            raise ValueError("samples: a mapping needs columns, all of the same length")
        labels, points = list(samples), torch.stack([c.double() for c in columns], -1)
    else:
        table = as_table(samples, "samples")
        labels = None if table is None else table.labels
        points = as_float_tensor(table or samples, "samples")
    points = points[:, None] if points.ndim == 1 else points
    if points.ndim < 2 or points.numel() == 0:
        raise ValueError(f"samples must have shape (N, D), got {tuple(points.shape)}")
    if points.ndim > 2:
        points = points.flatten(0, -2)
        weights = None if weights is None else as_float_tensor(weights, "weights").flatten()
    check_points(points, "samples", labels)
    weights = sample_weights(weights, points)
    if weights is not None:
        points, weights = points[weights > 0], as_float64(weights[weights > 0] / weights.max())
    free = np.tile([-np.inf, np.inf], (points.shape[1], 1))
    return Chain(name, as_float64(points), weights, labels, free)


def read_chains(samples: Any, weights: Any, names: Any) -> list[Chain]:
    """One sample or several, with their columns in the order of the first."""
    if isinstance(samples, Mapping) and any(_rank(each) > 1 for each in samples.values()):
        given = dict(samples)
    elif isinstance(samples, list | tuple) and _rank(samples) > 2:
        given = {f"sample {index + 1}": each for index, each in enumerate(samples)}
    else:
        given, weights = {None: samples}, [weights]
    if weights is None or (isinstance(weights, Mapping) and weights.keys() <= given.keys()):
        weights = [(weights or {}).get(key) for key in given]
    if isinstance(weights, Mapping) or len(weights) != len(given):
        raise ValueError(f"weights needs an entry, or None, for each of {list(given)}")
    chains: list[Chain] = []
    for (key, each), own in zip(given.items(), weights, strict=True):
        name = None if key is None else str(key)
        if isinstance(each, Estimator) and own is not None:
            raise ValueError("weights are for samples; a model has its own")
        chain = (
            _of_model(name, each) if isinstance(each, Estimator) else _of_samples(name, each, own)
        )
        if chain.labels is None and names is not None:
            chain = chain._replace(labels=chain.per_column(names, "names"))
        if chains and chain.labels and chains[0].labels:
            chain = chain.only(chain.axes_of(chains[0].labels, f"{chains[0].name}, unlike {name},"))
        if chains and chain.points.shape[1] != chains[0].points.shape[1]:
            raise ValueError(f"{name} and {chains[0].name} differ in their number of columns")
        chains.append(chain._replace(labels=chains[0].labels) if chains else chain)
    return chains
