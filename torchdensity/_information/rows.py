"""A sample as the caller gave it: points, with any weights and mask."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchdensity._information.evidence import is_readable, may_hold
from torchdensity._information.sample import Sample
from torchdensity._runtime.arguments import per_point, point_set
from torchdensity._runtime.masks import masked_weights, read_mask, without_padding
from torchdensity._runtime.tensors import all_finite, check_weights


class Rows(NamedTuple):
    points: Tensor  # (..., N, D); a masked row is a copy of a real one, and gets no gradient
    weights: Tensor | None  # (..., N); zero in masked rows

    @staticmethod
    def read(points: Tensor, weights: Any, mask: Any, prefix: str = "") -> "Rows":
        if points.shape[-2] < 2:
            raise ValueError(f"a sample needs at least two rows, got {points.shape[-2]}")
        real = read_mask(mask, points, f"{prefix}mask")
        given = per_point(weights, f"{prefix}weights", points)
        shares = masked_weights(given, real, points.dtype)
        if given is not None and shares is not None and is_readable(shares) and all_finite(shares):
            check_weights(shares.detach(), f"{prefix}weights", allow_all_zero=real is not None)
        return Rows(without_padding(points, real), shares)

    def expanded(self, shape: tuple[int, ...]) -> "Rows":
        weights = None if self.weights is None else self.weights.expand(*shape, -1)
        return Rows(self.points.expand(*shape, -1, -1), weights)


def batch_shape(samples: Sequence[Rows]) -> tuple[int, ...]:
    shapes = [rows.weights.shape[:-1] for rows in samples if rows.weights is not None]
    return _broadcast([*(rows.points.shape[:-2] for rows in samples), *shapes])


def side_by_side(x: Any, y: Any) -> tuple[Tensor, int]:
    """Paired rows as one set of points, and how many of its columns are those of ``x``."""
    given = [side for side in (x, y) if isinstance(side, Tensor)]
    if len({side.device for side in given}) > 1:
        raise ValueError(f"x is on {x.device} but y on {y.device}; move one")
    device = given[0].device if given else None
    sides = point_set(x, "x", device), point_set(y, "y", device)
    if sides[0].shape[-2] != sides[1].shape[-2]:
        raise ValueError(
            "x and y must pair up row by row, "
            f"got shapes {tuple(sides[0].shape)} and {tuple(sides[1].shape)}"
        )
    shape = _broadcast([side.shape[:-2] for side in sides])
    return torch.cat([side.expand(*shape, -1, -1) for side in sides], -1), sides[0].shape[-1]


def _fault(rows: Rows) -> Tensor | None:
    """(...): NaN for a sample that holds a bad number, and else 0; None if none is known to."""
    points, weights = rows
    if is_readable(points) and all_finite(points) and (weights is None or all_finite(weights)):
        return None
    fault = (points.detach() * 0).sum((-2, -1))
    return fault if weights is None else fault + (weights.detach().sqrt() * 0).sum(-1)


def _usable(rows: Rows, shape: tuple[int, ...], faulty: bool) -> tuple[Sample, Tensor | None]:
    """With one batch axis and finite values; also which samples lack two rows of any weight."""
    points, weights = rows.expanded(shape)
    count, dim = points.shape[-2:]
    if faulty:
        points = points.nan_to_num(0.0, 0.0, 0.0)
    points = points.reshape(-1, count, dim)
    if weights is None:
        return Sample.of(points, None), None
    weights = weights.nan_to_num(0.0, 0.0, 0.0).reshape(-1, count)
    short = (weights > 0).sum(1, keepdim=True) < 2
    return Sample.of(points, torch.where(short, 1.0, weights)), short.reshape(shape)


def apply(method: Callable[..., Tensor], *samples: Rows) -> Tensor:
    """``method`` of the samples, with the batch axes and the float type of their points.

    A bad number gives NaN for its sample, and for that sample's gradients.
    """
    like = samples[0].points
    shape = batch_shape(samples)
    if 0 in shape:
        return sum((rows.points.sum((-2, -1)) for rows in samples), like.new_zeros(shape))
    faults = [_fault(rows) for rows in samples]
    usable = [
        _usable(r, shape, fault is not None) for r, fault in zip(samples, faults, strict=True)
    ]
    result = method(*(sample for sample, _ in usable)).reshape(shape).to(like.dtype)
    for _, short in usable:
        if short is not None and may_hold(short):
            result = torch.where(short, math.nan, result)
    known = [fault for fault in faults if fault is not None]
    # Counts alone have no gradient, but a loss must still belong to the graph.
    if known or (not result.requires_grad and any(rows.points.requires_grad for rows in samples)):
        fault = sum(known, like.new_zeros(()))[..., None, None]
        result = sum(((rows.points * fault).sum((-2, -1)) for rows in samples), result)
    return result


def _broadcast(shapes: list[tuple[int, ...]]) -> tuple[int, ...]:
    # torch.broadcast_shapes imports SymPy, which takes half a second.
    if torch.compiler.is_compiling():
        return tuple(torch.broadcast_shapes(*shapes))
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        named = " and ".join(str(tuple(shape)) for shape in shapes if shape)
        raise ValueError(f"batch axes {named} do not broadcast") from None
