"""Running one kernel sum: on a lattice where that pays, and otherwise pair by pair."""

from torch import Tensor

from torchdensity._engine.dispatch import choose_backend, named_backend, report
from torchdensity._engine.lattice.design import SPEEDS
from torchdensity._engine.lattice.routing import could_pay, grid_sum
from torchdensity._engine.problem import Problem
from torchdensity._engine.screening import screened_sum


def run_kernel_sum(problem: Problem) -> Tensor:
    batch, queries, points, dim = problem.shape
    if problem.mirrors is not None:
        report("numba", "pairs", batch * queries, points)
        return named_backend("numba", "sum").loops.kernel_sum(problem)
    if (screened := screened_sum(problem)) is not None:
        return screened
    work, kernel = batch * queries * points * (8 + dim / 4), problem.kernel
    backend = choose_backend("sum", problem.scale, work, (kernel.name,), kernel.built_in)

    def exact(part: Problem) -> Tensor:
        report(backend.name, "pairs", batch * part.shape[1], part.shape[2])
        return backend.loops.kernel_sum(part)

    # On a GPU the lattice loops are plain torch too: they are bound by memory, not arithmetic.
    name = "numba" if backend.name == "numba" else "torch"
    speeds = SPEEDS["cuda" if problem.scale.is_cuda else name]
    if not could_pay(problem, speeds):
        return exact(problem)
    loops = named_backend(name, "lattice").loops
    return grid_sum(problem, loops, speeds, exact, lambda n: report(name, "grid", n, points))
