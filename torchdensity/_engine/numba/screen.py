"""Neighbours and Gaussian sums of long vectors, through an 8-bit screen that leaves them exact."""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.columns import LOG_UNIT, TOTAL
from torchdensity._engine.numba.codes import Codes, encode_points
from torchdensity._engine.numba.int8 import BLOCK, INSTRUCTIONS, POINT_LEVELS, QUERY_LEVELS
from torchdensity._engine.numba.layout import absent
from torchdensity._engine.numba.screen_loop import (
    GAP,
    LOW,
    SLOPE,
    STRETCH,
    Job,
    Room,
    make_room,
    screen_queries,
)
from torchdensity._engine.numba.single import Rows
from torchdensity._engine.numba.tree import Array
from torchdensity._engine.problem import Problem, Store, empty_unit
from torchdensity._runtime.tensors import as_array
from torchdensity._runtime.threads import run_in_chunks

# Fewer queries than this meet the codes one by one; more fill blocks.
_FEW_QUERIES = BLOCK // 6 + 2
# The largest shares of pairs that may need measuring, for the screen to beat the float loops.
_BLOCK_BUDGET, _ROW_BUDGET = 0.04, 0.25
# Where the usual pair's r2 is this many times the nearest pair's, the tree prunes more cheaply.
_CLUSTERED = 10
_PILOT_QUERIES = 16


class Pilot(NamedTuple):
    """What a sample of the points says of the screen."""

    centre: Array
    error: float  # of a row's codes, as a share of its length
    survivors: float  # as a share of the pairs
    clustered: bool


class Screen:
    """One set of points, whose pairs have the values ``stretch * r2 + offset``, and a ``cut``.

    ``store`` keeps the codes, which outlive any change of the scale as a whole.
    """

    def __init__(
        self, points: Rows, scale: Array, stretch: Array, offset: Array, cut: float, store: Store
    ) -> None:
        self._points, self._scale, self._store = points, scale, store
        self._stretch, self._offset, self._cut = stretch, offset, cut
        self._pilot = self._run_pilot()
        self._prepared: tuple[Codes, Array] | None = None
        self._spare_rooms: dict[tuple[int, int], Room] = {}  # taken out while a call uses it

    def _run_pilot(self) -> Pilot:
        count, dim = self._points.coords.shape
        size = min(max(count // 32, 256), 1024, count)
        # The golden ratio's multiples spread evenly, and follow no period of the rows' order.
        rows = (np.arange(size) * 0.6180339887 % 1 * count).astype(np.intp)
        y = self._points.coords[rows]
        with np.errstate(all="ignore"):
            if self._points.factors.size:
                y *= self._points.factors[rows, None]
            centre = y.mean(0)
            y -= centre
            y *= self._scale
            length = np.sqrt(np.einsum("nd,nd->n", y, y))
            error = np.minimum(np.abs(y).max(1) * math.sqrt(dim / 12) / POINT_LEVELS, length)
            some = slice(_PILOT_QUERIES)
            products = (
                (torch.from_numpy(y[some]) @ torch.from_numpy(y).mT).to(torch.float64).numpy()
            )
            r2 = length[some, None] ** 2 + length**2 - 2 * products
            np.fill_diagonal(r2, np.inf)
            coarser = POINT_LEVELS / QUERY_LEVELS
            margin = 2 * (coarser * error[some, None] * length + length[some, None] * error)
            stretch = self._stretch[rows] if self._stretch.size else 1.0
            offset = self._offset[rows] if self._offset.size else 0.0
            bound = (r2 * stretch + offset).min(1, keepdims=True) + self._cut
            dropped = (r2 - margin) * stretch + offset > bound
            survivors = 1 - dropped.mean() - 1 / size
            clustered = np.sort(np.sort(r2, 1)[:, size // 2] / r2.min(1).clip(0))[len(r2) // 4]
            usual = np.nan_to_num(np.sort(error / length)[size // 2]).clip(1e-3, 0.1)
        return Pilot(centre, float(usual), float(survivors), bool(clustered > _CLUSTERED))

    def pays(self, queries: int) -> bool:
        if queries < _FEW_QUERIES:
            return self._pilot.survivors < _ROW_BUDGET
        quick = INSTRUCTIONS.kind != "portable"
        return quick and self._pilot.survivors < _BLOCK_BUDGET and not self._pilot.clustered

    def _prepare(self) -> tuple[Codes, Array]:
        codes: Codes | None = self._store.get("codes")
        growth = np.ones(1) if codes is None else self._scale.astype(float) / codes.scale
        if codes is None or not 1e-3 < growth.min() <= growth.max() < min(
            1e3, growth.min() * 1.000001
        ):
            codes = encode_points(self._points, self._pilot.centre, self._scale, self._pilot.error)
            self._store["codes"], growth = codes, np.ones(1)
        count, terms = len(self._points.coords), np.zeros((len(codes.bounds), 4), np.float32)
        step, low, gap = codes.bounds[:count].T
        stretch = np.float32(growth[0] ** 2) * (self._stretch if self._stretch.size else 1)
        with np.errstate(invalid="ignore"):
            terms[:count, STRETCH], terms[:count, SLOPE] = stretch, -2 * stretch * step
            terms[:count, LOW] = stretch * low + (self._offset if self._offset.size else 0)
            terms[:count, GAP] = stretch * gap
        return codes, terms

    def run(
        self,
        queries: Array,
        k: int,
        exclude: Array,
        totals: Array | None = None,
        reach: Array | None = None,
    ) -> tuple[Array, Array] | None:
        """Distances and rows (M, k); None if too many pairs survived. See ``Job`` for the rest."""
        codes, terms = self._prepared = self._prepared or self._prepare()
        count, (size, stride) = len(queries), codes.bytes.shape
        by_rows = count < _FEW_QUERIES
        job = Job(
            terms, self._scale, self._stretch, self._offset, self._cut,
            1.0 if by_rows else 1.5 * _BLOCK_BUDGET, by_rows, queries, exclude,
            absent(1, queries.dtype) if reach is None else reach,
            np.empty((count, k), queries.dtype), np.empty((count, k), np.int64),
            absent(1, np.float64) if totals is None else totals,
        )  # fmt: skip
        failures: list[int] = []

        def work(first: int, last: int) -> None:
            first, last = first * BLOCK, min(last * BLOCK, count)
            room = self._spare_rooms.pop((count, k), None) or make_room(job, stride, last - first)
            if not failures and not screen_queries(self._points, codes, job, room, first, last):
                failures.append(first)
            if by_rows:
                self._spare_rooms = {(count, k): room}

        blocks = -(-count // BLOCK)
        # Half the true time, so that chunks are long enough to reuse the points that they fetch.
        run_in_chunks(work, blocks, blocks * BLOCK * size * stride * 1e-12)
        return None if failures else (job.out, job.out_rows)


def screened_sum(problem: Problem, store: Store) -> Tensor | None:
    """The sums of a problem that suits the screen; None where they would not come sooner."""
    queries, points, (_, count, size, _) = problem.queries, problem.points, problem.shape
    scale, key = as_array(problem.scale)[0], ("screen", problem.tolerance, points.ids is None)
    if key not in points.layouts:
        none = absent(1, scale.dtype)
        ids = absent(1, np.int64) if points.ids is None else as_array(points.ids.long())[0]
        rows = Rows(as_array(points.coords)[0], none, ids, np.ones(1, scale.dtype), 2.0, 0.0)
        stretch = none if points.stretch is None else as_array(points.stretch)[0]
        offset = none if points.log_weight is None else -2 * as_array(points.log_weight)[0]
        # Each dropped term is then under share / N of the largest.
        cut = 2 * math.log(size / problem.prunable_share) + 0.1
        in_range = not stretch.size or 1e-9 < stretch.min() <= stretch.max() < 1e9
        points.layouts[key] = Screen(rows, scale, stretch, offset, cut, store) if in_range else None
    screen: Screen | None = points.layouts[key]
    if screen is None or not screen.pays(count):
        return None
    own = None if points.ids is None else queries.ids
    exclude = absent(1, np.int64) if own is None else as_array(own.long())[0]
    totals = np.zeros(count)
    if (found := screen.run(as_array(queries.coords)[0], 1, exclude, totals)) is None:
        return None
    sums = np.empty((1, count, 2), scale.dtype)
    sums[0, :, LOG_UNIT] = np.maximum(found[0][:, 0] / -2, empty_unit(problem.dtype))
    sums[0, :, TOTAL] = totals
    return torch.from_numpy(sums)


VARIANTS = [()]


def rehearse(dtype: torch.dtype) -> None:
    coords = torch.eye(2, dtype=dtype).numpy()
    none, no_ids, ones = absent(1, coords.dtype), absent(1, np.int64), np.ones(2, coords.dtype)
    screen = Screen(Rows(coords, none, no_ids, ones[:1], 2.0, 0.0), ones, none, none, 0.0, {})
    screen.run(coords, 1, no_ids)
