"""Launching the loops of small weighted means and class posteriors."""

import functools
from typing import NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.numba import mean_direct_loops as loops
from torchdensity._engine.numba.lanes import LANE_BYTES, cache_line, lane_count, pointer
from torchdensity._engine.numba.mean_direct_loops import Job, rows_of_block, spread_upstream
from torchdensity._engine.numba.team import on_stack, run_together
from torchdensity._engine.numba.tree import LEAF, Array
from torchdensity._runtime.compiling import Jit, entry, inner, stage
from torchdensity._runtime.threads import compiled_team

VARIANTS = [()]
# Pairs times (D + V + 20) that keep a thread busy for about twenty microseconds.
_WORK_FOR_A_THREAD = 2_000_000
_LINE = 16  # spare elements, so that a buffer can start on a cache line
# Coordinates, in either unit, whose squared differences cannot overflow float32.
_LARGEST = 1e15
_NO_ROWS = np.empty(0, np.int64)


class State(NamedTuple):
    """The leading arguments of both loops."""

    query: Array
    data: Array
    values: Array  # with no rows, for classes
    labels: Array
    width: float
    work: Array


@functools.cache
def _tasks(dtype: np.dtype) -> list[Jit]:
    floats, whole = (numba.types.CPointer(t) for t in (numba.from_dtype(dtype), numba.int64))
    job = numba.types.NamedTuple([floats] * 10 + [whole] * 4 + [numba.intp] * 11, Job)
    stages = [
        stage(task, "", (numba.types.CPointer(job),))
        for task in (loops.forward_task, loops.backward_task)
    ]
    return [stages[0].address, stages[1].address, stages]


@inner
def _all_within(values: Jit, size: int, low: Jit, high: Jit) -> bool:
    fit = True
    for i in range(size):
        fit &= (values[i] >= low) & (values[i] < high)
    return fit


@inner
def _job(
    query: Jit, data: Jit, values: Jit, labels: Jit, work: Jit, tensors: Jit, switches: Jit
) -> Jit:
    (count, dim), columns, start = query.shape, values.shape[1], cache_line(pointer(work, 0))
    width = lane_count(start)
    lanes = (count + width - 1) // width * width
    precision = pointer(start, lanes * rows_of_block(dim, columns))
    pairs = cache_line(pointer(precision, 1 + lanes // width))
    spare, out, by_data, by_values, exclude, slots, tasks = tensors
    return Job(
        pointer(query, 0), pointer(data, 0), pointer(values, 0), start, pairs,
        spare, out, by_data, by_values, precision, pointer(labels, 0), exclude, slots, tasks,
        count, len(data), dim, columns, columns * (len(values) == 0),
        switches[0], switches[1], switches[2], switches[3], switches[4], switches[5],
    )  # fmt: skip


@entry
def _forward(
    query: Jit,
    data: Jit,
    values: Jit,
    labels: Jit,
    width: float,
    work: Jit,
    exclude: Jit,
    out: Jit,
    stored: int,
    team: int,
    threads: int,
    task: int,
) -> bool:
    """False, with nothing done, if the operands are not fit for these loops."""
    limit, zero = np.float32(_LARGEST * min(width, 1.0)), np.intp(0)
    fit = _all_within(pointer(labels, 0), labels.size, zero, values.shape[1])
    fit &= _all_within(pointer(exclude, 0), exclude.size, zero, len(data))
    for array in (query, data, values):
        fit &= _all_within(pointer(array, 0), array.size, -limit, limit)
    if fit:
        own = pointer(out, 0)
        tensors = (own, own, own, own, pointer(exclude, 0), on_stack(zero), on_stack(zero))
        switches = (np.intp(exclude.size > 0), stored, zero, zero, zero, zero)
        job = _job(query, data, values, labels, work, tensors, switches)
        job.precision[0] = 1 / (width * width)
        run_together(team, threads, task, job)
    return fit


@entry
def _backward(
    query: Jit,
    data: Jit,
    values: Jit,
    labels: Jit,
    width: float,
    work: Jit,
    upstream: Jit,
    spare: Jit,
    by_query: Jit,
    by_data: Jit,
    by_values: Jit,
    of_width: int,
    team: int,
    threads: int,
    task: int,
) -> float:
    """Returns the width's gradient."""
    zero = np.intp(0)
    found = (pointer(by_query, 0), pointer(by_data, 0), pointer(by_values, 0))
    tensors = (
        cache_line(pointer(spare, 0)),
        *found,
        pointer(labels, 0),
        on_stack(zero),
        on_stack(zero),
    )
    wanted = (np.intp(by_query.size > 0), np.intp(by_data.size > 0), np.intp(by_values.size > 0))
    job = _job(query, data, values, labels, work, tensors, (zero, zero + 1, *wanted, of_width))
    spread_upstream(job, pointer(upstream, 0))
    run_together(team, threads, task, job)
    total = 0.0
    for block in range(of_width * -(-len(query) // lane_count(job.work))):
        total += job.precision[1 + block]
    return total / width


def forward(
    query: Array,
    data: Array,
    carried: Array,
    classes: int,
    width: float,
    exclude: Array | None,
    stored: bool,
) -> tuple[Tensor, State] | None:
    """Means of the values, or log posteriors if ``carried`` holds labels of so many ``classes``."""
    (count, dim), points, dtype = query.shape, len(data), query.dtype
    values, labels = (np.empty((0, classes), dtype), carried) if classes else (carried, _NO_ROWS)
    columns, lanes = values.shape[1], LANE_BYTES // dtype.itemsize
    work = count * points * (dim + values.size // points + 20)
    team, threads = compiled_team(min(work // _WORK_FOR_A_THREAD, -(-count // lanes)))
    queries = count + -count % lanes
    size = queries * (loops.block_rows(dim, columns) + 1) + 3 * _LINE
    size += (queries if stored else threads * lanes) * (points + -points % LEAF)
    state = State(query, data, values, labels, width, np.empty(size, dtype))
    out, rows = np.empty((count, columns), dtype), _NO_ROWS if exclude is None else exclude
    fit = _forward(*state, rows, out, +stored, team, threads, _tasks(dtype)[0])
    return (torch.from_numpy(out), state) if fit else None


def backward(
    state: State, upstream: Array, of_query: bool, of_data: bool, of_values: bool, of_width: bool
) -> tuple[Tensor | None, Tensor | None, Tensor | None, float]:
    (count, dim), (points, _), (rows, columns) = (
        state.query.shape,
        state.data.shape,
        state.values.shape,
    )
    dtype, work = upstream.dtype, 2 * count * points * (dim + columns * (rows > 0) + 5)
    team, threads = compiled_team(work // _WORK_FOR_A_THREAD)
    by_query = np.empty((count * of_query, dim), dtype)
    by_data = np.empty((points * of_data, dim), dtype)
    by_values = np.empty((rows * of_values, columns), dtype)
    spare = np.empty(threads * loops.spare_size(dim, columns) + _LINE, dtype)
    by_width = _backward(
        *state, upstream, spare, by_query, by_data, by_values,
        +of_width, team, threads, _tasks(dtype)[1],
    )  # fmt: skip
    return (
        torch.from_numpy(by_query) if of_query else None,
        torch.from_numpy(by_data) if of_data else None,
        torch.from_numpy(by_values) if of_values else None,
        by_width,
    )


def rehearse(dtype: torch.dtype) -> None:
    point = torch.zeros(1, 1, dtype=dtype).numpy()
    found = forward(point, point, point, 0, 1.0, None, True)
    assert found is not None
    backward(found[1], point, True, True, True, True)
