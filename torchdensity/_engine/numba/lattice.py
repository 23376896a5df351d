"""Spreading onto a lattice and gathering from it in Numba; the lanes run along the last axis."""

import functools
import math
import threading

import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.lattice.design import Array
from torchdensity._engine.lattice.lattice import SPARE_NODES, Placement
from torchdensity._engine.numba.lanes import (
    choose,
    exp,
    lane_sum,
    load_some,
    pointer,
    store,
    widened,
)
from torchdensity._engine.problem import Cloud
from torchdensity._runtime.compiling import Jit, entry, inner, specialise
from torchdensity._runtime.tensors import as_array
from torchdensity._runtime.threads import run_in_chunks

_LONGEST_WINDOW = 64
_PRIVATE_BYTES = 2**29
# A larger lattice outgrows the cache, so its points are visited in order of position.
_CACHED_NODES = 2**19
# Replaced in each variant.
_DIM = _LANES = 0
_MOMENTS = False


@entry
def _extent(x: Jit, out: Jit) -> None:
    for d in range(x.shape[1]):
        low = high = other_low = other_high = x[0, d]
        for i in range(len(x) // 2 + 1):
            a, b = x[i, d], x[len(x) - 1 - i, d]
            low, high = choose(a < low, a, low), choose(a > high, a, high)
            other_low, other_high = (
                choose(b < other_low, b, other_low),
                choose(b > other_high, b, other_high),
            )
        out[0, d], out[1, d] = min(low, other_low), max(high, other_high)


def extent(points: Cloud) -> Array:
    out = np.empty((2, points.coords.shape[2]))
    _extent(as_array(points.coords)[0], out)
    return out


def _locate(x: Jit, residual: Jit, i: int, frame: Jit, width: int, offsets: Jit) -> int:
    """The flat index of the point's window, or -1 off the lattice; also its first offset on each axis."""
    node = 0
    for d in range(_DIM):
        at = x[i * _DIM + d] - frame[d]
        if frame[6 * _DIM]:
            at += residual[i * _DIM + d]
        at = at * frame[_DIM + d] + frame[2 * _DIM + d]
        if not frame[3 * _DIM + d] <= at <= frame[4 * _DIM + d]:
            return -1
        first = int(at + (1 - width / 2))
        offsets[d] = first - at
        node = node * int(frame[5 * _DIM + d]) + first
    return node


def _neighbourhoods(
    x: Jit, residual: Jit, frame: Jit, width: int, work: Jit, out: Jit, first: int, last: int
) -> None:
    for i in range(first, last):
        at = (pointer(x, 0), pointer(residual, 0), i, pointer(frame, 0), width, pointer(work, 0))
        out[i] = _locate(*at) >> 10


def _spread(
    x: Jit,
    residual: Jit,
    order: Jit,
    weights: Jit,
    frame: Jit,
    width: int,
    decay: float,
    values: Jit,
    work: Jit,
    first: int,
    last: int,
) -> None:
    taps, offsets, windows = (
        load_some(pointer(work, 0), 0, _LANES),
        pointer(work, _LONGEST_WINDOW),
        pointer(work, 2 * _LONGEST_WINDOW),
    )
    row = int(frame[6 * _DIM - 1])
    plane = row * int(frame[6 * _DIM - 2])
    for turn in range(first, last):
        i = order[turn] if order.size else turn
        node = _locate(pointer(x, 0), pointer(residual, 0), i, pointer(frame, 0), width, offsets)
        if node < 0:
            continue
        for d in range(_DIM - 1):
            u = taps + offsets[d]
            store(windows, d * _LANES, exp(u * u * -decay))
        u = taps + offsets[_DIM - 1]
        window = exp(u * u * -decay)
        wide = widened(window * weights[i] if weights.size else window)
        for a in range(width if _DIM == 3 else 1):
            outer = wide * windows[a] if _DIM == 3 else wide
            for b in range(width if _DIM > 1 else 1):
                term = outer * windows[(_DIM - 2) * _LANES + b] if _DIM > 1 else outer
                line = pointer(values, node + a * plane + b * row)
                store(line, 0, load_some(line, 0, _LANES) + term)


def _gather(
    x: Jit,
    residual: Jit,
    frame: Jit,
    width: int,
    shape: Jit,
    values: Jit,
    out: Jit,
    work: Jit,
    first: int,
    last: int,
) -> None:
    decay, slope, curvature = shape
    taps, offsets, windows = (
        load_some(pointer(work, 0), 0, _LANES),
        pointer(work, _LONGEST_WINDOW),
        pointer(work, 2 * _LONGEST_WINDOW),
    )
    row, zero, inner_axis = int(frame[6 * _DIM - 1]), taps * 0.0, 3 * (_DIM - 2) * _LANES
    plane = row * int(frame[6 * _DIM - 2])
    for i in range(first, last):
        sums = pointer(out, i * (1 + 2 * _DIM * _MOMENTS))
        node = _locate(pointer(x, 0), pointer(residual, 0), i, pointer(frame, 0), width, offsets)
        if node < 0:
            for column in range(1 + 2 * _DIM * _MOMENTS):
                sums[column] = 0
            continue
        for d in range(_DIM - 1):
            u = taps + offsets[d]
            window = exp(u * u * -decay)
            store(windows, 3 * d * _LANES, window)
            if _MOMENTS:
                u = u * slope
                store(windows, (3 * d + 1) * _LANES, window * u)
                store(windows, (3 * d + 2) * _LANES, window * (u * u + curvature))
        total = outer_first = outer_second = inner_first = inner_second = zero
        for a in range(width if _DIM == 3 else 1):
            plain = once = twice = zero
            for b in range(width if _DIM > 1 else 1):
                line = load_some(pointer(values, node), a * plane + b * row, _LANES)
                plain += line * windows[inner_axis + b] if _DIM > 1 else line
                if _MOMENTS and _DIM > 1:
                    once += line * windows[inner_axis + _LANES + b]
                    twice += line * windows[inner_axis + 2 * _LANES + b]
            weight = windows[a] if _DIM == 3 else np.float32(1)
            total += plain * weight
            inner_first, inner_second = inner_first + once * weight, inner_second + twice * weight
            if _MOMENTS and _DIM == 3:
                outer_first += plain * windows[_LANES + a]
                outer_second += plain * windows[2 * _LANES + a]
        u = taps + offsets[_DIM - 1]
        window = exp(u * u * -decay)
        sums[0] = lane_sum(total * window)
        if _MOMENTS:
            u = u * slope
            sums[_DIM], sums[2 * _DIM] = (
                lane_sum(total * window * u),
                lane_sum(total * window * (u * u + curvature)),
            )
            if _DIM > 1:
                sums[_DIM - 1], sums[2 * _DIM - 1] = (
                    lane_sum(inner_first * window),
                    lane_sum(inner_second * window),
                )
            if _DIM == 3:
                sums[1], sums[4] = lane_sum(outer_first * window), lane_sum(outer_second * window)


@functools.cache
def _variant(loop: Jit, dim: int, lanes: int, moments: bool) -> Jit:
    scope = {"_DIM": dim, "_LANES": lanes, "_MOMENTS": moments}
    locate = inner(specialise(_locate, **scope))
    return entry(specialise(loop, **scope, _locate=locate), f"{dim}_{lanes}_{int(moments)}")


def _lanes(width: int, itemsize: int) -> int:
    """Whole 32-byte vectors: the compiler shuffles a part of one in and out at every step."""
    step = min(32 // itemsize, SPARE_NODES)
    return -(-width // step) * step


def _inputs(place: Placement, cloud: Cloud) -> tuple[Array, Array, Array, float]:
    """Coordinates, residuals, the placement as one array, and rough seconds per point."""
    x = as_array(cloud.coords)[0]
    frame = np.concatenate(
        [*place[:3], *place.box, place.shape, [cloud.residual is not None]], dtype=np.float64
    )
    residual = x if cloud.residual is None else as_array(cloud.residual)[0]
    return x, residual, frame, 1e-8 + 3e-10 * place.width ** x.shape[1]


def _visiting_order(place: Placement, x: Array, residual: Array, frame: Array) -> Array:
    """Empty for the order given."""
    if x.shape[1] < 3 or math.prod(place.shape) < _CACHED_NODES:
        return np.empty(0, np.intp)
    loop, keys = _variant(_neighbourhoods, 3, 0, False), np.empty(len(x), np.uint16)
    run_in_chunks(
        lambda *span: loop(x, residual, frame, place.width, np.empty(3, x.dtype), keys, *span),
        len(x),
        len(x) * 1e-8,
    )
    return keys.argsort(kind="stable")


def spread(place: Placement, points: Cloud, weights: Tensor | None) -> Tensor:
    x, residual, frame, seconds = _inputs(place, points)
    order = _visiting_order(place, x, residual, frame)
    loop = _variant(_spread, x.shape[1], _lanes(place.width, 8), False)
    each = np.empty(0, x.dtype) if weights is None else as_array(weights)
    # Each thread fills a lattice of its own, as far as memory allows.
    nodes, private = math.prod(place.shape), dict[int, Array]()
    threads = max(1, min(_PRIVATE_BYTES // (8 * nodes), int(len(x) * seconds / (4e-9 * nodes))))

    def run(first: int, last: int) -> None:
        if (thread := threading.get_ident()) not in private:
            private[thread] = np.zeros(place.shape)
        work = np.arange(8 * _LONGEST_WINDOW, dtype=x.dtype)
        values = private[thread].ravel()
        loop(x, residual, order, each, frame, place.width, place.decay, values, work, first, last)

    run_in_chunks(run, len(x), len(x) * seconds, threads)
    return functools.reduce(Tensor.add_, map(torch.from_numpy, private.values()))


def gather(place: Placement, values: Tensor, queries: Cloud, moments: bool) -> Tensor:
    x, residual, frame, seconds = _inputs(place, queries)
    lanes = _lanes(place.width, x.itemsize)
    loop, flat = _variant(_gather, x.shape[1], lanes, moments), as_array(values).ravel()
    out = np.empty((len(x), 1 + 2 * x.shape[1] * moments), x.dtype)

    def run(first: int, last: int) -> None:
        work = np.arange(8 * _LONGEST_WINDOW, dtype=x.dtype)
        loop(x, residual, frame, place.width, tuple(place[-3:]), flat, out, work, first, last)

    run_in_chunks(run, len(x), len(x) * seconds)
    return torch.from_numpy(out)
