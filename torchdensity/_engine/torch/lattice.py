"""Spreading onto a lattice and gathering from it, in plain torch."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchdensity._engine.lattice.design import Array
from torchdensity._engine.lattice.lattice import Placement
from torchdensity._engine.problem import Cloud


def extent(points: Cloud) -> Array:
    return torch.stack(tuple(points.coords[0].aminmax(dim=0))).cpu().double().numpy()


def _windows(place: Placement, cloud: Cloud) -> Iterator[tuple[slice, Tensor, Tensor, Tensor]]:
    """By chunks: rows, their windows' flat nodes (n, width^D), and offsets and weights (n, D, width)."""
    device, dim = cloud.coords.device, len(place.shape)
    origin, scale, shift, box = (torch.from_numpy(v).to(device) for v in place[:4])
    strides = torch.tensor([math.prod(place.shape[d + 1 :]) for d in range(dim)], device=device)
    taps = torch.arange(place.width, device=device)
    within = (torch.cartesian_prod(*[taps] * dim).reshape(-1, dim) * strides).sum(1)
    step = (2**19 if device.type == "cpu" else 2**25) // len(within)
    for start in range(0, cloud.coords.shape[1], step):
        rows = slice(start, start + step)
        at = cloud.coords[0, rows] - origin
        at = (at if cloud.residual is None else at + cloud.residual[0, rows]) * scale + shift
        inside = ((at >= box[0]) & (at <= box[1])).all(1, keepdim=True)
        at = torch.where(inside, at, box[0])
        first = (at + (1 - place.width / 2)).long()
        offsets = (first - at)[..., None] + taps
        weights = (-place.decay * offsets.square()).exp() * inside[..., None]
        yield rows, (first * strides).sum(1, keepdim=True) + within, offsets, weights


def spread(place: Placement, points: Cloud, weights: Tensor | None) -> Tensor:
    values = points.coords.new_zeros(place.shape, dtype=torch.float64)
    for rows, nodes, _, window in _windows(place, points):
        product = window[:, 0] if weights is None else window[:, 0] * weights[rows, None]
        for d in range(1, window.shape[1]):
            product = (product[..., None] * window[:, d, None]).flatten(1)
        values.view(-1).index_add_(0, nodes.flatten(), product.flatten())
    return values


def gather(place: Placement, values: Tensor, queries: Cloud, moments: bool) -> Tensor:
    dim = values.ndim
    out = values.new_empty(queries.coords.shape[1], 1 + 2 * dim * moments)
    for rows, nodes, offsets, window in _windows(place, queries):
        slopes, window = (offsets * place.slope).to(values.dtype), window.to(values.dtype)
        terms = values.take(nodes).unflatten(1, (place.width,) * dim)
        for d in range(dim):
            terms *= window[:, d].reshape(-1, *[1] * d, place.width, *[1] * (dim - 1 - d))
        out[rows, 0] = terms.flatten(1).sum(1)
        for d in range(dim if moments else 0):
            along = terms.movedim(d + 1, 1).reshape(len(terms), place.width, -1).sum(2)
            out[rows, 1 + d] = (along * slopes[:, d]).sum(1)
            out[rows, 1 + dim + d] = (along * (slopes[:, d].square() + place.curvature)).sum(1)
    return out
