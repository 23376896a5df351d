"""The mass of Gaussians with independent axes in boxes, in float64."""

import functools
import math

import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.numba.lanes import (
    LANE_BYTES,
    Traced,
    lane_count,
    lane_sum,
    lanewise,
    load,
    maximum,
    pointer,
    spread,
    xp,
)
from torchdensity._runtime.compiling import Jit, entry
from torchdensity._runtime.tensors import as_array
from torchdensity._runtime.threads import run_in_chunks

VARIANTS = [()]
_FARTHEST, _KNEE, _DEGREE = 37.0, 5.0, 19
_BLOCK = 1024  # kernels that stay in the first-level cache while the boxes pass
_LEAST = _KNEE / (_KNEE + _FARTHEST)


@functools.cache
def _coefficients() -> list[float]:
    """The normal tail over exp(-x^2 / 2) t, with t = KNEE / (KNEE + x), is smooth in t."""

    def smooth_part(s: np.ndarray) -> np.ndarray:
        t = _LEAST + (s + 1) * (1 - _LEAST) / 2
        return torch.special.erfcx(torch.from_numpy((_KNEE / t - _KNEE) / math.sqrt(2))).numpy() / (
            2 * t
        )

    nodes = np.polynomial.chebyshev.chebpts1(_DEGREE + 1)
    series = np.polynomial.chebyshev.chebfit(nodes, smooth_part(nodes), _DEGREE)
    return np.polynomial.chebyshev.cheb2poly(series)[::-1].tolist()


@lanewise
def _mass_above(x: Traced) -> Traced:
    size = xp.minimum(xp.maximum(x, -x), _FARTHEST + 1)
    t = _KNEE / (size + _KNEE)
    s = (t - _LEAST) * (2 / (1 - _LEAST)) - 1.0
    first, *rest = _coefficients()
    series = x.like(first)
    for coefficient in rest:
        series = series * s + coefficient
    tail = series * t * xp.exp(size * size * -0.5)
    return xp.where(x < 0.0, 1.0 - tail, tail)


@entry
def _add_boxes(
    low: Jit, high: Jit, centres: Jit, sharpness: Jit, shares: Jit, out: Jit, first: int, last: int
) -> None:
    dim, padded = centres.shape
    x, inverse, weights = pointer(centres, 0), pointer(sharpness, 0), pointer(shares, 0)
    for block in range(first, last):
        for box in range(len(low)):
            total = spread(x, 0)
            for j in range(block * _BLOCK, min((block + 1) * _BLOCK, padded), lane_count(x)):
                mass = load(weights, j)
                for d in range(dim):
                    if low[box, d] == -math.inf and high[box, d] == math.inf:
                        continue
                    at, unit = load(x, d * padded + j), load(inverse, d * padded + j)
                    below, above = (low[box, d] - at) * unit, (high[box, d] - at) * unit
                    # By symmetry the interval may as well lean upwards, where tails keep their digits.
                    part = _mass_above(maximum(below, 0.0 - above))
                    if math.isfinite(high[box, d] - low[box, d]):
                        part = maximum(part - _mass_above(maximum(above, 0.0 - below)), 0.0)
                    mass *= part
                total += mass
            out[box] += lane_sum(total)


def box_sums(low: Tensor, high: Tensor, centres: Tensor, widths: Tensor, shares: Tensor) -> Tensor:
    """(M,) for boxes (M, D): sums over the kernels (N, D) of their ``shares`` times their mass."""
    count, dim = centres.shape
    packed = np.zeros((2 * dim + 1, count + -count % (LANE_BYTES // 8)))
    packed[:dim, :count], packed[-1, :count] = centres.numpy(force=True).T, as_array(shares)
    packed[dim:-1, count:] = 1
    np.reciprocal(widths.numpy(force=True).T, out=packed[dim:-1, :count])
    inputs = as_array(low), as_array(high), packed[:dim], packed[dim:-1], packed[-1]
    sums: dict[int, np.ndarray] = {}

    def run(first: int, last: int) -> None:
        sums[first] = np.zeros(len(low))
        _add_boxes(*inputs, sums[first], first, last)

    run_in_chunks(run, -(-count // _BLOCK), len(low) * count * dim * 2e-9)
    total = torch.from_numpy(functools.reduce(np.add, (sums[first] for first in sorted(sums))))
    return total.masked_fill_((low.isnan() | high.isnan()).any(1), math.nan)


def rehearse(dtype: torch.dtype) -> None:
    one = torch.ones(1, 1, dtype=torch.float64)
    box_sums(one, one, one, one, one[0])
