"""Under ``torch.export`` a model's verb is one operator, which holds the saved state and runs it.

So the program takes the same paths as the model, whatever they depend on, for any number of queries.
"""

import functools
import importlib
import inspect
import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from torch.utils.weak import WeakTensorKeyDictionary

from torchdensity._runtime import jsonable
from torchdensity._runtime.upstream import revision
from torchdensity.estimators.fitted import fitting, map_tensors

if TYPE_CHECKING:
    from torchdensity.estimators.base import Estimator

# By a program's first fitted tensor, so that a model lives as long as its program.
_models = WeakTensorKeyDictionary()


def exportable(method: Callable[..., Any]) -> Callable[..., Any]:
    """For a method that answers tensors with one tensor."""

    @functools.wraps(method)
    def verb(self: "Estimator", *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_exporting() and not torch.compiler.is_dynamo_compiling():
            return _recorded(self, method, args, kwargs)
        return method(self, *args, **kwargs)

    return verb


def _snapshot(model: "Estimator") -> "Estimator":
    """With copies of the fitted tensors: a program must not follow later fits, nor save their views."""
    twin = object.__new__(type(model))
    twin.__dict__.update(model.__dict__)

    @fitting
    def copy_state() -> None:
        twin._settle()
        for name in twin._tensors:
            twin.__dict__[name] = map_tensors(_packed, getattr(twin, name), name)

    # Export records only its own thread.
    with ThreadPoolExecutor(1) as thread:
        thread.submit(copy_state).result()
    return twin


def _packed(_: str, tensor: Tensor) -> Tensor:
    return tensor.clone(memory_format=torch.contiguous_format)


def _recorded(model: "Estimator", method: Any, args: Any, kwargs: Any) -> Any:
    model._require_fitted()
    _, *given = inspect.signature(method).bind(model, *args, **kwargs).arguments.items()
    inputs = {name: value for name, value in given if isinstance(value, Tensor)}
    description, state = _snapshot(model)._described()
    if not inputs or json.dumps(jsonable.FUNCTION) in description:
        return method(model, *args, **kwargs)  # A user's own function can only be traced.
    trained = {key: getattr(model, key) for key in sorted(model._extra_keys)}
    state |= {key: tensor for key, tensor in trained.items() if tensor is not None}
    # A saved program takes all empty constants for one, since they share the null address.
    state = {
        k: t if t.numel() else torch.empty(t.shape, dtype=t.dtype, device=t.device)
        for k, t in state.items()
    }
    public = importlib.import_module("torchdensity").__all__
    call = {
        "estimator": next(c.__name__ for c in type(model).__mro__ if c.__name__ in public),
        "verb": method.__name__,
        "inputs": list(inputs),
        "options": {name: value for name, value in given if name not in inputs},
        "state": list(state),
    }
    like = model._result_like(method.__name__, **inputs)
    tensors = [*inputs.values(), *state.values()]
    return torch.ops.torchdensity.answer(tensors, like, jsonable.dumps(call), description)


@fitting
def _rebuilt(call: dict[str, Any], text: str, state: list[Tensor]) -> "Estimator":
    filled = [tensor for tensor in state if tensor.numel()] or state
    stamp = (text, [(id(tensor), revision(tensor)) for tensor in filled])
    kept = _models.get(filled[0])
    if kept is None or kept[0] != stamp:
        description = jsonable.loads(text)
        kind = getattr(importlib.import_module("torchdensity"), call["estimator"])
        model = kind(**description["parameters"])
        model._load(description, dict(zip(call["state"], state, strict=True)), own=True)
        kept = _models[filled[0]] = (stamp, model, filled[1:])
    return kept[1]


def _run(
    tensors: list[Tensor], call_text: str, description: str
) -> tuple[Tensor, dict[int, Tensor]]:
    """The answer, and the model's parameters by their positions among the tensors."""
    call = jsonable.loads(call_text)
    count = len(call["inputs"])
    model = _rebuilt(call, description, tensors[count:])
    inputs = dict(zip(call["inputs"], tensors, strict=False))
    parameters: dict[int, Tensor] = {
        count + call["state"].index(name): p for name, p in model.named_parameters()
    }
    return getattr(model, call["verb"])(**inputs, **call["options"]), parameters


def _answer(tensors: list[Tensor], like: Tensor, call: str, description: str) -> Tensor:
    with torch.no_grad():
        result, _ = _run(tensors, call, description)
        return torch.empty_like(like).copy_(result.reshape(like.shape))


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    tensors, _, *ctx.texts = inputs
    ctx.save_for_backward(*tensors)


@once_differentiable
def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    tensors, count = list(ctx.saved_tensors), len(jsonable.loads(ctx.texts[0])["inputs"])
    wanted = [i for i, tensor in enumerate(tensors) if tensor.requires_grad]
    leaves = {i: tensors[i].detach().requires_grad_() for i in wanted if i < count}
    with torch.enable_grad():
        result, parameters = _run([leaves.get(i, t) for i, t in enumerate(tensors)], *ctx.texts)
    leaves |= parameters
    found = {}
    if result.requires_grad:
        gradients = torch.autograd.grad(
            result,
            list(leaves.values()),
            gradient.reshape(result.shape).to(result),
            allow_unused=True,
        )
        found = dict(zip(leaves, gradients, strict=True))
    return [found.get(i) if i in wanted else None for i in range(len(tensors))], None, None, None


_library = torch.library.Library("torchdensity", "FRAGMENT")
_library.define(
    "answer(Tensor[] tensors, Tensor like, str call, str description) -> Tensor",
    tags=[torch.Tag.cudagraph_unsafe],
)
_library.impl("answer", _answer, "CompositeExplicitAutograd")
torch.library.register_fake(
    "torchdensity::answer", lambda tensors, like, *_: torch.empty_like(like), lib=_library
)
torch.library.register_autograd(
    "torchdensity::answer", _backward, setup_context=_save, lib=_library
)
