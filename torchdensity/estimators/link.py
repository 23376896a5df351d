"""A buffer of one zero that stands for a model's fitted state wherever buffers are copied or averaged.

``AveragedModel`` and hand-written moving averages update a copy of a model buffer by buffer. Rows
cannot be buffers: their number changes, their average means nothing, and DistributedDataParallel
would overwrite each rank's. So writing one model's link into another's, by any operation, hands over
the state as it is. A link that arrives from another process is plain data, and hands over nothing.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

LINK = "state_link"
_ALIASING = ("detach", "to", "data")
_ASSIGNING = ("__set__", "__setitem__", "__iadd__", "__isub__")


class Follower(Protocol):
    def _follow(self, source: Any) -> None: ...


class Link(Tensor):
    owner: "weakref.ref[Follower] | None" = None  # whose state a write to this tensor replaces
    sources: "tuple[weakref.ref[Follower], ...]" = ()  # whose links it was computed from

    @classmethod
    def of(cls, model: Follower, device: torch.device) -> "Link":
        if torch.is_inference_mode_enabled():
            with torch.inference_mode(False):
                return cls.of(model, device)
        link = torch.zeros(1, dtype=torch.float32, device=device).as_subclass(cls)
        link.owner = weakref.ref(model)
        link.sources = (link.owner,)
        return link

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        result = Tensor.__torch_function__(func, (), args, kwargs)
        name = getattr(func, "__name__", "")
        if name == "__get__" and func.__self__ is Tensor.data:  # type: ignore[attr-defined]
            name = "data"
        if name == "__get__" or torch.compiler.is_compiling():
            return result
        if not name.startswith("_foreach_"):
            return _outcome(name, [*args, *(kwargs or {}).values()], result)
        lists = [operand for operand in args if isinstance(operand, list | tuple)]
        rows = zip(zip(*lists, strict=True), result or args[0], strict=True)
        return [_outcome(name, operands, each) for operands, each in rows]

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.as_subclass(Tensor).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.as_subclass(Tensor).clone()


def _outcome(name: str, operands: Sequence[Any], result: Any) -> Any:
    sources = tuple(ref for x in operands if isinstance(x, Link) for ref in x.sources)
    if not sources:
        return result
    first = operands[0]
    owner = first.owner if isinstance(first, Link) else None
    if name in _ASSIGNING or (name.endswith("_") and not name.endswith("__")):
        if owner is None and isinstance(first, Link):
            first.sources = sources
        elif owner is not None and (model := owner()) is not None:
            for source in {ref() for ref in sources} - {model, None}:
                model._follow(source)
    elif type(result) is Tensor and result.shape == (1,):
        result = result.as_subclass(Link)
        result.owner, result.sources = owner if name in _ALIASING else None, sources
    return result
