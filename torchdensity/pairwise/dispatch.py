"""Choosing the back end for each call."""

import contextlib
import functools
import importlib
import os
import warnings
from collections import Counter
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from types import ModuleType

import torch
from torch import Tensor

from torchdensity.pairwise.grid.design import SPEEDS
from torchdensity.pairwise.grid.routing import could_pay, grid_sum
from torchdensity.pairwise.problem import Problem

BACKENDS = ("torch", "numba", "triton")
# About a fiftieth of a second on the torch back end. Below it, nobody should wait for a compiler.
_WORK_WORTH_COMPILING = 5e7
# Numba's pair loops take seconds to compile. Until then, it takes one large call or a second of small ones.
_COLD_CALL_WORK, _COLD_TOTAL_WORK = 2e8, 1e9
_CALL_OVERHEAD_WORK = 1e6
_PROXY_MODE = torch._C._TorchDispatchModeKey.PROXY

_forced: ContextVar[str | None] = ContextVar("torchdensity_backend", default=None)
_listeners: ContextVar[tuple[list["Pass"], ...]] = ContextVar("torchdensity_passes", default=())
_work_so_far: Counter[object] = Counter()


@dataclass(frozen=True)
class Pass:
    """One run of a reduction, as :func:`record_passes` reports it."""

    backend: str
    method: str  # "pairs" or "grid"
    queries: int
    points: int


@contextlib.contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Run this thread's calls on ``"torch"``, ``"numba"`` or ``"triton"``; None chooses per call.

    A backward pass uses the back end that was in force for its forward pass.
    """
    if name is not None and name not in BACKENDS:
        raise ValueError(f"name: unknown back end {name!r}; choose from {', '.join(BACKENDS)}")
    token = _forced.set(name)
    try:
        yield
    finally:
        _forced.reset(token)


@contextlib.contextmanager
def record_passes() -> Iterator[list[Pass]]:
    """Collect a :class:`Pass` for each reduction that this thread runs.

    >>> with record_passes() as passes:
    ...     kde.score_samples(queries)  # doctest: +SKIP
    >>> passes[0].backend  # doctest: +SKIP
    """
    passes: list[Pass] = []
    token = _listeners.set((*_listeners.get(), passes))
    try:
        yield passes
    finally:
        _listeners.reset(token)


def forced_backend() -> str | None:
    return _forced.get()


def report(backend: str, method: str, queries: int, points: int) -> None:
    for passes in _listeners.get():
        passes.append(Pass(backend, method, queries, points))


@functools.cache
def _importable(backend: str) -> bool:
    try:
        importlib.import_module(backend)
    except ImportError as error:
        if error.name != backend:
            warnings.warn(f"{backend} is installed but fails to load: {error}", stacklevel=2)
        return False
    return True


def _compiled_backend(device: torch.device, built_in: bool, forced: str | None) -> str | None:
    """The compiled back end that may run this job, if any; a forced one that cannot is an error."""
    interpreted = forced == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    native = "triton" if interpreted else {"cpu": "numba", "cuda": "triton"}.get(device.type)
    if forced is None:
        return native if built_in else None
    if forced != native:
        raise ValueError(f"the {forced} back end cannot run on {device.type} tensors")
    if not built_in:
        raise ValueError(f"the {forced} back end runs only the named kernels; use 'torch'")
    if not _importable(forced):
        raise ImportError(f"the {forced} back end needs the {forced} package: pip install {forced}")
    return native


def choose_backend(
    like: Tensor,
    variant: tuple[object, ...],
    work: float,
    built_in: bool = True,
    training: bool = False,
) -> str:
    """Pick the back end for a ``variant``, which starts with its reduction's name.

    ``work`` counts pairs times their cost in axes.
    """
    if torch._C._is_tracing() or torch._C._get_dispatch_mode(_PROXY_MODE) is not None:
        raise RuntimeError(
            "torchdensity's loops depend on their inputs' values, which a trace would freeze; "
            "use torch.compile or torch.export"
        )
    forced = _forced.get()
    compiled = None if forced == "torch" else _compiled_backend(like.device, built_in, forced)
    if compiled is None:
        return "torch"
    if forced is not None:
        return compiled
    if torch.are_deterministic_algorithms_enabled():
        return compiled if work >= _WORK_WORTH_COMPILING and _importable(compiled) else "torch"
    # Small calls add up: a loop of them earns the compiler as one large call does.
    key = (compiled, like.dtype, variant)
    # A step of training is sure to be repeated.
    repeated = training and work > _CALL_OVERHEAD_WORK / 4
    _work_so_far[key] += int(
        work + (_WORK_WORTH_COMPILING / 2 if repeated else _CALL_OVERHEAD_WORK)
    )
    if _work_so_far[key] < _WORK_WORTH_COMPILING or not _importable(compiled):
        return "torch"
    if _work_so_far[key] < _COLD_TOTAL_WORK:
        is_ready = getattr(backend_module(compiled, variant[0]), "is_ready", None)
        if work < _COLD_CALL_WORK and is_ready and not is_ready(like.element_size()):
            return "torch"
        _work_so_far[key] = int(_COLD_TOTAL_WORK)
    return compiled


@functools.cache
def backend_module(backend: str, reduction: str) -> ModuleType:
    return importlib.import_module(f"torchdensity.pairwise.backends.{backend}_{reduction}")


def run_kernel_sum(problem: Problem) -> Tensor:
    batch, queries, points, dim = problem.shape
    work = batch * queries * points * (8 + dim / 4)
    variant = ("sum", problem.kernel.name, problem.moments > 0)
    backend = choose_backend(
        problem.scale, variant, work, problem.kernel.built_in, problem.moments > 0
    )

    def exact(part: Problem) -> Tensor:
        report(backend, "pairs", batch * part.shape[1], part.shape[2])
        return backend_module(backend, "sum").kernel_sum(part)

    speeds = SPEEDS["cuda" if problem.scale.is_cuda else "numba" if backend == "numba" else "torch"]
    if not could_pay(problem, speeds):
        return exact(problem)
    # On a GPU the lattice loops are plain torch too: they are bound by memory, not arithmetic.
    lattice_backend = "numba" if backend == "numba" else "torch"
    loops = backend_module(lattice_backend, "grid")
    return grid_sum(
        problem,
        loops,
        speeds,
        exact,
        lambda served: report(lattice_backend, "grid", served, points),
    )
