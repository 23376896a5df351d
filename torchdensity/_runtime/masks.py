"""Masks for padded batches: True marks the real rows, and the others may hold anything."""

from typing import Any

import torch
from torch import Tensor

from torchdensity._runtime.arrays import plain_array
from torchdensity._runtime.upstream import is_transformed


def read_mask(mask: Any, points: Tensor, name: str = "mask") -> Tensor | None:
    """Booleans (..., N) for points (..., N, D). Zeros and ones will do; leading axes broadcast."""
    if mask is None:
        return None
    if not isinstance(mask, Tensor):
        mask = torch.tensor(plain_array(mask, name).copy(), device="cpu")
    if mask.shape[-1:] != points.shape[-2:-1]:
        raise ValueError(
            f"{name} must have one value for each of the {points.shape[-2]} rows, "
            f"got shape {tuple(mask.shape)}"
        )
    pairs = zip(mask.shape[::-1], points.shape[-2::-1], strict=False)
    if any(a != b and a != 1 and b != 1 for a, b in pairs):
        raise ValueError(
            f"{name} has shape {tuple(mask.shape)}, which does not broadcast with "
            f"the rows' {tuple(points.shape[:-1])}"
        )
    if mask.dtype != torch.bool:
        # Row numbers, or a mask that is added to logits, would mean something else.
        readable = mask.is_cpu and not is_transformed()
        if ((mask != 0) & (mask != 1)).any() if readable else mask.is_floating_point():
            raise TypeError(f"{name} must hold booleans, True for the real rows; got {mask.dtype}")
        mask = mask != 0
    return mask.to(points.device)


def without_padding(points: Tensor, mask: Tensor | None) -> Tensor:
    """(..., N, D) with the first real row in place of each masked one, which gets zero gradient.

    So the padding neither widens the points' extent nor brings in NaN. With no real row it is zeros.
    """
    if mask is None or points.shape[-2] == 0:
        return points
    real = mask[..., None]
    cleared = torch.where(real, points, 0.0)
    first = real.to(torch.uint8).argmax(-2, keepdim=True)
    first = first.expand(*cleared.shape[:-2], 1, cleared.shape[-1])
    return torch.where(real, cleared, cleared.detach().gather(-2, first))


def masked_weights(
    weights: Tensor | None, mask: Tensor | None, dtype: torch.dtype
) -> Tensor | None:
    """(..., N) weights that are zero on masked rows; ``dtype`` is theirs if none were given."""
    if mask is None:
        return weights
    return mask.to(dtype) if weights is None else torch.where(mask, weights, 0.0)


def fill_masked(values: Tensor, mask: Tensor | None, axes: int = 0, fill: float = 0) -> Tensor:
    """``fill`` in the masked rows of (..., N, ...) values that have ``axes`` axes after N."""
    if mask is None:
        return values
    return torch.where(mask.reshape(*mask.shape, *(1,) * axes), values, fill)
