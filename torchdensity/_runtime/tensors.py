"""Turning what users pass into tensors of a type we compute in, and checking their values."""

import functools
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.masked import MaskedTensor

from torchdensity._runtime.arrays import (
    NotNumbersError,
    as_numbers,
    complex_error,
    plain_array,
    shape_of,
)
from torchdensity._runtime.tables import as_table
from torchdensity._runtime.upstream import is_transformed

MAX_POINTS = 2**31 - 128
MAX_FEATURES = 2**16
_FLOATS = (torch.float32, torch.float64)
_NUMPY_FLOATS = (np.dtype(np.float64), np.dtype(np.float32))


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """``tensor.to(dtype)``, without its microseconds when there is nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def as_float_tensor(values: Any, name: str, device: torch.device | None = None) -> Tensor:
    """A float32 or float64 tensor, which may share memory with ``values``: never write to it.

    Every number that users pass comes through here. Whatever is missing or masked becomes NaN.
    """
    if type(values) is np.ndarray and values.dtype in _NUMPY_FLOATS and values.flags.carray:
        tensor = torch.from_numpy(values)
    elif isinstance(values, Tensor):
        tensor = values if type(values) is Tensor else _unmasked(values)
        if tensor.layout != torch.strided:
            raise NotNumbersError(f"{name} is sparse; convert it with .to_dense()")
    else:
        tensor = _from_array(values, name)
    if tensor.dtype in _FLOATS and (device is None or tensor.device == device):
        return tensor
    if tensor.is_complex():
        raise complex_error(name)
    device = tensor.device if device is None else device
    single = tensor.is_floating_point() and tensor.dtype != torch.float64
    return moved(tensor, device, torch.float32 if single else widest_float(device))


def moved(tensor: Tensor, device: torch.device, dtype: torch.dtype) -> Tensor:
    """``tensor.to(device, dtype)``, in the order that keeps float64 off a device that lacks it."""
    if dtype == torch.float64:
        return tensor.to(device).to(dtype)
    return tensor.to(dtype).to(device)


def uploaded(values: np.ndarray | Tensor, device: torch.device) -> Tensor:
    """From the host. Only from pinned memory does a copy leave CUDA's queue running."""
    tensor = torch.from_numpy(values) if isinstance(values, np.ndarray) else values
    if device.type == "cuda":
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def _unmasked(tensor: Tensor) -> Tensor:
    if not isinstance(tensor, MaskedTensor):
        return tensor
    return as_float_tensor(tensor.get_data(), "").masked_fill(~tensor.get_mask(), math.nan)


def _from_array(values: Any, name: str) -> Tensor:
    if values is None:
        raise NotNumbersError(f"{name} must hold numbers, got None")
    if torch.compiler.is_dynamo_compiling() and isinstance(values, list | tuple):
        return torch.tensor(values, dtype=torch.float64, device="cpu")  # It cannot follow NumPy.
    if (table := as_table(values, name)) is not None:
        array = table.numbers()
    else:
        check_size(max(shape_of(values), default=1), 1, name)
        if isinstance(column := getattr(values, "name", None), str) and column:
            name = f"{name} (column {column!r})"
        array = as_numbers(plain_array(values, name), name)
    single = array.dtype.kind == "f" and array.dtype.itemsize <= 4
    # torch can share neither read-only memory nor negative strides.
    array = np.asarray(array, np.float32 if single else np.float64, order="C")
    return torch.from_numpy(array if array.flags.carray else array.copy())


def large_empty(like: Tensor, *shape: int) -> Tensor:
    """``like.new_empty``. NumPy asks for huge pages, which are several times quicker to touch first."""
    if not like.is_cpu or math.prod(shape) < 2**22:
        return like.new_empty(shape)
    return torch.from_numpy(np.empty(shape, f"f{like.element_size()}"))


def own_copy(tensor: Tensor) -> Tensor:
    """A contiguous clone."""
    if tensor.numel() < 2**22 or tensor.dtype not in _FLOATS:
        return tensor.clone(memory_format=torch.contiguous_format)
    return large_empty(tensor, *tensor.shape).copy_(tensor)


def as_array(tensor: Tensor) -> np.ndarray:
    """A contiguous NumPy view or copy of a CPU tensor."""
    return np.ascontiguousarray(tensor.numpy(force=True))


def in_ascending_order(values: Tensor) -> Tensor:
    """Without gradients. NumPy sorts with vector instructions, ten times as fast as torch."""
    if values.is_cpu and not is_transformed():
        return torch.from_numpy(np.sort(as_array(values)))
    return values.detach().sort().values


def ascending(values: Tensor) -> Tensor:
    """``argsort``. NumPy sorts with vector instructions, ten times as fast as torch."""
    return torch.from_numpy(as_array(values).argsort()) if values.is_cpu else values.argsort()


def in_any_column(mask: Tensor) -> Tensor:
    """``mask.any(-1)``, which on the CPU is many times slower for a few long columns."""
    if mask.is_cpu and 0 < mask.shape[-1] <= 4 and not is_transformed():
        return functools.reduce(torch.logical_or, mask.unbind(-1))
    return mask.any(-1)


def all_finite(values: Tensor) -> bool:
    if values.is_cpu:
        # Waking torch's threads for this would leave them spinning against the pair loops.
        finite = np.isfinite(values.numpy(force=True))
        return np.count_nonzero(finite) == finite.size
    return bool(values.isfinite().all())


def _first_row(bad: Tensor) -> str:
    *batch, row = bad.nonzero()[0].tolist()
    return f"row {row}" + (f" of batch element {batch[0]}" if batch and len(bad) > 1 else "")


def check_size(count: int, features: int, name: str) -> None:
    # A symbolic count, under torch.export, is left unconstrained.
    if type(count) is int and count > MAX_POINTS:
        raise ValueError(f"{name} has {count:,} rows; the limit is {MAX_POINTS:,}")
    if features == 0:
        raise ValueError(
            f"{name} has 0 feature(s) (shape=({count}, 0)) while a minimum of 1 is required."
        )
    if features > MAX_FEATURES:
        raise ValueError(
            f"{name} has {features:,} features; it needs 1 to {MAX_FEATURES:,}, with a point per row"
        )


def check_points(points: Tensor, name: str, labels: list[Any] | None = None) -> None:
    if not all_finite(points):
        bad = ~points.isfinite()
        where = _first_row(bad.any(-1))
        if labels:
            where += f", column {labels[int(bad[bad.any(-1)][0].nonzero()[0])]!r}"
        raise ValueError(f"{name} has NaN or infinity in {where}; drop or fill such rows")


def check_weights(weights: Tensor, name: str, allow_all_zero: bool = False) -> None:
    if weights.is_cpu and weights.ndim == 1 and len(weights) and weights.dtype in _FLOATS:
        array = weights.numpy(force=True)
        if array.min() >= 0 and 0 < float(array.max()) * len(array) < math.inf:
            return
    bad = ~((weights >= 0) & (weights < math.inf))
    if bad.any():
        raise ValueError(f"{name} must be finite and non-negative, but {_first_row(bad)} is not")
    if not (weights.sum(-1, dtype=widest_float(weights.device)) < math.inf).all():
        raise ValueError(f"{name} adds up to more than a float can hold; divide it by its largest")
    if not allow_all_zero and not (weights > 0).any(-1).all():
        raise ValueError(f"{name} is zero everywhere; at least one weight must be positive")


def check_scales(scales: Tensor, name: str) -> None:
    bad = ~((scales > 0) & (scales < math.inf))
    if bad.any():
        raise ValueError(f"{name} must be finite and positive, but {_first_row(bad)} is not")
