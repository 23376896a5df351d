"""Under torch.compile, a bounded or periodic sum is one operator: its images depend on the values."""

import torch
from torch import Tensor

from torchdensity._model.bandwidth import Bandwidth
from torchdensity._model.folded import FoldedMixture
from torchdensity._model.mixture import Mixture
from torchdensity._model.space import Axis, Space
from torchdensity._runtime.upstream import Hook

_ARGUMENTS = (
    "Tensor query, Tensor factor, Tensor centres, Tensor? weights, Tensor? scales, Tensor? exclude, "
    "Tensor? ids, Tensor axes, str kind, str kernel, float? rtol"
)
_TENSORS = 8


class OpaqueFoldedMixture(Mixture):
    """Differentiable in the queries and the bandwidth."""

    _FIELDS = (*Mixture._FIELDS, "walls")
    walls: Tensor | None = None  # (2, D), in place of the space's own

    def log_sum(
        self, query: Tensor, exclude: Tensor | None = None, baseline: Tensor | None = None
    ) -> Tensor:
        width, ids = self.bandwidth, None if exclude is None else self.ids()
        rows = [[axis.low, axis.high, axis.period or 0.0] for axis in self.space.axes]
        axes = torch.tensor(rows, dtype=torch.float64, device="cpu")
        if self.walls is not None:
            axes = torch.cat([self.walls.T.to(axes), axes[:, 2:]], 1)
        tensors = (
            query,
            width.factor,
            self.centres,
            self.weights,
            width.scales,
            exclude,
            ids,
            axes,
        )
        return torch.ops.torchdensity.folded_sum(*tensors, width.kind, self.kernel, self.rtol)

    def fold(self, points: Tensor) -> Tensor:
        start = self.space.usual_start(self.centres[0])
        return self.space.fold(points.to(start.dtype), start).to(points.dtype)


def _log_sum(query: Tensor, factor: Tensor, centres: Tensor, *rest: Hook) -> Tensor:
    weights, scales, exclude, ids, axes, kind, kernel, rtol = rest
    space = Space(tuple(Axis(low, high, period or None) for low, high, period in axes))
    mixture = FoldedMixture(
        centres, Bandwidth(kind, factor, scales), kernel, weights, space, rtol, True
    )
    if ids is not None:
        mixture = mixture.owned_by(ids[0], 0)
    return mixture.log_sum(query, exclude).to(factor.dtype).contiguous()


def _with_listed_axes(arguments: tuple[Hook, ...]) -> list[Hook]:
    return [*arguments[: _TENSORS - 1], arguments[_TENSORS - 1].tolist(), *arguments[_TENSORS:]]


def _forward(*arguments: Hook) -> Tensor:
    with torch.no_grad():
        return _log_sum(*_with_listed_axes(arguments))


def _gradients(upstream: Tensor, *arguments: Hook) -> tuple[Tensor, Tensor]:
    query, factor, *rest = _with_listed_axes(arguments)
    rest = [x.detach() if isinstance(x, Tensor) else x for x in rest]
    # Ordinary autograd is switched off inside an operator.
    pull_back = torch.func.vjp(lambda q, f: _log_sum(q, f, *rest), query, factor)[1]
    by_query, by_factor = pull_back(upstream)
    return by_query.contiguous(), by_factor.contiguous()


def _save(ctx: Hook, inputs: tuple[Hook, ...], output: Tensor) -> None:
    ctx.settings = inputs[_TENSORS:]
    ctx.save_for_backward(*inputs[:_TENSORS])


def _backward(ctx: Hook, upstream: Tensor) -> tuple[Tensor | None, ...]:
    found = torch.ops.torchdensity.folded_sum_gradients(upstream, *ctx.saved_tensors, *ctx.settings)
    return *found, *(None,) * (_TENSORS + len(ctx.settings) - 2)


def _value_shape(query: Tensor, factor: Tensor, *_: Hook) -> Tensor:
    return factor.new_empty(query.shape[:2])


def _gradient_shapes(
    upstream: Tensor, query: Tensor, factor: Tensor, *_: Hook
) -> tuple[Tensor, Tensor]:
    return query.new_empty(query.shape), factor.new_empty(factor.shape)


_library = torch.library.Library("torchdensity", "FRAGMENT")
for _name, _schema, _run, _shapes in (
    ("folded_sum", f"({_ARGUMENTS}) -> Tensor", _forward, _value_shape),
    (
        "folded_sum_gradients",
        f"(Tensor upstream, {_ARGUMENTS}) -> (Tensor, Tensor)",
        _gradients,
        _gradient_shapes,
    ),
):
    _library.define(_name + _schema, tags=(torch.Tag.cudagraph_unsafe,))
    _library.impl(_name, _run, "CompositeExplicitAutograd")
    torch.library.register_fake(f"torchdensity::{_name}", _shapes, lib=_library)
torch.library.register_autograd(
    "torchdensity::folded_sum", _backward, setup_context=_save, lib=_library
)
