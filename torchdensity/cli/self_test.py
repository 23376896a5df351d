"""Every kind of GPU kernel on a small job, against plain torch in float64 on the CPU.

It imports nothing but torch, so that it also runs where the command's other packages are missing.
"""

import functools
import math
import time
from collections.abc import Callable, Iterator
from importlib.util import find_spec
from typing import NamedTuple

import torch
from torch import Tensor

from torchdensity import functional
from torchdensity._engine.autograd import Rule
from torchdensity._engine.dispatch import choose_backend, forced_backend, use_backend
from torchdensity._engine.local.shapes import DenseShapes, Kernels, Queries
from torchdensity._engine.log_sum import LogSum
from torchdensity._engine.operands import Operands
from torchdensity._engine.problem import TAIL_TOLERANCE, TOLERANCE
from torchdensity._kernels.formulas import GAUSSIAN
from torchdensity._model.bandwidth import Bandwidth
from torchdensity._model.density import Density
from torchdensity._model.parts import Parts
from torchdensity._model.space import FREE
from torchdensity._model.warp import Warp
from torchdensity._runtime.tensors import widest_float
from torchdensity.modes.climbing import polish
from torchdensity.modes.landscape import Landscape

_COMPARED_ROWS = 300
_GRADIENT_TOLERANCE = {torch.float32: 1e-3, torch.float64: 1e-8}


class Check(NamedTuple):
    name: str
    run: Callable[[Tensor, Tensor], Tensor]  # from queries and data, a result for each query
    dim: int
    gradients: bool = False
    dtype: torch.dtype = torch.float32
    large: bool = False  # enough for a GPU to sort the points and skip distant ones


class Sizes(NamedTuple):
    queries: int = 300
    points: int = 1500
    large: int = 2**17


class Outcome(NamedTuple):
    name: str
    passed: bool
    detail: str
    seconds: float

    def __str__(self) -> str:
        verdict = "ok" if self.passed else "FAILED"
        return f"{verdict:6} {self.name}: {self.detail} ({self.seconds:.1f} s)"


def _small_sum(query: Tensor, data: Tensor) -> Tensor:
    return functional.kde_log_prob(query, data, 0.8)


def _small_sum_with_options(query: Tensor, data: Tensor) -> Tensor:
    rows, each = torch.arange(len(query), device=query.device), 1 + data.detach()[:, 0].sin() / 2
    widths = 1 + data[0].sin() / 2
    return functional.kde_log_prob(query, data, widths, weights=each, scales=each, exclude=rows)


def _small_compact_sum(query: Tensor, data: Tensor) -> Tensor:
    return functional.kde_log_prob(query, data, 9.0, kernel="triweight")


def _warped_matrix(query: Tensor, data: Tensor) -> Tensor:
    """As a fitted model scores."""
    one = torch.ones_like(data[0], dtype=widest_float(data.device))
    warp = Warp.about(110 * one, 105 * one, 4 * one, one.cumsum(0) / len(one))
    matrix, centres = (one.diag() + 0.5) / 2, warp.forward(data.to(one.dtype))
    parts = Parts(warp, centres, None, None, matrix, None)
    return Density(parts, FREE, "gaussian", len(data), query.dtype, reused=True).log_prob(
        query[None]
    )[0]


def _tiled_sum(query: Tensor, data: Tensor, kernel: str = "gaussian", width: float = 0.8) -> Tensor:
    """By the way that large jobs take."""
    widths = data.new_full((1, 1), width, dtype=widest_float(data.device))
    operands = Operands(query[None], data[None], widths)
    call = LogSum(kernel, wanted=operands.wanted, backend=forced_backend())
    return Rule.apply(call, *operands)[0][0]


def _on_the_edge(query: Tensor, data: Tensor) -> Tensor:
    """Points 0.01 apart put pairs at the very edge of the kernel."""
    line = 0.01 * torch.arange(len(data), dtype=data.dtype, device=data.device)[:, None]
    return _tiled_sum(line[: len(query)], line, "tophat", 0.05)


def _neighbours(query: Tensor, data: Tensor) -> Tensor:
    return functional.knn(query, data, 5)[0].log()


def _mean(query: Tensor, data: Tensor) -> Tensor:
    return functional.kernel_mean(query, data, data.sin(), 0.8)


def _local(query: Tensor, data: Tensor) -> Tensor:
    """Sums over kernels with a matrix each, beside the moments that make up their gradients."""
    dtype, count, centres = query.dtype, len(query), data.to(widest_float(data.device))
    shear = (centres.cos()[..., None] * centres.sin()[:, None]).tril(-1)
    whitening, heights = (1 + centres.sin() / 2).diag_embed() + shear, centres[:, 0].cos()
    shapes = DenseShapes(whitening, torch.ones_like(centres))
    job = Kernels(data, heights.log_softmax(0), shapes, None), Queries(query, None)
    loops = choose_backend("local", query, 0).loops
    sums = loops.log_sums(*job, dtype, 1e-6)
    slopes, _ = loops.query_moments(*job, sums, dtype, 1e-6, False)
    moments = loops.kernel_moments(*job, sums, dtype, torch.ones_like(sums))
    parts = sums, slopes, *moments[:2], moments[2].tril()
    return torch.cat([part[:count].reshape(count, -1) for part in parts], 1)


def _polished(query: Tensor, data: Tensor) -> Tensor:
    """The heights of the two clusters' peaks."""
    landscape = Landscape(data, Bandwidth.of(data.new_full((), 2.0)), GAUSSIAN)
    return polish(landscape, query[:2].to(landscape.wide)).strength


CHECKS = (
    Check("small sums and gradients", _small_sum, 3, True),
    Check("small sums with weights, scales and exclusion", _small_sum_with_options, 12, True),
    Check("small sums in float64", _small_sum, 3, True, torch.float64),
    Check("small sums with a compact kernel", _small_compact_sum, 3, True),
    Check("a warp and a matrix bandwidth", _warped_matrix, 3),
    *(Check(f"tiled sums in {dim} dimensions", _tiled_sum, dim) for dim in (3, 16, 64)),
    *(Check(f"tiled gradients in {dim} dimensions", _tiled_sum, dim, True) for dim in (3, 24)),
    Check("a compact kernel", functools.partial(_tiled_sum, kernel="biweight", width=9.0), 4),
    Check("a kernel's edge in float64", _on_the_edge, 1, dtype=torch.float64),
    Check("sums that skip distant tiles", functools.partial(_tiled_sum, width=0.3), 4, large=True),
    *(Check(f"neighbours in {dim} dimensions", _neighbours, dim) for dim in (3, 24)),
    Check("neighbours that skip distant tiles", _neighbours, 4, large=True),
    Check("weighted means and gradients", _mean, 3, True),
    Check("local covariances", _local, 2),
    Check("climbing to a mode", _polished, 2),
)


def _results(check: Check, query: Tensor, data: Tensor) -> list[Tensor]:
    inputs = [points.requires_grad_(check.gradients) for points in (query, data)]
    value = check.run(*inputs)
    slopes = torch.autograd.grad(value.sum(), inputs) if check.gradients else ()
    return [result.detach().cpu().double() for result in (value[:_COMPARED_ROWS], *slopes)]


def _share_of_allowed_error(check: Check, device: torch.device, sizes: Sizes) -> float:
    generator = torch.Generator().manual_seed(0)
    counts = (sizes.large,) * 2 if check.large and device.type == "cuda" else sizes[:2]
    # Two clusters far from the origin, where careless arithmetic loses its digits.
    query, data = (
        torch.randn(count, check.dim, generator=generator, dtype=check.dtype)
        + (100 + 20 * (torch.arange(count) % 2))[:, None]
        for count in counts
    )
    with use_backend("triton" if device.type == "cuda" and find_spec("triton") else None):
        found = _results(check, query.to(device, copy=True), data.to(device, copy=True))
    with use_backend("torch"):
        value, *slopes = expected = _results(check, query[:_COMPARED_ROWS].double(), data.double())
    allowed = [TOLERANCE[check.dtype] + TAIL_TOLERANCE[check.dtype] * value.abs()]
    allowed += [_GRADIENT_TOLERANCE[check.dtype] * slope.abs().max() for slope in slopes]
    return max(
        float(((ours - theirs).abs() / limit).nan_to_num(math.inf, math.inf).max())
        for ours, theirs, limit in zip(found, expected, allowed, strict=True)
    )


def run_checks(device: torch.device, sizes: Sizes | None = None) -> Iterator[Outcome]:
    """On a CUDA device Triton is forced, so that its errors show instead of being survived."""
    for check in CHECKS:
        if check.dtype == torch.float64 and widest_float(device) != torch.float64:
            continue
        start = time.monotonic()
        try:
            share = _share_of_allowed_error(check, device, sizes or Sizes())
            passed, detail = share <= 1, f"{share:.2g} of the allowed error"
        except Exception as error:
            passed, detail = False, f"{type(error).__name__}: {str(error).strip()[-600:]}"
        yield Outcome(check.name, passed, detail, time.monotonic() - start)
