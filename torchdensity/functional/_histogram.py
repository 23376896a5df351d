"""Histograms with gradients."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from torchdensity._runtime.arguments import Batch, per_point, point_set
from torchdensity._runtime.masks import masked_weights, read_mask, without_padding
from torchdensity._runtime.tables import labels_of, per_column
from torchdensity._runtime.tensors import as_float_tensor, check_weights, widest_float
from torchdensity._runtime.upstream import is_transformed
from torchdensity.binning.axes import all_edges
from torchdensity.binning.layout import fixed_axes

MAX_SOFT_CELLS = 2**28
_VALUES_AT_ONCE = 2**22


def _linear(points: Tensor, weights: Tensor, edges: list[Tensor]) -> Tensor:
    """Each point shared between the two nearest bin centres of every axis."""
    shares = weights[..., None]
    cells = torch.zeros_like(shares, dtype=torch.int64)
    for values, axis in zip(points.unbind(-1), edges, strict=True):
        centres = axis[:-1].lerp(axis[1:], 0.5)
        if len(centres) == 1:
            shares = shares * (1 + 0 * values.clamp(-1, 1))[..., None]  # Keeps the graph, and NaN.
            continue
        left = torch.bucketize(values.detach().contiguous(), centres[1:-1], right=True)
        right_share = ((values - centres[left]) / centres.diff()[left]).clamp(0, 1)[..., None]
        shares = torch.cat([shares * (1 - right_share), shares * right_share], -1)
        cells = cells * len(centres) + left[..., None]
        cells = torch.cat([cells, cells + 1], -1)
    totals = shares.new_zeros(len(points), math.prod([len(axis) - 1 for axis in edges]))
    return totals.scatter_add(1, cells.flatten(1), shares.flatten(1))


def _normal_masses(values: Tensor, edges: Tensor, bandwidth: Tensor) -> Tensor:
    """(B, N, bins); the end bins reach to infinity."""
    z = (edges[1:-1] - values[..., None]) / bandwidth
    above = (z > 0).to(z.dtype)
    # The distribution function is above + tail. Differencing each apart keeps both tails' digits.
    sign, pad = 1 - 2 * above, torch.nn.functional.pad
    tail = sign * torch.erfc(-sign * z * math.sqrt(0.5)) / 2
    return pad(pad(above, (1, 0)), (0, 1), value=1).diff() + pad(tail, (1, 1)).diff()


def _gaussian(points: Tensor, weights: Tensor, edges: list[Tensor], bandwidth: Tensor) -> Tensor:
    """Each point spread as a normal distribution, and integrated over the bins."""
    *leading, last = map(_normal_masses, points.unbind(-1), edges, bandwidth.unbind())
    shares = weights[..., None]
    for masses in leading:
        shares = (shares[..., None] * masses[..., None, :]).flatten(2)
    return (shares.mT @ last).flatten(1)


def _read_bandwidth(bandwidth: Any, points: Tensor, checking: bool) -> Tensor:
    dim = points.shape[-1]
    wide = widest_float(points.device)
    if isinstance(bandwidth, float | int):
        if not 0 < bandwidth < math.inf:
            raise ValueError(f"bandwidth must be positive and finite, got {bandwidth}")
        value = points.new_full((), bandwidth, dtype=wide)
    else:
        value = as_float_tensor(bandwidth, "bandwidth", points.device).to(wide)
    if value.shape not in ((), (dim,)):
        raise ValueError(f"bandwidth must be a number or ({dim},), got shape {tuple(value.shape)}")
    if checking and value.is_cpu and not ((value > 0) & (value < math.inf)).all():
        raise ValueError(f"bandwidth must be positive and finite, got {value.tolist()}")
    return value.expand(dim)


def soft_histogram(
    data: Any,
    bins: Any,
    range: Any = None,
    weights: Any = None,
    *,
    bandwidth: Any = None,
    mask: Any = None,
) -> Tensor:
    """Counts that are differentiable in the data, the weights and the bandwidth.

    Each point shares its weight among nearby bins, and the end bins take whatever lies beyond
    them, so the counts always add up to N, or to the total weight.

    Args:
        data: (..., N, D). NaN makes NaN counts in its batch element.
        bins: a number of equal bins or increasing edges, or one of these for each axis.
        range: (low, high), or that for each axis; None for an axis with edges.
        weights: (..., N), non-negative. One that is not finite makes counts that are not.
        bandwidth: None shares a point linearly between the nearest bin centres. A number or (D,),
            in data units, spreads it as a Gaussian, which is smooth everywhere.
        mask: (..., N), True for the real rows of a padded batch. The others may hold anything.

    Returns:
        (..., B_1, ..., B_D) counts.

    >>> soft_histogram(torch.tensor([[0.0], [1.25], [3.0]]), 3, (0, 3))
    tensor([1.2500, 0.7500, 1.0000])
    """
    if (labels := labels_of(data)) is not None:
        bins, range = per_column(bins, labels, "bins"), per_column(range, labels, "range")
        bandwidth = per_column(bandwidth, labels, "bandwidth")
    data = point_set(data, "data")
    real, (count, dim) = read_mask(mask, data), data.shape[-2:]
    weights = masked_weights(per_point(weights, "weights", data), real, data.dtype)
    data, eager = without_padding(data, real), not is_transformed()
    if weights is None:
        weights = data.new_ones(count)
    elif eager and weights.is_cpu and (weights < 0).any():
        check_weights(weights, "weights", allow_all_zero=True)
    axes, batch = fixed_axes(bins, range, dim), Batch(data, (weights, 1))
    shape, size = [axis.count for axis in axes], math.prod(batch.shape)
    if max(size, 1) * math.prod(shape) > MAX_SOFT_CELLS:
        raise ValueError(
            f"bins: the result would have more than {MAX_SOFT_CELLS:,} cells; use fewer bins or "
            "a smaller batch, or HistogramDensity, which stores only occupied cells"
        )
    edges = [all_edges(axis, data.device) for axis in axes]
    extra = [] if bandwidth is None else [_read_bandwidth(bandwidth, data, eager)]
    per_row = math.prod(shape[:-1]) + sum(shape) if extra else 2 ** (dim - shape.count(1))

    def spread(points: Tensor, amounts: Tensor, *width: Tensor) -> Tensor:
        # In float64, where sums do not saturate, and neither autocast nor TF32 applies.
        points, amounts = points.to(edges[0].dtype), amounts.to(edges[0].dtype)
        return (
            _gaussian(points, amounts, edges, *width) if width else _linear(points, amounts, edges)
        )

    rows = max(1, max(_VALUES_AT_ONCE // max(size, 1), math.prod(shape)) // per_row)
    chunks = zip(
        data.expand(*batch.shape, count, dim).reshape(size, count, dim).split(rows, 1),
        weights.expand(*batch.shape, count).reshape(size, count).split(rows, 1),
        strict=True,
    )
    # Autograd would keep every chunk's shares; the backward pass computes them again instead.
    recompute = eager and rows < count and torch.is_grad_enabled()
    totals = sum(
        checkpoint(spread, *chunk, *extra, use_reentrant=False, preserve_rng_state=False)
        if recompute
        else spread(*chunk, *extra)
        for chunk in chunks
    )
    dtype = torch.promote_types(data.dtype, weights.dtype)
    return torch.as_tensor(totals, device=data.device).to(dtype).reshape(*batch.shape, *shape)
