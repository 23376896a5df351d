"""The parts of the Numba kernel sum that vary with the kernel and the moments.

They are small and compile on their own, so that a new kernel costs a fraction of a second.
"""

import functools

import numba

from torchdensity._engine.numba.distances import INF
from torchdensity._engine.numba.lanes import (
    accumulate,
    any_above,
    exp,
    lane_count,
    lanewise,
    load,
    load_part,
    maximum,
    minimum,
    part_count,
    spread,
    store,
    xp,
)
from torchdensity._engine.numba.tree import LEAF
from torchdensity._kernels.formulas import KERNELS, rebind
from torchdensity._runtime.compiling import Jit, stage

# Rows of lanes through which the walk and the term stage talk: four in, then six out.
UNIT, LOWEST_TERM, NEGLIGIBLE, EDGE = range(4)
PEAK, LEAF_TOTAL, LEAF_MASS, LEAF_SLOPE, LEAF_RADIAL, SKIPPED, EXCHANGE_ROWS = range(4, 11)

# Replaced in each variant.
_log_term: Jit = None
_factors: Jit = None
_with_moments = _keeping = _sparse = _with_second = _careful = False


def _add_terms(
    distances: Jit,
    count: int,
    log_weight: Jit,
    sign: Jit,
    stretch: Jit,
    exchange: Jit,
    slopes: Jit,
    rows: Jit,
) -> int:
    """One leaf's sums, and its largest log term, which shows whether they overflowed their unit.

    With moments, the rows that matter to any lane are listed with their slopes; returns how many.
    Three short loops keep all their accumulators in registers, where one long loop would not.
    """
    width, zero = lane_count(distances), spread(slopes, 0)
    edge = spread(slopes, exchange[EDGE * width])
    if _sparse:
        lowest, listed = load(exchange, LOWEST_TERM * width), 0
        for j in range(count):
            rows[listed] = j
            listed += any_above(_log_term(load(distances, j * width), log_weight[j], edge), lowest)
        count = listed

    unit, peak, total = load(exchange, UNIT * width), spread(slopes, -INF), zero
    for k in range(count):
        j = rows[k] if _sparse else k
        r2 = load(distances, j * width)
        term = _log_term(r2, log_weight[j], edge)
        peak = maximum(peak, term)
        size = exp(term - unit)
        if _with_moments or _keeping:
            store(slopes, j * width, size)
        if not _with_moments:
            total += size * _factors(r2, edge)[0]
    store(exchange, PEAK * width, peak)
    if not _with_moments:
        store(exchange, LEAF_TOTAL * width, total)
        store(exchange, LEAF_MASS * width, total)
        return 0

    mass = slope_sum = radial = skipped = zero
    kept = 0
    for k in range(count):
        j = rows[k] if _sparse else k
        size = load(slopes, j * width)
        shape, slope, r2 = _factors(load(distances, j * width), edge)
        mass += size * shape * minimum(r2, 1.0)
        matters = True
        if _sparse:
            matters = any_above(size, load(exchange, NEGLIGIBLE * width))
            skipped += size * numba.float32(not matters)
        rows[kept] = j
        kept += matters
        size *= sign[j]
        total += size * shape
        slope *= size
        radial += slope * r2
        slope *= stretch[j]
        slope_sum += slope
        store(slopes, j * width, slope)
    store(exchange, LEAF_TOTAL * width, total)
    store(exchange, LEAF_MASS * width, mass)
    store(exchange, LEAF_SLOPE * width, slope_sum)
    store(exchange, LEAF_RADIAL * width, radial)
    store(exchange, SKIPPED * width, skipped)
    return kept


def _add_moments(
    q: Jit,
    q_residual: Jit,
    x: Jit,
    x_residual: Jit,
    scale: Jit,
    dim: int,
    has_residual: int,
    slopes: Jit,
    rows: Jit,
    count: int,
    sums: Jit,
) -> int:
    """Weighted displacements from the listed rows, by differences: positions would cancel."""
    width = lane_count(q)
    zero = load_part(q, 0) * 0.0
    for d in range(0, dim, 2):
        e = d + (d + 1 < dim)
        for part in range(0, width, part_count(q)):
            at_d, at_e = d * width + part, e * width + part
            q_d, q_e = load_part(q, at_d), load_part(q, at_e)
            first_d = first_e = second_d = second_e = zero
            for k in range(count):
                j = rows[k]
                slope = load_part(slopes, j * width + part)
                u, v = x[d * LEAF + j] - q_d, x[e * LEAF + j] - q_e
                if _careful:
                    if has_residual:
                        u += x_residual[d * LEAF + j] - load_part(q_residual, at_d)
                        v += x_residual[e * LEAF + j] - load_part(q_residual, at_e)
                    u, v = u * scale[d], v * scale[e]
                if _with_second:
                    pull_u, pull_v = slope * u, slope * v
                    first_d, first_e = first_d + pull_u, first_e + pull_v
                    second_d, second_e = second_d + pull_u * u, second_e + pull_v * v
                else:
                    first_d, first_e = first_d + slope * u, first_e + slope * v
            if not _careful:
                first_d, second_d = first_d * scale[d], second_d * scale[d] * scale[d]
                first_e, second_e = first_e * scale[e], second_e * scale[e] * scale[e]
            accumulate(sums, at_d, first_d)
            if e > d:
                accumulate(sums, at_e, first_e)
            if _with_second:
                accumulate(sums, dim * width + at_d, second_d)
                if e > d:
                    accumulate(sums, dim * width + at_e, second_e)
    return 0


def _argument_types(dtype: Jit, letters: str) -> tuple[Jit, ...]:
    types = numba.types
    pointers = {"f": numba.from_dtype(dtype), "i": types.int32, "d": types.float64}
    return tuple(types.intp if c == "n" else types.CPointer(pointers[c]) for c in letters)


@functools.cache
def term_stage(
    name: str, with_moments: bool, sparse: bool, dtype: Jit, keeping: bool = False
) -> Jit:
    """``sparse`` first drops the points that matter to no lane, which pays in several dimensions.

    ``keeping`` also leaves the terms in ``slopes``.
    """
    kernel = KERNELS[name]
    exponent, shape, slope = (rebind(f, xp) for f in (kernel.exponent, kernel.shape, kernel.slope))

    def log_term(r2: Jit, log_weight: Jit, edge: Jit) -> Jit:
        value = exponent(r2) + log_weight
        return xp.where(r2 > edge, -INF, value) if kernel.compact else value

    def factors(r2: Jit, edge: Jit) -> Jit:
        # Pairs that count for nothing must still give finite factors: zero times infinity is NaN.
        r2 = xp.minimum(r2, edge)
        return shape(r2), slope(r2), r2

    return stage(
        _add_terms,
        f"{name}_{int(with_moments)}{int(sparse)}{int(keeping)}",
        _argument_types(dtype, "fnfffffi"),
        _log_term=lanewise(log_term),
        _factors=lanewise(factors, results=3),
        _with_moments=with_moments,
        _sparse=sparse,
        _keeping=keeping,
    )


@functools.cache
def moment_stage(with_second: bool, careful: bool, dtype: Jit) -> Jit:
    """``careful`` adds residuals, and scales each displacement before its square can overflow."""
    return stage(
        _add_moments,
        f"{int(with_second)}{int(careful)}",
        _argument_types(dtype, "fffffnnfind"),
        _with_second=with_second,
        _careful=careful,
    )
