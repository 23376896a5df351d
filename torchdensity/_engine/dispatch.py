"""Choosing the back end for a call, from that call and from what is compiled."""

import contextlib
import functools
import importlib
import importlib.util
import os
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, replace
from types import ModuleType
from typing import NamedTuple

import torch
from torch import Tensor

from torchdensity._engine.fallback import Guarded, failures
from torchdensity._runtime import loops
from torchdensity._runtime.upstream import in_trace

BACKENDS = ("torch", "numba", "triton")
# Work counts pairs times (8 + D / 4). This much takes torch about a tenth of a second on a CPU.
WORK_WORTH_WAITING = 2e8

_forced: ContextVar[str | None] = ContextVar("torchdensity_backend", default=None)
_listeners: ContextVar[tuple[list["Pass"], ...]] = ContextVar("torchdensity_passes", default=())
forced_backend = _forced.get


@dataclass(frozen=True)
class Pass:
    """One run of a reduction, as :func:`record_passes` reports it."""

    backend: str
    method: str  # "pairs", "grid", "screen" or "bins"
    queries: int
    points: int


@contextlib.contextmanager
def use_backend(name: str | None) -> Iterator[None]:
    """Run this thread's calls on ``"torch"``, ``"numba"`` or ``"triton"``; None chooses per call.

    A backward pass uses the back end that was in force for its forward pass. Under ``"triton"``
    a failure of Triton is an error, and work on the host beside a GPU is still chosen per call.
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


def report(backend: str, method: str, queries: int, points: int) -> None:
    for passes in _listeners.get():
        passes.append(Pass(backend, method, queries, points))


class Backend(NamedTuple):
    name: str
    loops: ModuleType


@functools.cache
def _installed(package: str) -> bool:
    return importlib.util.find_spec(package) is not None


def _module_name(reduction: str, backend: str) -> str:
    home = reduction if "{}" in reduction else f"_engine.{{}}.{reduction}"
    return f"torchdensity.{home.format(backend)}"


@functools.cache
def _available(backend: str, reduction: str) -> bool:
    compiled = backend != "torch" and _installed(backend)
    return compiled and importlib.util.find_spec(_module_name(reduction, backend)) is not None


@functools.cache
def _loops(
    reduction: str, dtype: torch.dtype, variant: tuple[str | int | bool, ...]
) -> loops.Loops:
    return loops.Loops(_module_name(reduction, "numba"), dtype, variant)


@functools.cache
def named_backend(name: str, reduction: str) -> Backend:
    return Backend(name, importlib.import_module(_module_name(reduction, name)))


def _report_torch_instead() -> None:
    for passes in _listeners.get():
        if passes and passes[-1].backend == "triton":
            passes[-1] = replace(passes[-1], backend="torch")


@functools.cache
def _guarded_triton(reduction: str, device: torch.device) -> Backend:
    spare = _module_name(reduction, "torch")
    found = spare if importlib.util.find_spec(spare) else None
    guarded = Guarded(_module_name(reduction, "triton"), found, device, _report_torch_instead)
    return Backend("triton", guarded)


def _check_forced(forced: str, like: Tensor, built_in: bool) -> None:
    interpreted = forced == "triton" and os.environ.get("TRITON_INTERPRET") == "1"
    if not (interpreted or (like.is_cpu if forced == "numba" else like.is_cuda)):
        raise ValueError(f"the {forced} back end cannot run on {like.device.type} tensors")
    if not built_in:
        raise ValueError(f"the {forced} back end runs only the named kernels; use 'torch'")
    if not _installed(forced):
        raise ImportError(f"the {forced} back end needs the {forced} package: pip install {forced}")


def compiled_backend(
    reduction: str,
    like: Tensor,
    work: float,
    variant: tuple[str | int | bool, ...] = (),
    built_in: bool = True,
) -> Backend | None:
    """The compiled loops that should run a job on tensors ``like`` this one, if any should.

    Args:
        reduction: a file name in the back ends' folders, or a module path with ``{}`` for the back end.
        work: pairs times (8 + D / 4), or the like.
        variant: what the Numba module's ``rehearse`` takes after the float type.
    """
    if in_trace():
        raise RuntimeError(
            "torchdensity's loops depend on their inputs' values, which a trace would freeze; "
            "use torch.compile or torch.export"
        )
    forced, large = _forced.get(), work >= WORK_WORTH_WAITING
    if forced == "triton" and like.is_cpu and torch.cuda.is_available():
        forced = None  # A fit on a GPU does some of its work on the host.
    name = forced or ("numba" if like.is_cpu else "triton" if like.is_cuda else "torch")
    if forced is not None and forced != "torch":
        _check_forced(name, like, built_in)
    if not (built_in and _available(name, reduction)):
        return None
    if forced:
        return named_backend(name, reduction)
    if name == "triton":
        backend = _guarded_triton(reduction, like.device)
        return None if (backend.loops.__name__, like.device) in failures else backend
    if not large and torch.are_deterministic_algorithms_enabled():
        return None
    ready = loops.load(_loops(reduction, like.dtype, variant), wait=large)
    return None if ready is None else named_backend(name, reduction)


def choose_backend(
    reduction: str,
    like: Tensor,
    work: float,
    variant: tuple[str | int | bool, ...] = (),
    built_in: bool = True,
) -> Backend:
    """As ``compiled_backend``, with the torch loops where there are no others."""
    compiled = compiled_backend(reduction, like, work, variant, built_in)
    return compiled or named_backend("torch", reduction)
