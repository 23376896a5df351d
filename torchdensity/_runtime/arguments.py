"""Reading the arguments that the functional forms and the estimators share."""

import math
import numbers
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchdensity._runtime.arrays import plain_array, shape_of
from torchdensity._runtime.tables import as_table, by_label
from torchdensity._runtime.tensors import as_float_tensor, cast, check_size
from torchdensity._runtime.upstream import is_transformed

ARRAYS = (Tensor, np.ndarray)
_TIGHTEST_RTOL = 1e-13


def check_rtol(rtol: Any) -> float | None:
    """The tolerance to work to. Zero, scikit-learn's word for exact, is the default accuracy."""
    if rtol is None:
        return None
    if not (isinstance(rtol, numbers.Real) and (rtol == 0 or _TIGHTEST_RTOL <= float(rtol) < 1)):
        raise ValueError(
            f"rtol must be None, 0 or a number from {_TIGHTEST_RTOL:g} to below 1, got {rtol!r}"
        )
    return float(rtol) or None


def as_generator(
    generator: Any, device: torch.device, random_state: Any = None
) -> torch.Generator | None:
    """From torch's or NumPy's generator, or a seed, under either name; None is torch's own."""
    if generator is not None and random_state is not None:
        raise ValueError("generator and random_state both seed the draws; give one")
    source = random_state if generator is None else generator
    if source is None or isinstance(source, torch.Generator):
        return source
    if isinstance(source, np.random.Generator | np.random.RandomState):
        source = int.from_bytes(source.bytes(7))
    return torch.Generator(device).manual_seed(check_count(source, "random_state", least=0))


def check_choice(value: Any, choices: tuple[Any, ...], name: str) -> None:
    if not isinstance(value, str | None) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, got {value!r}")


def check_count(value: Any, name: str, least: int = 1) -> int:
    if type(value) is not int and (
        isinstance(value, bool) or not isinstance(value, numbers.Integral)
    ):
        raise TypeError(f"{name} must be a whole number, got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}, got {value}")
    return int(value)


def point_set(values: Any, name: str, device: torch.device | None = None) -> Tensor:
    """Points (..., N, D)."""
    if isinstance(values, ARRAYS):
        shape = values.shape
    else:
        values = as_table(values, name) or values
        shape = shape_of(values)
    if len(shape) > 1:
        check_size(shape[-2], shape[-1], name)
    points = as_float_tensor(values, name, device)
    if points.ndim < 2:
        raise ValueError(
            f"{name} must have shape (..., N, D), got {tuple(points.shape)}; "
            f"for one dimension pass {name}[..., None]"
        )
    return points


def point_sets(
    query: Any, data: Any, names: tuple[str, str] = ("query", "data")
) -> tuple[Tensor, Tensor]:
    """Two sets of points (..., N, D), on one device and in one float type; tables match by label."""
    device: torch.device | None
    if isinstance(data, Tensor):
        device = data.device
        if isinstance(query, Tensor) and query.device != device:
            raise ValueError(
                f"{names[0]} is on {query.device} but {names[1]} on {device}; move one"
            )
    else:
        device = query.device if isinstance(query, Tensor) else None
        if (table := as_table(data, names[1])) is not None:
            query, data = by_label(query, table.labels, names[0]), table
    query, data = point_set(query, names[0], device), point_set(data, names[1], device)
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


def _is_unreadable(indices: Any) -> bool:
    return isinstance(indices, Tensor) and (not indices.is_cpu or is_transformed())


def row_indices(indices: Any, count: int, name: str, device: torch.device) -> Tensor:
    """Row numbers as in indexing: negative ones count from the end.

    One out of range is an error if the host can see it. Otherwise it wraps around, lest it end the
    device's context, and the caller passes its result through :func:`nan_if_no_such_row`.
    """
    if type(indices) is int and -count <= indices < count:
        return torch.full((), indices % count, device=device)
    # The compiler cannot follow NumPy's checks, but it can follow these.
    compiled = torch.compiler.is_dynamo_compiling() and isinstance(indices, list | tuple | range)
    if compiled and all(type(row) is int and -count <= row < count for row in indices):
        indices = torch.tensor(list(indices), dtype=torch.long, device=device)
    if not _is_unreadable(indices):
        array = (
            indices.numpy(force=True) if isinstance(indices, Tensor) else plain_array(indices, name)
        )
        if array.size and array.dtype.kind not in "iu":
            raise TypeError(f"{name} must hold row numbers, got dtype {array.dtype}")
        if array.size and not -count <= int(array.min()) <= int(array.max()) < count:
            raise ValueError(f"{name} holds a row number outside the {count} rows of the data")
        return torch.from_numpy(np.asarray(array.astype(np.int64) % max(count, 1))).to(device)
    if indices.numel() and (indices.is_floating_point() or indices.dtype == torch.bool):
        raise TypeError(f"{name} must hold row numbers, got dtype {indices.dtype}")
    return cast(indices, torch.long).remainder(count).to(device)


def nan_if_no_such_row(result: Tensor, indices: Any, count: int, axes: int = 0) -> Tensor:
    """NaN wherever the user's ``indices`` (...) were out of range; ``result`` has ``axes`` more axes."""
    if not _is_unreadable(indices):
        return result
    rows = cast(indices, torch.long).to(result.device).reshape((*indices.shape, *(1,) * axes))
    return torch.where(rows.clamp(-count, count - 1) == rows, result, math.nan)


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
