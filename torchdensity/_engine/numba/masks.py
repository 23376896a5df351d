"""Comparisons of lanes as the bits of a whole number, for loops that visit only the lanes that pass."""

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from torchdensity._runtime.compiling import Jit


@intrinsic
def not_above(context: Jit, left: Jit, right: Jit) -> Jit:
    def generate(context: Jit, builder: Jit, signature: Jit, values: Jit) -> Jit:
        mask = builder.bitcast(builder.fcmp_ordered("<=", *values), ir.IntType(left.count))
        return builder.zext(mask, ir.IntType(64))

    return types.int64(left, left), generate


@intrinsic
def first_lane(context: Jit, mask: Jit) -> Jit:
    """Of a mask that is not zero; ``mask & (mask - 1)`` clears it."""

    def generate(context: Jit, builder: Jit, signature: Jit, values: Jit) -> Jit:
        return builder.cttz(values[0], ir.IntType(1)(1))

    return types.int64(types.int64), generate
