"""A cloud of points as the Numba loops read it."""

import functools
from typing import NamedTuple

import numpy as np
from torch import Tensor

from torchdensity._engine.numba.tree import LEAF, Array, Tree, build_tree, refill, widen
from torchdensity._engine.problem import Cloud
from torchdensity._runtime.compiling import Jit
from torchdensity._runtime.tensors import as_array
from torchdensity._runtime.threads import run_each

# Sorting a point costs about as much as pairing it with this many others.
_SORT_COST_IN_PAIRS = 600
# Leaves are sorted again once a new bandwidth draws them out this much along some axis.
_LONGEST_LEAF = 4.0


class Layout(NamedTuple):
    tree: Tree
    residual: Array  # tiled like the coordinates, or empty
    is_sorted: bool
    scale: Array  # that it was laid out for
    coords: Tensor  # that it holds

    def in_order(self, values: Tensor) -> Array:
        array, order = as_array(values), self.tree.order
        if len(order) == 1:
            return array[0].take(order, 0)
        return array[np.arange(len(order))[:, None], order]

    def ids(self, ids: Tensor | None) -> Array:
        """As wide as the coordinates, so that they fill the same lanes."""
        kind = np.int32 if self.residual.itemsize == 4 else np.int64
        return absent(2, kind) if ids is None else self.in_order(ids).astype(kind)


class Queries(NamedTuple):
    """In the caller's order: each block gathers its own. An empty array means none."""

    order: Array  # in which to take them
    coords: Array
    residual: Array
    ids: Array
    stretch: Array
    baseline: Array


@functools.cache
def absent(axes: int, dtype: Jit) -> Array:
    return np.empty((0,) * axes, dtype)


def _queries(cloud: Cloud, order: Array) -> Queries:
    x = as_array(cloud.coords)
    return Queries(
        order,
        x,
        absent(3, x.dtype) if cloud.residual is None else as_array(cloud.residual),
        absent(2, np.int64) if cloud.ids is None else as_array(cloud.ids),
        absent(2, x.dtype) if cloud.stretch is None else as_array(cloud.stretch),
        absent(2, x.dtype) if cloud.baseline is None else as_array(cloud.baseline),
    )


def _lay_out(cloud: Cloud, scale: Array, sort: bool) -> Layout:
    known: Layout | None = cloud.geometry.get("numba")
    if known is not None and sort and not known.is_sorted:
        known = None
    if known is not None and known.coords is cloud.coords:
        if known.scale is scale or np.array_equal(known.scale, scale):
            return known
        growth = scale / known.scale
        if (growth.max(1) < _LONGEST_LEAF * growth.min(1)).all():
            # Boxes are in the data's units, and balls grow by no more than any axis does.
            radius = known.tree.radius * growth.max(1, keepdims=True)
            return known._replace(tree=known.tree._replace(radius=radius))
        known = None
    x = as_array(cloud.coords)
    tree = build_tree(x, scale, sort) if known is None else refill(known.tree, x, scale)
    sort = sort if known is None else known.is_sorted
    layout = Layout(tree, absent(4, x.dtype), sort, scale.copy(), cloud.coords)
    if cloud.residual is not None:
        residual = layout.in_order(cloud.residual).reshape(len(x), -1, LEAF, x.shape[2])
        layout = layout._replace(residual=residual.swapaxes(2, 3).copy())
        widen(layout.tree, scale)
    cloud.geometry["numba"] = layout
    return layout


def worth_sorting(queries: Cloud, points: Cloud) -> bool:
    """Whether the pairs are many enough for pruning to repay it."""
    count = max(queries.coords.shape[1], points.geometry.get("queries", 0))
    return count > _SORT_COST_IN_PAIRS < points.coords.shape[1]


def lay_out_both(queries: Cloud, points: Cloud, scale: Array) -> tuple[Queries, Layout]:
    (batch, count, dim), others = queries.coords.shape, points.coords.shape[1]
    sort = worth_sorting(queries, points)
    if not sort or count <= LEAF:
        return _queries(queries, absent(2, np.int32)), _lay_out(points, scale, sort)
    # Large trees share their own work out among the threads.
    seconds = min(count, others) * batch * (100 + 3 * dim) * 1e-9
    fresh = "numba" not in queries.geometry and "numba" not in points.geometry
    own, layout = run_each(
        [functools.partial(_lay_out, cloud, scale, True) for cloud in (queries, points)],
        seconds if fresh and (count + others) * (dim + 30) < 2e6 else 0,
    )
    return _queries(queries, own.tree.order), layout
