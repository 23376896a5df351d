"""The default estimates by name, and the operator that ``torch.compile`` sees in their place.

Tracing their many small steps would take minutes, and would lose the steps that the CPU can skip.
"""

import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from torchdensity._information.divergence import divergence
from torchdensity._information.entropy import sample_entropy
from torchdensity._information.mutual import sample_information
from torchdensity._information.rows import Rows, apply, batch_shape
from torchdensity._runtime.upstream import in_forward_mode, in_func_transform, is_transformed


def _run(name: str, split: int, samples: Sequence[Rows]) -> Tensor:
    if name == "information":
        return apply(functools.partial(sample_information, split=split), *samples)
    return apply(sample_entropy if name == "entropy" else divergence, *samples)


def _moves(rows: Rows) -> bool:
    return torch.is_grad_enabled() and any(part is not None and part.requires_grad for part in rows)


def estimate(name: str, *samples: Rows, split: int = 0) -> Tensor:
    """The "entropy", "divergence" or "information"; for the last, x has ``split`` columns."""
    if not is_transformed() and not in_forward_mode() and not any(map(_moves, samples)):
        # Each of the many small steps is quicker without autograd's records.
        with torch.inference_mode():
            value = _run(name, split, samples)
        return value.clone()
    if not torch.compiler.is_compiling() or in_func_transform() or in_forward_mode():
        return _run(name, split, samples)
    shape = batch_shape(samples)
    inputs = [part for rows in samples for part in rows.expanded(shape)]
    # An exported program does not know which gradients its user will want.
    always = torch.compiler.is_exporting()
    wanted = [part is not None and (always or part.requires_grad) for part in inputs]
    wanted = [on and (always or torch.is_grad_enabled()) for on in wanted]
    fixed = [None if part is None else part.detach() for part in inputs]
    value, *gradients = torch.ops.torchdensity.information(fixed, wanted, name, split)
    moving = [part for part, on in zip(inputs, wanted, strict=True) if on and part is not None]
    for part, gradient in zip(moving, gradients, strict=True):
        change = ((part - part.detach()) * gradient).flatten(len(shape)).sum(-1)
        value = value + change.to(value.dtype)
    return value


def _with_gradients(
    inputs: list[Tensor], wanted: list[bool], name: str, split: int
) -> list[Tensor]:
    with torch.inference_mode(False), torch.enable_grad():
        parts = [
            v.clone().requires_grad_() if on else v for v, on in zip(inputs, wanted, strict=True)
        ]
        value = _run(name, split, [Rows(*parts[i : i + 2]) for i in range(0, len(parts), 2)])
        moving = [part for part, on in zip(parts, wanted, strict=True) if on]
        found = moving and torch.autograd.grad(value.sum(), moving, materialize_grads=True)
    return [part.detach().clone(memory_format=torch.contiguous_format) for part in (value, *found)]


def _shapes(inputs: list[Tensor], wanted: list[bool], *_: object) -> list[Tensor]:
    gradients = [v.new_empty(v.shape) for v, on in zip(inputs, wanted, strict=True) if on]
    return [inputs[0].new_empty(inputs[0].shape[:-2]), *gradients]


_library = torch.library.Library("torchdensity", "FRAGMENT")
_library.define(
    "information(Tensor?[] inputs, bool[] wanted, str name, int split) -> Tensor[]",
    tags=[torch.Tag.cudagraph_unsafe],
)
_library.impl("information", _with_gradients, "CompositeExplicitAutograd")
# Autograd passes the operator by, and so stays available inside it.
_library.impl("information", torch.library.fallthrough_kernel, "Autograd")
torch.library.register_fake("torchdensity::information", _shapes, lib=_library)
