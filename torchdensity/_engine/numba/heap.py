"""The k smallest values so far, and their rows, in a heap with the largest of them on top."""

import functools

from torchdensity._engine.numba.distances import INF
from torchdensity._runtime.compiling import Jit, inner


@functools.partial(inner, inline="always")
def clear(values: Jit, rows: Jit, k: int) -> None:
    for i in range(k):
        values[i], rows[i] = INF, i


@inner
def replace_top(values: Jit, rows: Jit, k: int, value: Jit, row: int) -> None:
    at = 0
    while 2 * at + 1 < k:
        child = 2 * at + 1
        child += values[min(child + 1, k - 1)] > values[child]
        if not values[child] > value:
            break
        values[at], rows[at] = values[child], rows[child]
        at = child
    values[at], rows[at] = value, row


@inner
def put_in_order(values: Jit, rows: Jit, k: int) -> None:
    for last in range(k - 1, 0, -1):
        value, row = values[last], rows[last]
        values[last], rows[last] = values[0], rows[0]
        replace_top(values, rows, last, value, row)
