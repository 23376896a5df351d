"""Products of a tile of pairs, stored as rows of lanes, with small matrices; and turning a tile."""

import math

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from torchdensity._engine.numba.lanes import (
    Lanes,
    Traced,
    lane_count,
    lanewise,
    load_part,
    part_count,
    pointer,
    store,
    xp,
)
from torchdensity._engine.numba.tree import LEAF
from torchdensity._runtime.compiling import Jit, inner

_SQUARE_BYTES = 64


def traced_log(x: Traced) -> Traced:
    """log of positive normal numbers, and -inf at zero."""
    bits, mantissa, bias, terms = (32, 23, 127, 5) if x.single else (64, 52, 1023, 11)
    whole, root_half = x.cast(ir.IntType(bits)), round((bias - 2 + math.sqrt(2)) * 2**mantissa)
    # x = 2^power * rest, with rest within a factor of sqrt(2) of 1.
    power = whole.emit("ashr", whole.emit("sub", whole, root_half), mantissa)
    rest = whole.emit("sub", whole, whole.emit("shl", power, mantissa)).cast(x.value.type.element)
    z = (rest - 1.0) / (rest + 1.0)
    series = x.like(2 / (2 * terms - 1))
    for n in range(terms - 2, -1, -1):
        series = series * (z * z) + 2 / (2 * n + 1)
    value = (
        Traced(x.builder, x.builder.sitofp(power.value, x.value.type)) * math.log(2) + series * z
    )
    return xp.where(x > 0.0, value, -math.inf)


log = lanewise(traced_log)


@lanewise
def quotient(value: Traced, total: Traced) -> Traced:
    """Zero for an empty sum."""
    return xp.where(total > 0.0, value / total, 0.0)


@intrinsic
def _square_side(context: Jit, source: Jit) -> Jit:
    side = _SQUARE_BYTES * 8 // source.dtype.bitwidth
    return types.intp(source), lambda context, *_: context.get_constant(types.intp, side)


@intrinsic
def _turn_square(context: Jit, source: Jit, source_step: Jit, target: Jit, target_step: Jit) -> Jit:
    """Transpose one square in registers: zipping its halves log2(side) times does it."""
    side = _SQUARE_BYTES * 8 // source.dtype.bitwidth

    def generate(context: Jit, builder: Jit, signature: Jit, values: Jit) -> Jit:
        kind = context.get_value_type(Lanes(source.dtype, side))

        def row(start: Jit, step: Jit, index: int) -> Jit:
            offset = builder.mul(step, step.type(index))
            address = builder.gep(start, [offset], source_etype=kind.element)
            return builder.bitcast(address, kind.as_pointer())

        half, order = side // 2, ir.VectorType(ir.IntType(32), side)
        zips = [order([at + i // 2 + i % 2 * side for i in range(side)]) for at in (0, half)]
        rows = [builder.load(row(values[0], values[1], i), align=4, typ=kind) for i in range(side)]
        for _ in range(side.bit_length() - 1):
            rows = [
                builder.shuffle_vector(rows[i], rows[i + half], z)
                for i in range(half)
                for z in zips
            ]
        for i, turned in enumerate(rows):
            builder.store(turned, row(values[2], values[3], i), align=4)

    return types.void(source, types.intp, target, types.intp), generate


@inner
def turn(tile: Jit, turned: Jit) -> None:
    """(LEAF, lanes) to (lanes, LEAF), so that the leaf's points take the lanes."""
    width, side = lane_count(tile), _square_side(tile)
    for j in range(0, LEAF, side):
        for i in range(0, width, side):
            _turn_square(pointer(tile, j * width + i), width, pointer(turned, i * LEAF + j), LEAF)


@inner
def add_product(
    tile: Jit, rows: int, width: int, factors: Jit, row_step: int, step: int, count: int, out: Jit
) -> None:
    """out[c, :] += sum_k tile[k, :] * factors[k * row_step + c * step], for c below ``count``."""
    for part in range(0, width, part_count(tile)):
        for c in range(0, count - 3, 4):
            at, own = c * width + part, pointer(factors, c * step)
            s0, s1 = load_part(out, at), load_part(out, at + width)
            s2, s3 = load_part(out, at + 2 * width), load_part(out, at + 3 * width)
            for k in range(rows):
                lanes, row = load_part(tile, k * width + part), pointer(own, k * row_step)
                s0, s1 = s0 + lanes * row[0], s1 + lanes * row[step]
                s2, s3 = s2 + lanes * row[2 * step], s3 + lanes * row[3 * step]
            store(out, at, s0)
            store(out, at + width, s1)
            store(out, at + 2 * width, s2)
            store(out, at + 3 * width, s3)
        for c in range(count - count % 4, count):
            s0 = load_part(out, c * width + part)
            for k in range(rows):
                s0 += load_part(tile, k * width + part) * factors[k * row_step + c * step]
            store(out, c * width + part, s0)


@inner
def add_pulls(
    tile: Jit,
    rows: int,
    width: int,
    own: Jit,
    others: Jit,
    step: int,
    scale: Jit,
    dim: int,
    out: Jit,
    squares: Jit,
    with_squares: bool,
) -> None:
    """With u = (others[d * step + k] - own[d, :]) * scale[d]: out[d, :] += sum_k tile[k, :] * u.

    ``squares`` likewise gains tile * u^2. Differences keep the digits that positions would cancel.
    """
    for d in range(dim):
        other, unit = pointer(others, d * step), scale[d]
        for part in range(0, width, part_count(tile)):
            at = d * width + part
            here, first = load_part(own, at), load_part(out, at)
            if with_squares:
                second = load_part(squares, at)
                for k in range(rows):
                    u = (other[k] - here) * unit
                    pull = load_part(tile, k * width + part) * u
                    first, second = first + pull, second + pull * u
                store(squares, at, second)
            else:
                for k in range(rows):
                    first += load_part(tile, k * width + part) * ((other[k] - here) * unit)
            store(out, at, first)
