"""The commonest case of the kernel sum: a leaf's plain Gaussian terms, from products.

The product gives the exponent itself, in base 2, where the exponential is cheapest. The leaf's
total shows afterwards whether any pair was too close for a product.
"""

import math

from llvmlite import ir

from torchdensity._engine.numba.distances import AXIS_RUN
from torchdensity._engine.numba.lanes import (
    Traced,
    _exp_coefficients,
    any_above,
    lane_count,
    lanewise,
    largest,
    load,
    load_part,
    log_floor,
    maximum,
    minimum,
    part_count,
    pointer,
    spread,
    sqrt,
    store,
    xp,
)
from torchdensity._engine.numba.tree import LEAF
from torchdensity._runtime.compiling import Jit, inner

# Beyond this, dropping whole rows before their exponentials is quicker.
MOST_DIMENSIONS = 24
_LOG2_E = 1 / math.log(2)


@lanewise
def _plus_power_of_two(total: Traced, x: Traced) -> Traced:
    """For x below overflow. In float32 it is off by 7e-6 at most."""
    bits, mantissa, bias, degree = (32, 23, 127, 4) if x.single else (64, 52, 1023, 9)
    x = xp.maximum(x, 16.0 - bias)
    # Adding this constant rounds to a whole number, and leaves its biased form in the low bits.
    rounder = 1.5 * 2.0**mantissa + bias
    rounded = x + rounder
    rest = x - (rounded - rounder)
    first, *lower = (
        c * math.log(2) ** (degree - k) for k, c in enumerate(_exp_coefficients(degree))
    )
    series = x.like(first)
    for coefficient in lower:
        series = series * rest + coefficient
    whole = rounded.cast(ir.IntType(bits))
    return series * whole.emit("shl", whole, mantissa).cast(x.value.type.element) + total


@inner
def sum_leaf(
    block: Jit, x: Jit, x_residual: Jit, log_weight: Jit, unit: Jit, trust: Jit
) -> tuple[bool, Jit]:
    """Whether the total of a full leaf can be trusted, and that total in each lane's unit."""
    width, packed = lane_count(block.r2), block.packed
    totals = pointer(packed, (AXIS_RUN + 2) * LEAF)
    heights, zero = pointer(packed, AXIS_RUN * LEAF), spread(totals, 0)
    faintest = spread(totals, -math.inf)
    for j in range(0, LEAF, width):
        squares = zero
        for d in range(block.dim):
            u = load(x, d * LEAF + j) - block.centre[d]
            if block.has_residual:
                u += load(x_residual, d * LEAF + j)
            u *= block.scale[d]
            store(packed, d * LEAF + j, u * (-0.5 * _LOG2_E))
            squares += u * u
        store(heights, j, (load(log_weight, j) - squares * 0.5) * _LOG2_E)
        faintest = maximum(zero - load(log_weight, j), faintest)
    norms = load(block.norms, width)
    store(totals, 0, (norms * -0.5 - unit) * _LOG2_E)
    step, exponents = part_count(totals), block.r2
    for part in range(0, width, step):
        own, centred = load_part(totals, part), pointer(block.centred, part)
        total = own * 0.0
        for j in range(0, LEAF, 4):
            a, b = own + heights[j], own + heights[j + 1]
            c, e = own + heights[j + 2], own + heights[j + 3]
            for d in range(block.dim):
                q, at = load_part(centred, d * width), pointer(packed, d * LEAF + j)
                a, b, c, e = a + q * at[0], b + q * at[1], c + q * at[2], e + q * at[3]
            # A long chain of dependent steps would hold up the next products, so they come later.
            store(exponents, j * step, a)
            store(exponents, (j + 1) * step, b)
            store(exponents, (j + 2) * step, c)
            store(exponents, (j + 3) * step, e)
        other = total
        for j in range(0, LEAF, 2):
            total = _plus_power_of_two(total, load_part(exponents, j * step))
            other = _plus_power_of_two(other, load_part(exponents, (j + 1) * step))
        total += other
        store(totals, part, total)
    total = load(totals, 0)
    # No term exceeds the total, which bounds the least distance; a point r from a query lies within
    # |q| + r of the centre. Of the distances that remain, this one fares worst.
    nearest = (log_floor(total) + 0.06 + unit + largest(faintest)) * -2.0
    worst = maximum(nearest, norms * (trust.share / (1 - trust.share)) ** 2)
    farthest = sqrt(norms) + sqrt(worst)
    # An exponent is half a squared distance, so the slack counts twice. NaN fails too.
    needed = (norms + farthest * farthest) * trust.share - 2 * trust.slack
    return not any_above(minimum(needed - worst, 1.0), zero), total
