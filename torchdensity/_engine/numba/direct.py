"""Launching the loops of small Gaussian sums."""

import functools
from typing import NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.numba import direct_loops
from torchdensity._engine.numba.direct_loops import EXTRA_ROWS, GROUP, Job
from torchdensity._engine.numba.lanes import LANE_BYTES
from torchdensity._runtime.compiling import Jit, stage
from torchdensity._runtime.tensors import as_array
from torchdensity._runtime.threads import compiled_team

VARIANTS = [()]
# Pairs times (D + 12) that keep a thread busy for about fifteen microseconds.
_WORK_FOR_A_THREAD = 500_000
_LINE = 16  # spare elements, so that a buffer can start on a cache line


class _Forward(NamedTuple):
    query: np.ndarray
    packed: np.ndarray
    padded: int
    widths: np.ndarray
    normalised: bool
    work: np.ndarray
    points: int


class _Tasks(NamedTuple):
    forward: int  # addresses
    backward: int
    stages: list[Jit]  # which keep them alive


@functools.cache
def _tasks(dtype: np.dtype) -> _Tasks:
    values, counter = (numba.types.CPointer(t) for t in (numba.from_dtype(dtype), numba.intp))
    job = numba.types.NamedTuple([values] * 9 + [counter] * 2 + [numba.intp] * 9, Job)
    tasks = (direct_loops.forward_task, direct_loops.backward_task)
    stages = [stage(task, "", (numba.types.CPointer(job),)) for task in tasks]
    return _Tasks(stages[0].address, stages[1].address, stages)


@functools.cache
def _absent(axes: int, dtype: np.dtype) -> np.ndarray:
    return np.empty((0,) * axes, dtype)


def _padded(points: int, itemsize: int) -> int:
    return points + -points % (LANE_BYTES // itemsize)


def pack(
    data: Tensor, log_weight: Tensor | None, stretch: Tensor | None, ids: Tensor | None
) -> np.ndarray | None:
    x = as_array(data)
    (batch, points, dim), none = x.shape, _absent(2, x.dtype)
    padded = _padded(points, x.itemsize)
    out = np.empty(batch * (dim + EXTRA_ROWS) * padded + _LINE, x.dtype)
    each = [none if v is None else as_array(v) for v in (log_weight, stretch)]
    numbers = none if ids is None else as_array(ids).astype(x.dtype)
    return out if direct_loops.pack(x, *each, numbers, out, padded) else None


def forward(
    query: np.ndarray,
    packed: np.ndarray,
    points: int,
    widths: np.ndarray,
    ids: np.ndarray,
    shift: float,
    stored: bool,
) -> tuple[np.ndarray, float, _Forward | None]:
    """Log sums, the lowest peak term and, if the pairs are ``stored``, what ``backward`` takes."""
    (batch, count, dim), dtype = query.shape, query.dtype
    padded = _padded(points, dtype.itemsize)
    team, threads = compiled_team(batch * count * padded * (dim + 12) // _WORK_FOR_A_THREAD)
    rows = batch * count if stored else GROUP * threads
    work = np.empty(batch * (dim + 4 * count) + rows * padded + _LINE, dtype)
    out, task = np.empty((batch, count), dtype), _tasks(dtype).forward
    lowest = direct_loops.forward(
        query, packed, padded, widths, ids, shift, +stored, work, out, team, threads, task
    )
    state = (
        _Forward(query, packed, padded, widths, shift == shift, work, points) if stored else None
    )
    return out, lowest, state


def backward(
    state: _Forward, upstream: np.ndarray, of_query: bool, of_data: bool, of_widths: bool
) -> tuple[Tensor | None, ...]:
    (batch, count, dim), dtype, padded = state.query.shape, state.query.dtype, state.padded
    team, threads = compiled_team(batch * count * padded * (dim + 2) // _WORK_FOR_A_THREAD)
    by_query = np.empty((batch, count, dim), dtype) if of_query else _absent(3, dtype)
    by_data = np.empty((batch, state.points, dim), dtype) if of_data else _absent(3, dtype)
    by_width = np.empty(state.widths.shape) if of_widths else _absent(2, state.widths.dtype)
    spare = np.empty(batch * (dim * (padded + padded // 4) + count) + _LINE, dtype)
    found = by_query, by_data, by_width
    direct_loops.backward(
        *state[:-1], upstream, spare, *found, team, threads, _tasks(dtype).backward
    )
    return tuple([torch.from_numpy(gradient) if gradient.size else None for gradient in found])


def rehearse(dtype: torch.dtype) -> None:
    point = torch.zeros(1, 1, 1, dtype=dtype)
    packed, ids = pack(point, None, None, None), np.empty((0, 0), np.int64)
    assert packed is not None
    out, _, state = forward(point.numpy(), packed, 1, np.ones((1, 1)), ids, 0.0, True)
    assert state is not None
    backward(state, out, True, True, True)
