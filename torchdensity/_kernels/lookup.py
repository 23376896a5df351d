"""From a ``kernel`` argument, a name or the user's own profile, to a :class:`Kernel`."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from torchdensity._kernels.formulas import ALIASES, KERNELS, Kernel, xp
from torchdensity._runtime.tensors import widest_float
from torchdensity._runtime.upstream import trace_time_constant

Profile = Callable[[Tensor], Tensor]
KernelLike = str | Profile

_MAX_USER_KERNELS = 256
# Compiled graphs can carry only a kernel's name, so users' kernels are kept where a name finds them.
_user_kernels: dict[str, Kernel] = {}


class _UserKernel(Kernel):
    def log_mass(self, dim: int) -> float:
        log_mass = super().log_mass(dim)
        if log_mass == math.inf:
            raise ValueError(
                f"kernel: the profile is not integrable in {dim} dimensions; "
                f"it must fall clearly faster than 1 / r^{dim}"
            )
        if log_mass == -math.inf:
            raise ValueError("kernel: the profile is zero everywhere; it needs some mass")
        return log_mass


def _from_profile(name: str, profile: Profile) -> Kernel:
    def exponent(r2: Tensor) -> Tensor:
        # The wide type keeps far tails from underflowing before their logarithm is taken.
        value = _evaluate(profile, xp.sqrt(r2.to(widest_float(r2.device))))
        empty = value == 0
        return value.masked_fill(empty, 1.0).log().masked_fill(empty, -math.inf).to(r2.dtype)

    def slope(r2: Tensor) -> Tensor:
        value, pull_back = torch.func.vjp(exponent, r2)[:2]
        (derivative,) = pull_back(torch.ones_like(value))
        return torch.where(value > -math.inf, -2 * derivative, 0.0)

    radii = torch.logspace(-26, 26, 20_000, dtype=torch.float64, device="cpu")
    radii = torch.cat([radii.new_zeros(1), radii])
    values = _evaluate(profile, radii)
    bad = ~(values.isfinite() & (values >= 0))
    if bad.any():
        raise ValueError(
            "kernel: the profile must be finite and non-negative, but gives "
            f"{float(values[bad][0]):g} at r = {float(radii[bad][0]):g}"
        )
    return _UserKernel(name, exponent=exponent, slope=slope)


def _evaluate(profile: Profile, radii: Tensor) -> Tensor:
    values = profile(radii)
    if not isinstance(values, Tensor) or values.shape != radii.shape:
        raise TypeError(
            "kernel: a profile must map a tensor of radii to a tensor of the same shape"
        )
    return values.to(radii.dtype)


@trace_time_constant
def kernel_name(kernel: Any) -> str:
    """Check a ``kernel`` argument and return the name that :func:`named_kernel` knows it by."""
    if isinstance(kernel, str):
        name = ALIASES.get(kernel, kernel)
        if name not in KERNELS:
            choices = ", ".join([*KERNELS, *ALIASES])
            raise ValueError(f"kernel: unknown name {kernel!r}; choose from {choices}")
        return name
    if not callable(kernel):
        raise TypeError(f"kernel must be a name or a function of the radius, got {kernel!r}")
    # The kernel holds on to the profile, so its id cannot be reused while the entry exists.
    name = f"profile-{id(kernel):x}"
    if name not in _user_kernels:
        _user_kernels[name] = _from_profile(name, kernel)
        for oldest in list(_user_kernels)[:-_MAX_USER_KERNELS]:
            _user_kernels.pop(oldest, None)
    return name


def named_kernel(name: str) -> Kernel:
    return KERNELS.get(name) or _user_kernels[name]


def find_kernel(kernel: KernelLike) -> Kernel:
    return named_kernel(kernel_name(kernel))


@trace_time_constant
def log_kernel_mass(name: str, dim: int) -> float:
    return named_kernel(name).log_mass(dim)
