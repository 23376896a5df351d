"""The two passes of the kernel sum as library operators, which torch.compile does not look into."""

from collections.abc import Sequence

import torch
from torch import Tensor

from torchdensity._engine.autograd import DIFFERENTIABLE, OPERANDS, run_backward, run_forward
from torchdensity._engine.dispatch import forced_backend
from torchdensity._engine.log_sum import LogSum, forward_widths
from torchdensity._engine.operands import Operands, Wanted, spread_out
from torchdensity._runtime.upstream import Hook

_library = torch.library.Library("torchdensity", "FRAGMENT")
_TENSORS = (
    "Tensor query, Tensor data, Tensor metric, Tensor? weights, Tensor? scales, "
    "Tensor? query_ids, Tensor? data_ids"
)
_SETTINGS = "str kernel, float? rtol, bool checked, bool[] wanted"
# A large job reads values on the host to plan its lattice, which a CUDA graph cannot capture.
_TAGS = (torch.Tag.cudagraph_unsafe,)
_library.define(f"log_sum({_TENSORS}, {_SETTINGS}) -> (Tensor, Tensor, Tensor)", tags=_TAGS)
_library.define(
    f"log_sum_gradients(Tensor upstream, {_TENSORS}, Tensor log_sum, Tensor by_query, "
    f"Tensor by_bandwidth, {_SETTINGS}) -> Tensor[]",
    tags=_TAGS,
)


def _split_settings(arguments: Sequence[Hook]) -> tuple[Sequence[Hook], LogSum]:
    *tensors, kernel, rtol, checked, wanted = arguments
    return tensors, LogSum(kernel, rtol, checked, Wanted(*wanted), forced_backend())


def _forward_operator(*arguments: Hook) -> tuple[Tensor, ...]:
    tensors, call = _split_settings(arguments)
    results = run_forward(Operands(*tensors), call)
    return tuple(r.clone(memory_format=torch.contiguous_format) for r in results)


def _forward_shapes(*arguments: Hook) -> tuple[Tensor, ...]:
    tensors, call = _split_settings(arguments)
    operands = Operands(*tensors)
    query, widths = operands.query, forward_widths(operands, call.wanted)
    value = query.new_empty(query.shape[:2], dtype=operands.result_dtype)
    return value, *(query.new_empty(*query.shape[:2], width) for width in widths)


def _backward_operator(*arguments: Hook) -> list[Tensor]:
    tensors, call = _split_settings(arguments)
    return [gradient.contiguous() for gradient in run_backward(call, *tensors)]


def _backward_shapes(*arguments: Hook) -> list[Tensor]:
    tensors, call = _split_settings(arguments)
    return [x.new_empty(x.shape) for x, on in zip(tensors[1:], call.wanted, strict=False) if on]


def _save_for_operator(ctx: Hook, inputs: Hook, output: Hook) -> None:
    ctx.settings = inputs[OPERANDS:-1]
    ctx.save_for_backward(*inputs[:OPERANDS], *output)


def _operator_backward(ctx: Hook, upstream: Tensor, *_: Hook) -> Hook:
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


def opaque_log_sum(operands: Operands, kernel: str, rtol: float | None, checked: bool) -> Tensor:
    return torch.ops.torchdensity.log_sum(*operands, kernel, rtol, checked, list(operands.wanted))[
        0
    ]
