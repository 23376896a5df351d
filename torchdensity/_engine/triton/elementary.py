"""Float64 functions that Triton has only in its vendors' libraries, which its interpreter lacks."""

import triton
import triton.language as tl


@triton.jit
def where(condition: tl.tensor, one: tl.tensor, other: tl.tensor) -> tl.tensor:
    return tl.where(condition, one, other)


@triton.jit
def log(x: tl.tensor) -> tl.tensor:
    return tl.log(x)


@triton.jit
def hypot(x: tl.tensor, positive: tl.tensor) -> tl.tensor:
    larger, smaller = tl.maximum(tl.abs(x), positive), tl.minimum(tl.abs(x), positive)
    return larger * tl.sqrt(1 + (smaller / larger) * (smaller / larger))


@triton.jit
def asinh(x: tl.tensor) -> tl.tensor:
    size = tl.abs(x)
    excess = size + size * (size / (1 + hypot(size, tl.full(x.shape, 1.0, x.dtype))))
    # Dividing by what was really added to 1 takes that sum's rounding back out.
    rounded = 1 + excess
    near = tl.where(rounded == 1, excess, tl.log(rounded) * (excess / (rounded - 1)))
    value = tl.where(size < 1e9, near, tl.log(size) + tl.log(tl.full(x.shape, 2.0, x.dtype)))
    return tl.where(x < 0, -value, value)


@triton.jit
def cosh(x: tl.tensor) -> tl.tensor:
    return (tl.exp(x) + tl.exp(-x)) / 2


@triton.jit
def sinh(x: tl.tensor) -> tl.tensor:
    series = tl.full(x.shape, 1.0, x.dtype)
    for n in tl.static_range(6, 0, -1):
        series = 1 + x * x * series / (2 * n * (2 * n + 1))
    return tl.where(tl.abs(x) < 0.25, x * series, (tl.exp(x) - tl.exp(-x)) / 2)
