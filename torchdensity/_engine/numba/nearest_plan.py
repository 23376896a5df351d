"""The CPU's searches that go straight from the queries' array to the result's, and when each pays."""

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING

import numba
import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.dispatch import report
from torchdensity._engine.numba import single
from torchdensity._engine.numba.layout import absent, lay_out_both
from torchdensity._engine.numba.tree import BOX_DIMENSIONS, Array, Tree, build_tree
from torchdensity._engine.problem import Cloud
from torchdensity._engine.screening import screen_loops
from torchdensity._engine.search import Found
from torchdensity._runtime.tensors import as_array
from torchdensity._runtime.threads import run_in_chunks

if TYPE_CHECKING:
    from torchdensity._engine.index import Index
    from torchdensity._engine.numba.screen import Screen

_LONE_QUERIES, _POINTS_PER_LONE_QUERY = 128, 16
# Sorting the points costs as much as scanning them this many times.
_SCANS_PER_SORT = 10
_POINTS_PER_SCREENED_NEIGHBOR = 100
_NO_IDS = absent(1, np.int64)

# Queries (M, D), k and the ids that they leave out -> distances and rows (M, k).
Loop = Callable[[Array, int, Array], tuple[Array, Array]]


def _unit_factors(coords: np.ndarray) -> np.ndarray:
    factors = np.empty(len(coords), coords.dtype)
    run_in_chunks(
        lambda first, last: single.invert_lengths(coords, factors, first, last),
        len(coords),
        coords.size * 2e-10,
    )
    return factors


class Plan:
    """The plan for one set of points. It is kept with them, and safe to run from many threads."""

    def __init__(self, index: "Index") -> None:
        coords, metric = as_array(index.data)[0], index.metric
        self._scale = as_array(index.scale)
        self._count, self._dim = coords.shape
        factors = _unit_factors(coords) if metric.cosine else absent(1, coords.dtype)
        ids = _NO_IDS if index.ids is None else as_array(index.ids)[0]
        self.rows = single.Rows(
            coords, factors, ids, self._scale[0, :1], float(metric.order), index.coincident
        )
        # Lengths near either end of the float range need the general search's care.
        limit = 1e30 if coords.itemsize == 4 else 1e100
        self._usable = metric.order in (1, 2, math.inf) and (
            not metric.cosine or 1 / limit < factors.min() <= factors.max() < limit
        )
        self._walkable = metric.order == 2 and self._dim <= BOX_DIMENSIONS
        self._tree: Tree | None = None
        self._screen: Screen | None = None
        self._walk_tree, self._seen = _typed_walk(coords.dtype), 0

    def run(
        self,
        index: "Index",
        query: Tensor,
        k: int,
        exclude: Tensor | None,
        reach: Tensor | None = None,
    ) -> Found | None:
        """None where the search by blocks of queries is quicker.

        Neighbours beyond a ``reach`` (1, M), in squared scaled distance, may be left out.
        """
        count = query.numel() // self._dim
        if not self._usable:
            return None
        self._seen += count
        flat = as_array(query) if query.ndim == 2 else as_array(query)[0]
        left_out = _NO_IDS if exclude is None else as_array(exclude.long()).reshape(count)
        found = None if self._walkable else self._screened(index, flat, k, left_out, reach)
        if found is None:
            if reach is not None or (loop := self._choose(index, count)) is None:
                return None
            found = loop(flat, k, left_out)
        distances, rows = found
        if query.ndim == 3:
            distances, rows = distances[None], rows[None]
        return Found(torch.from_numpy(distances), torch.from_numpy(rows))

    def _screened(
        self, index: "Index", queries: Array, k: int, exclude: Array, reach: Tensor | None
    ) -> tuple[Array, Array] | None:
        if self.rows.order != 2 or (
            reach is None and k * _POINTS_PER_SCREENED_NEIGHBOR > self._count
        ):
            return None
        if (loops := screen_loops(index.data, len(queries), self._seen)) is None:
            return None
        none = absent(1, queries.dtype)
        self._screen = self._screen or loops.Screen(self.rows, self._scale[0], none, none, 0.0, {})
        limit = None if reach is None else as_array(reach)[0]
        return self._run_screen(self._screen, queries, k, exclude, limit)

    def _run_screen(
        self, screen: "Screen", queries: Array, k: int, exclude: Array, reach: Array | None
    ) -> tuple[Array, Array] | None:
        found = screen.run(queries, k, exclude, reach=reach) if screen.pays(len(queries)) else None
        if found is not None:
            report("numba", "screen", len(queries), self._count)
        return found

    def _choose(self, index: "Index", count: int) -> Loop | None:
        if self._walkable and self._seen > _SCANS_PER_SORT:
            # Queries that lie far apart gain nothing from walking the tree together.
            if count > max(_LONE_QUERIES, self._count // _POINTS_PER_LONE_QUERY):
                return None
            self._tree = self._tree or self._sorted(index.whole())
            return self._walk
        scan, in_tiles = count * (2 + 0.05 * self._dim), 20 + 2.5 * self._dim
        return self._scan if scan < in_tiles else None

    def _sorted(self, points: Cloud) -> Tree:
        """The tree that the search by blocks uses too."""
        points.note_queries(2**20)
        return lay_out_both(Cloud(points.coords[:, :1]), points, self._scale)[1].tree

    def lone(self, query: Array, k: int) -> tuple[Array, Array] | None:
        """For one query that the loops can take as it is, once the tree or the codes are made."""
        if (
            query.dtype != self._scale.dtype
            or query.shape != (1, self._dim)
            or not query.flags.carray
        ):
            return None
        if self._tree is not None:
            return self._walk(query, k)
        if self._screen is None or k * _POINTS_PER_SCREENED_NEIGHBOR > self._count:
            return None
        return self._run_screen(self._screen, query, k, _NO_IDS, None)

    def _walk(self, queries: Array, k: int, exclude: Array = _NO_IDS) -> tuple[Array, Array]:
        count = len(queries)
        report("numba", "pairs", count, self._count)
        out, rows = np.empty((count, k), queries.dtype), np.empty((count, k), np.int64)
        if count == 1:
            self._walk_tree(self.rows, self._tree, queries, exclude, out, rows, 0, 1)
        else:
            work = functools.partial(
                self._walk_tree, self.rows, self._tree, queries, exclude, out, rows
            )
            run_in_chunks(work, count, count * min(self._count, (k + 100) << self._dim) * 1e-9)
        return out, rows

    def _scan(self, queries: Array, k: int, exclude: Array) -> tuple[Array, Array]:
        count, dim = queries.shape
        report("numba", "pairs", count, self._count)
        out, rows = np.empty((count, k), queries.dtype), np.empty((count, k), np.int64)

        def work(first: int, last: int) -> None:
            scratch = np.empty(dim, queries.dtype)
            single.scan_rows(self.rows, queries, exclude, out, rows, scratch, first, last)

        run_in_chunks(work, count, count * self._count * (2 + 0.1 * dim) * 1e-9)
        return out, rows


def _example(dtype: np.dtype) -> tuple[single.Rows, Tree, Array, Array, Array, Array]:
    one = np.ones((1, 1), dtype)
    rows = single.Rows(one, _unit_factors(one), _NO_IDS, one[0], 2.0, 0.0)
    return (
        rows,
        build_tree(one[None], one, False),
        one,
        _NO_IDS,
        one.copy(),
        np.empty((1, 1), np.int64),
    )


@functools.cache
def _typed_walk(dtype: np.dtype) -> Callable[..., None]:
    """For arguments of known types; working them out on each call takes as long as the search."""
    return single.walk_tree.compile(tuple(map(numba.typeof, (*_example(dtype), 0, 1))))


def rehearse_loops(dtype: np.dtype) -> None:
    rows, _, *call = _example(dtype)
    single.scan_rows(rows, *call, np.empty(1, dtype), 0, 1)
    _typed_walk(dtype)
