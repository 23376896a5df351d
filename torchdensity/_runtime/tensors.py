"""Turning what users pass into tensors of a type we compute in, and checking their values."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from torchdensity._runtime.upstream import is_transformed

MAX_POINTS = 2**31 - 128
MAX_FEATURES = 2**16


def widest_float(device: torch.device) -> torch.dtype:
    return torch.float32 if device.type == "mps" else torch.float64


def cast(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """``tensor.to(dtype)``, without its microseconds when there is nothing to do."""
    return tensor if tensor.dtype == dtype else tensor.to(dtype)


def as_float_tensor(values: Any, name: str, device: torch.device | None = None) -> Tensor:
    """A float32 or float64 tensor, which may share memory with ``values``: never write to it."""
    tensor = values if isinstance(values, Tensor) else _from_array(values, name)
    device = tensor.device if device is None else device
    if tensor.layout != torch.strided:
        raise TypeError(f"{name} is sparse; convert it with .to_dense()")
    if tensor.dtype in (torch.float32, torch.float64) and tensor.device == device:
        return tensor
    if tensor.dtype == torch.float32:
        return tensor.to(device)
    if tensor.is_complex():
        raise TypeError(f"{name} is complex; pass the real and imaginary parts as two columns")
    half = tensor.is_floating_point() and tensor.dtype != torch.float64
    return tensor.to(device, torch.float32 if half else widest_float(device))


def _from_array(values: Any, name: str) -> Tensor:
    if hasattr(values, "toarray"):
        raise TypeError(f"{name} is sparse; convert it with .toarray()")
    if values is None:
        raise TypeError(f"{name} must hold numbers, got None")
    if isinstance(values, np.ma.MaskedArray):
        values = np.ma.filled(values.astype(np.result_type(values.dtype, np.float32)), np.nan)
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise ValueError(f"{name} must have rows of equal length: {error}") from None
    if array.dtype.kind not in "fiubO":
        raise TypeError(f"{name} must hold real numbers, got dtype {array.dtype}")
    single = array.dtype.kind == "f" and array.dtype.itemsize <= 4
    try:
        # torch can share neither read-only memory nor negative strides.
        array = np.require(array, np.float32 if single else np.float64, ["C", "W", "A"])
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must hold only numbers{_first_stray(array)}: {error}") from None
    return torch.from_numpy(array)


def _first_stray(array: np.ndarray) -> str:
    for index, value in np.ndenumerate(array):
        try:
            np.float64(value).item()
        except (TypeError, ValueError):
            return f", but has {value!r} at {list(index)}"
    return ""


def large_empty(like: Tensor, *shape: int) -> Tensor:
    """``like.new_empty``. NumPy asks for huge pages, which are several times quicker to touch first."""
    if not like.is_cpu or math.prod(shape) < 2**22:
        return like.new_empty(shape)
    return torch.from_numpy(np.empty(shape, f"f{like.element_size()}"))


def as_array(tensor: Tensor) -> np.ndarray:
    """A contiguous NumPy view or copy of a CPU tensor."""
    return np.ascontiguousarray(tensor.numpy(force=True))


def in_ascending_order(values: Tensor) -> Tensor:
    """Without gradients. NumPy sorts with vector instructions, ten times as fast as torch."""
    if values.is_cpu and not is_transformed():
        return torch.from_numpy(np.sort(as_array(values)))
    return values.detach().sort().values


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
    if count > MAX_POINTS:
        raise ValueError(f"{name} has {count:,} rows; the limit is {MAX_POINTS:,}")
    if not 0 < features <= MAX_FEATURES:
        raise ValueError(
            f"{name} has {features:,} features; it needs 1 to {MAX_FEATURES:,}, with a point per row"
        )


def check_points(points: Tensor, name: str) -> None:
    if not all_finite(points):
        where = _first_row(~points.isfinite().all(-1))
        raise ValueError(f"{name} has NaN or infinity in {where}; drop or fill such rows")


def check_weights(weights: Tensor, name: str, allow_all_zero: bool = False) -> None:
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
