"""The k-smallest reduction: planning, and the operator that transforms and the compiler see."""

import math
from typing import Any

import torch
from torch import Tensor

from torchdensity._engine.dispatch import choose_backend, report
from torchdensity._engine.problem import Cloud, Search
from torchdensity._runtime.tensors import all_finite, check_points
from torchdensity._runtime.upstream import is_transformed

# Back ends copy the points they search, so a large set of long vectors is searched in slices.
_SLICE_BYTES = 2**25
_SLICED_DIMENSIONS = 13


def unit_vectors(points: Tensor) -> Tensor:
    """A zero vector has no direction, and becomes NaN."""
    points = points / points.detach().abs().amax(-1, keepdim=True)
    return points / points.norm(dim=-1, keepdim=True)


def _unit_slice(points: Tensor, cache: dict[Any, Any], key: Any) -> Tensor:
    """``unit_vectors`` to the last bit, remembering its two divisors instead of a second copy."""
    if key not in cache:
        largest = points.abs().amax(-1, keepdim=True)
        cache[key] = largest, (points / largest).norm(dim=-1, keepdim=True)
    return (points / cache[key][0]).div_(cache[key][1])


def check_directions(points: Tensor, name: str) -> None:
    low, high = points.aminmax(dim=-1)
    if (zero := (low == 0) & (high == 0)).any():
        row = int(zero.nonzero()[0, -1])
        raise ValueError(f"{name} is zero in row {row}, which has no direction; drop such rows")


def _unit_scale(data: Tensor) -> Tensor:
    """A power of two (B, D) that keeps squared distances clear of overflow and underflow."""
    sample = data[:, :: max(1, data.shape[1] // 32)]
    typical = sample.abs().amax(2).median(1, keepdim=True).values
    power = typical.log2().round().nan_to_num(neginf=0.0).clamp(-100, 100)
    return (-power).exp2().expand(-1, data.shape[2]).contiguous()


def _slices(data: Tensor, k: int) -> list[tuple[int, int]]:
    count, size = data.shape[1], data.numel() * data.element_size()
    if data.shape[2] < _SLICED_DIMENSIONS:
        return [(0, count)]
    parts = max(
        1, min(math.ceil(size / (_SLICE_BYTES * (1 if data.is_cpu else 16))), count // (4 * k))
    )
    return [(count * i // parts, count * (i + 1) // parts) for i in range(parts)]


def _search(
    query: Tensor,
    data: Tensor,
    k: int,
    exclude: Tensor | None,
    cosine: bool,
    checked: bool,
    cache: dict[Any, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    batch, count, dim = query.shape
    if not checked:
        check_points(data, "data")
        if cosine:
            check_directions(data, "data")
    if batch * count == 0:
        return query.new_empty(batch, count, k), query.new_empty(batch, count, k, dtype=torch.long)
    given = query = unit_vectors(query) if cosine else query
    if not (query.is_cpu and all_finite(query)):
        query = query.nan_to_num(0.0, 0.0, 0.0)
    cache = {} if cache is None else cache
    if "scale" not in cache:
        cache["scale"] = data.new_ones(batch, dim) if cosine else _unit_scale(data)
    scale, queries, slices = cache["scale"], Cloud(query, ids=exclude), _slices(data, k)
    backend = choose_backend("nearest", data, batch * count * data.shape[1] * (8 + dim / 4))
    report(backend.name, "pairs", batch * count, data.shape[1])

    best: tuple[Tensor, Tensor] | None = None
    for start, stop in slices:
        key = (exclude is None, start, stop)
        points = cache.get(key)
        if points is None:
            ids = (
                None
                if exclude is None
                else torch.arange(start, stop, device=data.device).expand(batch, -1)
            )
            part = data[:, start:stop]
            points = Cloud(_unit_slice(part, cache, (start, stop)) if cosine else part, ids=ids)
            if len(slices) == 1:
                cache[key] = points
        r2, rows = backend.loops.nearest(Search(queries, points, scale, k))
        points.note_queries(count)
        best = (
            (r2, rows) if best is None else merge_nearest([best[0], r2], [best[1], rows + start], k)
        )
    assert best is not None
    distances = best[0].mul_(0.5) if cosine else best[0].sqrt_().div_(scale[:, :1, None])
    if query is not given:
        distances.masked_fill_(given.isinf().any(2, keepdim=True), math.inf)
        distances.masked_fill_(given.isnan().any(2, keepdim=True), math.nan)
    return distances.contiguous(), best[1].contiguous()


def merge_nearest(distances: list[Tensor], rows: list[Tensor], k: int) -> tuple[Tensor, Tensor]:
    """The k smallest of several lists, in order."""
    joined = torch.cat(distances, -1)
    smallest, at = joined.topk(min(k, joined.shape[-1]), largest=False)
    return smallest, torch.cat(rows, -1).gather(-1, at)


def nearest(
    query: Tensor,
    data: Tensor,
    k: int,
    exclude: Tensor | None = None,
    cosine: bool = False,
    checked: bool = False,
    cache: dict[Any, Any] | None = None,
) -> tuple[Tensor, Tensor]:
    """Distances and rows (B, M, k), nearest first, without gradients; ``exclude`` is (B, M)."""
    arguments = (query.detach(), data.detach(), k, exclude, cosine, checked)
    if is_transformed():
        return torch.ops.torchdensity.nearest(*arguments)
    return _search(*arguments, cache)


def _shapes(query: Tensor, data: Tensor, k: int, *_: Any) -> tuple[Tensor, Tensor]:
    shape = (*query.shape[:2], k)
    return query.new_empty(shape), query.new_empty(shape, dtype=torch.long)


def _mapped(info: Any, axes: Any, *arguments: Any) -> Any:
    def fold(value: Any, axis: int | None) -> Any:
        if not isinstance(value, Tensor):
            return value
        stacked = (
            value.expand(info.batch_size, *value.shape) if axis is None else value.movedim(axis, 0)
        )
        return stacked.flatten(0, 1)

    results = torch.ops.torchdensity.nearest(*map(fold, arguments, axes))
    return tuple(result.unflatten(0, (info.batch_size, -1)) for result in results), (0, 0)


_library = torch.library.Library("torchdensity", "FRAGMENT")
_library.define(
    "nearest(Tensor query, Tensor data, SymInt k, Tensor? exclude, bool cosine, bool checked)"
    " -> (Tensor, Tensor)"
)
_library.impl("nearest", _search, "CompositeExplicitAutograd")
torch.library.register_fake("torchdensity::nearest", _shapes, lib=_library)
torch.library.register_vmap("torchdensity::nearest", _mapped, lib=_library)
