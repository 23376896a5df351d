"""The sum in plain torch, by differences in the widest type: the reference, and every derivative."""

import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from torchdensity._engine.local.shapes import Kernels, LowRankShapes, Queries, Rows
from torchdensity._runtime.tensors import cast


def slices(count: int, size: int) -> Iterator[slice]:
    """At least one, so that empty inputs give empty results."""
    size = max(size, 1)
    return (slice(start, start + size) for start in range(0, max(count, 1), size))


def chunk_elements(like: Tensor) -> int:
    return 2**19 if like.is_cpu else 2**25


def query_slices(kernels: Kernels, count: int) -> Iterator[slice]:
    """Few enough queries at a time for a graph over all the kernels to be small."""
    return slices(count, max(8, 8 * chunk_elements(kernels.centres) // kernels.centres.numel()))


def kernel_slices(kernels: Kernels, queries: int) -> Iterator[slice]:
    (count, dim), shapes = kernels.centres.shape, kernels.shapes
    own = shapes.neighbours.shape[1] if isinstance(shapes, LowRankShapes) else dim
    return slices(count, chunk_elements(kernels.centres) // ((queries + own) * dim))


def without_excluded(terms: Tensor, kernels: Kernels, queries: Queries) -> Tensor:
    if kernels.ids is None or queries.ids is None:
        return terms
    return terms.masked_fill(kernels.ids[:, None] == queries.ids, -math.inf)


def log_terms(kernels: Kernels, queries: Queries) -> Tensor:
    """(K, M)."""
    wide = kernels.heights.dtype
    coords, parts = cast(queries.coords, wide), []
    for rows in kernel_slices(kernels, len(coords)):
        offsets = coords - cast(kernels.centres[rows, None], wide)
        parts.append(kernels.shapes.of_rows(rows).squares(offsets))
    return without_excluded(kernels.heights[:, None] - 0.5 * torch.cat(parts), kernels, queries)


def log_total(terms: Tensor) -> Tensor:
    """logsumexp over the first axis, with no NaN in the derivatives of an empty sum."""
    unit = terms.detach().amax(0).nan_to_num(neginf=0.0)
    # exp is many times slower where it underflows.
    total = (terms - unit).clamp_min(math.log(torch.finfo(terms.dtype).tiny) + 10).exp().sum(0)
    return (total.log() + unit).masked_fill(total < 0.5, -math.inf)


def log_sums(kernels: Kernels, queries: Queries) -> Tensor:
    parts = query_slices(kernels, len(queries.coords))
    return torch.cat([log_total(log_terms(kernels, queries.of_rows(rows))) for rows in parts])


def pull_back(
    function: Callable[..., object],
    inputs: Sequence[Tensor],
    wanted: Sequence[bool],
    cotangent: Tensor | tuple[Tensor, ...],
) -> tuple[Tensor, ...]:
    """The vector-Jacobian product of ``function``, for the wanted inputs only."""

    def of_wanted(*values: Tensor) -> object:
        given = iter(values)
        return function(*(next(given) if on else x for x, on in zip(inputs, wanted, strict=True)))

    chosen = [x for x, on in zip(inputs, wanted, strict=True) if on]
    return tuple(torch.func.vjp(of_wanted, *chosen)[1](cotangent))


def joined(parts: Iterator[Sequence[Tensor]], by_query: int) -> list[Tensor]:
    """Results for runs of queries: the first ``by_query`` go end to end, and the rest add up."""
    own, shared = [], list[Tensor]()
    for part in parts:
        own.append(part[:by_query])
        rest = part[by_query:]
        shared = [a + b for a, b in zip(shared, rest, strict=True)] if shared else list(rest)
    return [*(torch.cat(pieces) for pieces in zip(*own, strict=True)), *shared]


def gradients(
    kernels: Kernels,
    queries: Queries,
    upstream: Tensor,
    wanted: Sequence[bool],
    relevant: Callable[[Queries], Rows] = lambda _: slice(None),
) -> list[Tensor]:
    """The wanted ones, of the queries and then of ``kernels.tensors()``, recomputed run by run."""

    def of_run(rows: slice) -> tuple[Tensor, ...]:
        own = queries.of_rows(rows)
        chosen = relevant(own)

        def value(coords: Tensor, *tensors: Tensor) -> Tensor:
            some = Kernels.of(tensors, kernels.ids).of_rows(chosen)
            return log_total(log_terms(some, own._replace(coords=coords)))

        return pull_back(value, (own.coords, *kernels.tensors()), wanted, upstream[rows])

    return joined(map(of_run, query_slices(kernels, len(upstream))), wanted[0])
