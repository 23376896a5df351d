"""The weighted mean in ordinary differentiable operations: slow, but right under any transform."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor

from torchdensity._engine.mean_job import Terms
from torchdensity._kernels.formulas import Kernel

_CHUNK_ELEMENTS = 2**21


def query_chunks(terms: Terms) -> Iterator[tuple[slice, Terms]]:
    step = max(1, _CHUNK_ELEMENTS // max(terms.data.numel(), 1))
    for start in range(0, max(terms.query.shape[1], 1), step):
        rows = slice(start, start + step)
        yield rows, terms.part(slice(None), rows, slice(None))


def mismatches(terms: Terms) -> Iterator[Tensor]:
    """For each categorical column, the pairs (B, M, N) whose codes differ."""
    if terms.query_codes is not None and terms.data_codes is not None:
        for own, other in zip(terms.query_codes.unbind(2), terms.data_codes.unbind(2), strict=True):
            yield own[..., None] != other[:, None]


def log_terms(terms: Terms, r2: Tensor, kernel: Kernel) -> tuple[Tensor, Tensor]:
    """Each pair's log term but for the kernel's ``shape``, and an r2 at which that is finite."""
    absent = r2 > min(kernel.edge(r2.dtype), torch.finfo(r2.dtype).max)
    if terms.query_ids is not None and terms.data_ids is not None:
        absent = absent | (terms.query_ids[..., None] == terms.data_ids[:, None])
    r2 = r2.masked_fill(absent, 0.0)
    term = torch.zeros_like(r2) if kernel.compact else kernel.exponent(r2)
    if terms.log_weights is not None:
        term = term + terms.log_weights[:, None]
    if terms.penalties is not None:
        for penalty, differs in zip(terms.penalties.unbind(1), mismatches(terms), strict=True):
            term = term - torch.where(differs, penalty[:, None, None], 0.0)
    return term.masked_fill(absent, -math.inf), r2


def over_classes(pairs: Tensor, labels: Tensor | None, classes: int, largest: bool) -> Tensor:
    """The sum, or the largest, of (B, M, N) over each class's rows."""
    if labels is None:
        return pairs.amax(2, keepdim=True) if largest else pairs.sum(2, keepdim=True)
    start = pairs.new_full((*pairs.shape[:2], classes), -math.inf if largest else 0.0)
    index = labels[:, None].expand_as(pairs)
    if largest:
        return start.scatter_reduce(2, index, pairs, "amax")
    return start.scatter_add(2, index, pairs)


def for_rows(by_class: Tensor, labels: Tensor | None) -> Tensor:
    """(B, M, classes) as each row's own, broadcastable to (B, M, N)."""
    if labels is None:
        return by_class
    return by_class.gather(2, labels[:, None].expand(-1, by_class.shape[1], -1))


def _all_log_terms(terms: Terms, kernel: Kernel) -> tuple[Tensor, Tensor]:
    u = terms.data[:, None] - terms.query[:, :, None]
    squares = (u / terms.widths.to(u.dtype)[:, None, None]).square()
    return log_terms(terms, squares.amax(3) if kernel.max_norm else squares.sum(3), kernel)


def plain_shares(terms: Terms, kernel: Kernel) -> Tensor:
    """Each row's share (B, M, N) of each query's sum, which must not be empty."""
    term, r2 = _all_log_terms(terms, kernel)
    size = term.softmax(2) * kernel.shape(r2)
    return size / size.sum(2, keepdim=True)


def plain_sums(terms: Terms, kernel: Kernel, classes: int) -> tuple[Tensor, Tensor]:
    """Log sums and means. Every pair is stored, so callers pass one chunk of queries at a time."""
    unknown = ~terms.query.isfinite().all(2, keepdim=True)
    term, r2 = _all_log_terms(terms._replace(query=terms.query.masked_fill(unknown, 0)), kernel)
    unit = over_classes(term.detach(), terms.labels, classes, True).nan_to_num(neginf=0.0)
    size = (term - for_rows(unit, terms.labels)).exp() * kernel.shape(r2)
    total = over_classes(size, terms.labels, classes, False)
    empty = total == 0
    total = total.masked_fill(empty, 1.0)
    log_sums = (total.log() + unit).masked_fill(empty, -math.inf)
    means = size[..., :0] if terms.values is None else size @ terms.values / total
    unknown = unknown | ~terms.data.isfinite().flatten(1).all(1)[:, None, None]
    return log_sums.masked_fill(unknown, math.nan), means.masked_fill(unknown, math.nan)
