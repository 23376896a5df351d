"""Standard normal noise, from one of torch's generators."""

import math

import numpy as np
import torch
from torch import Tensor

from torchdensity._runtime.threads import run_in_chunks
from torchdensity._runtime.upstream import is_transformed

_STREAM, _LARGE = 2**16, 2**17


def _box_muller(one: Tensor, other: Tensor) -> None:
    """From uniform numbers, in place."""
    radius = torch.rsub(one, 1).log_().mul_(-2).sqrt_()
    torch.cos(other.mul_(2 * math.pi), out=one).mul_(radius)
    other.sin_().mul_(radius)


def normal_like(like: Tensor, generator: torch.Generator | None) -> Tensor:
    """On the CPU, a large draw seeds streams that can run on any number of threads."""
    if like.numel() <= _LARGE or not like.is_cpu or is_transformed():
        return torch.empty_like(like).normal_(generator=generator)
    seed = torch.randint(2**62, (2,), generator=generator, device="cpu").tolist()
    out = np.empty((-(-like.numel() // _STREAM), 2, _STREAM // 2), f"f{like.element_size()}")

    def fill(first: int, last: int) -> None:
        for stream in range(first, last):
            random = np.random.Generator(np.random.SFC64([*seed, stream]))
            random.random(dtype=out.dtype, out=out[stream])
            _box_muller(*torch.from_numpy(out[stream]))

    run_in_chunks(fill, len(out), out.size * 3e-9)
    return torch.from_numpy(out.ravel()[: like.numel()]).view(like.shape)
