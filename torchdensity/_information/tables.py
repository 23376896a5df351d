"""Numbers that follow only a sample's size, and so are made once."""

import functools
from collections.abc import Callable
from typing import TypeVar

import torch
from torch import Tensor

from torchdensity._runtime.tensors import widest_float
from torchdensity._runtime.upstream import in_trace, is_transformed

_Table = TypeVar("_Table")
_LARGEST_KEPT = 2**19
_BITS = 31


def tabulated(
    make: Callable[[int, int, torch.device], _Table],
) -> Callable[[int, int, torch.device], _Table]:
    """Keeps the last few small results of ``make(columns, rows, device)``."""

    @functools.lru_cache(maxsize=8)
    def kept(columns: int, rows: int, device: torch.device) -> _Table:
        with torch.inference_mode(False):
            return make(columns, rows, device)

    def table(columns: int, rows: int, device: torch.device) -> _Table:
        fresh = is_transformed() or in_trace() or columns * rows > _LARGEST_KEPT
        return make(columns, rows, device) if fresh else kept(columns, rows, device)

    return table


def _hashes(salts: Tensor, rows: int) -> Tensor:
    state = torch.arange(rows, device=salts.device)
    for odd in (0x2C1B3C6D, 0x297A2D39, 0x5BD1E995):
        state = ((state + (salts + 1) * 0x3779B1) % 2**_BITS * odd) % 2**_BITS
        state = state ^ (state >> 15)
    return state


@tabulated
def scrambled(columns: int, rows: int, device: torch.device) -> Tensor:
    """(columns, rows) whole numbers below 2^31 that look random, and differ along each column.

    They hash their own place, so a sample's result depends on neither a generator nor its padding.
    """
    return _hashes(torch.arange(1, columns + 1, device=device)[:, None], rows)


@tabulated
def uniform(columns: int, rows: int, device: torch.device) -> Tensor:
    """``scrambled``, brought strictly between 0 and 1."""
    return ((scrambled(columns, rows, device) >> 8).to(widest_float(device)) + 0.5) / 2 ** (
        _BITS - 8
    )


@tabulated
def normal(columns: int, rows: int, device: torch.device) -> Tensor:
    return torch.special.ndtri(uniform(2 * columns, rows, device)[columns:])


def shuffle_keys(rows: int, device: torch.device) -> Tensor:
    """(1, rows), unrelated to the columns of ``scrambled``."""
    return _hashes(torch.zeros(1, 1, dtype=torch.long, device=device), rows)


@tabulated
def shuffles(_: int, rows: int, device: torch.device) -> Tensor:
    return shuffle_keys(rows, device).argsort(1)
