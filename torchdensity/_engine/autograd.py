"""The one autograd rule of the kernel sum, for eager mode and ``torch.func``.

First derivatives are fused. Their own derivatives recompute the reference, chunk by chunk.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from torchdensity._engine.dispatch import use_backend
from torchdensity._engine.gradients import log_sum_gradients
from torchdensity._engine.log_sum import Forward, LogSum
from torchdensity._engine.operands import Operands, Wanted, spread_out
from torchdensity._engine.plain import plain_log_sum
from torchdensity._engine.recompute import over_chunks, pull_back
from torchdensity._kernels.lookup import named_kernel
from torchdensity._runtime.upstream import Hook, in_func_transform

OPERANDS, DIFFERENTIABLE = len(Operands._fields), len(Wanted._fields)


def _without_autocast(like: Tensor) -> contextlib.AbstractContextManager[object]:
    kind = "cpu" if like.is_cpu else like.device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        return torch.autocast(kind, enabled=False)
    return contextlib.nullcontext()


def run_forward(operands: Operands, call: LogSum) -> Forward:
    with _without_autocast(operands.data):
        return call.forward(operands)


def run_backward(call: LogSum, upstream: Tensor, *saved: Hook) -> tuple[Tensor, ...]:
    """The wanted gradients only."""
    operands, forward = Operands(*saved[:OPERANDS]), Forward(*saved[OPERANDS:])
    with use_backend(call.backend), _without_autocast(upstream):
        gradients = log_sum_gradients(upstream, operands, forward, call)
    return tuple(gradient for gradient in gradients if gradient is not None)


def _fold_into_batch(
    apply: Callable[..., Hook], size: int, axes: Sequence[Hook], call: LogSum, tensors: Hook
) -> Hook:
    """A vmap rule: the mapped axis joins the leading batch axis."""

    def fold(tensor: Tensor | None, axis: int | None) -> Tensor | None:
        if tensor is None:
            return None
        stacked = tensor.expand(size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
        return stacked.flatten(0, 1)

    results = apply(dataclasses.replace(call, reference=None), *map(fold, tensors, axes))
    return tuple(result.unflatten(0, (size, -1)) for result in results), (0,) * len(results)


class Rule(torch.autograd.Function):
    @staticmethod
    def forward(call: LogSum, *operands: Hook) -> tuple[Tensor, ...]:
        return tuple(run_forward(Operands(*operands), call))

    @staticmethod
    def setup_context(ctx: Hook, inputs: Hook, output: Hook) -> None:
        ctx.call = inputs[0]
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[1:], *output)

    @staticmethod
    def backward(ctx: Hook, upstream: Tensor | None, *_: Hook) -> Hook:
        wanted = ctx.needs_input_grad[1:]
        if upstream is None:
            return (None,) * (1 + OPERANDS)
        call = ctx.call
        if call.wanted != wanted[:DIFFERENTIABLE]:
            call = dataclasses.replace(call, wanted=Wanted(*wanted[:DIFFERENTIABLE]))
        opaque = torch.is_grad_enabled() or in_func_transform()
        run = _Gradients.apply if opaque else run_backward
        return None, *spread_out(run(call, upstream, *ctx.saved_tensors), wanted)

    @staticmethod
    def vmap(info: Hook, in_dims: Hook, call: LogSum, *tensors: Hook) -> Hook:
        size, axes, operands = info.batch_size, Operands(*in_dims[1:]), Operands(*tensors)
        if any(axis is not None for name, axis in axes._asdict().items() if "query" not in name):
            return _fold_into_batch(Rule.apply, size, axes, call, tensors)

        def join_queries(tensor: Tensor | None, axis: Hook) -> Hook:
            if tensor is None:
                return None
            stacked = (
                tensor.expand(size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
            )
            return stacked.movedim(0, 1).flatten(1, 2)

        joined = operands._replace(
            query=join_queries(operands.query, axes.query),
            query_ids=join_queries(operands.query_ids, axes.query_ids),
        )
        results = Rule.apply(dataclasses.replace(call), *joined)
        return tuple(r.unflatten(1, (size, r.shape[1] // size)) for r in results), (1, 1, 1)


class EagerRule(torch.autograd.Function):
    """The same rule in the older style, which torch.func cannot use but which is quicker to call."""

    @staticmethod
    def forward(ctx: Hook, *inputs: Hook) -> tuple[Tensor, ...]:
        output = Rule.forward(*inputs)
        Rule.setup_context(ctx, inputs, output)
        return output

    backward = staticmethod(Rule.backward)


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(call: LogSum, upstream: Tensor, *saved: Hook) -> tuple[Tensor, ...]:
        return run_backward(call, upstream, *saved)

    @staticmethod
    def setup_context(ctx: Hook, inputs: Hook, output: Hook) -> None:
        ctx.call = inputs[0]
        ctx.save_for_backward(*inputs[1 : 2 + OPERANDS])

    @staticmethod
    def backward(ctx: Hook, *cotangents: Tensor) -> Hook:
        upstream, *saved = ctx.saved_tensors
        needed = ctx.needs_input_grad[1 : 2 + OPERANDS]
        by_operand = spread_out(cotangents, ctx.call.wanted)

        def gradients(rows: slice, chunk: Operands) -> Sequence[Tensor]:
            sliced = [
                c[:, rows] if i == 0 else c for i, c in enumerate(by_operand) if c is not None
            ]
            return _second_order(ctx.call, (upstream[:, rows], *chunk), needed, sliced)

        return (
            None,
            *over_chunks(gradients, Operands(*saved), needed, 2),
            *(None,) * len(Forward._fields),
        )

    @staticmethod
    def vmap(info: Hook, in_dims: Hook, call: LogSum, *tensors: Hook) -> Hook:
        return _fold_into_batch(_Gradients.apply, info.batch_size, in_dims[1:], call, tensors)


def _second_order(
    call: LogSum, inputs: Sequence[Hook], needed: Sequence[bool], cotangents: Sequence[Tensor]
) -> list[Hook]:
    def value(*operands: Hook) -> Tensor:
        return plain_log_sum(Operands(*operands), named_kernel(call.kernel)).to(inputs[0].dtype)

    def gradients(upstream: Tensor, *operands: Hook) -> Hook:
        return pull_back(value, operands, call.wanted, upstream)

    return pull_back(gradients, inputs, needed, tuple(cotangents))
