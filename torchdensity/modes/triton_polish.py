"""The bookkeeping of one step of polishing, in one launch; see ``torch_polish``."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchdensity._engine.triton.formulas import jitted
from torchdensity._engine.triton.row_kernels import ROWS, locate
from torchdensity._engine.triton.rows import launch_by_rows
from torchdensity._engine.triton.sum_kernel import LOG_UNIT, TOTAL
from torchdensity.modes import polishing
from torchdensity.modes.landscape import Shift

_stride, _verdict = jitted(polishing.stride), jitted(polishing.verdict)
HEIGHT, GAIN, LONGEST, GOING = (
    tl.constexpr(column)
    for column in (polishing.HEIGHT, polishing.GAIN, polishing.LONGEST, polishing.GOING)
)
VECTORS, LEVEL_SLOPE = tl.constexpr(polishing.VECTORS), tl.constexpr(polishing.LEVEL_SLOPE)


@triton.jit(do_not_specialize=["count"])
def polish_kernel(
    state: tl.tensor,
    trial: tl.tensor,
    after: tl.tensor,
    sums: tl.tensor,
    strides: tl.tuple,
    out: tl.tensor,
    tolerance: tl.float64,
    count: tl.tensor,
    dim: tl.constexpr,
) -> None:
    _, _, rows, real = locate(count, 1, ROWS)
    state, out = state + rows * (VECTORS + 3 * dim), out + rows * (VECTORS + 3 * dim)
    trial, after, sums = (
        trial + rows * strides[0],
        after + rows * strides[2],
        sums + rows * strides[4],
    )
    height, gain, longest = tl.load(state + HEIGHT), tl.load(state + GAIN), tl.load(state + LONGEST)
    reached = tl.log(tl.load(sums + TOTAL * strides[5])) + tl.load(sums + LOG_UNIT * strides[5])
    zero = tl.zeros_like(height)
    before, product, now, moves = zero, zero, zero, zero
    for d in range(dim):
        old, new = tl.load(state + VECTORS + dim + d), tl.load(after + d * strides[3])
        before, product, now = before + old * old, product + old * new, now + new * new
        moves += tl.where(tl.load(trial + d * strides[1]) != tl.load(state + VECTORS + d), 1, 0)
    slope, going = tl.sqrt(before), tl.load(state + GOING) > 0
    factor = _stride(gain, longest, slope)
    kept, gain, longest, level = _verdict(factor, slope, product, reached - height, gain, longest)
    kept &= going
    slope = tl.where(kept, tl.sqrt(now), slope)
    going &= (moves > 0) & tl.where(level, slope > LEVEL_SLOPE, slope > tolerance)
    factor = _stride(gain, longest, slope)
    tl.store(out + HEIGHT, tl.where(kept, reached, height), real)
    tl.store(out + GAIN, gain, real)
    tl.store(out + LONGEST, longest, real)
    tl.store(out + GOING, going.to(height.dtype), real)
    for d in range(dim):
        here, old = tl.load(state + VECTORS + d), tl.load(state + VECTORS + dim + d)
        gradient = tl.where(kept, tl.load(after + d * strides[3]), old)
        tl.store(out + VECTORS + d, tl.where(kept, tl.load(trial + d * strides[1]), here), real)
        tl.store(out + VECTORS + dim + d, gradient, real)
        tl.store(out + VECTORS + 2 * dim + d, gradient * factor, real)


def advance(state: Tensor, trial: Tensor, shift: Shift, tolerance: float) -> Tensor:
    state, given = state.contiguous(), (trial, shift.step, shift.sums)
    out, strides = torch.empty_like(state), tuple(n for each in given for n in each.stride())
    launch_by_rows(
        polish_kernel, out[None], 1, state, *given, strides, out, tolerance, *trial.shape
    )
    return out
