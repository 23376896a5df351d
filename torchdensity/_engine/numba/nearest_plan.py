"""The CPU's searches that go straight from the queries' array to the result's, and when each pays."""

import math
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.dispatch import report
from torchdensity._engine.numba import single
from torchdensity._engine.numba.layout import absent, lay_out_both
from torchdensity._engine.numba.tree import BOX_DIMENSIONS, Tree, build_tree
from torchdensity._engine.problem import Cloud
from torchdensity._engine.search import Found
from torchdensity._runtime.tensors import as_array
from torchdensity._runtime.threads import run_in_chunks

if TYPE_CHECKING:
    from torchdensity._engine.index import Index

# Up to this many queries lie too far apart to share a walk of the tree.
_LONE_QUERIES = 128
# Sorting the points costs as much as scanning them this many times.
_SCANS_PER_SORT = 10
_NO_IDS = absent(1, np.int64)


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
        self._seen = 0

    def run(self, index: "Index", query: Tensor, k: int, exclude: Tensor | None) -> Found | None:
        """None where the search by blocks of queries is quicker."""
        count = query.numel() // self._dim
        self._seen += count
        if not self._usable or count > _LONE_QUERIES:
            return None
        if self._tree is None and self._walkable and self._seen > _SCANS_PER_SORT:
            self._tree = self._sorted(index.whole())
        tree = self._tree
        if tree is None and count * (2 + 0.05 * self._dim) > 20 + 2.5 * self._dim:
            return None
        report("numba", "pairs", count, self._count)
        rows, queries = self.rows, as_array(query)
        left_out = _NO_IDS if exclude is None else as_array(exclude).reshape(count)
        flat = queries.reshape(count, -1)
        out, out_rows = np.empty((count, k), flat.dtype), np.empty((count, k), np.int64)

        def work(first: int, last: int) -> None:
            scratch = np.empty(single.scratch_size(self._dim), flat.dtype)
            if tree is None:
                single.scan_rows(rows, flat, left_out, out, out_rows, scratch, first, last)
            else:
                single.walk_tree(rows, tree, flat, left_out, out, out_rows, scratch, first, last)

        visited = self._count if tree is None else min(self._count, (k + 100) << self._dim) / 8
        run_in_chunks(work, count, count * visited * (2 + 0.1 * self._dim) * 1e-9)
        if queries.ndim == 3:
            out, out_rows = out[None], out_rows[None]
        return Found(torch.from_numpy(out), torch.from_numpy(out_rows))

    def _sorted(self, points: Cloud) -> Tree:
        """The tree that the search by blocks uses too."""
        points.note_queries(2**20)
        return lay_out_both(Cloud(points.coords[:, :1]), points, self._scale)[1].tree


def rehearse_loops(data: Tensor) -> None:
    coords, scale = as_array(data)[0], np.ones((1, 1), as_array(data).dtype)
    rows = single.Rows(coords, _unit_factors(coords), _NO_IDS, scale[0], 2.0, 0.0)
    scratch = np.empty(single.scratch_size(1), coords.dtype)
    call = (coords, _NO_IDS, coords.copy(), np.empty((1, 1), np.int64), scratch, 0, 1)
    single.scan_rows(rows, *call)
    single.walk_tree(rows, build_tree(coords[None], scale, False), *call)
