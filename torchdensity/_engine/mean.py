"""The weighted mean's one autograd rule, for eager mode, ``torch.func`` and ``torch.compile``.

First derivatives are fused. Their own derivatives recompute the plain form, chunk by chunk.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from torchdensity._engine import mean_passes as passes
from torchdensity._engine.dispatch import forced_backend, use_backend
from torchdensity._engine.mean_job import Sums, Terms, Wanted
from torchdensity._engine.mean_passes import Kept, Prepared
from torchdensity._engine.mean_plain import plain_sums, query_chunks
from torchdensity._engine.operands import spread_out
from torchdensity._engine.recompute import pull_back
from torchdensity._kernels.lookup import named_kernel
from torchdensity._runtime.upstream import in_forward_mode, in_func_transform

_TERMS, _DIFFERENTIABLE = len(Terms._fields), len(Wanted._fields)


class _Settings(NamedTuple):
    kernel: str
    classes: int
    backend: str | None


def kernel_means(
    terms: Terms, kernel: str = "gaussian", classes: int = 1, kept: Kept | None = None
) -> tuple[Tensor, Tensor]:
    """Differentiable log sums (B, M, classes) and means (B, M, V).

    ``kept`` may be reused while all but the queries are unchanged, and vouches for them.
    """
    if in_forward_mode():
        # Nested forward-mode derivatives of a custom function are silently zero.
        parts = [plain_sums(part, named_kernel(kernel), classes) for _, part in query_chunks(terms)]
        return torch.cat([part[0] for part in parts], 1), torch.cat([part[1] for part in parts], 1)
    training = torch.is_grad_enabled() and any(
        [x is not None and x.requires_grad for x in terms[:_DIFFERENTIABLE]]  # noqa: C419
    )
    if torch.compiler.is_compiling():
        # An exported program may be differentiated later, whatever its example needed.
        training = training or torch.compiler.is_exporting()
        sums = torch.ops.torchdensity.means(*terms, kernel, classes, training)
    elif in_func_transform():
        sums = _Means.apply(_Settings(kernel, classes, forced_backend()), *terms)
    elif training:
        sums = _EagerMeans.apply((_Settings(kernel, classes, forced_backend()), kept), *terms)
    else:
        sums = _forward(terms, kernel, classes, False, kept)[0]
    return sums[0], sums[1]


@torch.no_grad()
def _forward(
    terms: Terms, kernel: str, classes: int, training: bool, kept: Kept | None = None
) -> tuple[Sums, Prepared | None]:
    if passes.is_empty(terms):
        return passes.empty_sums(terms, classes, training), None
    prepared = passes.prepare(terms, kernel, classes, kept)
    return passes.forward(prepared, training), prepared


def _backward(
    settings: _Settings,
    wanted: Wanted,
    tensors: Sequence[Any],
    prepared: Prepared | None = None,
) -> tuple[Tensor, ...]:
    """The wanted gradients only. ``tensors`` are the two upstreams, the terms and the sums."""
    by_log_sums, by_means, *saved = tensors
    terms, sums = Terms(*saved[:_TERMS]), Sums(*saved[_TERMS:])
    if passes.is_empty(terms):
        return tuple(torch.zeros_like(x) for x, on in zip(saved, wanted, strict=False) if on)
    if prepared is None:
        with use_backend(settings.backend):
            prepared = passes.prepare(terms, settings.kernel, settings.classes)
    gradients = passes.backward(prepared, sums, by_log_sums, by_means, wanted)
    return tuple(gradient for gradient in gradients if gradient is not None)


def _fold_into_batch(
    apply: Callable[..., Any], size: int, axes: Sequence[int | None], tensors: Sequence[Any]
) -> Any:
    """A vmap rule: the mapped axis joins the leading batch axis."""
    stacks = [
        x if x is None else x.expand(size, *x.shape) if axis is None else x.movedim(axis, 0)
        for x, axis in zip(tensors, axes, strict=True)
    ]
    results = apply(*(x if x is None else x.flatten(0, 1) for x in stacks))
    return tuple(r.unflatten(0, (size, len(r) // size)) for r in results), (0,) * len(results)


class _Means(torch.autograd.Function):
    @staticmethod
    def forward(settings: _Settings, *terms: Any) -> tuple[Tensor, ...]:
        return tuple(_forward(Terms(*terms), settings.kernel, settings.classes, True)[0])

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.settings, ctx.prepared, ctx.borrowed = inputs[0], None, False
        ctx.mark_non_differentiable(output[2])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs[1:], *output)

    @staticmethod
    def backward(ctx: Any, by_log_sums: Tensor | None, by_means: Tensor | None, _: None) -> Any:
        needed = ctx.needs_input_grad[1:]
        wanted, saved = Wanted(*needed[:_DIFFERENTIABLE]), ctx.saved_tensors
        # Sorted copies are freed with the graph, and made alike again; a model's could differ.
        prepared, ctx.prepared = ctx.prepared, ctx.prepared if ctx.borrowed else None
        if torch.is_grad_enabled() or in_func_transform():
            sums = [x.detach() for x in saved[_TERMS:]]
            upstreams = [
                torch.zeros_like(result) if given is None else given
                for given, result in zip((by_log_sums, by_means), sums, strict=False)
            ]
            gradients = _Gradients.apply(ctx.settings, wanted, *upstreams, *saved[:_TERMS], *sums)
        else:
            gradients = _backward(ctx.settings, wanted, (by_log_sums, by_means, *saved), prepared)
        return None, *spread_out(gradients, needed)

    @staticmethod
    def vmap(info: Any, in_dims: Any, settings: _Settings, *terms: Any) -> Any:
        return _fold_into_batch(
            lambda *folded: _Means.apply(settings, *folded), info.batch_size, in_dims[1:], terms
        )


class _EagerMeans(torch.autograd.Function):
    """The same rule in the older style, which is quicker to call and can keep its sorted copies."""

    @staticmethod
    def forward(ctx: Any, given: tuple[_Settings, Kept | None], *terms: Any) -> tuple[Tensor, ...]:
        settings, kept = given
        sums, prepared = _forward(Terms(*terms), settings.kernel, settings.classes, True, kept)
        _Means.setup_context(ctx, (settings, *terms), sums)
        ctx.prepared, ctx.borrowed = prepared, kept is not None
        return tuple(sums)

    backward = staticmethod(_Means.backward)


class _Gradients(torch.autograd.Function):
    @staticmethod
    def forward(settings: _Settings, wanted: Wanted, *tensors: Any) -> tuple[Tensor, ...]:
        return _backward(settings, wanted, tensors)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.settings, ctx.wanted = inputs[:2]
        ctx.save_for_backward(*inputs[2 : 4 + _TERMS])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        by_log_sums, by_means, *terms = ctx.saved_tensors
        needed, wanted = ctx.needs_input_grad[2 : 4 + _TERMS], ctx.wanted
        kernel, classes = named_kernel(ctx.settings.kernel), ctx.settings.classes

        def sums(*terms: Any) -> tuple[Tensor, Tensor]:
            return plain_sums(Terms(*terms), kernel, classes)

        def gradients(by_log_sums: Tensor, by_means: Tensor, *terms: Any) -> Any:
            return pull_back(sums, terms, wanted, (by_log_sums, by_means))

        # The two upstreams and the query go by rows; the other gradients add up.
        pieces: list[list[Tensor]] = [[] for _ in needed]
        for rows, part in query_chunks(Terms(*terms)):
            own = (cotangents[0][:, rows], *cotangents[1:]) if wanted.query else cotangents
            inputs = (by_log_sums[:, rows], by_means[:, rows], *part)
            found = spread_out(pull_back(gradients, inputs, needed, own), needed)
            for i, (piece, new) in enumerate(zip(pieces, found, strict=True)):
                if new is not None:
                    piece.append(new + piece.pop() if i > 2 and piece else new)
        joined = [torch.cat(piece, 1) if piece else None for piece in pieces]
        return None, None, *joined, *(None,) * len(Sums._fields)

    @staticmethod
    def vmap(info: Any, in_dims: Any, settings: _Settings, wanted: Wanted, *tensors: Any) -> Any:
        def apply(*folded: Any) -> Any:
            return _Gradients.apply(settings, wanted, *folded)

        return _fold_into_batch(apply, info.batch_size, in_dims[2:], tensors)


# torch.compile sees the same two steps as library operators, which it does not look into.
_library = torch.library.Library("torchdensity", "FRAGMENT")
_TENSORS = ", ".join(
    f"Tensor{'?' * (name in Terms._field_defaults)} {name}" for name in Terms._fields
)
# The torch back end reads values on the host, which a CUDA graph could not replay.
for _schema in (
    f"means({_TENSORS}, str kernel, SymInt classes, bool training) -> (Tensor, Tensor, Tensor)",
    f"means_gradients(Tensor by_log_sums, Tensor by_means, {_TENSORS}, Tensor log_sums, "
    "Tensor means, Tensor excess, str kernel, SymInt classes, bool[] wanted) -> Tensor[]",
):
    _library.define(_schema, tags=[torch.Tag.cudagraph_unsafe])


def _forward_operator(*arguments: Any) -> tuple[Tensor, ...]:
    sums = _forward(Terms(*arguments[:_TERMS]), *arguments[_TERMS:])[0]
    return tuple(result.contiguous() for result in sums)


def _forward_shapes(*arguments: Any) -> tuple[Tensor, ...]:
    return tuple(passes.empty_sums(Terms(*arguments[:_TERMS]), *arguments[-2:]))


def _backward_operator(*arguments: Any) -> list[Tensor]:
    *tensors, kernel, classes, wanted = arguments
    with torch.no_grad():
        gradients = _backward(
            _Settings(kernel, classes, forced_backend()), Wanted(*wanted), tensors
        )
    return [gradient.contiguous() for gradient in gradients]


def _backward_shapes(*arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x, on in zip(arguments[2:], arguments[-1], strict=False) if on]


def _save_for_operator(ctx: Any, inputs: Any, output: Any) -> None:
    ctx.settings = inputs[_TERMS:-1]
    ctx.save_for_backward(*inputs[:_TERMS], *output)


def _operator_backward(ctx: Any, by_log_sums: Tensor, by_means: Tensor, _: Tensor) -> Any:
    wanted = list(ctx.needs_input_grad[:_DIFFERENTIABLE])
    gradients = torch.ops.torchdensity.means_gradients(
        by_log_sums, by_means, *ctx.saved_tensors, *ctx.settings, wanted
    )
    return *spread_out(gradients, wanted), *(None,) * (_TERMS - _DIFFERENTIABLE + 3)


for _name, _run, _shapes in (
    ("means", _forward_operator, _forward_shapes),
    ("means_gradients", _backward_operator, _backward_shapes),
):
    _library.impl(_name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"torchdensity::{_name}", _shapes, lib=_library)
torch.library.register_autograd(
    "torchdensity::means", _operator_backward, setup_context=_save_for_operator, lib=_library
)
