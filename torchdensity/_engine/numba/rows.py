"""Squared distances for a handful of queries, read straight from the rows of the points.

So few queries would leave the lanes empty, and could not repay copying the points into tiles.
"""

import functools

import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.numba.lanes import pointer
from torchdensity._engine.numba.layout import worth_sorting
from torchdensity._engine.numba.tree import BOX_DIMENSIONS
from torchdensity._engine.problem import Cloud
from torchdensity._runtime.compiling import REORDERABLE, Jit, entry
from torchdensity._runtime.tensors import as_array
from torchdensity._runtime.threads import run_in_chunks

# In nanoseconds: the torch operations that reduce the distances.
_FIXED_COST = 50_000


def rows_are_quicker(queries: Cloud, points: Cloud) -> bool:
    (batch, count, dim), others = queries.coords.shape, points.coords.shape[1]
    if batch > 1 or points.residual is not None:
        return False
    if dim <= BOX_DIMENSIONS and worth_sorting(queries, points):
        return False
    in_tiles = 8 + dim + (0 if "numba" in points.geometry else 10 + 1.5 * dim)
    return others * (in_tiles - count * (5 + 0.07 * dim)) > _FIXED_COST


@functools.partial(entry, fastmath=REORDERABLE)
def _measure(q: Jit, x: Jit, scale: Jit, out: Jit, first: int, last: int) -> None:
    dim, widths = len(scale), pointer(scale, 0)
    for j in range(first, last):
        point = pointer(x, j * dim)
        for i in range(len(q)):
            query, total = pointer(q, i * dim), widths[0] * np.float32(0)
            for d in range(dim):
                u = (point[d] - query[d]) * widths[d]
                total += u * u
            out[i, j] = total


def distances(queries: Cloud, points: Cloud, scale: Tensor) -> Tensor:
    """(1, M, N), by differences."""
    q, x = as_array(queries.coords)[0], as_array(points.coords)[0]
    out = np.empty((len(q), len(x)), x.dtype)
    seconds = len(x) * (len(q) * (3 + 0.07 * x.shape[1]) + 0.3 * x.shape[1]) * 1e-9
    run_in_chunks(functools.partial(_measure, q, x, as_array(scale)[0], out), len(x), seconds)
    return torch.from_numpy(out[None])
