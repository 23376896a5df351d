"""Points as the Triton kernels read them: axis by axis, padded, in groups with their own centres."""

import contextlib
import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from torchdensity._engine.problem import Cloud
from torchdensity._engine.tiles import Schedule

# The error of a TF32x3 product distance, in units of rounding of |q|^2 + |x|^2.
PRODUCT_ROUNDOFF = 24 * 2.0**-24
PRODUCT_DIMENSIONS = 9
GROUP = 512
# Sorting takes a few milliseconds of small launches, in which the device does about this many pairs.
PRUNING_FROM = {"min_queries": 4096, "min_pairs": 2**33}


class Card(NamedTuple):
    vendor: str  # "cuda" or "hip"
    architecture: int | str  # such as 90 or "gfx942"
    shared_bytes: int  # the most that one program may use
    multiprocessors: int

    @property
    def generation(self) -> int:
        """Of an NVIDIA card, and 0 for others."""
        return self.architecture // 10 if isinstance(self.architecture, int) else 0

    @property
    def multiplies_tf32(self) -> bool:
        """Whether the loops on tensor cores can run; the largest needs 96 KiB."""
        return self.generation >= 8 and self.shared_bytes >= 96 * 1024


# Small, so that the interpreter has few programs to run.
_INTERPRETER = Card("cuda", 90, 227 * 1024, 0)


@functools.cache
def _card(index: int) -> Card:
    driver = triton.runtime.driver.active
    with torch.cuda.device(index):
        target, limits = driver.get_current_target(), driver.utils.get_device_properties(index)
    return Card(
        target.backend, target.arch, limits["max_shared_mem"], limits["multiprocessor_count"]
    )


def card(like: Tensor | None = None) -> Card:
    """The one that holds this tensor, or else the current one."""
    if triton.knobs.runtime.interpret or (like is not None and like.is_cpu):
        return _INTERPRETER
    return _card(torch.cuda.current_device() if like is None else like.device.index)


class Launch(NamedTuple):
    rows: int
    columns: int
    warps: int
    stages: int

    def for_products_on(self, device: Card) -> "Launch":
        # Triton fails to compile these loops for Blackwell's tensor memory, which it takes up from
        # 64 rows. With fewer it uses the earlier tensor core instructions.
        return Launch(32, min(self.columns, 32), 2, 1) if device.generation in (10, 11) else self

    @property
    def options(self) -> dict[str, int]:
        # Left to itself, the assembler spills a few registers to reach a rounder count.
        fixed = {"maxnreg": 255} if card().vendor == "cuda" else {}
        return {"num_warps": self.warps, "num_stages": self.stages, **fixed}


class Groups(NamedTuple):
    centres: Tensor  # (B, groups, D)
    centred: Tensor  # scaled offsets from the centre: (B, D, N), or split, (B, N, 2, padded D)
    norms: Tensor  # (B, padded N)
    widest: Tensor  # (B, groups): the largest norm


def padded(values: Tensor, multiple: int) -> Tensor:
    """(B, N) or (B, N, D) as contiguous (B, N') or (B, D, N'), filled up with the last point."""
    values = values.mT if values.ndim == 3 else values
    padding = values[..., -1:].expand(*values.shape[:-1], -values.shape[-1] % multiple)
    return torch.cat([values, padding], -1).contiguous()


def coordinates(cloud: Cloud, multiple: int) -> tuple[Tensor, Tensor]:
    """Coordinates and residuals; a kernel is told not to read a stand-in."""
    coords = padded(cloud.coords, multiple)
    return coords, coords if cloud.residual is None else padded(cloud.residual, multiple)


def padded_ids(cloud: Cloud, multiple: int, stand_in: Tensor) -> Tensor:
    return stand_in if cloud.ids is None else padded(cloud.ids.int(), multiple)


def group_size(points: int, schedule: Schedule | None) -> int:
    return schedule.points if schedule else GROUP if points > GROUP else 128


def visits(schedule: Schedule | None, stand_in: Tensor) -> tuple[Tensor, Tensor]:
    return (
        (schedule.order.contiguous(), schedule.remaining.contiguous())
        if schedule
        else (stand_in, stand_in)
    )


def centre_groups(
    x: Tensor, residual: Tensor, scale: Tensor, group: int, padded_dim: int
) -> Groups:
    """With a ``padded_dim``, the offsets are split in advance as tensor cores take them."""
    grouped = x.unflatten(2, (-1, group))
    centres = grouped.mean(3, keepdim=True)
    offsets = (grouped - centres).flatten(2)
    if residual is not x:
        offsets += residual
    offsets *= scale[..., None]
    norms = offsets.square().sum(1)
    if padded_dim:
        offsets = torch.nn.functional.pad(offsets.mT, (0, padded_dim - x.shape[1]))
        leading = ((offsets.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
        offsets = torch.stack([leading, offsets - leading], 2)
    widest = norms.unflatten(1, (-1, group)).amax(2)
    return Groups(centres[..., 0].mT.contiguous(), offsets.contiguous(), norms, widest)


def programs_wanted(like: Tensor) -> int:
    """Enough programs to keep every multiprocessor busy."""
    return max(8 * card(like).multiprocessors, 2)


def on_device_of(like: Tensor) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current device, which need not be the tensors'."""
    return torch.cuda.device(like.device) if like.is_cuda else contextlib.nullcontext()


def as_constants(spec: Any) -> Any:
    """A named tuple whose fields a kernel can use as shapes and conditions."""
    return spec._make(field if callable(field) else tl.constexpr(field) for field in spec)
