"""Medians that every device will compute."""

import torch
from torch import Tensor


def median_along(values: Tensor, axis: int, keepdim: bool = False) -> Tensor:
    """``values.median(axis).values``, which CUDA refuses under deterministic algorithms."""
    if values.is_cpu:
        return values.median(axis, keepdim).values
    middle = values.sort(dim=axis).values.narrow(axis, (values.shape[axis] - 1) // 2, 1)
    middle = torch.where(values.isnan().any(axis, keepdim=True), torch.nan, middle)
    return middle if keepdim else middle.squeeze(axis)
