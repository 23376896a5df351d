"""Reading the arguments that the functional forms and the estimators share."""

import math
import numbers
from typing import Any

import torch
from torch import Tensor

from torchdensity._runtime.tensors import as_float_tensor, check_size

_TIGHTEST_RTOL = 1e-13


def check_rtol(rtol: Any) -> None:
    if rtol is not None and not (isinstance(rtol, numbers.Real) and _TIGHTEST_RTOL <= rtol < 1):  # type: ignore[operator]
        raise ValueError(
            f"rtol must be None or a number from {_TIGHTEST_RTOL:g} to below 1, got {rtol!r}"
        )


def check_choice(value: Any, choices: tuple[Any, ...], name: str) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_count(value: Any, name: str, least: int = 1) -> int:
    if isinstance(value, bool) or not isinstance(value, int | numbers.Integral):
        raise TypeError(f"{name} must be a whole number, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def point_sets(
    query: Any, data: Any, names: tuple[str, str] = ("query", "data")
) -> tuple[Tensor, Tensor]:
    """Two sets of points (..., N, D), on one device and in one float type."""
    device = next((x.device for x in (data, query) if isinstance(x, Tensor)), None)
    if isinstance(query, Tensor) and query.device != device:
        raise ValueError(f"{names[0]} is on {query.device} but {names[1]} on {device}; move one")
    query, data = as_float_tensor(query, names[0], device), as_float_tensor(data, names[1], device)
    for name, points in zip(names, (query, data), strict=True):
        if points.ndim < 2:
            raise ValueError(
                f"{name} must have shape (..., N, D), got {tuple(points.shape)}; "
                f"for one dimension pass {name}[..., None]"
            )
        check_size(points.shape[-2], points.shape[-1], name)
    if query.shape[-1] != data.shape[-1]:
        raise ValueError(
            f"{names[0]} has {query.shape[-1]} features but {names[1]} has {data.shape[-1]}"
        )
    if data.shape[-2] == 0:
        raise ValueError(f"{names[1]} is empty; it needs at least one row")
    if query.dtype != data.dtype:
        return query.double(), data.double()
    return query, data


def per_point(values: Any, name: str, data: Tensor) -> Tensor | None:
    """One number for each row of ``data``, as (..., N)."""
    if values is None:
        return None
    tensor = as_float_tensor(values, name, data.device)
    if tensor.shape[-1:] != data.shape[-2:-1]:
        raise ValueError(
            f"{name} must have one value for each of the {data.shape[-2]} rows, "
            f"got shape {tuple(tensor.shape)}"
        )
    return tensor.double() if data.dtype == torch.float64 else tensor


def row_indices(indices: Any, count: int, name: str, device: torch.device) -> Tensor:
    """Row numbers as in indexing: negative ones count from the end."""
    tensor = torch.as_tensor(indices, device=device)
    if tensor.numel() and (tensor.is_floating_point() or tensor.dtype == torch.bool):
        raise TypeError(f"{name} must hold row numbers, got dtype {tensor.dtype}")
    try:
        return torch.arange(count, device=device)[tensor.long().reshape(-1)].reshape(tensor.shape)
    except IndexError:
        raise ValueError(
            f"{name} holds a row number outside the {count} rows of the data"
        ) from None


class Batch:
    """Folds broadcast batch axes into the engine's single one, and unfolds its results.

    When only the queries have batch axes, they all meet the same data as one long list.
    """

    def __init__(self, query: Tensor, *others: tuple[Tensor | None, int]) -> None:
        shapes = [x.shape[: x.ndim - axes] for x, axes in others if x is not None]
        self.rows = query.shape[-2]
        self.shared = all(size == 1 for shape in shapes for size in shape)
        # torch.broadcast_shapes imports SymPy, which takes half a second.
        self.shape = tuple(query.shape[:-2])
        for shape in shapes:
            extra = len(shape) - len(self.shape)
            left, right = (1,) * extra + self.shape, (1,) * -extra + tuple(shape)
            if any(a != b and a != 1 and b != 1 for a, b in zip(left, right, strict=True)):
                raise ValueError(f"batch axes {self.shape} and {tuple(shape)} do not broadcast")
            self.shape = tuple(b if a == 1 else a for a, b in zip(left, right, strict=True))

    def fold(self, values: Tensor, axes: int) -> Tensor:
        """For what belongs to the data; ``axes`` trailing axes are kept."""
        tail = values.shape[values.ndim - axes :]
        if self.shared:
            return values.reshape(1, *tail)
        return values.expand(*self.shape, *tail).reshape(math.prod(self.shape), *tail)

    def fold_optional(self, values: Tensor | None) -> Tensor | None:
        return None if values is None else self.fold(values, 1)

    def fold_queries(self, values: Tensor, axes: int) -> Tensor:
        """For (..., M, ...) with ``axes`` axes after M."""
        tail, size = values.shape[values.ndim - axes :], math.prod(self.shape)
        lead = (1, size * self.rows) if self.shared else (size, self.rows)
        if self.shape:
            values = values.expand(*self.shape, self.rows, *tail)
        return values.reshape(*lead, *tail)

    def unfold(self, result: Tensor) -> Tensor:
        return result.reshape(*self.shape, self.rows, *result.shape[2:])


def query_rows(exclude: Any, query: Tensor, data: Tensor, batch: Batch) -> Tensor | None:
    """A functional form's ``exclude`` argument, folded like the queries."""
    if exclude is None:
        return None
    rows = row_indices(exclude, data.shape[-2], "exclude", data.device)
    if rows.shape[-1:] != query.shape[-2:-1]:
        raise ValueError(f"exclude must name one row for each query, got shape {tuple(rows.shape)}")
    return batch.fold_queries(rows, 0)
