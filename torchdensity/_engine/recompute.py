"""Gradients for a fused result that has no fused derivative, by recomputing it chunk by chunk."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchdensity._engine.operands import Operands, spread_out
from torchdensity._engine.plain import query_chunks
from torchdensity._kernels.formulas import Kernel
from torchdensity._kernels.lookup import named_kernel
from torchdensity._runtime.upstream import Hook, in_forward_mode, is_transformed

Plain = Callable[[Operands, Kernel], Tensor]


def pull_back(
    function: Callable[..., Hook], inputs: Sequence[Hook], chosen: Sequence[bool], cotangent: Hook
) -> Hook:
    """The vector-Jacobian product of ``function`` for the chosen inputs."""
    positions = [i for i, on in enumerate(chosen) if on]

    def of_chosen(*values: Tensor) -> Hook:
        replaced = dict(zip(positions, values, strict=True))
        return function(*(replaced.get(i, value) for i, value in enumerate(inputs)))

    return torch.func.vjp(of_chosen, *(inputs[i] for i in positions))[1](cotangent)


def over_chunks(
    gradients: Callable[[slice, Operands], Sequence[Tensor]],
    operands: Operands,
    needed: Sequence[bool],
    by_rows: int,
) -> list[Tensor | None]:
    """Join the needed gradients of each chunk: the first ``by_rows`` go end to end, the rest add up."""
    pieces: list[list[Tensor]] = [[] for _ in needed]
    for rows, chunk in query_chunks(operands):
        for i, gradient in enumerate(spread_out(gradients(rows, chunk), needed)):
            if gradient is not None:
                pieces[i].append(
                    gradient + pieces[i].pop() if i >= by_rows and pieces[i] else gradient
                )
    return [
        None if not p else torch.cat(p, 1) if i < by_rows else p[0] for i, p in enumerate(pieces)
    ]


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Hook, fused: Hook, plain: Plain, kernel: Kernel, *operands: Hook) -> Tensor:
        ctx.plain = lambda *values: plain(Operands(*values), kernel)
        ctx.save_for_backward(*operands)
        return fused(Operands(*operands))

    @staticmethod
    def backward(ctx: Hook, upstream: Tensor) -> Hook:
        needed = ctx.needs_input_grad[3:]

        def gradients(rows: slice, chunk: Operands) -> Sequence[Tensor]:
            return pull_back(ctx.plain, chunk, needed, upstream[:, rows])

        return None, None, None, *over_chunks(gradients, Operands(*ctx.saved_tensors), needed, 1)


def differentiable_by(
    fused: Callable[[Operands], Tensor], plain: Plain, operands: Operands, kernel: str
) -> Tensor:
    """``fused(operands)``, with the derivatives of ``plain``, which transforms run in its place."""
    if is_transformed() or in_forward_mode():
        return torch.cat(
            [plain(chunk, named_kernel(kernel)) for _, chunk in query_chunks(operands)], 1
        )
    return _Recomputed.apply(fused, plain, named_kernel(kernel), *operands)
