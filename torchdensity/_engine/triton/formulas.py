"""Compiling the formulas that every back end shares."""

import functools
import hashlib
import inspect
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl

from torchdensity._kernels import formulas as kernels
from torchdensity._kernels.formulas import GAUSSIAN, Kernel, rebind

KERNELS_DIGEST = hashlib.sha256(inspect.getsource(kernels).encode()).hexdigest()[:10]


@functools.cache
def jitted(formula: Callable[..., Any], xp: ModuleType = tl) -> Any:
    function, names = rebind(formula, xp), formula.__globals__
    numbers = {name: tl.constexpr(value) for name, value in names.items() if type(value) is float}
    function.__globals__.update(numbers, Any=tl.tensor, tl=tl)
    return triton.jit(function)


class Profile(NamedTuple):
    """The fields that describe a kernel, with which a ``Spec`` begins."""

    exponent: Any
    shape: Any
    slope: Any
    source: str  # Triton's disk cache does not look inside the three functions
    gaussian: bool
    compact: bool
    max_norm: bool
    edge: float


@functools.cache
def profile(kernel: Kernel, dtype: torch.dtype) -> Profile:
    formulas = (jitted(formula) for formula in (kernel.exponent, kernel.shape, kernel.slope))
    edge = min(kernel.edge(dtype), torch.finfo(dtype).max)
    return Profile._make(
        (*formulas, KERNELS_DIGEST, kernel is GAUSSIAN, kernel.compact, kernel.max_norm, edge)
    )
