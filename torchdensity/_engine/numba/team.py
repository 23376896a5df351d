"""Sharing a brief job between torch's OpenMP threads, from inside compiled code."""

from numba import types
from numba.extending import intrinsic

from torchdensity._engine.numba.lanes import call
from torchdensity._runtime.compiling import Jit, cgutils, inner


@intrinsic
def on_stack(context: Jit, value: Jit) -> Jit:
    """A pointer to a copy of ``value``, which lasts until the caller returns."""

    def generate(context: Jit, builder: Jit, signature: Jit, values: Jit) -> Jit:
        return cgutils.alloca_once_value(builder, values[0])

    return types.CPointer(value)(value), generate


@intrinsic
def take_next(context: Jit, counter: Jit) -> Jit:
    """Add one to a counter that threads share; returns what it was."""

    def generate(context: Jit, builder: Jit, signature: Jit, values: Jit) -> Jit:
        return builder.atomic_rmw("add", values[0], cgutils.intp_t(1), "monotonic")

    return types.intp(counter), generate


@inner
def run_together(team: int, threads: int, task: int, job: Jit) -> None:
    """Call the stage at ``task`` with a pointer to ``job``, on each of so many threads."""
    if threads > 1:
        call(team, task, on_stack(job), threads, 0)
    else:
        call(task, on_stack(job))
