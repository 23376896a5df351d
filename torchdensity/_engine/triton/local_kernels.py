"""The Triton kernels for Gaussians with a matrix each."""

# Triton builds tuples only by adding them.
# ruff: noqa: RUF005
# mypy: disable-error-code="assignment"

import triton
import triton.language as tl


@triton.jit
def by_query_kernel(
    coords: tl.tensor,
    query_ids: tl.tensor,
    sums: tl.tensor,
    centres: tl.tensor,
    whitening: tl.tensor,
    heights: tl.tensor,
    ids: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    total: tl.tensor,
    each: tl.tensor,
    dim: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Each thread holds a query, and takes ``each`` kernels in turn; None switches an input off.

    ``out`` (splits, count, columns) gets a unit and a total. If the log ``sums`` are known they are
    the unit, and the gradient follows.
    """
    rows = tl.program_id(0).to(tl.int64) * block + tl.arange(0, block)
    own, split = tl.minimum(rows, count - 1), tl.program_id(1).to(tl.int64)
    zero = tl.zeros([block], coords.dtype.element_ty)
    query, slopes = (), ()
    for d in tl.static_range(dim):
        query, slopes = query + (tl.load(coords + own * dim + d),), slopes + (zero,)
    unit = zero - float("inf") if sums is None else tl.load(sums + own)
    if ids is not None:
        own_ids = tl.load(query_ids + own)
    mass, lost = zero, zero
    k, stop = split * each, tl.minimum(split * each + each, total)
    while k < stop:
        matrix, term, offsets, steps = (
            whitening + k * dim * dim,
            zero + tl.load(heights + k),
            (),
            (),
        )
        for i in tl.static_range(dim):
            offsets, step = offsets + (query[i] - tl.load(centres + k * dim + i),), zero
            for j in tl.static_range(i + 1):
                step += tl.load(matrix + i * dim + j) * offsets[j]
            term, steps = term - 0.5 * step * step, steps + (step,)
        counts = term > -float("inf")
        if ids is not None:
            counts = counts & (own_ids != tl.load(ids + k))
        if sums is None:
            rises = counts & (term > unit)
            shrink = tl.where(rises, tl.exp(unit - term), 1.0)
            unit, mass, lost = tl.where(rises, term, unit), mass * shrink, lost * shrink
        share = tl.where(counts, tl.exp(tl.minimum(term - unit, 0.0)), 0.0)
        # Kahan's summation: a long float32 sum would drift.
        grown = mass + (share - lost)
        mass, lost = grown, (grown - mass) - (share - lost)
        if sums is not None:
            updated = ()
            for j in tl.static_range(dim):
                pull = zero
                for i in tl.static_range(j, dim):
                    pull += tl.load(matrix + i * dim + j, volatile=True) * steps[i]
                updated = updated + (slopes[j] - tl.where(share > 0, share * pull, 0.0),)
            slopes = updated
        k += 1
    target = out + (split * count + rows) * (2 if sums is None else 2 + dim)
    tl.store(target, unit, rows < count)
    tl.store(target + 1, mass, rows < count)
    if sums is not None:
        for d in tl.static_range(dim):
            tl.store(target + 2 + d, slopes[d], rows < count)


@triton.jit
def by_kernel_kernel(
    coords: tl.tensor,
    query_ids: tl.tensor,
    sums: tl.tensor,
    centres: tl.tensor,
    whitening: tl.tensor,
    heights: tl.tensor,
    ids: tl.tensor,
    upstream: tl.tensor,
    masses: tl.tensor,
    firsts: tl.tensor,
    seconds: tl.tensor,
    count: tl.tensor,
    dim: tl.tensor,
    padded: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Each program holds one kernel's matrix, and takes the queries a block at a time."""
    k, axes = tl.program_id(0).to(tl.int64), tl.arange(0, padded)
    cells = k * dim * dim + axes[:, None] * dim + axes[None, :]
    real, square = axes < dim, (axes < dim)[:, None] & (axes < dim)[None, :]
    matrix, centre = (
        tl.load(whitening + cells, square, 0.0),
        tl.load(centres + k * dim + axes, real, 0.0),
    )
    mass, first = tl.zeros([block], matrix.dtype), tl.zeros([block, padded], matrix.dtype)
    second = tl.zeros([block, padded, padded], matrix.dtype)
    start = k * 0
    while start < count:
        rows, start = start + tl.arange(0, block), start + block
        own = tl.minimum(rows, count - 1)
        offsets = tl.load(coords + own[:, None] * dim + axes, real[None, :], 0.0) - centre[None, :]
        steps = tl.sum(matrix[None, :, :] * offsets[:, None, :], 2)
        term = tl.load(heights + k) - 0.5 * tl.sum(steps * steps, 1)
        counts = (rows < count) & (term > -float("inf"))
        if ids is not None:
            counts = counts & (tl.load(query_ids + own) != tl.load(ids + k))
        share = tl.exp(tl.minimum(term - tl.load(sums + own), 0.0))
        weight = tl.where(counts, share * tl.load(upstream + own), 0.0)
        pulls = tl.where(counts[:, None], steps * weight[:, None], 0.0)
        mass, first = mass + weight, first + pulls
        second += pulls[:, :, None] * offsets[:, None, :]
    tl.store(masses + k, tl.sum(mass, 0))
    tl.store(firsts + k * dim + axes, tl.sum(first, 0), real)
    tl.store(seconds + cells, tl.sum(second, 0), square)
