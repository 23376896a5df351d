"""The derivatives of the local sum, for eager mode, ``torch.func``, ``torch.compile`` and export.

First derivatives are fused. Their own derivatives, and all under ``torch.func``, use the plain sum.
"""

import contextlib
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdensity._engine.dispatch import forced_backend, use_backend
from torchdensity._engine.local import dense, low_rank, plain
from torchdensity._engine.local.shapes import Accuracy, DenseShapes, Kernels, Queries
from torchdensity._runtime.upstream import in_forward_mode, in_func_transform


def _method(kernels: Kernels) -> ModuleType:
    return dense if isinstance(kernels.shapes, DenseShapes) else low_rank


def log_sums(kernels: Kernels, queries: Queries, accuracy: Accuracy) -> Tensor:
    """(M,) in the widest float type, differentiable."""
    if in_forward_mode() or in_func_transform():
        return plain.log_sums(kernels, queries)
    inputs = (queries.coords, *kernels.tensors())
    if torch.compiler.is_compiling():
        return torch.ops.torchdensity.local_sums(list(inputs), queries.ids, kernels.ids, *accuracy)
    if torch.is_grad_enabled() and any(x.requires_grad for x in inputs):
        return _LogSums.apply(_Call(kernels, queries.ids, accuracy, forced_backend()), *inputs)
    return _method(kernels).log_sums(kernels, queries, accuracy)


@torch.no_grad()
def mean_shift(kernels: Kernels, queries: Queries, accuracy: Accuracy) -> tuple[Tensor, Tensor]:
    """Log sums (M,), and steps (M, D) that never lower them."""
    sums = _method(kernels).log_sums(kernels, queries, accuracy)
    return sums, _method(kernels).mean_shift(kernels, queries, sums, accuracy)


class _Call(NamedTuple):
    kernels: Kernels
    query_ids: Tensor | None
    accuracy: Accuracy
    backend: str | None

    def forward(self, coords: Tensor) -> Tensor:
        queries = Queries(coords, self.query_ids)
        return _method(self.kernels).log_sums(self.kernels, queries, self.accuracy)

    def backward(
        self, wanted: Sequence[bool], sums: Tensor, upstream: Tensor, coords: Tensor
    ) -> list[Tensor]:
        with use_backend(self.backend) if self.backend else contextlib.nullcontext():
            return _method(self.kernels).gradients(
                self.kernels, Queries(coords, self.query_ids), sums, upstream, wanted, self.accuracy
            )


def _in_place_of(wanted: Sequence[bool], found: Sequence[Tensor]) -> Iterator[Tensor | None]:
    remaining = iter(found)
    return (next(remaining) if on else None for on in wanted)


class _LogSums(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: Tensor) -> Tensor:
        ctx.call, sums = call, call.forward(inputs[0])
        ctx.save_for_backward(sums, *inputs)
        return sums

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        call, (sums, *inputs), wanted = ctx.call, ctx.saved_tensors, ctx.needs_input_grad[1:]
        if in_func_transform() or in_forward_mode():
            found = plain.gradients(
                call.kernels, Queries(inputs[0], call.query_ids), upstream, wanted
            )
        elif torch.is_grad_enabled():
            found = _Gradients.apply(call, wanted, sums.detach(), upstream, *inputs)
        else:
            found = call.backward(wanted, sums, upstream, inputs[0])
        return None, *_in_place_of(wanted, found)


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, call: _Call, wanted: Sequence[bool], sums: Tensor, *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.call, ctx.wanted = call, wanted
        ctx.save_for_backward(*inputs)
        return tuple(call.backward(wanted, sums, *inputs[:2]))

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> tuple[Tensor | None, ...]:
        call, wanted, needed = ctx.call, ctx.wanted, ctx.needs_input_grad[3:]
        upstream, coords, *tensors = ctx.saved_tensors

        def of_run(rows: slice) -> tuple[Tensor, ...]:
            run = Queries(coords, call.query_ids).of_rows(rows)

            def gradients(upstream: Tensor, coords: Tensor, *tensors: Tensor) -> tuple[Tensor, ...]:
                kernels = Kernels.of(tensors, call.kernels.ids)
                return tuple(plain.gradients(kernels, Queries(coords, run.ids), upstream, wanted))

            own = (cotangents[0][rows], *cotangents[1:]) if wanted[0] else cotangents
            return plain.pull_back(gradients, (upstream[rows], run.coords, *tensors), needed, own)

        runs = map(of_run, plain.query_slices(call.kernels, len(coords)))
        return None, None, None, *_in_place_of(needed, plain.joined(runs, sum(needed[:2])))


# The compiler sees the same two steps as library operators, which it does not look into.
_library = torch.library.Library("torchdensity", "FRAGMENT")
_OPERANDS = "Tensor[] inputs, Tensor? query_ids, Tensor? ids, float absolute, float per_nat"
_library.define(f"local_sums({_OPERANDS}) -> Tensor", tags=[torch.Tag.cudagraph_unsafe])
_library.define(
    f"local_gradients(bool[] wanted, Tensor sums, Tensor upstream, {_OPERANDS}) -> Tensor[]",
    tags=[torch.Tag.cudagraph_unsafe],
)


def _call_of(
    inputs: Sequence[Tensor], query_ids: Tensor | None, ids: Tensor | None, *accuracy: float
) -> _Call:
    return _Call(Kernels.of(inputs[1:], ids), query_ids, Accuracy(*accuracy), None)


@torch.no_grad()
def _sums_operator(inputs: Sequence[Tensor], *rest: Any) -> Tensor:
    return _call_of(inputs, *rest).forward(inputs[0])


def _sums_shape(inputs: Sequence[Tensor], *_: object) -> Tensor:
    return inputs[2].new_empty(inputs[0].shape[0])


@torch.no_grad()
def _gradients_operator(
    wanted: Sequence[bool], sums: Tensor, upstream: Tensor, inputs: Sequence[Tensor], *rest: Any
) -> list[Tensor]:
    found = _call_of(inputs, *rest).backward(wanted, sums, upstream, inputs[0])
    return [gradient.clone(memory_format=torch.contiguous_format) for gradient in found]


def _gradients_shapes(
    wanted: Sequence[bool], sums: Tensor, upstream: Tensor, inputs: Sequence[Tensor], *_: object
) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, on in zip(inputs, wanted, strict=True) if on]


def _save_for_operator(ctx: Any, inputs: Any, output: Tensor) -> None:
    ctx.wanted, ctx.accuracy = [x.requires_grad for x in inputs[0]], inputs[3:]
    ctx.save_for_backward(output, *inputs[1:3], *inputs[0])


def _operator_backward(ctx: Any, upstream: Tensor) -> tuple[object, ...]:
    sums, query_ids, ids, *inputs = ctx.saved_tensors
    found = torch.ops.torchdensity.local_gradients(
        ctx.wanted, sums, upstream, inputs, query_ids, ids, *ctx.accuracy
    )
    return list(_in_place_of(ctx.wanted, found)), None, None, None, None


_library.impl("local_sums", _sums_operator, "CompositeExplicitAutograd")
_library.impl("local_gradients", _gradients_operator, "CompositeExplicitAutograd")
torch.library.register_fake("torchdensity::local_sums", _sums_shape, lib=_library)
torch.library.register_fake("torchdensity::local_gradients", _gradients_shapes, lib=_library)
torch.library.register_autograd(
    "torchdensity::local_sums", _operator_backward, setup_context=_save_for_operator, lib=_library
)
