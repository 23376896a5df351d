"""Spreading onto a lattice, smoothing it and gathering from it, in plain torch."""

import math
from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.lattice.design import FAINTEST, Array
from torchdensity._engine.lattice.lattice import Placement
from torchdensity._engine.problem import Cloud
from torchdensity._runtime.tensors import large_empty, uploaded

COMPILED = False


def extent(points: Cloud) -> Array:
    return torch.stack(tuple(points.coords[0].aminmax(dim=0))).cpu().double().numpy()


def _windows(
    place: Placement, cloud: Cloud, decays: Tensor | None = None
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor, Tensor]]:
    """By chunks: rows; which lie outside (n, 1); their windows' flat nodes (n, width^D); and the
    offsets and weights (n, D, width)."""
    dim, width = len(place.shape), place.width
    strides = np.array([math.prod(place.shape[d + 1 :]) for d in range(dim)])
    within = strides @ np.indices([width] * dim).reshape(dim, -1)
    # Rounding a position down after this shift gives its window's first node.
    lead = 1 - width / 2
    parts = [
        *place[:2],
        place.shift + lead,
        *(place.box + lead),
        strides,
        np.arange(width) + lead,
        within,
    ]
    packed = uploaded(np.concatenate(parts, dtype=np.float64), cloud.coords.device)
    origin, scale, shift, low, high, steps, taps, nodes = packed.split([len(p) for p in parts])
    size = 1 + (2**19 if packed.is_cpu else 2**25) // len(within)
    for start in range(0, cloud.coords.shape[1], size):
        rows = slice(start, start + size)
        at = cloud.coords[0, rows] - origin
        at = torch.addcmul(
            shift, at if cloud.residual is None else at + cloud.residual[0, rows], scale
        )
        held = at.clamp(low, high)
        first = held.floor()
        offsets = (first - held)[..., None] + taps
        decay = place.decay if decays is None else decays[rows, None, None]
        flat = torch.addmm(nodes, first, steps[:, None].expand(-1, len(within))).long()
        yield (
            rows,
            (held != at).any(1, keepdim=True),
            flat,
            offsets,
            (offsets.square() * -decay).exp_(),
        )


def spread(
    place: Placement, points: Cloud, weights: Tensor | None, decays: Tensor | None
) -> Tensor:
    """``decays`` gives each point a window of its own."""
    values = points.coords.new_zeros(place.shape, dtype=torch.float64)
    for rows, outside, nodes, _, window in _windows(place, points, decays):
        product = window[:, 0].masked_fill_(outside, 0.0)
        product = product if weights is None else product * weights[rows, None]
        for d in range(1, window.shape[1]):
            product = (product[..., None] * window[:, d, None]).flatten(1)
        values.view(-1).index_add_(0, nodes.flatten(), product.flatten())
    return values


def _convolved(values: Tensor, taps: Array) -> Tensor:
    """Along every axis, as products with one banded block. On a device, launches cost more than zeros."""
    radius, side = len(taps) // 2, 32 if values.is_cpu or values.ndim == 1 else 512
    padded_taps = np.pad(taps, side - 1)
    rows = np.lib.stride_tricks.sliding_window_view(padded_taps, side + 2 * radius)[::-1]
    band = uploaded(rows.copy(), values.device)
    if values.ndim == 1:
        padded = torch.nn.functional.pad(values, (radius, radius + -len(values) % side))
        return (padded.unfold(0, band.shape[1], side) @ band.T).flatten()[: len(values)]
    spare = large_empty(values, *values.shape)
    for _ in range(values.ndim):
        # Each pass smooths the last axis and writes it first; BLAS is slow the other way round.
        size, source = values.shape[-1], values.flatten(0, -2)
        target = spare.view(size, -1)
        for start in range(0, size, side):
            stop = min(start + side, size)
            low, high = max(start - radius, 0), min(stop + radius, size)
            block = band[: stop - start, low - start + radius : high - start + radius]
            torch.mm(block, source[:, low:high].T, out=target[start:stop])
        values, spare = target.view(size, *values.shape[:-1]), values
    return values


def smooth(values: Tensor, taps: Array) -> Tensor:
    """Convolve along every axis; ``values`` is overwritten."""
    return torch.threshold_(_convolved(values, taps), FAINTEST, 0.0).contiguous()


def gather(
    place: Placement, values: Tensor, queries: Cloud, moments: bool, onto: Tensor | None
) -> Tensor:
    dim = values.ndim
    out = values.new_empty(queries.coords.shape[1], 1 + 2 * dim * moments)
    for rows, outside, nodes, offsets, window in _windows(place, queries):
        terms = values.take(nodes).unflatten(1, (place.width,) * dim)
        for d in range(dim):
            terms *= window[:, d].reshape(-1, *[1] * d, place.width, *[1] * (dim - 1 - d))
        torch.sum(terms.flatten(1), 1, out=out[rows, 0])
        for d in range(dim if moments else 0):
            along = terms.movedim(d + 1, 1).reshape(len(terms), place.width, -1).sum(2)
            slopes = offsets[:, d] * place.slope
            out[rows, 1 + d] = (along * slopes).sum(1)
            out[rows, 1 + dim + d] = (along * (slopes.square() + place.curvature)).sum(1)
        out[rows].masked_fill_(outside, math.nan if onto is None else 0.0)
    return out if onto is None else onto.add_(out)
