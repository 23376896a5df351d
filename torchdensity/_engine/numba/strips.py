"""Launching the Numba loops for compact kernels on strips."""

import functools
import itertools
import math

import numba
import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.columns import Moments
from torchdensity._engine.lattice import strips as method
from torchdensity._engine.lattice.design import Array
from torchdensity._engine.numba import strip_groups, strip_pairs, strip_points
from torchdensity._engine.numba import strip_loops as loops
from torchdensity._engine.numba.lanes import lanewise, xp
from torchdensity._engine.problem import Cloud, Problem, Store
from torchdensity._kernels.formulas import KERNELS, Kernel, rebind
from torchdensity._runtime.compiling import Jit, inner, specialise, stage
from torchdensity._runtime.tensors import as_array
from torchdensity._runtime.threads import run_each, run_in_chunks

VARIANTS = [(name,) for name, kernel in KERNELS.items() if kernel.compact]
_ROW_BITS = 24


def blocks_in_group(kernel: Kernel, dim: int) -> int:
    return strip_groups.BLOCKS if strip_groups.SIFTS and method.is_dome(kernel, dim) else 1


@functools.cache
def _pair_stage(name: str, dim: int, residuals: bool, weighted: bool, dtype: Jit) -> Jit:
    kernel, pointer, types = KERNELS[name], numba.types.CPointer, numba.types
    own = pointer(numba.from_dtype(dtype))
    arguments = own, own, pointer(types.int32), types.intp, pointer(types.float64)
    variant, scope = f"{name}_{dim}{int(residuals)}", dict[str, object](_RESIDUALS=residuals)
    if method.is_dome(kernel, dim):
        degree, lanes = int(method.expansion(kernel, dim).powers.max()), 64 // dtype.itemsize
        scope.update(_WEIGHTED=weighted, _DEGREE=degree, _LANES=lanes)
        for loop in (strip_pairs.sift, strip_pairs.add_pairs):
            scope[f"_{loop.__name__}"] = inner(specialise(loop, **scope))
        return stage(strip_pairs.add_by_products, f"{variant}{int(weighted)}", arguments, **scope)
    shape, steps = rebind(kernel.shape, xp), kernel.shape(torch.ones(())) > 0

    def square(u: Jit, v: Jit) -> Jit:
        return u * u if dim == 1 else xp.maximum(u * u, v * v) if kernel.max_norm else u * u + v * v

    def term(r2: Jit, edge: Jit) -> Jit:
        return xp.where(r2 > edge, r2.like(0.0), shape(r2)) if steps else shape(r2)

    scope.update(_square=lanewise(square), _term=lanewise(term))
    return stage(strip_pairs.add_by_differences, variant, arguments, **scope)


def _arrays(cloud: Cloud) -> tuple[Array, Array]:
    x = as_array(cloud.coords)[0]
    return x, x[:0] if cloud.residual is None else as_array(cloud.residual)[0]


def _sorted_keys(cloud: Cloud, ruling: method.Ruling) -> tuple[Array, int]:
    """And how many of their bits are the row number."""
    keys = np.empty(cloud.coords.shape[1], np.int64)
    row_bits = max(len(keys).bit_length(), _ROW_BITS)
    # More queries than points may need bits that only the order of the queries can spare.
    excess = max(row_bits + ruling.cell_bits + ruling.strip_bits - 63, 0)
    ruling = ruling._replace(cell=ruling.cell * 2**excess, cell_bits=ruling.cell_bits - excess)
    strip_points.make_keys(*_arrays(cloud), ruling, row_bits, keys)
    keys.sort()
    return keys, row_bits


def _lay_out(
    points: Cloud, ruling: method.Ruling, weights: Tensor | None, powers: Array
) -> tuple[strip_points.Strips, Array]:
    (x, residual), count = _arrays(points), -(-points.coords.shape[1] // strip_points.RUN)
    strips = strip_points.Strips(
        np.empty((count, 5 if len(residual) else 3, strip_points.RUN), x.dtype),
        np.full(count + strip_points.LOOK_AHEAD + 1, np.iinfo(np.int64).max),
        np.empty((count + 1, len(powers))),
        np.empty(count, np.int32),
    )
    tiles, each = (
        np.empty((count, 2)),
        np.empty(0, x.dtype) if weights is None else as_array(weights),
    )
    strip_points.fill_strips(
        x, residual, each, *_sorted_keys(points, ruling), ruling, powers, strips, tiles
    )
    return strips, tiles


def sums(
    problem: Problem, ruling: method.Ruling, weights: Tensor | None, log_unit: float, kept: Store
) -> Tensor:
    """(M, 2), in the engine's columns."""
    (_, count, total, dim), kernel, points = problem.shape, problem.kernel, problem.points
    expansion, (x, residual) = method.expansion(kernel, dim), _arrays(problem.queries)
    pairs = _pair_stage(kernel.name, dim, len(residual) > 0, weights is not None, x.dtype)
    blocks = blocks_in_group(kernel, dim)
    # The queries' strips are as high as makes their groups square.
    height = math.sqrt(blocks * method.QUERIES_IN_BLOCK * total / (ruling.neighbours * count))
    own = ruling._replace(strip=min(max(height, ruling.strip), 0.5))

    def lay_out() -> None:
        if not kept:
            kept["points"] = _lay_out(points, ruling, weights, expansion.powers)

    jobs = [lay_out, lambda: _sorted_keys(problem.queries, own)]
    keys, row_bits = run_each(jobs, 0 if kept else min(count, total) * 2e-8)[1]  # type: ignore[misc]
    settings = loops.Settings(
        pairs.address,
        kernel.max_norm,
        0.3 * min(problem.tolerance, 1e-3),
        log_unit,
        row_bits,
        blocks,
    )
    out, size, scale = (
        np.empty((count, 2), x.dtype),
        len(expansion.powers),
        as_array(problem.scale)[0],
    )

    def run(first: int, last: int) -> None:
        zeros = np.zeros(strip_groups.SPACE + 16, x.dtype)
        zeros = zeros[-zeros.ctypes.data % 64 // x.itemsize :]
        space = loops.Space(
            zeros,
            np.empty(strip_pairs.SUMS_SIZE + size),
            np.empty((loops.MOST_TILES, 3 + size)),
            np.empty(strip_groups.LISTED_RUNS + 16, np.int32),
            np.empty(blocks * method.QUERIES_IN_BLOCK, np.int32),
            np.zeros(6 * loops.MOST_STRIPS, np.intp),
        )
        space.block[strip_groups.X_SCALE :][:3] = scale[0], scale[-1], kernel.edge(problem.dtype)
        loops.sum_queries(
            x, residual, keys, *kept["points"], ruling, expansion, settings, space, out, first, last
        )

    run_in_chunks(run, count, count * (1e-8 + (dim - 1) * 2e-9 * math.sqrt(ruling.neighbours)))
    return torch.from_numpy(out)


def rehearse(dtype: torch.dtype, kernel: str) -> None:
    for dim in (1, 2):
        zeros = torch.zeros(1, 1, dim, dtype=dtype)
        for residuals, weighted in itertools.product((False, True), repeat=2):
            if method.is_polynomial(KERNELS[kernel], dim):
                _pair_stage(kernel, dim, residuals, weighted, as_array(zeros).dtype)
    problem = Problem(
        Cloud(zeros), Cloud(zeros), zeros[0] + 1, KERNELS["tophat"], Moments.NONE, 1e-4
    )
    sums(problem, method.Ruling(0.0, 0.0, 1.0, 1.0, 0.5, 0.5, 2, 2, 1, 1, 1.0, 0.0), None, 0.0, {})
