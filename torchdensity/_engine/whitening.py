"""Applying a matrix bandwidth to coordinates without losing the digits that differences need."""

import math

import torch
from torch import Tensor


def _leading_part(values: Tensor, bits: int) -> Tensor:
    """Each row rounded to ``bits`` bits of its largest entry."""
    largest = values.abs().amax(-1, keepdim=True).clamp_min(torch.finfo(values.dtype).tiny ** 0.5)
    step = torch.exp2(largest.log2().ceil() - bits)
    return (values / step).round() * step


def whiten_exactly(coords: Tensor, matrix: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """``coords @ matrix.mT`` as a rounded value and its residual.

    The leading bits of both factors multiply and add without any rounding; the rest is so small
    that its rounding does not matter.
    """
    bits = (round(-math.log2(torch.finfo(matrix.dtype).eps)) - matrix.shape[-1].bit_length()) // 2
    units = torch.exp2(matrix.abs().amax(1, keepdim=True).log2().round())
    coords, matrix = coords * units, matrix / units
    leading_coords, leading_matrix = _leading_part(coords, bits), _leading_part(matrix, bits)
    exact = leading_coords @ leading_matrix.mT
    rest = leading_coords @ (matrix - leading_matrix).mT + (coords - leading_coords) @ matrix.mT
    rounded = (exact + rest).to(dtype)
    return rounded, (exact - rounded + rest).to(dtype)


class Whitener:
    """Maps points to the space where the bandwidth is 1; ``matrix`` is (B, D, D), in a wide type."""

    def __init__(self, matrix: Tensor, data: Tensor, safe_range: float) -> None:
        self.matrix = matrix
        self.centre = data.detach().mean(1, keepdim=True, dtype=matrix.dtype)
        with torch.no_grad():
            self.range = float(self._centred(data).norm(dim=2).max())
        self.keeps_residuals = not self.range < safe_range

    def _centred(self, coords: Tensor) -> Tensor:
        return (coords - self.centre) @ self.matrix.mT

    def __call__(self, coords: Tensor) -> tuple[Tensor, Tensor | None]:
        if self.keeps_residuals:
            return whiten_exactly(coords, self.matrix, coords.dtype)
        return self._centred(coords).to(coords.dtype), None
