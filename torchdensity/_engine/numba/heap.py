"""The k smallest values so far, and their rows: in a heap, or for a small k in sorted lanes."""

import functools

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from torchdensity._engine.numba.distances import INF
from torchdensity._runtime.compiling import Jit, inner

SHORT_LIST = 16


@functools.partial(inner, inline="always")
def clear(values: Jit, rows: Jit, k: int) -> None:
    for i in range(k):
        values[i], rows[i] = INF, i


@inner
def replace_top(values: Jit, rows: Jit, k: int, value: Jit, row: int) -> None:
    """The top, at 0, is the largest."""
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


@intrinsic
def inserted(context: Jit, values: Jit, rows: Jit, value: Jit, row: Jit) -> Jit:
    """Ascending lanes with one more value in its place, and the last pushed out; with no branch."""

    def generate(context: Jit, builder: Jit, signature: Jit, given: Jit) -> Jit:
        places = ir.VectorType(ir.IntType(32), values.count)

        def spread(scalar: Jit, like: Jit) -> Jit:
            first = builder.insert_element(like, scalar, ir.IntType(32)(0))
            return builder.shuffle_vector(first, first, places(None))

        def shifted(lanes: Jit, first: Jit) -> Jit:
            return builder.shuffle_vector(
                lanes, first, places([values.count, *range(values.count - 1)])
            )

        held, new = given[:2], [spread(given[2], given[0]), spread(given[3], given[1])]
        before = [shifted(*pair) for pair in zip(held, new, strict=True)]
        moves, follows = (builder.fcmp_ordered("<", new[0], x[0]) for x in (held, before))
        parts = [
            builder.select(moves, builder.select(follows, before[i], new[i]), held[i])
            for i in (0, 1)
        ]
        return context.make_tuple(builder, signature.return_type, parts)

    return types.Tuple((values, rows))(values, rows, values.dtype, rows.dtype), generate
