"""Launching the Numba loops that spread onto a lattice, smooth it and gather from it."""

import functools
import math
import threading
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.columns import Moments
from torchdensity._engine.lattice.design import Array
from torchdensity._engine.lattice.lattice import Placement
from torchdensity._engine.numba import lattice_loops as loops
from torchdensity._engine.numba.lanes import LANE_BYTES
from torchdensity._engine.problem import Cloud, Problem
from torchdensity._kernels.formulas import GAUSSIAN
from torchdensity._runtime.tensors import as_array
from torchdensity._runtime.threads import run_in_chunks

COMPILED = True
VARIANTS = [(1,), (2,), (3,)]
# A larger lattice outgrows the cache, so its points are visited brick by brick.
_CACHED_NODES = {1: 2**20, 2: 2**19, 3: 2**16}
_BRICK_SHIFT = {1: 12, 2: 6, 3: 4}
_NO_ORDER = np.empty(0, np.int32)


class _Points(NamedTuple):
    x: Array
    residual: Array
    frame: Array
    corner: Array  # work space


def _placed(place: Placement, cloud: Cloud) -> tuple[_Points, float]:
    """The points, and rough seconds for all their windows."""
    x, has_residual = as_array(cloud.coords)[0], cloud.residual is not None
    frame = np.concatenate([*place[:3], *place.box, place.shape, [has_residual]], dtype=np.float64)
    residual = x if cloud.residual is None else as_array(cloud.residual)[0]
    return _Points(x, residual, frame, _NO_ORDER), len(x) * (
        1e-8 + 1e-10 * place.width ** x.shape[1]
    )


def _for_thread(points: _Points) -> tuple[_Points, Array]:
    work = np.arange(loops.WORK_SIZE, dtype=points.x.dtype)
    return points._replace(corner=np.empty(32, np.intp)), work


def _three_axes(shape: tuple[int, ...]) -> tuple[int, ...]:
    return (1,) * (3 - len(shape)) + shape


def extent(points: Cloud) -> Array:
    x = as_array(points.coords)[0]
    lanes = np.tile(x[0], (2, LANE_BYTES // x.itemsize))
    loops.find_extent(x, lanes)
    low, high = lanes.reshape(2, -1, x.shape[1])
    return np.array([low.min(0), high.max(0)], np.float64)


def _by_brick(place: Placement, points: _Points) -> tuple[int, Array, Array]:
    """The log of a brick's side; the points in order of brick; where each brick's start."""
    count, dim = points.x.shape
    shift = max(_BRICK_SHIFT[dim], (place.width - 1).bit_length())
    bricks = (np.array(place.shape) >> (shift + 1)) + 1
    find, keys = loops.variant(loops.find_bricks, dim, points.x.itemsize), np.empty(count, np.int32)

    def run(first: int, last: int) -> None:
        own, work = _for_thread(points)
        find(own, place.width, shift, bricks, keys, work, first, last)

    run_in_chunks(run, count, count * 6e-9)
    starts, order = np.zeros(8**dim * bricks.prod() + 3, np.int32), np.empty(count, np.int32)
    loops.sort_by_key(keys, starts, order)
    return shift, order, starts[: -2 : 4**dim].astype(np.intp)


def spread(place: Placement, cloud: Cloud, weights: Tensor | None, decays: Tensor | None) -> Tensor:
    points, seconds = _placed(place, cloud)
    (count, dim), dtype, nodes = points.x.shape, points.x.dtype, math.prod(place.shape)
    loop, private = loops.variant(loops.spread_bricks, dim, dtype.itemsize), dict[int, Array]()
    windows = (
        np.empty(0, dtype) if weights is None else as_array(weights),
        np.full(1, place.decay, dtype) if decays is None else as_array(decays),
        place.width,
    )

    def fill(
        order: Array, starts: Array, shift: int, brick: tuple[int, ...], values: Array
    ) -> None:
        if (thread := threading.get_ident()) not in private:
            size = math.prod(brick)
            memory = np.zeros(size + 8)
            private[thread] = memory[-memory.ctypes.data % 64 // 8 :][:size].reshape(
                _three_axes(brick)
            )
        own, work = _for_thread(points)
        loop(own, order, starts, *windows, shift, private[thread], values, work, 0, len(starts) - 1)

    if nodes <= _CACHED_NODES[dim]:
        # Each thread fills a lattice of its own.
        nothing, threads = np.empty((0, 0, 0), dtype), max(1, int(seconds / (4e-9 * nodes)))
        run_in_chunks(
            lambda *span: fill(_NO_ORDER, np.array(span), 40, place.shape, nothing),
            count,
            seconds,
            threads,
        )
        total = functools.reduce(np.add, private.values())
        return torch.from_numpy(total.astype(dtype, copy=False).reshape(place.shape))
    shift, order, starts = _by_brick(place, points)
    side, values = 2**shift + place.width - 1, np.zeros(_three_axes(place.shape), dtype)
    brick, each = (
        (*[side] * (dim - 1), 2**shift + -(-place.width // 8) * 8),
        (len(starts) - 1) >> dim,
    )
    for colour in range(2**dim):
        own = np.unique(starts[colour * each : (colour + 1) * each + 1])
        run_in_chunks(
            lambda first, last, own=own: fill(order, own[first : last + 1], shift, brick, values),  # type: ignore[misc]
            len(own) - 1,
            seconds * (own[-1] - own[0]) / count + len(own) * side**dim * 3e-10,
        )
    return torch.from_numpy(values.reshape(place.shape))


def smooth(values: Tensor, taps: Array) -> Tensor:
    array, width = as_array(values), LANE_BYTES // values.element_size()
    taps = taps.astype(array.dtype)

    def along(axis: int) -> None:
        lines = array.reshape(math.prod(array.shape[:axis]), array.shape[axis], -1)
        outer, length, inner = lines.shape
        size = (length + len(taps)) * (width if inner > 1 else 1) + 4 * width
        run_in_chunks(
            lambda *span: loops.smooth_lines(lines, taps, np.zeros(size, array.dtype), *span),
            outer * -(-inner // width),
            array.nbytes * (10 + len(taps)) * 5e-12,
        )

    for axis in reversed(range(array.ndim)):
        along(axis)
    return torch.from_numpy(array)


def gather(
    place: Placement, values: Tensor, queries: Cloud, moments: bool, onto: Tensor | None
) -> Tensor:
    points, seconds = _placed(place, queries)
    (count, dim), dtype, order = points.x.shape, points.x.dtype, _NO_ORDER
    if dim > 1 and values.numel() > 4 * _CACHED_NODES[dim] and count * 2000 > values.numel():
        order = _by_brick(place, points)[1]
    loop = loops.variant(loops.gather_points, dim, dtype.itemsize, moments)
    lattice, shape = as_array(values).reshape(_three_axes(place.shape)), tuple(place[-3:])
    out = np.empty((count, 1 + 2 * dim * moments), dtype) if onto is None else onto.numpy()

    def run(first: int, last: int) -> None:
        own, work = _for_thread(points)
        loop(own, order, place.width, shape, lattice, onto is None, out, work, first, last)

    run_in_chunks(run, count, seconds)
    return torch.from_numpy(out)


def points_that_matter(problem: Problem, margin: float) -> Tensor:
    """Their rows, for a few queries; the others' terms are ``margin`` nats below the largest."""
    points, queries = problem.points, as_array(problem.queries.coords)[0]
    x, scale = as_array(points.coords)[0], as_array(problem.scale)[0]
    each = [scale[:0] if v is None else as_array(v)[0] for v in (points.log_weight, points.stretch)]
    near = np.zeros(len(x), np.bool_)

    def run(first: int, last: int) -> None:
        own = [values[first:last] for values in (x, *each)]
        for start in range(0, len(queries), loops.FEW_QUERIES):
            rows = np.arange(start, start + loops.FEW_QUERIES) % len(queries)
            loops.mark_near(*own, scale, queries[rows].T.copy(), margin, near[first:last])

    run_in_chunks(run, len(x), len(x) * 1.5e-9)
    return torch.from_numpy(np.flatnonzero(near))


def rehearse(dtype: torch.dtype, dim: int) -> None:
    cloud, ones = Cloud(torch.zeros(1, 1, dim, dtype=dtype)), np.ones(dim)
    place = Placement(
        ones, ones, 4 * ones, np.array([ones, 5 * ones]), (24,) * dim, 2, 1.0, 1.0, 1.0
    )
    extent(cloud)
    points_that_matter(Problem(cloud, cloud, cloud.coords[0], GAUSSIAN, Moments.NONE, 1.0), 1.0)
    _by_brick(place, _placed(place, cloud)[0])
    values = smooth(spread(place, cloud, None, None), np.ones(1))
    for moments in (False, True):
        gather(place, values, cloud, moments, None)
