"""Spreading onto a lattice, smoothing it and gathering from it, in plain torch."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchdensity._engine.lattice.design import FAINTEST, Array
from torchdensity._engine.lattice.lattice import Placement
from torchdensity._engine.problem import Cloud
from torchdensity._runtime.tensors import large_empty

COMPILED = False
_BLOCK = 32


def extent(points: Cloud) -> Array:
    return torch.stack(tuple(points.coords[0].aminmax(dim=0))).cpu().double().numpy()


def _windows(
    place: Placement, cloud: Cloud, decays: Tensor | None = None
) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """By chunks: rows, their windows' flat nodes (n, width^D), and offsets and weights (n, D, width)."""
    device, dim = cloud.coords.device, len(place.shape)
    origin, scale, shift, box = (torch.from_numpy(v).to(device) for v in place[:4])
    strides = torch.tensor([math.prod(place.shape[d + 1 :]) for d in range(dim)], device=device)
    taps = torch.arange(place.width, device=device)
    within = (torch.cartesian_prod(*[taps] * dim).reshape(-1, dim) * strides).sum(1)
    step = 1 + (2**19 if device.type == "cpu" else 2**25) // len(within)
    for start in range(0, cloud.coords.shape[1], step):
        rows = slice(start, start + step)
        at = cloud.coords[0, rows] - origin
        at = (at if cloud.residual is None else at + cloud.residual[0, rows]) * scale + shift
        inside = ((at >= box[0]) & (at <= box[1])).all(1, keepdim=True)
        at = torch.where(inside, at, box[0])
        first = (at + (1 - place.width / 2)).long()
        offsets = (first - at)[..., None] + taps
        decay = place.decay if decays is None else decays[rows, None, None]
        weights = (-decay * offsets.square()).exp() * inside[..., None]
        yield rows, (first * strides).sum(1, keepdim=True) + within, offsets, weights


def spread(
    place: Placement, points: Cloud, weights: Tensor | None, decays: Tensor | None
) -> Tensor:
    """``decays`` gives each point a window of its own."""
    values = points.coords.new_zeros(place.shape, dtype=torch.float64)
    for rows, nodes, _, window in _windows(place, points, decays):
        product = window[:, 0] if weights is None else window[:, 0] * weights[rows, None]
        for d in range(1, window.shape[1]):
            product = (product[..., None] * window[:, d, None]).flatten(1)
        values.view(-1).index_add_(0, nodes.flatten(), product.flatten())
    return values


def _convolved(values: Tensor, taps: Tensor) -> Tensor:
    """Along every axis, as products with one banded block."""
    radius = len(taps) // 2
    offsets = (
        torch.arange(_BLOCK + 2 * radius, device=taps.device)
        - torch.arange(_BLOCK, device=taps.device)[:, None]
    )
    band = torch.where(
        (offsets >= 0) & (offsets < len(taps)), taps[offsets.clamp(0, len(taps) - 1)], 0.0
    )
    if values.ndim == 1:
        padded = torch.nn.functional.pad(values, (radius, radius + -len(values) % _BLOCK))
        return (padded.unfold(0, band.shape[1], _BLOCK) @ band.T).flatten()[: len(values)]
    spare = large_empty(values, *values.shape)
    for _ in range(values.ndim):
        # Each pass smooths the last axis and writes it first; BLAS is slow the other way round.
        size, source = values.shape[-1], values.flatten(0, -2)
        target = spare.view(size, -1)
        for start in range(0, size, _BLOCK):
            stop = min(start + _BLOCK, size)
            low, high = max(start - radius, 0), min(stop + radius, size)
            block = band[: stop - start, low - start + radius : high - start + radius]
            torch.mm(block, source[:, low:high].T, out=target[start:stop])
        values, spare = target.view(size, *values.shape[:-1]), values
    return values


def smooth(values: Tensor, taps: Array) -> Tensor:
    """Convolve along every axis; ``values`` is overwritten."""
    smoothed = _convolved(values, torch.from_numpy(taps).to(values.device))
    return torch.threshold_(smoothed, FAINTEST, 0.0).contiguous()


def gather(
    place: Placement, values: Tensor, queries: Cloud, moments: bool, onto: Tensor | None
) -> Tensor:
    dim = values.ndim
    out = values.new_empty(queries.coords.shape[1], 1 + 2 * dim * moments)
    for rows, nodes, offsets, window in _windows(place, queries):
        outside = window[:, 0, place.width // 2, None] == 0
        slopes, window = (offsets * place.slope).to(values.dtype), window.to(values.dtype)
        terms = values.take(nodes).unflatten(1, (place.width,) * dim)
        for d in range(dim):
            terms *= window[:, d].reshape(-1, *[1] * d, place.width, *[1] * (dim - 1 - d))
        out[rows, 0] = terms.flatten(1).sum(1)
        for d in range(dim if moments else 0):
            along = terms.movedim(d + 1, 1).reshape(len(terms), place.width, -1).sum(2)
            out[rows, 1 + d] = (along * slopes[:, d]).sum(1)
            out[rows, 1 + dim + d] = (along * (slopes[:, d].square() + place.curvature)).sum(1)
        if onto is None:
            out[rows].masked_fill_(outside, math.nan)
    return out if onto is None else onto.add_(out)
