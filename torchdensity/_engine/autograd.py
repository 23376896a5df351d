"""The one autograd rule of the kernel sum, for eager mode, ``torch.func`` and ``torch.compile``.

First derivatives are fused. Their own derivatives recompute the reference, chunk by chunk.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from torchdensity._engine import planner
from torchdensity._engine.dispatch import forced_backend, use_backend
from torchdensity._engine.gradients import log_sum_gradients
from torchdensity._engine.plain import plain_log_sum, query_chunks
from torchdensity._engine.planner import DIFFERENTIABLE, Forward, Operands, Options
from torchdensity._engine.recompute import over_chunks, pull_back, spread_out
from torchdensity._kernels.lookup import named_kernel
from torchdensity._runtime.upstream import in_forward_mode, in_func_transform

_OPERANDS = len(Operands._fields)


def log_kernel_sum(
    operands: Operands,
    kernel: str,
    rtol: float | None = None,
    checked: bool = False,
    cache: dict[Any, Any] | None = None,
    baseline: Tensor | None = None,
) -> Tensor:
    """Differentiable (B, M) log sums. ``cache`` may be reused while all but the queries are unchanged."""
    if in_forward_mode():
        # Nested forward-mode derivatives of a custom function are silently zero.
        chunks = query_chunks(operands)
        return torch.cat([plain_log_sum(chunk, named_kernel(kernel)) for _, chunk in chunks], 1)
    recording = torch.is_grad_enabled()
    wanted = [recording and x is not None and x.requires_grad for x in operands[:DIFFERENTIABLE]]
    if torch.compiler.is_compiling():
        value: Tensor = torch.ops.torchdensity.log_sum(*operands, kernel, rtol, checked, wanted)[0]
        return value
    transformed = in_func_transform()
    baseline = None if transformed else baseline
    options = Options(kernel, rtol, checked, tuple(wanted), forced_backend(), cache, {}, baseline)
    if transformed:
        value = _LogSum.apply(options, *operands)[0]
    elif any(wanted):
        value = _EagerLogSum.apply(options, *operands)[0]
    else:
        value = _run_forward(operands, options).log_sum
    return value


def _without_autocast(like: Tensor) -> contextlib.AbstractContextManager[Any]:
    kind = "cpu" if like.is_cpu else like.device.type
    if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
        return torch.autocast(kind, enabled=False)
    return contextlib.nullcontext()


def _run_forward(operands: Operands, options: Options) -> Forward:
    with _without_autocast(operands.data):
        return planner.log_sum(operands, options)


def _run_backward(options: Options, upstream: Tensor, *saved: Any) -> tuple[Tensor, ...]:
    """The wanted gradients only."""
    operands, forward = Operands(*saved[:_OPERANDS]), Forward(*saved[_OPERANDS:])
    with use_backend(options.backend), _without_autocast(upstream):
        gradients = log_sum_gradients(upstream, operands, forward, options)
    return tuple(gradient for gradient in gradients if gradient is not None)


def _fold_into_batch(
    apply: Callable[..., Any], size: int, axes: Sequence[Any], options: Options, tensors: Any
) -> Any:
    """A vmap rule: the mapped axis joins the leading batch axis."""

    def fold(tensor: Tensor | None, axis: int | None) -> Tensor | None:
        if tensor is None:
            return None
        stacked = tensor.expand(size, *tensor.shape) if axis is None else tensor.movedim(axis, 0)
        return stacked.flatten(0, 1)

    results = apply(dataclasses.replace(options, cache=None, memo=None), *map(fold, tensors, axes))
    return tuple(result.unflatten(0, (size, -1)) for result in results), (0,) * len(results)


class _LogSum(torch.autograd.Function):
    @staticmethod
    def forward(options: Options, *operands: Any) -> tuple[Tensor, ...]:
        return tuple(_run_forward(Operands(*operands), options))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.options = inputs[0]
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[1:], *output)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None, *_: Any) -> Any:
        wanted = ctx.needs_input_grad[1:]
        if upstream is None:
            return (None,) * (1 + _OPERANDS)
        options = ctx.options
        if options.wanted != wanted[:DIFFERENTIABLE]:
            options = dataclasses.replace(options, wanted=wanted[:DIFFERENTIABLE])
        opaque = torch.is_grad_enabled() or in_func_transform()
        run = _Gradients.apply if opaque else _run_backward
        return None, *spread_out(run(options, upstream, *ctx.saved_tensors), wanted)

    @staticmethod
    def vmap(info: Any, in_dims: Any, options: Options, *tensors: Any) -> Any:
        size, axes, operands = info.batch_size, Operands(*in_dims[1:]), Operands(*tensors)
        if any(axis is not None for name, axis in axes._asdict().items() if "query" not in name):
            return _fold_into_batch(_LogSum.apply, size, axes, options, tensors)

        def join_queries(tensor: Tensor | None, axis: Any) -> Any:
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
        results = _LogSum.apply(dataclasses.replace(options, memo=None), *joined)
        return tuple(r.unflatten(1, (size, r.shape[1] // size)) for r in results), (1, 1, 1)


class _EagerLogSum(torch.autograd.Function):
    """The same rule in the older style, which torch.func cannot use but which is quicker to call."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> tuple[Tensor, ...]:
        output = _LogSum.forward(*inputs)
        _LogSum.setup_context(ctx, inputs, output)
        return output

    backward = staticmethod(_LogSum.backward)


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(options: Options, upstream: Tensor, *saved: Any) -> tuple[Tensor, ...]:
        return _run_backward(options, upstream, *saved)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.options = inputs[0]
        ctx.save_for_backward(*inputs[1 : 2 + _OPERANDS])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        upstream, *saved = ctx.saved_tensors
        needed = ctx.needs_input_grad[1 : 2 + _OPERANDS]
        by_operand = spread_out(cotangents, ctx.options.wanted)

        def gradients(rows: slice, chunk: Operands) -> Sequence[Tensor]:
            sliced = [
                c[:, rows] if i == 0 else c for i, c in enumerate(by_operand) if c is not None
            ]
            return _second_order(ctx.options, (upstream[:, rows], *chunk), needed, sliced)

        return (
            None,
            *over_chunks(gradients, Operands(*saved), needed, 2),
            *(None,) * len(Forward._fields),
        )

    @staticmethod
    def vmap(info: Any, in_dims: Any, options: Options, *tensors: Any) -> Any:
        return _fold_into_batch(_Gradients.apply, info.batch_size, in_dims[1:], options, tensors)


def _second_order(
    options: Options, inputs: Sequence[Any], needed: Sequence[bool], cotangents: Sequence[Tensor]
) -> list[Any]:
    def value(*operands: Any) -> Tensor:
        return plain_log_sum(Operands(*operands), named_kernel(options.kernel)).to(inputs[0].dtype)

    def gradients(upstream: Tensor, *operands: Any) -> Any:
        return pull_back(value, operands, options.wanted, upstream)

    return pull_back(gradients, inputs, needed, tuple(cotangents))


# torch.compile sees the same two steps as library operators, which it does not look into.
_library = torch.library.Library("torchdensity", "FRAGMENT")
_TENSORS = (
    "Tensor query, Tensor data, Tensor metric, Tensor? weights, Tensor? scales, "
    "Tensor? query_ids, Tensor? data_ids"
)
_SETTINGS = "str kernel, float? rtol, bool checked, bool[] wanted"
_library.define(f"log_sum({_TENSORS}, {_SETTINGS}) -> (Tensor, Tensor, Tensor)")
_library.define(
    f"log_sum_gradients(Tensor upstream, {_TENSORS}, Tensor log_sum, Tensor by_query, "
    f"Tensor by_bandwidth, {_SETTINGS}) -> Tensor[]"
)


def _split_settings(arguments: Sequence[Any]) -> tuple[Sequence[Any], Options]:
    *tensors, kernel, rtol, checked, wanted = arguments
    return tensors, Options(kernel, rtol, checked, tuple(wanted), forced_backend())


def _forward_operator(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, options = _split_settings(arguments)
    results = _run_forward(Operands(*tensors), options)
    return tuple(r.clone(memory_format=torch.contiguous_format) for r in results)


def _forward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    tensors, options = _split_settings(arguments)
    operands = Operands(*tensors)
    query, widths = operands.query, planner.forward_widths(operands, options.wanted)
    value = query.new_empty(query.shape[:2], dtype=planner.log_sum_dtype(operands))
    return value, *(query.new_empty(*query.shape[:2], width) for width in widths)


def _backward_operator(*arguments: Any) -> list[Tensor]:
    tensors, options = _split_settings(arguments)
    return [gradient.contiguous() for gradient in _run_backward(options, *tensors)]


def _backward_shapes(*arguments: Any) -> list[Tensor]:
    tensors, options = _split_settings(arguments)
    return [x.new_empty(x.shape) for x, on in zip(tensors[1:], options.wanted, strict=False) if on]


def _save_for_operator(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.settings = inputs[_OPERANDS:-1]
    ctx.save_for_backward(*inputs[:_OPERANDS], *output)


def _operator_backward(ctx: Any, upstream: Tensor, *_: Any) -> Any:
    wanted = ctx.needs_input_grad
    settings = (*ctx.settings, list(wanted[:DIFFERENTIABLE]))
    gradients = torch.ops.torchdensity.log_sum_gradients(upstream, *ctx.saved_tensors, *settings)
    return *spread_out(gradients, wanted[:DIFFERENTIABLE]), *(None,) * 6


for _name, _run, _shapes in (
    ("log_sum", _forward_operator, _forward_shapes),
    ("log_sum_gradients", _backward_operator, _backward_shapes),
):
    _library.impl(_name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"torchdensity::{_name}", _shapes, lib=_library)
torch.library.register_autograd(
    "torchdensity::log_sum", _operator_backward, setup_context=_save_for_operator, lib=_library
)
