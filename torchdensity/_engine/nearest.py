"""The k nearest points as one call, and as the operator that transforms and the compiler see."""

import functools
from typing import Protocol

import torch
from torch import Tensor

from torchdensity._engine.index import Index
from torchdensity._engine.metric import Metric
from torchdensity._engine.search import Found
from torchdensity._runtime.upstream import is_transformed


def nearest(
    query: Tensor,
    data: Tensor,
    k: int,
    exclude: Tensor | None = None,
    cosine: bool = False,
    checked: bool = False,
    cache: dict[object, object] | None = None,
    *,
    order: float = 2.0,
    ids: Tensor | None = None,
) -> Found:
    """Distances and rows (B, M, k), nearest first, without gradients.

    Args:
        exclude: (B, M); a query does not meet the points that have this id.
        checked: the data is known to be finite and, for cosines, to have no zero row.
        cache: keeps the prepared points for later calls with the same data, ids and metric.
        ids: (B, N); by default, the row numbers.
    """
    if is_transformed():
        found = torch.ops.torchdensity.nearest(
            query.detach(), data.detach(), k, exclude, ids, order, cosine, checked
        )
        return Found(*found)
    index = None if cache is None else cache.get("index")
    if not isinstance(index, Index):
        index = Index(data, Metric(order, cosine), ids, checked)
        if cache is not None:
            cache["index"] = index
    return index.nearest(query, k, exclude)


def _search(
    query: Tensor,
    data: Tensor,
    k: int,
    exclude: Tensor | None,
    ids: Tensor | None,
    order: float,
    cosine: bool,
    checked: bool,
) -> tuple[Tensor, Tensor]:
    found = Index(data, Metric(order, cosine), ids, checked).nearest(query, k, exclude)
    return found.distances.contiguous(), found.rows.contiguous()


def _shapes(query: Tensor, data: Tensor, k: int, *_: object) -> tuple[Tensor, Tensor]:
    shape = (*query.shape[:2], k)
    return query.new_empty(shape), query.new_empty(shape, dtype=torch.long)


class _Mapping(Protocol):
    batch_size: int


def _folded(size: int, value: object, axis: int | None) -> object:
    if not isinstance(value, Tensor):
        return value
    stacked = value.expand(size, *value.shape) if axis is None else value.movedim(axis, 0)
    return stacked.flatten(0, 1)


def _mapped(
    info: _Mapping, axes: tuple[int | None, ...], *arguments: object
) -> tuple[tuple[Tensor, ...], tuple[int, int]]:
    fold = functools.partial(_folded, info.batch_size)
    results = torch.ops.torchdensity.nearest(*map(fold, arguments, axes))
    return tuple(result.unflatten(0, (info.batch_size, -1)) for result in results), (0, 0)


_library = torch.library.Library("torchdensity", "FRAGMENT")
_library.define(
    "nearest(Tensor query, Tensor data, SymInt k, Tensor? exclude, Tensor? ids, float order,"
    " bool cosine, bool checked) -> (Tensor, Tensor)",
    # It reads values on the host, which a CUDA graph cannot capture.
    tags=[tag] if (tag := getattr(torch.Tag, "cudagraph_unsafe", None)) else [],
)
_library.impl("nearest", _search, "CompositeExplicitAutograd")
torch.library.register_fake("torchdensity::nearest", _shapes, lib=_library)
torch.library.register_vmap("torchdensity::nearest", _mapped, lib=_library)
