"""Small Gaussian means and class posteriors on the CPU, by one compiled call each way.

In a training step of this size every torch operation would show in the time. Anything unusual, such
as a NaN or a label out of range, is left to the general path.
"""

from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from torchdensity._engine.dispatch import compiled_backend, report
from torchdensity._engine.operands import spread_out
from torchdensity._runtime.tensors import as_array
from torchdensity._runtime.upstream import in_forward_mode, in_func_transform, is_transformed

# Past these, pruning wins. With gradients every pair is stored, in at most 16 MiB.
_MOST_PAIRS, _MOST_WORK, _MOST_POINTS, _MOST_COLUMNS, _MOST_CELLS = 2**21, 3e8, 4096, 1024, 2**21
_WIDTHS = (1e-10, 1e10)

General = Callable[[Tensor, Tensor, Tensor, Any], Tensor]


class _Call(NamedTuple):
    loops: ModuleType
    classes: int
    width: float
    exclude: np.ndarray | None
    general: General

    def run(self, query: Tensor, data: Tensor, carried: Tensor, stored: bool) -> Any:
        points = as_array(data)
        queries = points if query is data else as_array(query)
        return self.loops.forward(
            queries, points, as_array(carried), self.classes, self.width, self.exclude, stored
        )


def direct_means(
    query: Tensor,
    data: Tensor,
    carried: Tensor,
    classes: int,
    width: Any,
    exclude: Any,
    general: General,
) -> Tensor | None:
    """(M, V) means of the values ``carried``, or (M, classes) log posteriors for those labels.

    None if this way does not suit. ``general`` gives the same from the first three and the width.
    """
    if not data.is_cpu or is_transformed() or in_forward_mode():
        return None
    if query.ndim != 2 or data.ndim != 2 or carried.ndim != (1 if classes else 2):
        return None
    (count, dim), points, columns = query.shape, data.shape[0], classes or carried.shape[1]
    pairs, each = count * points, dim if classes else dim + columns
    if not (0 < pairs <= _MOST_PAIRS and pairs * each <= _MOST_WORK and 1 < points <= _MOST_POINTS):
        return None
    if max(dim, columns) > _MOST_COLUMNS or count * (dim + 4 * columns) > _MOST_CELLS:
        return None
    learned = (
        isinstance(width, Tensor) and width.ndim == 0 and width.is_floating_point() and width.is_cpu
    )
    if not (learned or type(width) is float or type(width) is int):
        return None
    number = float(width.item() if learned else width)
    if exclude is not None:
        if not (isinstance(exclude, Tensor) and exclude.dtype == torch.long and exclude.is_cpu):
            return None
        if (exclude := as_array(exclude)).shape != (count,):
            return None
    if not _WIDTHS[0] < number < _WIDTHS[1] or not (
        backend := compiled_backend("mean_direct", data, 0)
    ):
        return None
    call = _Call(backend.loops, classes, number, exclude, general)
    moves = query.requires_grad or data.requires_grad or carried.requires_grad
    if torch.is_grad_enabled() and (moves or (learned and width.requires_grad)):
        result: Tensor | None = _Direct.apply(
            call, query, data, carried, width if learned else None
        )
    else:
        found = call.run(query, data, carried, False)
        result = found and found[0]
    if result is not None:
        report(backend.name, "pairs", count, points)
    return result


class _Direct(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, *inputs: Any) -> Any:
        if (found := call.run(inputs[0], inputs[1], inputs[2], True)) is None:
            return None
        ctx.call, ctx.state = call, found[1]
        ctx.save_for_backward(*inputs)
        return found[0]

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> Any:
        saved, needed, call = ctx.saved_tensors, ctx.needs_input_grad[1:], ctx.call
        if not (torch.is_grad_enabled() or in_func_transform()):
            *found, by_width = call.loops.backward(ctx.state, as_array(upstream), *needed)
            return None, *found, saved[3].new_tensor(by_width) if needed[3] else None
        with torch.enable_grad():
            # Fresh views, since one tensor may be both the queries and the data.
            inputs = [call.width if x is None else x.view_as(x) for x in saved]
            result = call.general(*inputs)
        chosen = [tensor for tensor, on in zip(inputs, needed, strict=True) if on]
        gradients = torch.autograd.grad(
            result, chosen, upstream, create_graph=torch.is_grad_enabled()
        )
        return None, *spread_out(gradients, needed)
