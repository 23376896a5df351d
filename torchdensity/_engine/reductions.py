"""The engine's front door for kernel sums: picks the way that suits the call and its caller."""

import dataclasses

import torch
from torch import Tensor

from torchdensity._engine.autograd import EagerRule, Rule, run_forward
from torchdensity._engine.columns import Moments
from torchdensity._engine.direct import direct_log_sum
from torchdensity._engine.dispatch import compiled_backend, forced_backend
from torchdensity._engine.lattice.design import SPEEDS
from torchdensity._engine.lattice.routing import could_pay
from torchdensity._engine.log_sum import LogSum
from torchdensity._engine.operands import Operands
from torchdensity._engine.operators import opaque_log_sum
from torchdensity._engine.plain import plain_log_sum, query_chunks
from torchdensity._engine.problem import Cloud, Problem
from torchdensity._engine.reference import Reference
from torchdensity._kernels.lookup import named_kernel
from torchdensity._runtime.tensors import cast
from torchdensity._runtime.upstream import in_forward_mode, in_func_transform


def log_kernel_sum(
    operands: Operands,
    reference: Reference,
    kernel: str,
    rtol: float | None = None,
    baseline: Tensor | None = None,
    normaliser: float | None = None,
) -> Tensor:
    """Differentiable (B, M) log sums over the operands' ``reference``.

    Args:
        baseline: (B, M) log sums that these will be added to, and need only be accurate beside.
        normaliser: if given, it and the bandwidth's log determinant are taken off, and the result
            has the queries' type.
    """
    if in_forward_mode():
        # Nested forward-mode derivatives of a custom function are silently zero.
        chunks = query_chunks(operands)
        value = torch.cat([plain_log_sum(chunk, named_kernel(kernel)) for _, chunk in chunks], 1)
        return _normalised(value, operands, normaliser)
    if torch.compiler.is_compiling():
        value = opaque_log_sum(operands, kernel, rtol, reference.checked)
        return _normalised(value, operands, normaliser)
    wanted = operands.wanted
    call = LogSum(kernel, rtol, reference.checked, wanted, forced_backend())
    if in_func_transform():
        return _normalised(Rule.apply(call, *operands)[0], operands, normaliser)

    def recomputed(operands: Operands, normaliser: float | None) -> Tensor:
        again = dataclasses.replace(call, wanted=operands.wanted)
        return _normalised(Rule.apply(again, *operands)[0], operands, normaliser)

    formulas = named_kernel(kernel)
    found = direct_log_sum(operands, reference, formulas, rtol, wanted, normaliser, recomputed)
    if found is not None:
        return found
    call.reference, call.baseline = reference, baseline
    value = EagerRule.apply(call, *operands)[0] if any(wanted) else run_forward(operands, call)[0]
    return _normalised(value, operands, normaliser)


def _normalised(value: Tensor, operands: Operands, normaliser: float | None) -> Tensor:
    if normaliser is None:
        return value
    whole = cast(operands.log_determinant() + normaliser, value.dtype)
    return cast(value - whole, operands.query.dtype)


def mirrored_log_sum(
    operands: Operands, reference: Reference, rtol: float | None, mirrors: Tensor
) -> Tensor | None:
    """Gaussian log sums over all the ``mirrors`` of the queries, or None if this way does not suit.

    The Gaussian is a product over the axes, so the cost follows the number of walls, not of images.
    """
    query, (_, points, dim) = operands.query, operands.data.shape
    if any(operands.wanted) or in_forward_mode():
        return None
    call = LogSum("gaussian", rtol, reference.checked, reference=reference, mirrors=mirrors)
    plan, work = call.plan(operands), query.shape[1] * points * (8 + dim / 4)
    # The other way about doubles with each bounded axis.
    work *= 2.0 ** len(set(mirrors[:, 0].tolist()))
    backend = compiled_backend("sum", plan.scale, work, ("gaussian",))
    if backend is None or backend.name != "numba":
        return None
    problem = Problem(
        Cloud(query), plan.points, plan.scale, plan.kernel, Moments.NONE, plan.tolerance
    )
    # A lattice reads each image more cheaply still.
    return None if could_pay(problem, SPEEDS["numba"]) else run_forward(operands, call)[0]


def first_moments(
    operands: Operands, reference: Reference, kernel: str, rtol: float | None
) -> Tensor:
    """The engine's columns up to the first moments, for finite queries and without gradients."""
    return LogSum(kernel, rtol, reference.checked, reference=reference).first_moments(operands)
